"""Incremental parser for server-sent events (SSE).

Parsing operates on bytes, and only CR, LF and CRLF end a line. Splitting decoded text would also split at
U+2028, which JSON may contain unescaped. A frame is the raw bytes of one event.
"""

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

import attrs
import msgspec

from ._bodies import MAX_BODY_BYTES, TooLarge, parse_json_object

MAX_EVENT_BYTES: Final = MAX_BODY_BYTES
"""The maximum size of one server-sent event, in bytes."""

# Every blank line contains one of these pairs, whichever line endings are mixed.
_BLANK_LINE_PAIRS: Final = (b"\n\n", b"\n\r", b"\r\r")
_BLANK_LINE_PATTERN: Final = re.compile(rb"\n\n|[\n\r]\r\n?")


@attrs.frozen
class SSEEvent:
    """One server-sent event.

    Attributes:
        name: The `event` field, or `None` if the event has none.
        data: The `data` lines, joined with LF.
    """

    name: str | None
    data: bytes


class EventFramer:
    """Splits a byte stream after its last complete event, and buffers the remainder."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Append `chunk`, and return the bytes of all events that are now complete.

        Raises:
            TooLarge: The buffered, incomplete event exceeds `MAX_EVENT_BYTES`.
        """
        if not self.buffer and chunk.endswith(b"\n\n"):
            return chunk
        search_start = max(0, len(self.buffer) - 1)
        self.buffer += chunk
        end = _find_last_event_end(self.buffer, search_start, len(self.buffer))
        if len(self.buffer) - end > MAX_EVENT_BYTES:
            raise TooLarge("a server-sent event", MAX_EVENT_BYTES)
        events = bytes(self.buffer[:end])
        del self.buffer[:end]
        return events


class SSEParser:
    """An incremental parser for server-sent events. Chunks may be split at any byte."""

    def __init__(self) -> None:
        self._framer = EventFramer()

    def feed(self, chunk: bytes) -> list[SSEEvent]:
        """Parse the next chunk of the stream.

        Args:
            chunk: The next bytes of the stream.

        Returns:
            The events that `chunk` completes, in order. Events with no `data` field are omitted.

        Raises:
            TooLarge: An incomplete event exceeds `MAX_EVENT_BYTES`.
        """
        frames = _BLANK_LINE_PATTERN.split(self._framer.feed(chunk))
        return [event for frame in frames if (event := parse_frame(frame))]


def iter_matching_frames(events: bytes, pattern: re.Pattern[bytes]) -> Iterator[bytes]:
    """Yield each frame of `events` that contains `pattern`, without splitting the other frames."""
    end = 0
    while match := pattern.search(events, end):
        start = max(end, _find_last_event_end(events, end, match.start()))
        blank_line = _BLANK_LINE_PATTERN.search(events, match.end())
        end = blank_line.end() if blank_line else len(events)
        yield events[start:end]


def iter_matching_events(events: bytes, pattern: re.Pattern[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the JSON data of each event in `events` that contains `pattern`, or `{}` if invalid."""
    for frame in iter_matching_frames(events, pattern):
        if event := parse_frame(frame):
            yield parse_json_object(event.data)


def iter_events_of_type(events: bytes, event_type: str) -> Iterator[dict[str, Any]]:
    """Iterate over the JSON data of the events in `events` whose `type` is `event_type`."""
    pattern = re.compile(re.escape(f'"{event_type}"').encode())
    return (event for event in iter_matching_events(events, pattern) if event.get("type") == event_type)


def parse_frame(frame: bytes) -> SSEEvent | None:
    """Parse the bytes of one event, or return `None` if `frame` has no `data` field."""
    name, data_lines = None, []
    for line in frame.removeprefix(codecs.BOM_UTF8).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data_lines.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ").decode(errors="replace")
    return SSEEvent(name, b"\n".join(data_lines)) if data_lines else None


def encode_event(event: Mapping[str, object]) -> bytes:
    """Encode a JSON object as a server-sent event.

    Args:
        event: The event's data. Its `type` is also used as the event name.

    Returns:
        The event's bytes, including the terminating blank line.
    """
    return b"event: %b\ndata: %b\n\n" % (str(event["type"]).encode(), msgspec.json.encode(event))


def _find_last_event_end(data: bytes | bytearray, start: int, stop: int) -> int:
    """Return the offset after the last blank line in `data[start:stop]`, or 0 if there is none."""
    end = 0
    for pair in _BLANK_LINE_PAIRS:
        if (index := data.rfind(pair, max(start, end - 1), stop)) >= 0:
            end = index + 2
    return end + 1 if end and data[end - 1 : end + 1] == b"\r\n" else end
