"""Parsers for the providers' wire formats. They convert bytes to values and perform no I/O."""

from ._apis import (
    Api,
    create_stream_parser as create_stream_parser,
    detect_api as detect_api,
    parse_response_body as parse_response_body,
)
from ._bodies import (
    MAX_BODY_BYTES,
    READABLE_ENCODINGS as READABLE_ENCODINGS,
    TooLarge,
    WireError as WireError,
    as_count as as_count,
    as_list as as_list,
    as_number as as_number,
    as_object as as_object,
    as_text as as_text,
    decode_body as decode_body,
    parse_json_object as parse_json_object,
    parse_strict_json as parse_strict_json,
)
from ._capture import MAX_CAPTURE_BYTES as MAX_CAPTURE_BYTES, Capture, CapturedResponse as CapturedResponse
from ._chat import parse_completion as parse_completion, remove_usage_chunk as remove_usage_chunk
from ._events import parse_socket_message as parse_socket_message, to_sse_event as to_sse_event
from ._messages import parse_message, parse_message_stream, parse_message_usage as parse_message_usage
from ._requests import ModelRequest, get_new_items as get_new_items, parse_request
from ._responses import (
    ResponsesStream,
    build_disjoint_usage as build_disjoint_usage,
    parse_error_message as parse_error_message,
    parse_response,
    parse_usage,
    tool_calls,
)
from ._sse import MAX_EVENT_BYTES, SSEEvent, SSEParser, encode_event
from ._streams import StreamParser as StreamParser
from ._tool_rounds import ToolRound as ToolRound, iter_tool_rounds as iter_tool_rounds
from .tools import parse_tool_call as parse_tool_call, parse_tool_result as parse_tool_result

__all__ = [
    "MAX_BODY_BYTES",
    "MAX_EVENT_BYTES",
    "Api",
    "Capture",
    "ModelRequest",
    "ResponsesStream",
    "SSEEvent",
    "SSEParser",
    "TooLarge",
    "encode_event",
    "parse_message",
    "parse_message_stream",
    "parse_request",
    "parse_response",
    "parse_usage",
    "tool_calls",
]
