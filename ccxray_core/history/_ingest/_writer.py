"""Merge write batches into the history.

All changes happen in the caller's transaction, so a reader never sees a turn counted twice.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from compression import zstd
from operator import attrgetter, itemgetter
from typing import Any, Final

import attrs

from ...observation import Bodies, Title
from ...redact import redact_bytes
from ...turn import Prompt
from .._settings import Settings
from .._storage import _bodies, _quotas, _rollups, _text_index
from .._storage._database import query_in_batches
from .._storage._pricing import TurnPricer
from .._storage._turn_rows import (
    ROW_COLUMNS,
    TurnRow,
    WriteBatch,
    compute_short_hash,
    merge_rows,
    strip_arguments,
    subtract_live_turns,
)

_FIELDS: Final = (*TurnRow._fields, "nano_usd", "is_estimate")
_UPDATE_TURN: Final = "UPDATE turns SET {} WHERE key = ?1".format(
    ", ".join(f"{name} = ?{index}" for index, name in enumerate(_FIELDS[1:], 2))
)
_UPSERT_RESULT: Final = """
    INSERT INTO results VALUES (?, ?, ?) ON CONFLICT (call_id) DO UPDATE SET
    failures = COALESCE(MAX(failures, excluded.failures), failures, excluded.failures),
    size_bytes = COALESCE(size_bytes, excluded.size_bytes)
"""
_UPSERT_TITLE: Final = """
    INSERT INTO sessions (session_id, title, title_is_given) VALUES (?, ?, ?)
    ON CONFLICT (session_id) DO UPDATE SET title = excluded.title, title_is_given = excluded.title_is_given
    WHERE title IS NULL OR excluded.title_is_given
"""
# A session's project is the `cwd` of its first turn, although the agent may later change directory.
_UPSERT_SESSION: Final = """
    INSERT INTO sessions (session_id, is_private, project) VALUES (:id, :private, (
        SELECT cwd FROM turns WHERE session_id = :id AND cwd IS NOT NULL AND role IS NOT 'side'
        ORDER BY started_at LIMIT 1))
    ON CONFLICT (session_id) DO UPDATE SET project = excluded.project, is_private = is_private OR :private
