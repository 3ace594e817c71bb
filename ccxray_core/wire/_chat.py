"""Parsers for responses of OpenAI's Chat Completions and Embeddings APIs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

import msgspec

from ..stop_reasons import INCOMPLETE_STOP_REASONS, classify_stop_reason
from ..turn import ToolCall, Turn, Usage
from ._bodies import as_count, as_list, as_object, as_text, parse_json_object
from ._responses import parse_usage
from ._sse import iter_matching_frames, parse_frame
from ._streams import StreamParser
from .tools import convert_chat_calls, parse_tool_call

_USAGE_PATTERN: Final = re.compile(rb'"usage": ?\{')


class ChatStream(StreamParser):
    """An incremental parser for one streaming Chat Completions response."""

    _relevant_event_pattern = re.compile(
        rb'"(?:usage": ?\{|(?:tool_calls|function_call|error)": ?[\[{]|(?:finish_reason|role)": ?")|\[DONE\]'
    )

    def __init__(self) -> None:
        super().__init__()
        self._fields: dict[str, Any] = {}
        self._finish_reasons: list[str] = []
        self._calls: dict[tuple[int | None, int | None], tuple[dict[str, Any], list[str]]] = {}

    @property
    def turn(self) -> Turn:
        """The turn built from the chunks fed so far."""
        calls = [
            {**item, "arguments": "".join(argument_fragments)}
            for item, argument_fragments in self._calls.values()
        ]
        return _build_turn(self._fields, self._finish_reasons, calls)

    def _handle_event(self, data: bytes) -> None:
        chunk = parse_json_object(data)
        self.terminal_event_count += data == b"[DONE]" or bool(chunk.get("error"))
        choices = list(map(as_object, as_list(chunk.get("choices"))))
        finish_reasons = _get_finish_reasons(choices)
        self._finish_reasons += finish_reasons
        if choices and not finish_reasons:
            # Usage on a content chunk is a running total, not the final billed usage.
            chunk.pop("usage", None)
        self._fields |= {name: value for name, value in chunk.items() if value}
        for choice in choices:
            for call_delta in convert_chat_calls(as_object(choice.get("delta"))):
                key = as_count(choice.get("index")), as_count(call_delta["index"])
                self._calls.setdefault(key, (call_delta, []))[1].append(
                    as_text(call_delta["arguments"]) or ""
                )


def parse_completion(completion: bytes | Mapping[str, Any]) -> Turn:
    """Parse a non-streaming Chat Completions response.

    Args:
        completion: The response, as JSON bytes or as a decoded object.

    Returns:
        The turn. Missing or malformed fields are `None`.
    """
    fields = parse_json_object(completion) if isinstance(completion, bytes) else completion
    choices = list(map(as_object, as_list(fields.get("choices"))))
    calls = [call for choice in choices for call in convert_chat_calls(as_object(choice.get("message")))]
    return _build_turn(fields, _get_finish_reasons(choices), calls)


class _EmbeddingsResponse(msgspec.Struct):
    """An embeddings response without its vectors, which are most of the body and are not decoded."""

    model: object = None
    usage: object = None


def parse_embeddings(body: bytes) -> Turn:
    """Parse an Embeddings API response. An invalid `body` gives an empty turn."""
    try:
        fields = msgspec.json.decode(body, type=_EmbeddingsResponse)
    except ValueError, RecursionError:
        return Turn()
    usage = _parse_chat_usage({**as_object(fields.usage), "completion_tokens": 0})
    return Turn(
        model=as_text(fields.model), status="completed" if usage else None, usage=usage, tool_calls=()
    )


def remove_usage_chunk(events: bytes) -> bytes:
    """Remove the usage-only chunk from a Chat Completions stream.

    A client that did not request that chunk may assume that every chunk has a choice.

    Args:
        events: Complete server-sent events.

    Returns:
        `events` without the chunk that has `usage` and an empty `choices` list.
    """
    for frame in iter_matching_frames(events, _USAGE_PATTERN):
        if (event := parse_frame(frame)) and parse_json_object(event.data).get("choices") == []:
            return events.replace(frame, b"")
    return events


def iter_chat_texts(chunks: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield the text of the first choice in `chunks`, which are stream chunks or one completion."""
    for chunk in chunks:
        for choice in map(as_object, as_list(chunk.get("choices"))):
            if not choice.get("index"):
                yield as_text(as_object(choice.get("delta", choice.get("message"))).get("content")) or ""


def _get_finish_reasons(choices: list[dict[str, Any]]) -> list[str]:
    return [reason for choice in choices if (reason := as_text(choice.get("finish_reason")))]


def _build_turn(fields: Mapping[str, Any], finish_reasons: list[str], calls: list[dict[str, Any]]) -> Turn:
    """Build a turn from a completion's `fields`. `tool_calls` is `None` with no call or finish reason."""
    # With several choices, one truncated choice makes the whole response incomplete.
    incomplete_reasons = [reason for reason in finish_reasons if reason in INCOMPLETE_STOP_REASONS]
    finish_reason = next(iter(incomplete_reasons or finish_reasons), None)
    error = as_object(fields.get("error"))
    tool_calls: tuple[ToolCall, ...] = tuple(filter(None, map(parse_tool_call, calls)))
    return Turn(
        response_id=as_text(fields.get("id")),
        model=as_text(fields.get("model")),
        service_tier=as_text(fields.get("service_tier")),
        status="failed" if error else classify_stop_reason(finish_reason),
        stop_reason=as_text(error.get("code")) or finish_reason,
        usage=_parse_chat_usage(as_object(fields.get("usage"))),
        tool_calls=tool_calls if tool_calls or finish_reasons else None,
    )


def _parse_chat_usage(usage: Mapping[str, Any]) -> Usage | None:
    """Parse Chat Completions `usage`, which has the Responses API's counters under older names."""
    return parse_usage(
        {
            name.replace("prompt_", "input_").replace("completion_", "output_"): value
            for name, value in usage.items()
        }
    )
