"""A bounded buffer of one response's chunks and their arrival times, for the recorder."""

from collections.abc import Mapping
from typing import Final

from ..clock import Clock
from ..wire import MAX_CAPTURE_BYTES, Api, Capture

_RETAINED_EDGE_CHUNK_COUNT: Final = 64
# The memory that Python uses to store one chunk, in addition to its content.
_CHUNK_OVERHEAD_BYTES: Final = 128


class CaptureBuffer:
    """Collects a response's status, headers and chunks, with times relative to its construction."""

    def __init__(self, clock: Clock) -> None:
        self.status: int | None = None
        self.response_headers: Mapping[str, str] = {}
        self._clock = clock
        self._started_at, self._started_uptime = clock.now(), clock.uptime()
        self._chunks: list[tuple[float, bytes]] = []
        self._size_bytes, self._is_complete = 0, True

    def add_chunk(self, chunk: bytes) -> None:
        """Append `chunk`. Above `MAX_CAPTURE_BYTES`, retain only the first and last chunks."""
        self._chunks.append((self._clock.uptime() - self._started_uptime, chunk))
        self._size_bytes += len(chunk) + _CHUNK_OVERHEAD_BYTES
        if self._size_bytes > MAX_CAPTURE_BYTES and len(self._chunks) > 2 * _RETAINED_EDGE_CHUNK_COUNT:
            # Drop the middle: the response id is at the start and the usage is at the end. The blank
            # line terminates an event that the cut truncates.
            self._chunks[_RETAINED_EDGE_CHUNK_COUNT:-_RETAINED_EDGE_CHUNK_COUNT] = [
                (self._chunks[_RETAINED_EDGE_CHUNK_COUNT][0], b"\n\n")
            ]
            self._size_bytes = sum(len(retained_chunk) for _, retained_chunk in self._chunks)
            self._is_complete = False

    def build_capture(
        self, api: Api | None, request_headers: Mapping[str, str], request_body: bytes
    ) -> Capture:
        """Combine the buffered response with its request into a `Capture` that ends now."""
        return Capture(
            api=api,
            request_headers=request_headers,
            request=request_body,
            status=self.status,
            response_headers=self.response_headers,
            chunks=self._chunks,
            is_whole=self._is_complete,
            started_at=self._started_at,
            duration_seconds=self._clock.uptime() - self._started_uptime,
        )
