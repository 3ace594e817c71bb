"""Incremental import of the agents' transcripts.

A file's cursor is committed in the same transaction as the rows read up to it, so an interrupted import
neither loses nor duplicates a turn.
"""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

from ... import transcripts
from ...frozen_value import FrozenValue
from ...text import pluralize
from .._settings import Settings
from .._storage._database import Database, query_in_batches
lazy from .._storage._turn_rows import WriteBatch
lazy from ._workers import ImportJob, ParsedBatch, parse_transcripts
lazy from ._writer import BatchWriter

# This bounds how long an import transaction can delay the recording of a live turn.
_ROWS_PER_TRANSACTION: Final = 16_000
_UPSERT_CURSOR: Final = """
    INSERT INTO sources VALUES (?, NULL, 0, ?, ?, ?, NULL, ?) ON CONFLICT (path) DO UPDATE SET stamp = NULL,
    cursor = excluded.cursor, damaged_lines = excluded.damaged_lines,
    unknown_records = excluded.unknown_records, session_id = IFNULL(excluded.session_id, session_id)
"""
_UPSERT_END_OF_FILE: Final = """
    INSERT INTO sources VALUES (?, ?, ?, NULL, 0, '{}', ?, NULL) ON CONFLICT (path) DO UPDATE SET
    stamp = excluded.stamp, size_bytes = excluded.size_bytes, error = excluded.error
"""

ProgressCallback = Callable[[int, int], None]
"""A callback that receives the number of bytes read so far and the total number of bytes to read."""


class Imported(FrozenValue):
    """The result of one import.

    Attributes:
        files: The number of transcript files that were new or had changed.
        new_turns: The number of turns added.
        problems: A description of the read error or the skipped lines in each of those files, by path.
    """

    files: int
    new_turns: int
    problems: Mapping[str, str]


def import_changed_transcripts(
    database: Database,
    settings: Settings,
    environ: Mapping[str, str],
    home_directory: Path,
    progress: ProgressCallback | None,
) -> Imported:
    """Import every transcript whose file signature differs from the stored one."""
    with database.hold_lock("import"):
        with database.open_transaction() as db:
            signatures = dict(db.execute("SELECT path, stamp FROM sources"))
        transcript_files = transcripts.discover_transcripts(
            environ, home_directory, map(os.fsdecode, signatures)
        )
        changed_files = [
            transcript
            for transcript in transcript_files
            if signatures.get(os.fsencode(transcript.path)) != transcript.file_signature
        ]
        return _import_files(database, settings, changed_files, progress)


def import_session(
    database: Database, settings: Settings, environ: Mapping[str, str], home_directory: Path, session_id: str
) -> Imported:
    """Import the changed transcripts of the session `session_id` only."""
    transcript_files = transcripts.discover_transcripts(environ, home_directory, session_id=session_id)

    def find_changed_files() -> list[transcripts.TranscriptFile]:
        paths = [os.fsencode(transcript.path) for transcript in transcript_files]
        with database.open_transaction() as db:
            signatures = dict(
                query_in_batches(db, "SELECT path, stamp FROM sources WHERE path IN ({})", paths)
            )
        return [
            transcript
            for transcript, path in zip(transcript_files, paths, strict=True)
            if signatures.get(path) != transcript.file_signature
        ]

    # Check before taking the lock, so that an unchanged session does not wait for another process's import.
    if not find_changed_files():
        return Imported(0, 0, {})
    with database.hold_lock("import"):
        return _import_files(database, settings, find_changed_files(), None)


def _import_files(
    database: Database,
    settings: Settings,
    changed_files: list[transcripts.TranscriptFile],
    progress: ProgressCallback | None,
) -> Imported:
    if not changed_files:
        return Imported(0, 0, {})
    with database.use_large_page_cache():
        new_turn_count = _run_jobs(database, settings, _create_jobs(database, changed_files), progress)
    paths = {transcript.path for transcript in changed_files}
    return Imported(
        len(changed_files),
        new_turn_count,
        {path: message for path, message in read_import_errors(database).items() if path in paths},
    )


def _create_jobs(database: Database, transcript_files: list[transcripts.TranscriptFile]) -> list[ImportJob]:
    """Pair each of `transcript_files` with its stored cursor and its number of unread bytes."""
    jobs = []
    with database.open_transaction() as db:
        for transcript in transcript_files:
            query = "SELECT cursor, size_bytes FROM sources WHERE path = ?"
            row = db.execute(query, (os.fsencode(transcript.path),)).fetchone()
            cursor, imported_bytes = row or (None, 0)
            if imported_bytes > transcript.size_bytes:
                # The file has shrunk, so all of it counts as unread.
                imported_bytes = 0
            jobs.append(ImportJob(transcript, cursor, transcript.size_bytes - imported_bytes))
    return jobs


def _run_jobs(
    database: Database, settings: Settings, jobs: list[ImportJob], progress: ProgressCallback | None
) -> int:
    """Parse and store `jobs` in bounded transactions, and return the number of new turns."""
    batches: list[WriteBatch] = []
    source_updates: list[tuple[str, tuple[Any, ...]]] = []

    def flush_batches() -> int:
        with database.open_transaction(write=True) as db:
            inserted_count = BatchWriter(db, settings).write(batches)
            for statement, parameters in source_updates:
                db.execute(statement, parameters)
        batches.clear()
        source_updates.clear()
        return inserted_count

    new_turn_count = pending_row_count = completed_bytes = 0
    total_bytes = sum(job.unread_bytes for job in jobs)
    for job, message in parse_transcripts(jobs):
        path = os.fsencode(job.transcript.path)
        if isinstance(message, ParsedBatch):
            batches.append(message.write_batch)
            cursor_state = (message.cursor, message.damaged_lines, json.dumps(message.unknown_records))
            session_ids = (
                row.session_id for row in reversed(message.write_batch.rows) if row.source != "copy"
            )
            session_id = None if job.transcript.agent == "ccxray" else next(session_ids, None)
            source_updates.append((_UPSERT_CURSOR, (path, *cursor_state, session_id)))
            pending_row_count += len(message.write_batch.rows) + len(message.write_batch.results) + 1
        else:
            # A null signature makes the next import retry a file that could not be read.
            signature = None if message.error else job.transcript.file_signature
            source_updates.append(
                (_UPSERT_END_OF_FILE, (path, signature, job.transcript.size_bytes, message.error))
            )
            completed_bytes += job.unread_bytes
            if progress is not None:
                progress(completed_bytes, total_bytes)
        if pending_row_count >= _ROWS_PER_TRANSACTION:
            new_turn_count, pending_row_count = new_turn_count + flush_batches(), 0
    return new_turn_count + flush_batches()


def read_import_errors(database: Database) -> dict[str, str]:
    """Return the read error or skipped line count of each transcript that still exists, by path."""
    with database.open_transaction() as db:
        rows = db.execute(
            "SELECT path, error, damaged_lines FROM sources WHERE error NOT NULL OR damaged_lines"
        )
        return {
            os.fsdecode(path): error or f"{pluralize(damaged_line_count, 'damaged line')} skipped"
            for path, error, damaged_line_count in rows
            if os.path.lexists(path)
        }
