"""Prioritization of sessions: the most urgent concern of each, with its reason and next step."""

from collections.abc import Iterator
from typing import Final, Literal

from ..frozen_value import FrozenValue
from ._session_summary import ALERT_TURN_COUNT, Summary

AttentionLevel = Literal["red", "yellow", "ready", "green"]
"""How urgently a session needs its user, from most to least urgent."""
Confidence = Literal["high", "medium", "low", "none"]
"""How well the recorded evidence supports an `Attention`."""

_LEVEL_ORDER: Final = ("red", "yellow", "ready", "green")
# Concerns in descending priority, each with its level, next step and badge text.
_CONCERNS: Final[dict[str, tuple[AttentionLevel, str, str | None]]] = {
    "budget_spent": ("red", "Grant more, or wait for the reset.", "budget spent"),
    "rate_limited": ("red", "Wait for the limit to reset.", "rate limited"),
    "blocked": ("red", "Look at the pane.", None),
    "no_telemetry": ("yellow", "Launch the agent again through ccxray.", None),
    "stale": ("yellow", "Run `ccxray import`.", "stale"),
    "failing": ("red", "Read the latest error.", "tools failing"),
    "context_full": ("red", "Compact, or start a new session.", None),
    "budget_low": ("yellow", "Finish up, or grant more.", "budget low"),
    "quota_low": ("yellow", "Slow down until the window resets.", "quota low"),
    "failed_once": ("yellow", "Read that result.", "tool failed"),
    "cache_broken": ("yellow", "Read what changed in that turn.", "cache broken"),
    "context_filling": ("yellow", "Make a checkpoint soon.", None),
    "done": ("ready", "Review its work.", None),
    "waiting": ("green", "Send it a prompt.", None),
    "fine": ("green", "Nothing to do.", None),
}


class Attention(FrozenValue):
    """The most urgent concern of a session.

    Attributes:
        concern: The concern's identifier, such as `rate_limited`, `context_full` or `fine`.
        level: `red`, `yellow`, `ready` or `green`, in descending urgency.
        reason: A sentence that describes the concern.
        next_step: A sentence that tells the user what to do.
        alert: Short badge text for the most urgent concern that a badge does not otherwise show, or `None`.
        confidence: `high`, `medium` or `low`, or `none` if no turn is recorded.
        evidence: A phrase that explains `confidence`.
        turn_id: The turn with the failed tool call or the cache miss, or `None` for other concerns.
        order: A sort key that puts the most urgent session first, and then the most recent.
    """

    concern: str
    level: AttentionLevel
    reason: str
    next_step: str
    alert: str | None
    confidence: Confidence
    evidence: str
    turn_id: str | None
    order: tuple[int, int, float]


class Ranked(FrozenValue):
    """A session with its attention ranking.

    Attributes:
        summary: The session's summary.
        attention: The session's most urgent concern.
    """

    summary: Summary
    attention: Attention


def attention(
    summary: Summary | None,
    *,
    pane_state: str | None = None,
    is_linked: bool = True,
    budget_left_percent: float | None = None,
    is_budget_low: bool = False,
) -> Attention:
    """Determine the most urgent concern of a session.

    Args:
        summary: The session's summary, or `None` if no turn is recorded.
        pane_state: The state of the agent's terminal pane. Only `blocked` and `done` have an effect.
        is_linked: Whether the pane is matched to a launch. With no `summary`, it distinguishes a launch that
            has no turn yet from an unknown pane.
        budget_left_percent: The remaining percentage of the budget, or `None` if no budget applies.
        is_budget_low: The limit's `is_low`, which reflects the policy's warning threshold.

    Returns:
        The concern with the highest priority among those that apply.
    """
    reasons = dict(_iter_pane_concerns(summary is not None, pane_state, is_linked))
    reasons.update(_iter_budget_concerns(budget_left_percent, is_budget_low))
    if summary is not None:
        reasons.update(_iter_session_concerns(summary))
    active_concerns = [name for name in _CONCERNS if name in reasons]
    concern = active_concerns[0]
    level, next_step, _ = _CONCERNS[concern]
    turn_id = None
    if summary is not None and concern in ("failing", "failed_once", "cache_broken"):
        turn_id = summary.broke_cache_turn if concern == "cache_broken" else summary.last_failed_turn
    alert = next(filter(None, (_CONCERNS[name][2] for name in active_concerns)), None)
    last_at = (summary.last_at or 0) if summary else 0
    order = _LEVEL_ORDER.index(level), list(_CONCERNS).index(concern), -last_at
    return Attention(
        concern, level, reasons[concern], next_step, alert, *_get_confidence(summary), turn_id, order
    )


def _iter_budget_concerns(remaining_percent: float | None, is_low: bool) -> Iterator[tuple[str, str]]:
    """Yield the concern and reason for an exhausted or low budget."""
    if remaining_percent is not None and remaining_percent <= 0:
        yield "budget_spent", "The budget is spent."
    if remaining_percent is not None and is_low:
        yield "budget_low", f"{int(remaining_percent)}% of the budget is left."


def _iter_pane_concerns(
    has_turns: bool, pane_state: str | None, is_linked: bool
) -> Iterator[tuple[str, str]]:
    """Yield each concern and reason that follows from the pane's state or the absence of turns."""
    if pane_state == "blocked":
        yield "blocked", "The agent is waiting for an answer."
    if pane_state == "done":
        yield "done", "The agent has finished."
    if not has_turns:
        yield (
            ("waiting", "The agent has made no request yet.")
            if is_linked
            else ("no_telemetry", "The pane is not linked to a session.")
        )


def _iter_session_concerns(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield each concern and reason that follows from `summary`, always including `fine`."""
    yield "fine", "No action is needed."
    if summary.rate_limited_at is not None:
        yield "rate_limited", "The provider refused a recent request with a 429."
    if summary.is_stale:
        yield "stale", "The transcript has turns that are not in the history."
    if failed_turn_count := summary.failed_turns:
        yield (
            "failing" if failed_turn_count > 1 else "failed_once",
            f"A tool failed in {failed_turn_count} of the last {ALERT_TURN_COUNT} turns.",
        )
    if summary.band in ("red", "yellow"):
        concern = "context_full" if summary.band == "red" else "context_filling"
        yield concern, f"The context is {summary.context} full."
    if summary.broke_cache_turn:
        yield "cache_broken", "The system prompt or the tools changed, which emptied the cache."
    most_used_quota = max(summary.quotas, key=lambda quota: quota.used_percent, default=None)
    if most_used_quota and most_used_quota.is_low(summary.as_of):
        yield (
            "quota_low",
            f"{most_used_quota.used_percent:.0f}% of the {most_used_quota.window_name} quota is used.",
        )


def _get_confidence(summary: Summary | None) -> tuple[Confidence, str]:
    """Return the confidence in `summary`, and a phrase that explains it."""
    if summary is None:
        return "none", "no turn recorded"
    if summary.is_stale:
        return "low", "the history is older than the transcript"
    if summary.source != "live":
        return "medium", "from its transcript"
    if summary.band == "neutral":
        return "medium", "recorded live; the context utilization is uncertain"
    return "high", "recorded live"
