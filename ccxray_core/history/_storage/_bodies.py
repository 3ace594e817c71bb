"""Content-addressed storage of request and response bodies.

An agent resends its whole conversation on every turn. Each request is therefore split into chunks, each chunk
is stored once in the `pieces` table, and the request is stored as a delta-encoded list of chunk ids.
Concatenating the chunks reproduces the redacted request. The `envelope` column holds the headers, the
response timeline and any saved tool results.
"""

import hashlib
import json
import re
import sqlite3
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from compression import zstd
from itertools import accumulate, pairwise
from typing import Any, Final

import attrs

from ...observation import Bodies
from ...redact import extract_credentials, redact_bytes, redact_headers, redact_stream
from ._database import query_in_batches

# A quote inside a JSON string is escaped, so this pattern matches only between two objects.
_ITEM_BOUNDARY: Final = re.compile(rb'\}, ?\{"')
_BOUNDARY_LOOKAHEAD_BYTES: Final = len(b', {"')
# A chunk ends only after an item of at least this size. That condition depends on the item alone, so editing
# one item changes no later boundary.
_MIN_ITEM_BYTES: Final = 400
_CHUNK_HASH_BYTES: Final = 16
_MAX_CACHED_BODIES: Final = 8
_MAX_CACHED_BYTES: Final = 6 * 1024 * 1024


@attrs.frozen
class ChunkedBody:
    """A request body with the end offset and the truncated SHA-256 of each of its chunks."""

    request: bytes
    end_offsets: list[int]
    hashes: list[bytes]

    def get_chunk(self, index: int) -> bytes:
        return self.request[self.end_offsets[index - 1] if index else 0 : self.end_offsets[index]]

    def count_shared_chunks(self, request: bytes) -> int:
        """Return the number of leading chunks that `request` has in common with this body.

        The last chunk is never counted, because it does not end at an item boundary.
        """
        body_view = memoryview(self.request)
        return bisect_left(
            self.end_offsets,
            True,
            hi=len(self.end_offsets) - 1,
            key=lambda end: not request.startswith(body_view[: end + _BOUNDARY_LOOKAHEAD_BYTES]),
        )


_EMPTY_BODY: Final = ChunkedBody(b"", [0], [])
_cached_bodies: Final[list[ChunkedBody]] = []
_cache_lock: Final = threading.Lock()


def split_request(request: bytes) -> ChunkedBody:
    """Split `request` into chunks, reusing the longest matching prefix among the cached bodies.

    The result is added to the process-wide cache. It replaces the matching body if they share most of that
    body's chunks.
    """
    with _cache_lock:
        matches = ((cached.count_shared_chunks(request), cached) for cached in (_EMPTY_BODY, *_cached_bodies))
        shared_count, best_match = max(matches, key=lambda match: match[0])
        chunked_body = _split_remainder(
            ChunkedBody(request, best_match.end_offsets[:shared_count], best_match.hashes[:shared_count])
        )
        if shared_count > len(best_match.end_offsets) // 2:
            _cached_bodies.remove(best_match)
        _cached_bodies.append(chunked_body)
        while (
            len(_cached_bodies) > _MAX_CACHED_BODIES
            or sum(len(body.request) for body in _cached_bodies) > _MAX_CACHED_BYTES
        ):
            del _cached_bodies[0]
    return chunked_body


def _split_remainder(chunked_body: ChunkedBody) -> ChunkedBody:
    """Extend `chunked_body` in place with the chunks after its last end offset, and return it."""
    request, end_offsets, hashes = chunked_body.request, chunked_body.end_offsets, chunked_body.hashes
    item_start = end_offsets[-1] if end_offsets else 0
    for boundary in _ITEM_BOUNDARY.finditer(request, item_start):
        end = boundary.start() + 1
        if end - item_start >= _MIN_ITEM_BYTES:
            end_offsets.append(end)
        item_start = end
    end_offsets.append(len(request))
    hashes += [
        hashlib.sha256(chunked_body.get_chunk(index)).digest()[:_CHUNK_HASH_BYTES]
        for index in range(len(hashes), len(end_offsets))
    ]
    return chunked_body


