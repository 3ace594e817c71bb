"""Delete turns, or only their text, for `History.prune` and for retention.

No other module deletes a turn, except to replace it with another record of the same turn. The private
functions operate on the turns in the temporary table `prune_targets`.
"""

import json
import sqlite3
import time

import attrs

from ._queries._filters import TurnFilter
from ._queries._stars import IS_STARRED
from ._storage import _bodies, _rollups, _text_index
from ._storage._database import Database
lazy from ._queries._tool_results import preserve_tool_results


@attrs.frozen
class Pruning:
    """A prune plan: the turns that `History.prune` would delete.

    Attributes:
        selection: The resolved conditions, which `History.prune` evaluates again.
        turns: The number of turns that would be deleted.
        starred_turns: The number of turns that match the conditions but are protected by a star.
    """

    selection: TurnFilter
    turns: int
    starred_turns: int = 0

    @property
    def until(self) -> float | None:
        """The time before which turns match, in Unix seconds, or None if there is no age condition."""
        return self.selection.until

    @property
    def session_id(self) -> str | None:
        """The id of the matching session, or None if there is no session condition."""
        return self.selection.session_id

    @property
    def directory(self) -> str | None:
        """The absolute path at or below which projects match, or None if there is no such condition."""
        return next(iter(self.selection.directories), None)


def count_prunable_turns(db: sqlite3.Connection, turn_filter: TurnFilter) -> tuple[int, int]:
    """Return the numbers of unstarred and of starred turns that `turn_filter` selects."""
    from_clause, parameters = turn_filter.build_turns_clause()
    counts = dict(
        db.execute(f"SELECT {IS_STARRED}, SUM(responses) FROM {from_clause} GROUP BY 1", parameters)
    )
    return counts.get(0, 0), counts.get(1, 0)


def prune_turns(db: sqlite3.Connection, turn_filter: TurnFilter, *, text_only: bool) -> int:
    """Delete the unstarred turns that `turn_filter` selects, or only their text. Return the count."""
    from_clause, parameters = turn_filter.build_turns_clause()
    target_query = f"SELECT id, key, session_id, responses FROM {from_clause} AND NOT {IS_STARRED}"
    db.execute(f"CREATE TEMP TABLE prune_targets AS {target_query}", parameters)
    (turn_count,) = db.execute("SELECT IFNULL(SUM(responses), 0) FROM prune_targets").fetchone()
    if turn_count:
        _save_starred_tool_results(db)
        _delete_text(db)
        if text_only:
            db.execute("INSERT OR IGNORE INTO textless SELECT key FROM prune_targets")
        else:
            _delete_turns(db)
    db.execute("DROP TABLE prune_targets")
    return int(turn_count)


def _save_starred_tool_results(db: sqlite3.Connection) -> None:
    """Save the tool results of starred turns, because the requests that hold them may be deleted."""
    query = """
        SELECT session_id, json_group_array(key) FROM stars JOIN turns ON kind = 'turn' AND key = name
        WHERE session_id IN (SELECT session_id FROM prune_targets) GROUP BY 1
    """
    for session_id, keys in db.execute(query).fetchall():
        preserve_tool_results(db, session_id, json.loads(keys))


def _delete_text(db: sqlite3.Connection) -> None:
    """Delete the targets' bodies, segments and arguments, and prompts and titles left unused.

    A session whose turns are all targets is marked private, so that no import restores its text.
    """
    db.execute("DELETE FROM bodies WHERE key IN (SELECT key FROM prune_targets)")
    db.execute("DELETE FROM unindexed WHERE key IN (SELECT key FROM prune_targets)")
    _bodies.delete_unused_chunks(db)
    _text_index.erase_segments(db, "SELECT key FROM prune_targets")
    db.execute(
        "UPDATE turns SET calls = "
        "(SELECT json_group_array(json_set(value, '$[4]', NULL)) FROM json_each(calls)) "
        "WHERE calls NOT NULL AND id IN (SELECT id FROM prune_targets)"
    )
    retained_turns = "FROM turns WHERE id NOT IN (SELECT id FROM prune_targets)"
    # A shared system prompt is retained only for turns whose own text is stored.
    has_text = (
        "key IN (SELECT key FROM bodies) OR key NOT IN (SELECT key FROM textless) "
        "AND session_id NOT IN (SELECT session_id FROM sessions WHERE is_private)"
    )
    db.execute(
        "UPDATE prompts SET system = NULL "
        f"WHERE hash NOT IN (SELECT prompt {retained_turns} AND prompt NOT NULL AND ({has_text}))"
    )
    db.execute(
        "UPDATE sessions SET title = NULL, is_private = 1 "
        "WHERE session_id IN (SELECT session_id FROM prune_targets) "
        f"AND session_id NOT IN (SELECT session_id {retained_turns})"
    )


def _delete_turns(db: sqlite3.Connection) -> None:
    """Delete the targets and their tool results, and update the tables derived from them."""
    # Record tombstones, so that a fork or a rewritten transcript cannot import these turns again.
    db.execute("INSERT OR IGNORE INTO pruned SELECT key FROM prune_targets")
    db.execute(
        "DELETE FROM results WHERE call_id IN "
        "(SELECT call_id FROM tool_calls WHERE turn IN (SELECT id FROM prune_targets))"
    )
    deleted_rows = db.execute(
        "DELETE FROM turns WHERE id IN (SELECT id FROM prune_targets) RETURNING session_id, started_at"
    )
    _rollups.refresh_rollups(db, deleted_rows.fetchall())
    db.execute("DELETE FROM prompts WHERE hash NOT IN (SELECT prompt FROM turns WHERE prompt NOT NULL)")
    is_empty_session = (
        "session_id IN (SELECT session_id FROM prune_targets) "
        "AND session_id NOT IN (SELECT session_id FROM sums)"
    )
    db.execute(f"DELETE FROM rate_limits WHERE {is_empty_session}")
    db.execute(f"UPDATE sessions SET project = NULL WHERE {is_empty_session}")


def apply_retention(database: Database, retention_days: int, *, force: bool) -> None:
    """Delete the turns older than `retention_days`, at most once an hour unless `force` is true."""
    retention_key = f"{retention_days} {int(time.time() // 3600)}"
    with database.open_transaction(write=True) as db:
        stored_row = db.execute("SELECT value FROM notes WHERE name = 'retention'").fetchone()
        if force or stored_row != (retention_key,):
            expired_before = time.time() - retention_days * 86_400
            prune_turns(db, TurnFilter(until=expired_before), text_only=False)
            db.execute("INSERT OR REPLACE INTO notes VALUES ('retention', ?)", (retention_key,))
