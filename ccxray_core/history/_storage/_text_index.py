"""Text segments (the `passages` table) and their FTS5 index (the `words` table).

The high-order part of a segment's id is its turn's timestamp, so the index returns the newest match first
without sorting. The index is contentless: deleting a row requires the exact text that was indexed, so the
output of `_build_index_text` may change only with a migration.
"""

import re
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from ...redact import redact_text
lazy from ...transcripts import TextSegment

SEARCHABLE_KINDS: Final = ("prompt", "text", "tool_call")
MAX_SEGMENT_CHARS: Final = 20_000
MAX_RESULT_CHARS: Final = 1_000

# The latest time, in Unix seconds, whose segment ids fit in a signed 64-bit integer.
MAX_TIMESTAMP: Final = 2**33
_IDS_PER_MILLISECOND: Final = 2**20
# Text is redacted this far past the truncation point, which exceeds the longest secret that truncation could
# split.
_REDACTION_MARGIN_CHARS: Final = 4_096
_JSON_ESCAPE: Final = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt\\])")
# Thai, Lao, Japanese and Chinese are written without spaces. Each of their characters is indexed as one
# token, and a query is matched as a phrase.
UNSPACED_SCRIPT_RANGES: Final = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"


def get_first_segment_id(timestamp: float) -> int:
    """Return the lowest segment id for a turn that started at `timestamp`, in Unix seconds."""
    return int(min(max(timestamp, 0), MAX_TIMESTAMP) * 1_000) * _IDS_PER_MILLISECOND


def unescape_arguments(kind: str, text: str) -> str:
    """Decode the JSON escapes in `text` if `kind` is `tool_call`, and return any other text unchanged.

    An undecoded escape would be tokenized as part of the next word. Escaped backslashes and unprintable
    characters become spaces.
    """

    def decode_escape(escape: re.Match[str]) -> str:
        char = chr(int(escape[1], 16)) if escape[1] else " "
        return char if char.isprintable() else " "

    return _JSON_ESCAPE.sub(decode_escape, text) if kind == "tool_call" else text


def split_unspaced_scripts(text: str) -> str:
    """Put spaces around each character of `text` that is in `UNSPACED_SCRIPT_RANGES`."""
    return text if text.isascii() else re.sub(f"[{UNSPACED_SCRIPT_RANGES}]", r" \g<0> ", text)


def store_segments(
    db: sqlite3.Connection,
    segments: Iterable[tuple[str, TextSegment]],
    start_times: Mapping[str, float | None],
) -> None:
    """Redact, truncate, store and index `segments`. A segment that is already stored is ignored.

    A segment of kind `result` is stored in the row of its tool call, or discarded if there is no such row.
    Only `SEARCHABLE_KINDS` are indexed.

    Args:
        db: The open write transaction.
        segments: Pairs of a turn's key and one of its text segments.
        start_times: Each turn's `started_at`, by key.
    """
    index_rows, next_ids = [], dict[int, int]()
    for key, segment in segments:
        kind, full_text, name, call_id = segment.kind, segment.text, segment.name, segment.call_id
        max_chars = MAX_RESULT_CHARS if kind == "result" else MAX_SEGMENT_CHARS
        redacted = redact_text(full_text[: max_chars + _REDACTION_MARGIN_CHARS])
        text, is_clipped = (
            redacted[:max_chars],
            len(redacted) > max_chars or len(full_text) > max_chars + _REDACTION_MARGIN_CHARS,
        )
        if kind == "result":
            query = "UPDATE passages SET result = ?, is_clipped = is_clipped OR ? WHERE call_id = ?"
            db.execute(query, (text, is_clipped, call_id))
            continue
        first_id = get_first_segment_id(start_times[key] or 0)
        if first_id not in next_ids:
            query = "SELECT IFNULL(MAX(id) + 1, ?1) FROM passages WHERE id >= ?1 AND id < ?2"
            (next_ids[first_id],) = db.execute(query, (first_id, first_id + _IDS_PER_MILLISECOND)).fetchone()
        checksum = zlib.crc32(f"{kind} {call_id} {text}".encode())
        row = next_ids[first_id], key, checksum, kind, name, call_id, text, is_clipped
        if db.execute("INSERT OR IGNORE INTO passages VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)", row).rowcount:
            next_ids[first_id] += 1
            if kind in SEARCHABLE_KINDS:
                index_rows.append((row[0], _build_index_text(kind, name, text)))
    db.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", sorted(index_rows))


def delete_segments(db: sqlite3.Connection, keys_query: str, parameters: Sequence[object] = ()) -> int:
    """Delete the segments of the turns whose keys `keys_query` selects, and return their count.

    Their tokens remain in the database file until the index is optimized.
    """
    from_clause = f"FROM passages WHERE key IN ({keys_query})"
    rows = db.execute(f"SELECT id, kind, name, text {from_clause} ORDER BY id", parameters)
    index_rows = (
        (segment_id, _build_index_text(kind, name, text))
        for segment_id, kind, name, text in rows
        if kind in SEARCHABLE_KINDS
    )
    db.executemany("INSERT INTO words (words, rowid, text) VALUES ('delete', ?, ?)", index_rows)
    return db.execute(f"DELETE {from_clause}", parameters).rowcount


def erase_segments(db: sqlite3.Connection, keys_query: str, parameters: Sequence[object] = ()) -> None:
    """Call `delete_segments`, then rewrite the index so that no deleted token remains in it."""
    if delete_segments(db, keys_query, parameters):
        db.execute("INSERT INTO words (words) VALUES ('optimize')")


def _build_index_text(kind: str, name: str | None, text: str) -> str:
    """Return the text that the index tokenizes for a segment: the tool's name, if any, and `text`."""
    return split_unspaced_scripts(f"{name or ''} {unescape_arguments(kind, text)}")
