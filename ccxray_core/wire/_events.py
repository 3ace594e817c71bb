"""Classification of stream events: WebSocket message types, unknown types and the first token."""

import re
from typing import Final

import msgspec

from ._bodies import parse_json_object
from ._sse import iter_matching_frames, parse_frame

_RESPONSES_EVENT_TYPES: Final = (
    r"response\.(?:created|queued|in_progress|completed|incomplete|failed|metadata|compaction\.compacting"
    r"|(?:output_item|content_part|reasoning_summary_part)\.(?:added|done)|output_text\.annotation\.added"
    r"|(?:output_text|refusal|reasoning_(?:summary_)?text|audio(?:\.transcript)?|custom_tool_call_input"
    r"|(?:function|mcp)_call_arguments|code_interpreter_call_code|shell_call_(?:command|output_content))"
    r"\.(?:delta|done|added)"
    r"|(?:(?:code_interpreter|file_search|web_search|image_generation|mcp)_call|mcp_list_tools)"
    r"\.(?:in_progress|completed|failed|interpreting|searching|generating|partial_image))"
)
_MESSAGES_EVENT_TYPES: Final = r"message_(?:start|delta|stop)|content_block_(?:start|delta|stop)|ping"
_CHAT_CHUNK_TYPE: Final = r"chat\.completion\.chunk"
_KNOWN_TYPE_PATTERN: Final = re.compile(
    rf"{_RESPONSES_EVENT_TYPES}|{_MESSAGES_EVENT_TYPES}|{_CHAT_CHUNK_TYPE}|error|keepalive|codex\.rate_limits"
)
# Matches only events whose data does not start with a known type, so nearly all events skip JSON parsing.
_POSSIBLY_UNKNOWN_PATTERN: Final = re.compile(
    rf'data:(?! ?\{{(?:(?:"sequence_number":\d+,)?"type": ?"(?:{_KNOWN_TYPE_PATTERN.pattern})"'
    rf'|"id":"[^"]*","object":"{_CHAT_CHUNK_TYPE}"))'.encode()
)
_OUTPUT_EVENT_PATTERN: Final = re.compile(
    rb'"type": ?"(?:response\.[\w.]+\.delta|content_block_delta|response\.output_item\.done)"'
    rb'|"choices": ?\[\{'
)
_TERMINAL_EVENT_TYPES: Final = frozenset(
    {"response.completed", "response.incomplete", "response.failed", "error"}
)


class SocketMessage(msgspec.Struct, frozen=True):
    """The routing fields of a Responses API WebSocket message.

    One socket multiplexes several streams, and each stream carries its responses sequentially.

    Attributes:
        type: The message type, or an empty string if absent.
        stream_id: The stream that the message belongs to, or `None` if it names none.
        generate: False for a prewarm request.
    """

    type: str = ""
    stream_id: str | None = None
    generate: object = None

    @property
    def is_response_request(self) -> bool:
        """Whether the message requests a new response."""
        return self.type == "response.create"

    @property
    def is_terminal_event(self) -> bool:
        """Whether the message ends a response."""
        return self.type in _TERMINAL_EVENT_TYPES


_SOCKET_MESSAGE_DECODER: Final = msgspec.json.Decoder(SocketMessage)


def parse_socket_message(message: bytes) -> SocketMessage:
    """Parse the routing fields of a WebSocket message.

    Args:
        message: The JSON payload.

    Returns:
        The fields, all at their defaults if `message` is malformed.
    """
    try:
        return _SOCKET_MESSAGE_DECODER.decode(message)
    except ValueError, RecursionError:
        return SocketMessage()


def to_sse_event(message: bytes) -> bytes:
    """Encode a WebSocket message as a server-sent event, so that one parser handles both transports.

    Args:
        message: The message payload.

    Returns:
        One complete event whose data is `message`.
    """
    return b"data: %b\n\n" % b"\ndata: ".join(message.splitlines())


def count_unknown_events(stream: bytes) -> int:
    """Count the events in `stream` whose type belongs to none of the supported APIs."""
    events = filter(None, map(parse_frame, iter_matching_frames(stream, _POSSIBLY_UNKNOWN_PATTERN)))
    payloads = (parse_json_object(event.data) for event in events if event.data != b"[DONE]")
    return sum(
        not _KNOWN_TYPE_PATTERN.fullmatch(str(payload.get("type", payload.get("object"))))
        for payload in payloads
    )


def find_first_token_offset(stream: bytes) -> int | None:
    """Return a byte offset within the first output event of `stream`, or `None` if there is none."""
    match = _OUTPUT_EVENT_PATTERN.search(stream)
    return match.end() if match else None
