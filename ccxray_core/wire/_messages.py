"""Parsers for streaming and non-streaming responses of Anthropic's Messages API."""

import re
from collections.abc import Mapping
from typing import Any, Final

import attrs

from ..stop_reasons import classify_stop_reason
from ..turn import Turn, Usage
from ._bodies import as_count, as_list, as_object, as_text, parse_json_object
from ._streams import StreamParser
from .tools import parse_tool_call

_TOKEN_FIELDS: Final = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


def parse_message(message: bytes | Mapping[str, Any]) -> Turn:
    """Parse a non-streaming Messages API response.

    Args:
        message: The message object, as JSON bytes or already decoded.

    Returns:
        The turn. Missing or malformed fields are `None`.
    """
    fields = parse_json_object(message) if isinstance(message, bytes) else message
    usage, content = as_object(fields.get("usage")), fields.get("content")
    stop_reason = as_text(fields.get("stop_reason"))
    error_type = as_text(as_object(fields.get("error")).get("type"))
    calls = (call for block in as_list(content) if (call := parse_tool_call(as_object(block))))
    return Turn(
        response_id=as_text(fields.get("id")),
        model=as_text(fields.get("model")),
        service_tier="fast" if usage.get("speed") == "fast" else as_text(usage.get("service_tier")),
        region=as_text(usage.get("inference_geo")),
        status="failed" if error_type else classify_stop_reason(stop_reason),
        stop_reason=error_type or stop_reason,
        usage=parse_message_usage(usage),
        tool_calls=tuple(calls) if isinstance(content, list) else None,
    )


def parse_message_usage(usage: object) -> Usage | None:
    """Parse a Messages API usage object, whose input and cache counters are already disjoint.

    Args:
        usage: The decoded `usage` value.

    Returns:
        The usage, including server-side compaction, or `None` if the input or output count is missing.
    """
    fields = as_object(usage)
    # Server-side compaction is billed, but the top-level counters exclude it.
    iterations = map(as_object, as_list(fields.get("iterations")))
    billed_usages = [
        fields,
        *(iteration for iteration in iterations if iteration.get("type") == "compaction"),
    ]
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens = (
        _sum_field(billed_usages, field_name) for field_name in _TOKEN_FIELDS
    )
    if input_tokens is None or output_tokens is None:
        return None
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
        cache_write_1h_tokens=_sum_field(
            [as_object(billed_usage.get("cache_creation")) for billed_usage in billed_usages],
            "ephemeral_1h_input_tokens",
        ),
        reasoning_tokens=as_count(as_object(fields.get("output_tokens_details")).get("thinking_tokens")),
    )


class MessagesStream(StreamParser):
    """An incremental parser for one streaming Messages API response."""

    _relevant_event_pattern = re.compile(
        rb'"(?:message_(?:start|delta|stop)|content_block_start|input_json_delta|error)"'
    )

    def __init__(self) -> None:
        super().__init__()
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: dict[int | None, dict[str, Any]] = {}
        self._input_fragments: dict[int | None, list[str]] = {}
        self._has_final_usage = False

    @property
    def turn(self) -> Turn:
        """The turn built so far. An interrupted stream has the usage that was last reported."""
        blocks = [
            {**block, "input": parse_json_object(text)}
            if (text := "".join(self._input_fragments.get(index, ())))
            else block
            for index, block in self._blocks.items()
        ]
        content = blocks if blocks or self._message.get("stop_reason") else None
        return parse_message({**self._message, "usage": self._usage, "content": content})

    @property
    def billed_turn(self) -> Turn:
        """The turn, with no usage until a `message_delta` reports the stop reason and output tokens."""
        return self.turn if self._has_final_usage else attrs.evolve(self.turn, usage=None)

    def _handle_event(self, data: bytes) -> None:
        event = parse_json_object(data)
        index, delta = as_count(event.get("index")), as_object(event.get("delta"))
        match event.get("type"):
            case "message_start":
                self._message = as_object(event.get("message"))
                self._usage = as_object(self._message.get("usage"))
            case "content_block_start":
                self._blocks[index] = as_object(event.get("content_block"))
            case "content_block_delta":
                self._input_fragments.setdefault(index, []).append(as_text(delta.get("partial_json")) or "")
            case "message_delta":
                # The counters are cumulative, and a null counter is unchanged.
                usage_update = {
                    key: count for key, count in as_object(event.get("usage")).items() if count is not None
                }
                self._usage |= usage_update
                self._message["stop_reason"] = delta.get("stop_reason")
                self._has_final_usage = bool(delta.get("stop_reason")) and "output_tokens" in usage_update
            case "message_stop":
                self.terminal_event_count += 1
            case "error":
                self._message["error"] = event.get("error")
                self.terminal_event_count += 1


def parse_message_stream(stream: bytes) -> Turn:
    """Parse a complete or truncated Messages API event stream.

    Args:
        stream: The decompressed server-sent events.

    Returns:
        The turn. If `stream` is truncated, the turn has the usage that was last reported.

    Raises:
        TooLarge: An unterminated event exceeds `MAX_EVENT_BYTES`.
    """
    (parser := MessagesStream()).feed(stream + b"\n\n")
    return parser.turn


def _sum_field(usages: list[dict[str, Any]], field_name: str) -> int | None:
    """Sum `field_name` over `usages`, or return `None` if none has a valid count."""
    counts = [count for usage in usages if (count := as_count(usage.get(field_name))) is not None]
    return sum(counts) if counts else None
