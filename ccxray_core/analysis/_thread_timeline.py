"""Per-thread timelines of a session: the main conversation, each subagent, and the side calls."""

from collections.abc import Iterable, Mapping

import attrs

from ._totals import Totals
from ._turn_summary import MAIN_ROLES, Brief

ThreadKey = tuple[str, str | None]


@attrs.frozen
class TurnInterval:
    """The time interval of one turn.

    Attributes:
        turn_id: The turn's id.
        started_at: The start in Unix seconds, or `None` if unknown.
        duration_seconds: The duration, or `None` if unknown.
        has_error: Whether the response or any of its tool calls failed.
    """

    turn_id: str
    started_at: float | None
    duration_seconds: float | None
    has_error: bool


@attrs.frozen
class Lane:
    """A thread timeline: the turns of the main conversation, of one subagent, or of all side calls.

    Attributes:
        thread_id: The subagent's thread id, or `None` for the main conversation and the side calls.
        role: `main`, `subagent` or `side`.
        label: The display name.
        first_at: The start of the first turn in Unix seconds, or `None` if unknown.
        last_at: The latest end of any turn in Unix seconds, or `None` if unknown.
        totals: The thread's usage and cost.
        spans: The interval of each turn, in order.
    """

    thread_id: str | None
    role: str
    label: str
    first_at: float | None
    last_at: float | None
    totals: Totals
    spans: list[TurnInterval]


def build_thread_timelines(
    turns: Iterable[Brief], totals_by_thread: Mapping[ThreadKey, Totals]
) -> list[Lane]:
    """Group a session's turns into one timeline for each thread.

    Args:
        turns: The session's turns, in chronological order.
        totals_by_thread: The totals of each thread, keyed by role and thread id.

    Returns:
        The main timeline, then the subagents in order of their first turn, then the side calls.
    """
    turns_by_thread: dict[ThreadKey, list[Brief]] = {}
    for turn in turns:
        role = "main" if turn.role in MAIN_ROLES else turn.role or ""
        turns_by_thread.setdefault((role, turn.thread_id if turn.is_subagent else None), []).append(turn)
    timelines: list[Lane] = []
    for role, thread_id in sorted(turns_by_thread, key=lambda key: (key[0] != "main", key[0] == "side")):
        thread_turns = turns_by_thread[role, thread_id]
        label = "Main" if role == "main" else "Side calls"
        if role == "subagent":
            label = (
                thread_turns[0].label
                or f"Subagent {1 + sum(timeline.role == role for timeline in timelines)}"
            )
        time_ranges = [
            (turn.started_at, turn.started_at + (turn.duration_seconds or 0))
            for turn in thread_turns
            if turn.started_at
        ]
        first_at, last_at = (
            (time_ranges[0][0], max(end for _, end in time_ranges)) if time_ranges else (None, None)
        )
        intervals = [
            TurnInterval(turn.id, turn.started_at, turn.duration_seconds, turn.has_error)
            for turn in thread_turns
        ]
        timelines.append(
            Lane(thread_id, role, label, first_at, last_at, totals_by_thread[role, thread_id], intervals)
        )
    return timelines
