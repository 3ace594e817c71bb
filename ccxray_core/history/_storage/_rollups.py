"""Rollups (the `sums` table): turns aggregated by session and 15-minute interval, or quarter.

A day in every time zone consists of whole quarters. The table is derived from `turns`: code that changes a
turn recomputes the affected quarters in the same transaction.
"""

import sqlite3
from collections.abc import Iterable
from typing import Final

QUARTER_SECONDS: Final = 900

IS_MAIN: Final = "IFNULL(role, 'main') = 'main'"
CONTEXT_TOKENS: Final = (
    "IIF(responses = 1, input_tokens + IFNULL(cache_read_tokens, 0) + IFNULL(cache_write_tokens, 0), NULL)"
)
TOTALS_OF_TURNS: Final = """
    SUM(responses),
    IFNULL(SUM(input_tokens), 0), IFNULL(SUM(cache_read_tokens), 0),
    IFNULL(SUM(cache_write_tokens), 0),
    IFNULL(SUM(output_tokens), 0), IFNULL(SUM(reasoning_tokens), 0),
    SUM(responses * (output_tokens IS NULL)), SUM(responses * (is_subscription IS 1)),
    SUM(responses * (cache_read_tokens IS NOT NULL)),
    IFNULL(SUM(nano_usd), 0), SUM(responses * (nano_usd IS NOT NULL)),
    IFNULL(SUM(nano_usd * is_estimate), 0), SUM(responses * (is_estimate IS 1))
"""

_ROLLUP_QUERY: Final = f"""
    SELECT session_id, CAST(started_at / {QUARTER_SECONDS} AS INTEGER) AS quarter,
           MIN(started_at), MAX(started_at), agent, model, cwd, git_branch,
           {TOTALS_OF_TURNS},
           MAX({CONTEXT_TOKENS}) FILTER (WHERE {IS_MAIN}), MAX(context_window) FILTER (WHERE {IS_MAIN}),
           MAX(context_window_hint) FILTER (WHERE {IS_MAIN})
    FROM turns WHERE {{}} GROUP BY session_id, quarter, agent, model, cwd, git_branch
"""
# Session lists are sorted by these two columns. Both are null for a session with no turns.
_UPDATE_SESSION_SORT_KEYS: Final = """
    UPDATE sessions SET (latest_at, all_nano_usd) = (
        SELECT MAX(IFNULL(last_at, 0)), SUM(nano_usd) FROM sums WHERE session_id = sessions.session_id)
"""


def build_rollup_query(condition: str) -> str:
    """Return a query that aggregates the turns matching the SQL `condition` into `sums` columns."""
    return _ROLLUP_QUERY.format(condition)


def refresh_rollups(db: sqlite3.Connection, changed_times: Iterable[tuple[str, float | None]]) -> None:
    """Recompute the rollups that cover the `(session_id, started_at)` pairs in `changed_times`.

    Each of those sessions gets a `sessions` row if it has none, and its sort keys are updated.
    """
    quarters: dict[str, set[int]] = {}
    undated_sessions = set()
    for session_id, timestamp in changed_times:
        if timestamp is None:
            undated_sessions.add((session_id,))
        else:
            quarters.setdefault(session_id, set()).add(int(timestamp // QUARTER_SECONDS))
    ranges = [(session_id, min(indexes), max(indexes) + 1) for session_id, indexes in quarters.items()]
    db.executemany("DELETE FROM sums WHERE session_id = ? AND quarter >= ? AND quarter < ?", ranges)
    in_range = (
        f"session_id = ? AND started_at >= ? * {QUARTER_SECONDS} AND started_at < ? * {QUARTER_SECONDS}"
    )
    db.executemany(f"INSERT INTO sums {build_rollup_query(in_range)}", ranges)
    db.executemany("DELETE FROM sums WHERE session_id = ? AND quarter IS NULL", undated_sessions)
    db.executemany(
        f"INSERT INTO sums {build_rollup_query('session_id = ? AND started_at IS NULL')}", undated_sessions
    )
    session_ids = {*undated_sessions, *((session_id,) for session_id in quarters)}
    db.executemany("INSERT OR IGNORE INTO sessions (session_id) VALUES (?)", session_ids)
    db.executemany(f"{_UPDATE_SESSION_SORT_KEYS} WHERE session_id = ?", session_ids)


def rebuild_rollups(db: sqlite3.Connection) -> None:
    """Recompute all rollups and session sort keys."""
    db.execute("DELETE FROM sums")
    db.execute(f"INSERT INTO sums {build_rollup_query('1')}")
    db.execute(_UPDATE_SESSION_SORT_KEYS)