def store_bodies(
    db: sqlite3.Connection, key: str, bodies: Bodies, extra_credentials: Sequence[bytes]
) -> None:
    """Redact and store the `bodies` of the turn `key`, and queue the turn for text indexing."""
    credentials = [*extra_credentials, *extract_credentials(bodies.request_headers)]
    envelope = {
        "request_headers": redact_headers(bodies.request_headers),
        "response_headers": redact_headers(bodies.response_headers),
        "timeline": [(round(seconds, 3), size) for seconds, size in bodies.timeline],
    }
    response = zstd.compress(redact_stream(bodies.response, credentials))
    request = _store_request(db, bodies.request, credentials)
    original = bodies.original_request and _store_request(db, bodies.original_request, credentials)
    row = key, request, response, _compress_json(envelope), original
    db.execute("INSERT OR REPLACE INTO bodies VALUES (?, ?, ?, ?, ?)", row)
    db.execute("INSERT OR IGNORE INTO unindexed VALUES (?)", (key,))


def load_bodies(db: sqlite3.Connection, key: str) -> Bodies | None:
    """Return the bodies of the turn `key`, or None if they are not stored."""
    query = "SELECT request, response, envelope, original FROM bodies WHERE key = ?"
    row = db.execute(query, (key,)).fetchone()
    if row is None:
        return None
    envelope = _decompress_json(row[2])
    envelope.pop("results", None)
    envelope["timeline"] = tuple(map(tuple, envelope["timeline"]))
    return Bodies(
        request=_load_request(db, row[0]),
        response=zstd.decompress(row[1]),
        original_request=row[3] and _load_request(db, row[3]),
        **envelope,
    )


def save_tool_results(db: sqlite3.Connection, key: str, results: Mapping[str, str]) -> None:
    """Replace the saved tool results of the turn `key`, so that `results` outlive later requests."""
    envelope = _load_envelope(db, key) | {"results": results}
    db.execute("UPDATE bodies SET envelope = ? WHERE key = ?", (_compress_json(envelope), key))


def load_saved_tool_results(db: sqlite3.Connection, key: str) -> dict[str, str]:
    """Return the tool results that `save_tool_results` stored for the turn `key`, by call id."""
    return dict(_load_envelope(db, key).get("results", {}))


def _load_envelope(db: sqlite3.Connection, key: str) -> Any:
    return _decompress_json(db.execute("SELECT envelope FROM bodies WHERE key = ?", (key,)).fetchone()[0])


def delete_unused_chunks(db: sqlite3.Connection) -> None:
    """Delete the chunks that no stored request references."""
    used_ids: set[int] = set()
    for id_lists in db.execute("SELECT request, original FROM bodies"):
        for packed_ids in filter(None, id_lists):
            used_ids.update(accumulate(_decompress_json(packed_ids)))
    unused_rows = [row for row in db.execute("SELECT id FROM pieces") if row[0] not in used_ids]
    db.executemany("DELETE FROM pieces WHERE id = ?", unused_rows)


def _store_request(db: sqlite3.Connection, request: bytes, credentials: Sequence[bytes]) -> bytes:
    """Store the new chunks of `request`, redacted, and return the packed ids of all its chunks."""
    chunked_body = split_request(request)
    hashes = chunked_body.hashes
    ids = dict(query_in_batches(db, "SELECT hash, id FROM pieces WHERE hash IN ({})", hashes))
    for index, chunk_hash in enumerate(hashes):
        if chunk_hash not in ids:
            data = zstd.compress(redact_bytes(chunked_body.get_chunk(index), credentials))
            ids[chunk_hash] = db.execute(
                "INSERT INTO pieces (hash, data) VALUES (?, ?)", (chunk_hash, data)
            ).lastrowid
    # Consecutive chunk ids mostly differ by 1, so the deltas compress very well.
    return _compress_json(
        [
            chunk_id - previous_id
            for previous_id, chunk_id in pairwise([0, *(ids[chunk_hash] for chunk_hash in hashes)])
        ]
    )


def _load_request(db: sqlite3.Connection, packed_ids: bytes) -> bytes:
    ids = list(accumulate(_decompress_json(packed_ids)))
    chunks = dict(query_in_batches(db, "SELECT id, data FROM pieces WHERE id IN ({})", ids))
    return b"".join(zstd.decompress(chunks[chunk_id]) for chunk_id in ids)


def _compress_json(value: object) -> bytes:
    return zstd.compress(json.dumps(value, separators=(",", ":")).encode())


def _decompress_json(data: bytes) -> Any:
    return json.loads(zstd.decompress(data))
