"""Join the running launches to the recently active sessions."""

import sqlite3
from collections.abc import Iterable

import attrs

from ...analysis import Summary, attention
from ...launch_registry import LaunchInfo
from ._session_summary import build_session_summary, find_launch_session


@attrs.frozen
class ActiveSession:
    """A running launch, a recently active session, or both.

    Attributes:
        launch_id: The id of the running launch, or None if no running launch is in the session.
        agent: The agent's name, or None if it is unknown.
        summary: The session's summary, or None before the launch's first turn.
    """

    launch_id: str | None
    agent: str | None
    summary: Summary | None


def join_launches_to_sessions(
    db: sqlite3.Connection, launches: Iterable[LaunchInfo], recent_summaries: Iterable[Summary], now: float
) -> list[ActiveSession]:
    """Return an entry for each of `launches` and each other session in `recent_summaries`, by urgency."""
    unmatched_summaries = {summary.id: summary for summary in recent_summaries}
    active_sessions = []
    for launch in launches:
        summary = None
        if session_id := find_launch_session(db, launch.id):
            summary = unmatched_summaries.pop(session_id, None) or build_session_summary(db, session_id, now)
        # A launch with neither an agent nor a turn is a relay that no client has used yet.
        if launch.agent or summary:
            active_sessions.append(
                ActiveSession(launch.id, launch.agent or (summary.agent if summary else None), summary)
            )
    active_sessions += [
        ActiveSession(None, summary.agent, summary) for summary in unmatched_summaries.values()
    ]
    return sorted(active_sessions, key=lambda session: attention(session.summary).order)