"""


class BatchWriter:
    """Writes batches within the open write transaction `db`.

    Construction first reprices the stored turns if prices have changed.
    """

    def __init__(self, db: sqlite3.Connection, settings: Settings) -> None:
        self._db, self._settings = db, settings
        self._pricer = TurnPricer(db, settings)
        self._pricer.reprice_if_stale()

    def write(
        self, batches: Sequence[WriteBatch], *, bodies: Bodies | None = None, keep_text: bool = True
    ) -> int:
        """Merge `batches` into the history, and return the number of new turns.

        Args:
            batches: The rows and related data to store.
            bodies: The request and response, which are stored only if `batches` has exactly one turn.
            keep_text: Whether to store text. The settings can disable text even when this is True. If this or
                `settings.bodies` is False, a live turn's indexed text is erased and its session is marked
                private.
        """
        db = self._db
        rows = [row for batch in batches for row in batch.rows]
        is_live = all(batch.is_live for batch in batches)
        titles = [title for batch in batches for title in batch.titles]
        private_sessions, sessions_with_project = self._read_privacy_state(rows, titles, is_live)
        keep_text &= self._settings.bodies

        def is_private(row: TurnRow) -> bool:
            # A title request quotes the prompt, and can arrive before the session's project is known.
            may_be_excluded = (
                bool(self._settings.exclude)
                and row.role == "side"
                and row.session_id not in sessions_with_project
            )
            return (
                not keep_text
                or may_be_excluded
                or row.session_id in private_sessions
                or not self._settings.allows_text(row.cwd)
            )

        if may_have_private_rows := bool(private_sessions or not keep_text or self._settings.exclude):
            rows = [strip_arguments(row) if is_private(row) else row for row in rows]
        if is_live and not keep_text:
            # The turn's transcript may have been indexed before a live turn marked the session private.
            for row in rows:
                _text_index.erase_segments(db, "SELECT ?", (row.key,))
        changed_times: set[tuple[str, float | None]] = set()
        remaining_rows = self._replace_provisional_rows(
            rows, [pair for batch in batches for pair in batch.live_aliases], changed_times
        )
        new_turn_count = self._upsert_turns(
            self._drop_recorded_and_pruned_usage(rows) + remaining_rows, changed_times
        )
        _rollups.refresh_rollups(db, changed_times)
        # A title can be stored before the first turn reveals that its session is private.
        clear_title_query = "UPDATE sessions SET title = NULL WHERE session_id = ? AND project IS NULL"
        db.executemany(
            clear_title_query,
            {(session_id,) for session_id in private_sessions}
            | {(row.session_id,) for row in rows if not keep_text},
        )
        changed_sessions = {session_id for session_id, _ in changed_times if session_id}
        db.executemany(
            _UPSERT_SESSION,
            [{"id": session_id, "private": is_live and not keep_text} for session_id in changed_sessions],
        )
        allowed_titles = [title for title in titles if keep_text and title.session_id not in private_sessions]
        db.executemany(
            _UPSERT_TITLE, [(title.session_id, title.text, title.is_given) for title in allowed_titles]
        )

        db.executemany(_UPSERT_RESULT, [result for batch in batches for result in batch.results])
        prompts_with_text = {
            row.prompt for row in rows if row.prompt and not (may_have_private_rows and is_private(row))
        }
        for batch in batches:
            _quotas.upsert_quotas(db, batch.quotas)
            db.executemany("INSERT OR IGNORE INTO rate_limits VALUES (?, ?)", batch.rate_limited)
            for prompt_hash, prompt in batch.prompts.items():
                self._upsert_prompt(prompt_hash, prompt, prompt_hash in prompts_with_text, batch.credentials)
        if bodies is not None and len(rows) == 1 and not is_private(rows[0]):
            _bodies.store_bodies(db, rows[0].key, bodies, batches[0].credentials)
        return new_turn_count

    def _read_privacy_state(
        self, rows: Sequence[TurnRow], titles: Sequence[Title], is_live: bool
    ) -> tuple[set[str], set[str]]:
        """Return the ids of the private sessions, and the ids of the sessions whose project is stored.

        No text is stored for a private session. A session is private if its project is excluded or, during an
        import, if it is marked as counters only.
        """
        session_directories = {(row.session_id, row.cwd) for row in rows if row.session_id}
        session_ids = {session_id for session_id, _ in session_directories} | {
            title.session_id for title in titles
        }
        query = "SELECT session_id, project, is_private FROM sessions WHERE session_id IN ({})"
        stored_sessions = list(query_in_batches(self._db, query, list(session_ids)))
        session_directories.update((session_id, project) for session_id, project, _ in stored_sessions)
        private_sessions = {
            session_id
            for session_id, directory in session_directories
            if not self._settings.allows_text(directory)
        }
        private_sessions |= {
            session_id for session_id, _, is_private in stored_sessions if is_private and not is_live
        }
        return private_sessions, {session_id for session_id, project, _ in stored_sessions if project}

    def _replace_provisional_rows(
        self,
        rows: Sequence[TurnRow],
        live_aliases: Sequence[tuple[str, str]],
        changed_times: set[tuple[str, float | None]],
    ) -> list[TurnRow]:
        """Delete the provisional rows that match `live_aliases`, and return their remainders.

        A provisional row is an imported row with no response id, so it cannot merge with a live turn by key.
        The `(session_id, started_at)` of each deleted row is added to `changed_times`.
        """
        live_rows, remainders_by_alias = (
            {row.key: row for row in rows} if live_aliases else {},
            dict[str, list[TurnRow]](),
        )
        for alias, key in live_aliases:
            if self._db.execute("INSERT OR IGNORE INTO seen_live VALUES (?, ?)", (alias, key)).rowcount:
                query = f"DELETE FROM turns WHERE stands_in_for = ? RETURNING {ROW_COLUMNS}"
                provisional_rows = [
                    TurnRow(*columns) for columns in self._db.execute(query, (alias,)).fetchall()
                ]
                changed_times.update((row.session_id, row.started_at) for row in provisional_rows)
                remainders_by_alias[alias] = subtract_live_turns(
                    remainders_by_alias.get(alias, provisional_rows), [live_rows[key]]
                )
                for row in provisional_rows:
                    _text_index.erase_segments(self._db, "SELECT ?", (row.key,))
        return [row for alias_rows in remainders_by_alias.values() for row in alias_rows]

    def _drop_recorded_and_pruned_usage(self, rows: list[TurnRow]) -> list[TurnRow]:
        """Return `rows` without the imported usage that was recorded live or has been pruned."""
        has_live_turns = self._db.execute("SELECT 1 FROM seen_live LIMIT 1").fetchone()
        aliases = list({row.stands_in_for for row in rows if row.stands_in_for}) if has_live_turns else []
        query = (
            f"SELECT name, turns.id, {ROW_COLUMNS} "
            "FROM seen_live LEFT JOIN turns USING (key) WHERE name IN ({})"
        )
        live_rows: dict[str | None, list[TurnRow | None]] = defaultdict(list)
        for alias, row_id, *columns in query_in_batches(self._db, query, aliases):
            live_rows[alias].append(TurnRow(*columns) if row_id else None)
        provisional_rows: dict[str | None, dict[str, TurnRow]] = defaultdict(dict)
        for row in (row for row in rows if row.stands_in_for in live_rows):
            rows_by_key = provisional_rows[row.stands_in_for]
            rows_by_key[row.key] = merge_rows(rows_by_key[row.key], row) if row.key in rows_by_key else row
        rows = [row for row in rows if row.stands_in_for not in live_rows]
        for alias, rows_by_key in provisional_rows.items():
            if None not in live_rows[alias]:
                rows += subtract_live_turns(list(rows_by_key.values()), filter(None, live_rows[alias]))
        if not self._db.execute("SELECT 1 FROM pruned LIMIT 1").fetchone():
            return rows
        query = "SELECT key FROM pruned WHERE key IN ({})"
        pruned_keys = {key for (key,) in query_in_batches(self._db, query, [row.key for row in rows])}
        return [row for row in rows if row.key not in pruned_keys or row.source == "live"]

    def _upsert_turns(self, rows: list[TurnRow], changed_times: set[tuple[str, float | None]]) -> int:
        """Insert or merge `rows` with their costs, and return the number of new turns.

        The old and new `(session_id, started_at)` of each changed row are added to `changed_times`.
        """
        query = f"SELECT {ROW_COLUMNS} FROM turns WHERE key IN ({{}})"
        stored_rows = {
            columns[0]: TurnRow(*columns)
            for columns in query_in_batches(self._db, query, [row.key for row in rows])
        }
        merged_rows = dict(stored_rows)
        for row in rows:
            merged_rows[row.key] = merge_rows(merged_rows[row.key], row) if row.key in merged_rows else row
        new_rows = [row for key, row in merged_rows.items() if key not in stored_rows]
        outdated_rows = [row for key, row in stored_rows.items() if row != merged_rows[key]]
        updated_rows, price_turn = [merged_rows[row.key] for row in outdated_rows], self._pricer.price_turn
        _insert_turns(self._db, [row + price_turn(row) for row in new_rows])
        self._db.executemany(_UPDATE_TURN, [row + price_turn(row) for row in updated_rows])
        changed_times.update(
            map(attrgetter("session_id", "started_at"), (*new_rows, *outdated_rows, *updated_rows))
        )
        return len(new_rows)

    def _upsert_prompt(
        self, prompt_hash: str, prompt: Prompt, store_text: bool, credentials: Sequence[bytes]
    ) -> None:
        """Store the metadata of `prompt` once and, if `store_text` is set, its redacted text."""
        stored_row = self._db.execute(
            "SELECT system IS NOT NULL FROM prompts WHERE hash = ?", (prompt_hash,)
        ).fetchone()
        if stored_row is None or (store_text and not stored_row[0]):
            system_bytes = prompt.system.encode(errors="replace")
            tools_json = json.dumps([attrs.astuple(tool) for tool in prompt.tools])
            compressed_text = zstd.compress(redact_bytes(system_bytes, credentials)) if store_text else None
            row = (
                prompt_hash,
                compute_short_hash(prompt.system),
                len(system_bytes),
                tools_json,
                compressed_text,
            )
            self._db.execute("INSERT OR REPLACE INTO prompts VALUES (?, ?, ?, ?, ?)", row)


def _insert_turns(db: sqlite3.Connection, rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert `rows` into `turns`, omitting all-null columns because binding a null is slow."""
    if rows:
        used_indexes = [
            index
            for index, column in enumerate(zip(*rows, strict=True))
            if column[0] is not None or column.count(None) < len(rows)
        ]
        select_columns = itemgetter(*used_indexes)
        column_names, placeholders = ", ".join(select_columns(_FIELDS)), ", ".join("?" * len(used_indexes))
        query = f"INSERT INTO turns ({column_names}) VALUES ({placeholders})"
        db.executemany(query, map(select_columns, rows))
