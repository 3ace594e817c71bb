"""Statistics about the history's contents, its size and its imports."""

import json
from collections import Counter
from collections.abc import Mapping

import attrs

from ._ingest._importer import read_import_errors
from ._storage._database import Database


@attrs.frozen
class Health:
    """Statistics about the history and its imports.

    Attributes:
        turns: The number of stored turns.
        sessions: The number of sessions that have a turn.
        files: The number of transcript files that have been read.
        size_bytes: The size of the database, including its write-ahead log.
        problems: A description of the read error or the skipped lines in each transcript that still exists,
            by path.
        unknown_records: The number of ignored transcript records of each unrecognized type.
        unknown_events: The number of unrecognized stream events in live turns. They were forwarded unchanged.
    """

    turns: int
    sessions: int
    files: int
    size_bytes: int
    problems: Mapping[str, str]
    unknown_records: Mapping[str, int]
    unknown_events: int


def read_history_stats(database: Database) -> Health:
    """Count the rows and skipped input of `database`, and measure its size on disk."""
    with database.open_transaction() as db:
        turn_count, session_count = db.execute(
            "SELECT SUM(turns), COUNT(DISTINCT NULLIF(session_id, '')) FROM sums"
        ).fetchone()
        (file_count,) = db.execute("SELECT COUNT(*) FROM sources").fetchone()
        (unknown_event_count,) = db.execute(
            "SELECT SUM(unknown_events) FROM turns WHERE source = 'live'"
        ).fetchone()
        unknown_records: Counter[str] = Counter()
        for (counts,) in db.execute("SELECT unknown_records FROM sources WHERE unknown_records != '{}'"):
            unknown_records.update(json.loads(counts))
        size_bytes = sum(path.stat().st_size for path in database.directory.glob("history.sqlite3*"))
    return Health(
        turn_count or 0,
        session_count,
        file_count,
        size_bytes,
        read_import_errors(database),
        dict(unknown_records),
        unknown_event_count or 0,
    )
