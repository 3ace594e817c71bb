"""Collects agent statuses from Herdr's panes or, without Herdr, from the recent sessions."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Final, Literal

from ccxray_core import History, RecordError

from ._agent_status import AgentStatus, build_pane_statuses, build_session_statuses, read_remaining_budget
from ._client import HerdrClient
from ._pane_matching import match_panes

Scope = Literal["workspace", "herdr", "sessions"]

_FOLLOW_INTERVAL_SECONDS: Final = 20
_MAX_IMPORT_DELAY_SECONDS: Final = 60
_IMPORT_DELAY_FACTOR: Final = 10


class AgentMonitor:
    """Collects the status of each agent and keeps its session in the history up to date.

    Args:
        history: The history to read and import transcripts into.
        client: The Herdr client, or None to list only launches and recent sessions.
        workspace_id: The Herdr workspace that the "workspace" scope selects, or None to omit that scope.

    Attributes:
        history: The history that was passed in.
        client: The Herdr client, or None without Herdr.
    """

    def __init__(
        self, history: History, client: HerdrClient | None = None, workspace_id: str | None = None
    ) -> None:
        self.history, self.client, self._workspace_id = history, client, workspace_id
        self._followed_at: dict[str, float] = {}
        self._next_import_at = 0.0

    @property
    def scopes(self) -> tuple[Scope, ...]:
        """The available scopes, narrowest first."""
        if self.client is None:
            return ("sessions",)
        return ("workspace", "herdr", "sessions") if self._workspace_id else ("herdr", "sessions")

    def collect_statuses(self, scope: Scope) -> list[AgentStatus]:
        """Import new transcript data and collect the statuses of the agents in `scope`.

        Args:
            scope: "workspace" for one workspace's panes, "herdr" for all panes, or "sessions" for running
                launches and recent sessions.

        Returns:
            The statuses, most urgent first.

        Raises:
            RecordError: Herdr or the history cannot be read.
        """
        if self.client is None or scope == "sessions":
            self._import_if_due()
            return build_session_statuses(self.history, read_remaining_budget)
        panes = [
            pane
            for pane in self.client.fetch_snapshot().panes
            if scope == "herdr" or pane.workspace_id == self._workspace_id
        ]
        pane_matches = match_panes(self.client, self.history.path, panes)
        agent_statuses = build_pane_statuses(self.history, pane_matches, read_remaining_budget)
        return (
            build_pane_statuses(self.history, pane_matches, read_remaining_budget)
            if self.follow_transcripts(agent_statuses, time.time())
            else agent_statuses
        )

    def _import_if_due(self) -> None:
        """Import all transcripts, then skip imports for ten times as long as that took, up to 60 s."""
        if (started_at := time.monotonic()) >= self._next_import_at:
            self.history.import_transcripts()
            delay_seconds = _IMPORT_DELAY_FACTOR * (time.monotonic() - started_at)
            self._next_import_at = time.monotonic() + min(_MAX_IMPORT_DELAY_SECONDS, delay_seconds)

    def follow_transcripts(self, agent_statuses: Iterable[AgentStatus], now: float) -> bool:
        """Import new data from the transcripts of the sessions in `agent_statuses`.

        A transcript is read when its pane's status changes, and otherwise every 20 seconds. A pane with no
        launch is not proxied and has no other data source, so it is read on every call while its agent is
        working.

        Args:
            agent_statuses: The agents to follow. Those with a budget, no pane or no session are skipped.
            now: The current Unix timestamp.

        Returns:
            True if the history changed.
        """
        revision, followed_at = self.history.revision(), {}
        for agent_status in agent_statuses:
            launch = agent_status.launch
            # The transcripts of a budgeted launch are inside its sandbox.
            if not (agent_status.session_id and agent_status.pane) or (launch and launch.budget):
                continue
            follow_key = f"{agent_status.session_id} {agent_status.pane.status}"
            last_followed_at = self._followed_at.get(follow_key)
            needs_every_poll = launch is None and agent_status.pane.status == "working"
            if (
                last_followed_at is None
                or needs_every_poll
                or not 0 <= now - last_followed_at < _FOLLOW_INTERVAL_SECONDS
            ):
                # Ignore an unreadable transcript: the badge then reports the session as stale.
                with suppress(RecordError):
                    self.history.follow(agent_status.session_id, launch_id=launch.id if launch else None)
                last_followed_at = now
            followed_at[follow_key] = last_followed_at
        self._followed_at = followed_at
        return self.history.revision() != revision
