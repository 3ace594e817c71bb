"""A captured HTTP or WebSocket exchange, and the parsing of its response."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Final

import attrs

from ..turn import Turn
from ._apis import Api, create_stream_parser, parse_response_body
from ._bodies import WireError, as_list, as_object, as_text, decode_body, decode_chunks, parse_json_object
from ._chat import iter_chat_texts
from ._events import count_unknown_events, find_first_token_offset
from ._sse import SSEParser, iter_events_of_type

MAX_CAPTURE_BYTES: Final = 64 * 1024 * 1024
_FORMAT_DETECTION_BYTES: Final = 64


@attrs.frozen(kw_only=True)
class Capture:
    """One request and its response, as the relay captured them.

    Bodies are as transmitted, so they may be compressed. Header names are in lower case. The constructor
    takes each attribute as a keyword argument.

    Attributes:
        api: The API that was called, or `None` if the request runs no model.
        request_headers: The request headers.
        request: The request body.
        status: The HTTP status (101 for a WebSocket), or `None` if no response arrived.
        response_headers: The response headers.
        chunks: The response body, as pairs of seconds since the request and the bytes that arrived.
        is_whole: False if the response exceeded `MAX_CAPTURE_BYTES` and its middle was dropped.
        started_at: The start of the request, in Unix seconds.
        duration_seconds: The duration of the exchange, or `None` if unknown.
    """

    api: Api | None
    request_headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    request: bytes = attrs.field(default=b"", repr=False)
    status: int | None = 200
    response_headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    chunks: Sequence[tuple[float, bytes]] = attrs.field(default=(), repr=False)
    is_whole: bool = True
    started_at: float = 0.0
    duration_seconds: float | None = None

    @property
    def size_bytes(self) -> int:
        """The combined size of the captured request and response bodies."""
        return len(self.request) + sum(len(chunk) for _, chunk in self.chunks)

    def decode_request(self) -> bytes | None:
        """Decompress the request body.

        Returns:
            The body, or `None` if it is corrupt, has an unsupported encoding, or decompresses to more than
                `MAX_CAPTURE_BYTES`.
        """
        try:
            return decode_body(self.request, self.request_headers.get("content-encoding"), MAX_CAPTURE_BYTES)
        except WireError:
            return None


class CapturedResponse:
    """The decompressed response of a capture: one JSON object, or a stream of server-sent events.

    Args:
        capture: The exchange whose response is decompressed.

    Attributes:
        body: The decompressed body, which ends early if the data is corrupt or exceeds `MAX_CAPTURE_BYTES`.
        timeline: Pairs of seconds since the request and the number of bytes of `body` received by then.
        is_stream: Whether `body` is an event stream.
    """

    def __init__(self, capture: Capture) -> None:
        self._api = capture.api
        encoding = capture.response_headers.get("content-encoding")
        decoded_chunks = list(
            decode_chunks((chunk for _, chunk in capture.chunks), encoding, MAX_CAPTURE_BYTES)
        )
        self.body = b"".join(decoded_chunks)
        seconds = (seconds for seconds, _ in capture.chunks)
        self.timeline = list(zip(seconds, accumulate(map(len, decoded_chunks)), strict=False))
        # Detect a stream from the body, because ChatGPT's streams have no `Content-Type` header.
        self.is_stream = not self.body[:_FORMAT_DETECTION_BYTES].lstrip().startswith(b"{")

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The body as a JSON object, or an empty dict for a stream or invalid JSON."""
        return {} if self.is_stream else parse_json_object(self.body)

    def iter_events(self, event_type: str) -> Iterator[dict[str, Any]]:
        """Iterate over the stream's events of one type.

        Args:
            event_type: The value of the events' `type` field.

        Returns:
            An iterator over the events' JSON data, which is empty for a non-streaming response.
        """
        return iter_events_of_type(self.body if self.is_stream else b"", event_type)

    def parse_turn(self) -> Turn:
        """Parse the response into a turn.

        Returns:
            The turn. For a stream, it includes `unknown_events` and `first_token_seconds`.
        """
        if not self.is_stream:
            return parse_response_body(self._api, self.body)
        # A stream may end without the blank line after its last event.
        stream = self.body if self.body.endswith(b"\n\n") else self.body + b"\n\n"
        (parser := create_stream_parser(self._api)).feed(stream)
        first_token_seconds = None
        if offset := find_first_token_offset(self.body):
            first_token_seconds = self.timeline[
                bisect_left(self.timeline, offset, key=lambda entry: entry[1])
            ][0]
        return attrs.evolve(
            parser.turn,
            unknown_events=count_unknown_events(self.body),
            first_token_seconds=first_token_seconds,
        )

    def extract_text(self) -> str:
        """Extract the text of the model's reply.

        Returns:
            The concatenated output text, without reasoning or tool calls.
        """
        if self._api == "chat":
            chunks = (parse_json_object(event.data) for event in SSEParser().feed(self.body))
            return "".join(iter_chat_texts(chunks if self.is_stream else [self.fields]))
        if self.is_stream and self._api == "messages":
            deltas = (event.get("delta") for event in self.iter_events("content_block_delta"))
            return "".join(str(delta.get("text", "")) for delta in deltas if isinstance(delta, dict))
        completed_items = [event.get("item") for event in self.iter_events("response.output_item.done")]
        items = [
            item
            for item in (self.fields, *as_list(self.fields.get("output")), *completed_items)
            if isinstance(item, dict)
        ]
        parts = (
            as_object(part)
            for item in items
            if item.get("type") == "message"
            for part in as_list(item.get("content"))
        )
        return "".join(as_text(part.get("text")) or "" for part in parts)
