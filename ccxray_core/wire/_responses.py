"""Parsers for streaming and non-streaming responses of OpenAI's Responses API."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal

from ..turn import ToolCall, Turn, Usage
from ._bodies import as_count, as_list, as_object, as_text, parse_json_object
from ._streams import StreamParser
from .tools import parse_tool_call

_TERMINAL_STATUSES: Final[dict[str, Literal["completed", "incomplete", "failed"]]] = {
    "completed": "completed",
    "incomplete": "incomplete",
    "failed": "failed",
}


class ResponsesStream(StreamParser):
    """An incremental parser for one streaming Responses API response.

    Pass each chunk of the stream to `feed`, and read the result from `turn`.
    """

    _relevant_event_pattern = re.compile(
        rb"response\.(?:created|completed|incomplete|failed|output_item\.done)"
    )

    def __init__(self) -> None:
        super().__init__()
        self._response: dict[str, Any] = {}
        self._output_items: list[object] = []

    @property
    def turn(self) -> Turn:
        """The turn built from the events fed so far. Its usage is `None` until a terminal event."""
        output = self._response.get("output") or self._output_items
        return parse_response(
            {**self._response, "output": output if output or self.terminal_event_count else None}
        )

    def _handle_event(self, data: bytes) -> None:
        event = parse_json_object(data)
        event_type = (as_text(event.get("type")) or "").removeprefix("response.")
        if event_type == "output_item.done":
            self._output_items.append(event.get("item"))
        elif event_type in _TERMINAL_STATUSES:
            self._response = {**self._response, **as_object(event.get("response")), "status": event_type}
            self.terminal_event_count += 1
        elif event_type == "created" and not self.terminal_event_count:
            # Usage reported before the terminal event is not the billed usage.
            self._response = {**as_object(event.get("response")), "status": None, "usage": None}


def parse_response(response: bytes | Mapping[str, Any]) -> Turn:
    """Parse a non-streaming Responses API response.

    Args:
        response: The response object, as JSON bytes or already decoded.

    Returns:
        The turn. Missing or malformed fields are `None`, as is the usage of an unfinished response.
    """
    fields = parse_json_object(response) if isinstance(response, bytes) else response
    status = as_text(fields.get("status"))
    output = fields.get("output")
    return Turn(
        response_id=as_text(fields.get("id")),
        model=as_text(fields.get("model")),
        service_tier=as_text(fields.get("service_tier")),
        status=_TERMINAL_STATUSES.get(status or ""),
        stop_reason=as_text(as_object(fields.get("incomplete_details")).get("reason"))
        or as_text(as_object(fields.get("error")).get("code")),
        usage=None if status in ("queued", "in_progress") else parse_usage(fields.get("usage")),
        tool_calls=_parse_unique_calls(output) if isinstance(output, list) else None,
    )


def parse_usage(usage: object) -> Usage | None:
    """Parse a Responses API usage object.

    The API's `input_tokens` includes cached tokens, and `Usage.input_tokens` excludes them. Cache counts that
    exceed the input are treated as unknown.

    Args:
        usage: The decoded `usage` value.

    Returns:
        The usage, or `None` if the input or output count is missing or `total_tokens` contradicts them.
    """
    fields = as_object(usage)
    total_input_tokens, output_tokens = (
        as_count(fields.get("input_tokens")),
        as_count(fields.get("output_tokens")),
    )
    reasoning_tokens = as_count(as_object(fields.get("output_tokens_details")).get("reasoning_tokens"))
    if total_input_tokens is None or output_tokens is None:
        return None
    if (
        reasoning_tokens
        and fields.get("total_tokens") == total_input_tokens + output_tokens + reasoning_tokens
    ):
        # xAI may report reasoning tokens separately from output tokens, and bills both.
        output_tokens += reasoning_tokens
    if fields.get("total_tokens") not in (None, total_input_tokens + output_tokens):
        return None
    input_details = as_object(fields.get("input_tokens_details"))
    writes_by_ttl = as_object(input_details.get("cache_write_tokens_details"))
    return build_disjoint_usage(
        total_input_tokens=total_input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=as_count(input_details.get("cached_tokens")),
        cache_write_tokens=as_count(input_details.get("cache_write_tokens")),
        cache_write_12h_tokens=as_count(writes_by_ttl.get("ttl_12h_tokens")),
        reasoning_tokens=reasoning_tokens,
    )


def build_disjoint_usage(
    *,
    total_input_tokens: int,
    output_tokens: int,
    cache_read_tokens: int | None,
    cache_write_tokens: int | None,
    cache_write_12h_tokens: int | None = None,
    reasoning_tokens: int | None = None,
) -> Usage:
    """Build a `Usage` from OpenAI's or xAI's counts, whose input count includes the cached tokens.

    Args:
        total_input_tokens: All input tokens, cached or not.
        output_tokens: Output tokens, including reasoning tokens.
        cache_read_tokens: The input tokens that were read from the cache, or `None` if unreported.
        cache_write_tokens: The input tokens that were written to the cache, or `None` if unreported.
        cache_write_12h_tokens: The part of `cache_write_tokens` that is cached for twelve hours, or `None`.
        reasoning_tokens: The part of `output_tokens` used for reasoning, or `None` if unreported.

    Returns:
        The usage. Cache counts that exceed `total_input_tokens` are treated as unknown.
    """
    cached_tokens = (cache_read_tokens or 0) + (cache_write_tokens or 0)
    if cached_tokens > total_input_tokens:
        cached_tokens, cache_read_tokens, cache_write_tokens = 0, None, None
    return Usage(
        input_tokens=total_input_tokens - cached_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
        cache_write_12h_tokens=None if cache_write_tokens is None else cache_write_12h_tokens,
        reasoning_tokens=reasoning_tokens,
    )


def tool_calls(response: bytes | Mapping[str, Any]) -> tuple[ToolCall, ...]:
    """Extract the tool calls from a Responses API response or a Messages API message.

    Args:
        response: The response or message object, as JSON bytes or already decoded.

    Returns:
        The calls in order, deduplicated by call id.
    """
    fields = parse_json_object(response) if isinstance(response, bytes) else response
    return _parse_unique_calls(as_list(fields.get("output", fields.get("content"))))


def parse_error_message(body: bytes) -> str | None:
    """Extract the provider's message from an error response.

    Args:
        body: The JSON body. Its `error` is an object with a `message` or, from xAI, a string.

    Returns:
        The message, or `None` if `body` has none.
    """
    error = parse_json_object(body).get("error")
    return as_text(error) or as_text(as_object(error).get("message"))


def _parse_unique_calls(items: Iterable[object]) -> tuple[ToolCall, ...]:
    """Parse the tool calls in `items`. A repeated call id keeps its first position and last value."""
    calls = filter(None, (parse_tool_call(as_object(item)) for item in items))
    return tuple({call.call_id or index: call for index, call in enumerate(calls)}.values())
