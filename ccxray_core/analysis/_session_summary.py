"""The session summary that the badge, Mission Control, the dashboard and `ccxray why` display."""

from typing import Final, Literal
lazy import shlex

from ..frozen_value import FrozenValue
from ..quota import Quota
from ._context_window import ContextUse
from ._session_health import SessionHealth
from ._totals import Totals
lazy from ..agents import AGENTS

Band = Literal["green", "yellow", "red", "neutral"]
"""The colour that indicates a session's context utilization."""

ALERT_TURN_COUNT: Final = 6
"""The number of latest main turns in which a failed tool call, cache miss or rate limit raises an alert."""

_MAX_GREEN_PERCENT: Final = 40
_MAX_YELLOW_PERCENT: Final = 80
_TREND_SAMPLE_COUNT: Final = 3
_MIN_TREND_POINTS: Final = 8


class Summary(FrozenValue):
    """A session summary: the identity, usage, context and health of one session.

    Times are in Unix seconds. `None` means unknown, unless stated otherwise. "Recent" means within the last
    six main turns.

    Attributes:
        id: The session id, or an empty string for the turns that have no session.
        agent: The agent's name.
        account: The agent's account, such as `default` or `work`.
        account_folder: The agent's configuration directory for `account`. Always `None` for `default`.
        model: The model of the latest main turn, or else of the latest turn.
        project: The directory in which the session began.
        git_branch: The Git branch of the latest turn.
        title: The session's title.
        first_at: The time of the first turn.
        last_at: The time of the latest turn.
        as_of: The time at which the summary was computed.
        source: The source of the latest turn: `live` or `import`.
        launch_id: The launch that recorded the latest turn, or `None` if there was none.
        totals: The usage and cost of the entire session.
        recent: The usage and cost of the last five minutes.
        context: The context utilization of the main conversation.
        trend: The context utilization in percent at each of the latest 64 main turns, oldest first.
        weather: The session's health score.
        cache_expires_at: The estimated expiry of the prompt cache.
        failed_turns: The number of recent turns with a failed tool call.
        last_failed_turn: The id of the latest such turn, or `None` if there is none.
        broke_cache_turn: The id of the latest recent turn whose prompt change invalidated the cache, or
            `None` if there is none.
        rate_limited_at: The time of the latest recent 429 response, or `None` if there is none.
        is_stale: Whether a transcript has a finished turn over ten minutes newer than the history.
        is_starred: Whether the session is starred.
        quotas: The account's usage windows that have not reset since they were observed.
    """

    id: str
    agent: str | None
    account: str | None
    account_folder: str | None
    model: str | None
    project: str | None
    git_branch: str | None
    title: str | None
    first_at: float | None
    last_at: float | None
    as_of: float
    source: str
    launch_id: str | None
    totals: Totals
    recent: Totals
    context: ContextUse
    trend: tuple[float | None, ...]
    weather: SessionHealth
    cache_expires_at: float | None
    failed_turns: int
    last_failed_turn: str | None
    broke_cache_turn: str | None
    rate_limited_at: float | None
    is_stale: bool
    is_starred: bool
    quotas: tuple[Quota, ...]

    @property
    def context_change(self) -> float | None:
        """The change of `trend` in points over its last three known samples, or `None` if unknown."""
        samples = [percent for percent in self.trend if percent is not None]
        if len(samples) < _TREND_SAMPLE_COUNT or self.trend[-1] is None:
            return None
        return samples[-1] - samples[-_TREND_SAMPLE_COUNT]

    @property
    def direction(self) -> Literal["up", "down"] | None:
        """`up` or `down` if `context_change` is at least 8 points in size, and otherwise `None`."""
        change = self.context_change or 0
        return None if abs(change) < _MIN_TREND_POINTS else "up" if change > 0 else "down"

    @property
    def band(self) -> Band:
        """The context's colour: green up to 40%, yellow to 80%, then red; neutral if uncertain or stale."""
        percent, window = self.context.percent, self.context.window
        if percent is None or window is None or not window.is_certain or self.is_stale:
            return "neutral"
        return (
            "green"
            if percent <= _MAX_GREEN_PERCENT
            else "yellow"
            if percent <= _MAX_YELLOW_PERCENT
            else "red"
        )

    @property
    def resume_command(self) -> str | None:
        """The POSIX shell command that resumes the session, or `None` if it cannot be built safely.

        There is none if `id` could be parsed as an option, if `id` or `project` contains an unprintable
        character such as a newline, or if the agent's directory for the session is unknown.
        """
        project = self.project or ""
        is_safe = self.id[:1].isalnum() and (self.id + project).isprintable()
        if not is_safe or (command := self._build_resume_prefix()) is None:
            return None
        change_directory = f"cd {shlex.quote(project)} && " if project.startswith("/") else ""
        return f"{change_directory}{command} {shlex.quote(self.id)}"

    def _build_resume_prefix(self) -> str | None:
        """Return the resume command up to the session id, or `None` if the agent or its home is unknown."""
        # A launch through the budget gateway uses an API key, so it has no `account`. Its Codex sessions are
        # stored in the sandbox's home directory.
        if self.launch_id and self.account is None:
            return "codex-api resume" if self.agent == "codex" else None
        if (spec := AGENTS.get(self.agent or "")) is None:
            return None
        command = f"ccxray {spec.name} {spec.resume_argument}"
        if self.account in (None, "default"):
            return command
        # Without `account_folder`, the agent would search for the session in another account.
        return self.account_folder and f"{spec.home_variable}={shlex.quote(self.account_folder)} {command}"
