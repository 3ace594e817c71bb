"""Fill the text index from stored bodies and from transcripts.

Indexing is a separate pass, so that it does not slow down recording or importing.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

from ... import transcripts
from .._settings import Settings
from .._storage import _text_index
from .._storage._database import Database, query_in_batches
from ._importer import ProgressCallback
lazy from ...transcripts import Batch, TextSegment
lazy from ...wire import parse_json_object
lazy from .._storage._bodies import load_bodies
lazy from .._storage._turn_rows import build_write_batch
lazy from ._writer import BatchWriter

# These bound how long an indexing transaction can delay the recording of a live turn.
_TURNS_PER_TRANSACTION: Final = 50
_SEGMENTS_PER_TRANSACTION: Final = 3_000
# The last column is whether a turn may be indexed from its transcript. A turn that has stored bodies is
# indexed from them instead, because the request's own API key was redacted there too.
_TURN_PRIVACY_QUERY: Final = """
    SELECT key, started_at, cwd, project,
           NOT is_private AND key NOT IN (SELECT key FROM textless) AND key NOT IN (SELECT key FROM bodies)
    FROM turns JOIN sessions USING (session_id) WHERE key IN ({})
"""
_IndexedSourceRow = tuple[bytes, str | None, bytes | None]


def index_bodies(database: Database) -> None:
    """Index and dequeue the live turns in the `unindexed` table, replacing their earlier segments."""
    while True:
        with database.open_transaction() as db:
            keys = [
                key for (key,) in db.execute("SELECT key FROM unindexed LIMIT ?", (_TURNS_PER_TRANSACTION,))
            ]
        if not keys:
            return
        segments = {key: _extract_live_segments(database, key) for key in keys}
        with database.open_transaction(write=True) as db:
            # A turn may have been pruned since it was read.
            query = "SELECT key, started_at FROM unindexed JOIN turns USING (key) WHERE key IN ({})"
            start_times = dict(query_in_batches(db, query, keys))
            _text_index.delete_segments(db, ",".join("?" * len(start_times)), list(start_times))
            _text_index.store_segments(
                db, ((key, segment) for key in start_times for segment in segments[key]), start_times
            )
            db.executemany("DELETE FROM unindexed WHERE key = ?", zip(keys))


def _extract_live_segments(database: Database, key: str) -> list[TextSegment]:
    """Return the searchable segments in the stored bodies of the turn `key`. A side call has none."""
    with database.open_transaction() as db:
        # A side call, such as a title or summary request, only repeats the conversation.
        is_side_call = db.execute("SELECT 1 FROM turns WHERE key = ? AND role = 'side'", (key,)).fetchone()
        bodies = None if is_side_call else load_bodies(db, key)
    if bodies is None:
        return []
    segments = transcripts.extract_request_segments(
        parse_json_object(bodies.request)
    ) + transcripts.extract_response_segments(bodies.response)
    # Clear `call_id`, so that a tool result from a transcript is never attached to a live segment.
    return [
        TextSegment(segment.kind, segment.text, segment.name, None)
        for segment in segments
        if segment.kind in _text_index.SEARCHABLE_KINDS
    ]


def index_transcripts(
    database: Database,
    settings: Settings,
    environ: Mapping[str, str],
    home_directory: Path,
    progress: ProgressCallback | None,
) -> None:
    """Index the new text in each transcript that has changed since it was last indexed."""
    with database.open_transaction() as db:
        signatures = dict(db.execute("SELECT path, stamp FROM indexed_sources"))
    changed_files = [
        transcript
        for transcript in transcripts.discover_transcripts(environ, home_directory)
        if transcript.agent != "ccxray"
        and signatures.get(os.fsencode(transcript.path)) != transcript.file_signature
    ]
    batches: list[Batch] = []
    source_rows: list[_IndexedSourceRow] = []
    completed_bytes, total_bytes, pending_segment_count = (
        0,
        sum(transcript.size_bytes for transcript in changed_files),
        0,
    )

    def flush_batches() -> None:
        with database.open_transaction(write=True) as db:
            _store_batches(db, settings, batches)
            db.executemany("INSERT OR REPLACE INTO indexed_sources VALUES (?, ?, ?)", source_rows)
        batches.clear()
        source_rows.clear()

    for transcript in changed_files:
        path = os.fsencode(transcript.path)
        with database.open_transaction() as db:
            (cursor,) = db.execute(
                "SELECT cursor FROM indexed_sources WHERE path = ?", (path,)
            ).fetchone() or (None,)
        reader = transcripts.read_batches(transcript, cursor, include_text=True)
        while batch := _try_read_batch(reader):
            batches.append(batch)
            # A cursor stores no text, so do not advance it while the parser has buffered text for a turn that
            # it has not reached. That text is read again on the next pass.
            cursor = cursor if batch.has_pending_text else batch.cursor
            source_rows.append((path, None, cursor))
            pending_segment_count += len(batch.text_segments) + 1
            if pending_segment_count >= _SEGMENTS_PER_TRANSACTION:
                flush_batches()
                pending_segment_count = 0
        source_rows.append((path, transcript.file_signature, cursor))
        completed_bytes += transcript.size_bytes
        if progress is not None:
            progress(completed_bytes, total_bytes)
    if source_rows:
        flush_batches()


def _try_read_batch(reader: Iterator[Batch]) -> Batch | None:
    """Return the next batch from `reader`, or None at the end of the file or after an error."""
    # Ignore any parser failure, so that the other files are still indexed. The import reports the error.
    with suppress(Exception):
        return next(reader, None)
    return None


def _store_batches(db: sqlite3.Connection, settings: Settings, batches: list[Batch]) -> None:
    """Store the text segments in `batches` that `settings` allows, importing any missing turns first."""
    segments = [pair for batch in batches for pair in batch.text_segments]
    keys = list({key for key, _ in segments})
    stored_turns = {row[0]: row[1:] for row in query_in_batches(db, _TURN_PRIVACY_QUERY, keys)}
    # A transcript may have grown since it was imported.
    if unimported_batches := [
        batch for batch in batches if any(key not in stored_turns for key, _ in batch.text_segments)
    ]:
        BatchWriter(db, settings).write(
            [build_write_batch(batch.observation, is_live=False) for batch in unimported_batches]
        )
        stored_turns = {row[0]: row[1:] for row in query_in_batches(db, _TURN_PRIVACY_QUERY, keys)}
    start_times = {
        key: started_at
        for key, (started_at, cwd, project, is_indexable) in stored_turns.items()
        if is_indexable and settings.allows_text(cwd) and settings.allows_text(project)
    }
    # A result needs no privacy check: it is stored in its call's row, which exists only if text is allowed.
    _text_index.store_segments(
        db, (pair for pair in segments if pair[0] in start_times or pair[1].kind == "result"), start_times
    )
