"""Build one session's summary from its rollups and its latest turns.

The time of each query is independent of the size of the history.
"""

import os
import sqlite3
from collections.abc import Sequence
from itertools import pairwise
from typing import Final

from ... import transcripts
from ...analysis import (
    ALERT_TURN_COUNT,
    MAIN_ROLES,
    Brief,
    ContextUse,
    Summary,
    compute_context_percent,
    compute_session_health,
    estimate_cache_expiry,
    has_prompt_broken_cache,
)
from .._storage import _quotas
from .._storage._rollups import IS_MAIN
from . import _aggregates
from ._context_windows import read_context_windows
from ._filters import TurnFilter
from ._turn_summaries import read_turn_summaries

_HEALTH_TURNS: Final = 100
_TREND_TURNS: Final = 64
_RECENT_SECONDS: Final = 300
_STALE_SECONDS: Final = 600
_LATEST_FIRST: Final = "ORDER BY started_at DESC, id DESC"


def build_session_summary(db: sqlite3.Connection, session_id: str, now: float) -> Summary | None:
    """Summarize the session `session_id` at the time `now`, or return None if it has no turns."""
    session_filter, parameters = TurnFilter(session_id=session_id), (session_id,)
    metadata_query = (
        "SELECT agent, account, git_branch, launch_id, source, model, cwd FROM turns WHERE session_id = ?"
    )
    latest_row = db.execute(f"{metadata_query} {_LATEST_FIRST} LIMIT 1", parameters).fetchone()
    if latest_row is None:
        return None
    agent, account, branch, launch_id, source, model, cwd = latest_row
    query = "SELECT project, title FROM sessions WHERE session_id = ?"
    project, title = db.execute(query, parameters).fetchone()
    query = "SELECT MIN(first_at), MAX(last_at) FROM sums WHERE session_id = ?"
    first_at, last_at = db.execute(query, parameters).fetchone()

    # Turns with an empty `session_id` are unrelated to each other, so they form no conversation.
    conversation_condition = f"session_id = ? AND session_id != '' AND ({IS_MAIN} OR purpose = 'compaction')"
    turns = read_turn_summaries(
        db, f"{conversation_condition} {_LATEST_FIRST} LIMIT {_HEALTH_TURNS}", parameters
    )[::-1]
    main_turns = [turn for turn in turns if turn.role in MAIN_ROLES]
    windows = read_context_windows(db, session_id, main_only=True)
    context = ContextUse(None, None)
    if main_turns:
        turn = next((turn for turn in reversed(main_turns) if turn.output_tokens is not None), main_turns[-1])
        context = ContextUse(turn.context_tokens, windows[turn.model, "main"])
    alert_turns = main_turns[-ALERT_TURN_COUNT:]
    failed_turn_ids = [turn.id for turn in alert_turns if turn.has_failed_call]
    cache_miss_turn_ids = [
        turn.id
        for previous, turn in pairwise(main_turns[-ALERT_TURN_COUNT - 1 :])
        if has_prompt_broken_cache(previous, turn)
    ]
    alerts_since = alert_turns[0].started_at if len(main_turns) > ALERT_TURN_COUNT else None
    query = "SELECT MAX(at) FROM rate_limits WHERE session_id = ? AND at >= ?"
    (rate_limited_at,) = db.execute(query, (session_id, alerts_since or 0)).fetchone()
    star_row = db.execute("SELECT 1 FROM stars WHERE kind = 'session' AND name = ?", parameters).fetchone()
    return Summary(
        id=session_id,
        agent=agent,
        account=account,
        account_folder=_find_agent_home(db, session_id, agent, account),
        model=main_turns[-1].model if main_turns else model,
        project=project or (cwd if session_id else None),
        git_branch=branch,
        title=title,
        first_at=first_at,
        last_at=last_at,
        as_of=now,
        source="live" if source == "live" else "import",
        launch_id=launch_id,
        totals=_aggregates.read_totals(db, session_filter),
        recent=_aggregates.read_session_totals_since(db, session_id, now - _RECENT_SECONDS),
        context=context,
        trend=tuple(
            compute_context_percent(turn.context_tokens, windows[turn.model, "main"])
            for turn in main_turns[-_TREND_TURNS:]
        ),
        weather=compute_session_health(turns, context),
        cache_expires_at=estimate_cache_expiry(main_turns),
        failed_turns=len(failed_turn_ids),
        last_failed_turn=failed_turn_ids[-1] if failed_turn_ids else None,
        broke_cache_turn=cache_miss_turn_ids[-1] if cache_miss_turn_ids else None,
        rate_limited_at=rate_limited_at,
        is_stale=_is_stale(db, session_id, last_at, main_turns[-1:]),
        is_starred=star_row is not None,
        quotas=tuple(
            quota
            for quota in _quotas.read_quotas(db)
            if (quota.agent, quota.account) == (agent, account) and not quota.has_reset(now)
        ),
    )


def find_launch_session(db: sqlite3.Connection, launch_id: str) -> str | None:
    """Return the session id of the latest main turn of `launch_id`, or else of its latest subagent turn.

    A launch changes session when the user clears the conversation or resumes another. The result is None
    before the launch's first turn.
    """
    query = f"SELECT session_id FROM turns WHERE launch_id = ? AND session_id != '' AND {{}} {_LATEST_FIRST}"
    for condition in (IS_MAIN, "role = 'subagent'"):
        if row := db.execute(query.format(condition) + " LIMIT 1", (launch_id,)).fetchone():
            return str(row[0])
    return None


def _find_agent_home(
    db: sqlite3.Connection, session_id: str, agent: str | None, account: str | None
) -> str | None:
    """Return the agent home of a non-default `account`, or None if it is unknown or not printable."""
    if agent is None or account is None or account == "default":
        return None
    paths = db.execute("SELECT path FROM sources WHERE session_id = ? ORDER BY rowid DESC", (session_id,))
    agent_home = transcripts.find_account_directory(agent, account, [os.fsdecode(path) for (path,) in paths])
    return agent_home if agent_home and agent_home.isprintable() else None


def _is_stale(
    db: sqlite3.Connection, session_id: str, last_at: float | None, last_main_turns: Sequence[Brief]
) -> bool:
    """Return whether a transcript has an unimported turn over `_STALE_SECONDS` after the stored ones."""
    end_times = [(turn.started_at or 0) + (turn.duration_seconds or 0) for turn in last_main_turns]
    stale_after = max([last_at or 0, *end_times]) + _STALE_SECONDS
    files = db.execute("SELECT path, size_bytes FROM sources WHERE session_id = ?", (session_id,))
    return any(
        transcripts.has_turn_after(os.fsdecode(path), imported_bytes, stale_after)
        for path, imported_bytes in files
    )
