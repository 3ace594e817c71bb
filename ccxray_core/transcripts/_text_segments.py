"""Extraction of text segments from transcripts and wire bodies, which use the same item formats."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final, Literal

import attrs
import msgspec

from ..turn import ToolCall
from ..wire import (
    Capture,
    CapturedResponse,
    as_count,
    as_list,
    as_object,
    as_text,
    get_new_items,
    parse_json_object,
    parse_tool_call,
)

SegmentKind = Literal["prompt", "thinking", "text", "tool_call", "result"]

# Matches the text that agents inject into a user message. Users also write tags, so only these specific tag
# names match.
_INJECTED_TEXT_PATTERN: Final = re.compile(
    r"(?:\s*<(system-reminder|task-notification|(?:local-)?command-\w+|ide_\w+|environment_context"
    r"|user_instructions|turn_aborted|subagent_notification)>.*?</\1>)++"
    r"|\s*(?:<user_info>|# AGENTS\.md instructions).*",
    re.S,
)
_GROK_QUERY_PATTERN: Final = re.compile(r"\s*<user_query>(.*)</user_query>", re.S)
_DELTA_FIELDS: Final = ("text", "thinking", "partial_json")


@attrs.frozen(slots=False)  # Without slots, a frozen class is instantiated in half the time.
class TextSegment:
    """One piece of a turn's text.

    Attributes:
        kind: `prompt`, `thinking`, `text` (the reply), `tool_call` or `result`.
        text: The text, not yet redacted. For a tool call, it is the arguments.
        name: The tool's name for a tool call, and otherwise `None`.
        call_id: The call id of a tool call or result, and otherwise `None`.
    """

    kind: SegmentKind
    text: str
    name: str | None = None
    call_id: str | None = None


def build_call_segment(call: ToolCall) -> TextSegment:
    """Build the segment of `call`, using its normalized name unless it counts as several tools."""
    name = call.counts_as[0] if len(set(call.counts_as)) == 1 else call.name
    return TextSegment("tool_call", call.arguments or "", name, call.call_id)


def iter_prompt_segments(text: str | None) -> Iterator[TextSegment]:
    """Yield a segment for `text` without what the agent injected, or nothing if none remains."""
    text = text or ""
    if query := _GROK_QUERY_PATTERN.match(text):
        text = query[1]
    elif injected_text := _INJECTED_TEXT_PATTERN.match(text):
        text = text[injected_text.end() :]
    if text := text.strip():
        yield TextSegment("prompt", text)


def iter_result_segments(call_id: str | None, content: object) -> Iterator[TextSegment]:
    """Yield a segment for a tool result's `content`, or nothing if there is no `call_id`."""
    if call_id:
        yield TextSegment("result", _format_content(content), None, call_id)


def iter_item_segments(item: Mapping[str, Any], role: object = None) -> Iterator[TextSegment]:
    """Yield the segments of `item`: a message, content block or output item of any API.

    `role` is the role of the enclosing message if `item` is a content block.
    """
    item_type, content = as_text(item.get("type")) or "", item.get("content")
    if item.get("role") == "tool" or item_type.endswith(("tool_result", "_output")):
        call_id = item.get("call_id") or item.get("tool_use_id") or item.get("tool_call_id")
        yield from iter_result_segments(as_text(call_id), item.get("output", item.get("tools", content)))
    elif call := parse_tool_call(item):
        yield build_call_segment(call)
    elif item_type in ("thinking", "reasoning"):
        if text := _format_content(item.get("thinking") or item.get("summary") or content):
            yield TextSegment("thinking", text)
    elif role is None and item.get("role") in ("user", "assistant"):
        for part in [{"text": content}] if isinstance(content, str) else as_list(content):
            yield from iter_item_segments(as_object(part), item["role"])
    elif message_text := as_text(item.get("text", item.get("refusal"))):
        yield from (
            iter_prompt_segments(message_text) if role == "user" else [TextSegment("text", message_text)]
        )


def extract_request_segments(request: Mapping[str, Any]) -> list[TextSegment]:
    """Extract the new prompts and tool results from a request.

    Args:
        request: The decoded request body.

    Returns:
        The segments that follow the model's last output, in order.
    """
    return [text_segment for item in get_new_items(request) for text_segment in iter_item_segments(item)]


def extract_response_segments(body: bytes) -> list[TextSegment]:
    """Extract the reasoning, reply text and tool calls from a response.

    Args:
        body: The decompressed body of a streaming or non-streaming response of any API.

    Returns:
        The segments in order. A truncated stream gives those that were received.
    """
    response = CapturedResponse(Capture(api="chat", chunks=[(0, body + b"\n\n")]))
    items = (
        as_list(response.fields.get("output", response.fields.get("content")))
        or [event.get("item") for event in response.iter_events("response.output_item.done")]
        or _assemble_content_blocks(response)
    )
    if not items and b'"choices"' in body:
        reply_segments = [TextSegment("text", reply_text)] if (reply_text := response.extract_text()) else []
        return reply_segments + [build_call_segment(call) for call in response.parse_turn().tool_calls or ()]
    return [text_segment for item in items for text_segment in iter_item_segments(as_object(item))]


def _assemble_content_blocks(response: CapturedResponse) -> list[Any]:
    """Reassemble the content blocks of a Messages API stream from its start and delta events."""
    start_events = response.iter_events("content_block_start")
    blocks = {as_count(event.get("index")): as_object(event.get("content_block")) for event in start_events}
    fragments_by_field: dict[tuple[int | None, str], list[str]] = {}
    for event in response.iter_events("content_block_delta"):
        for name, fragment in as_object(event.get("delta")).items():
            if name in _DELTA_FIELDS and isinstance(fragment, str):
                fragments_by_field.setdefault((as_count(event.get("index")), name), []).append(fragment)
    for (index, name), fragments in fragments_by_field.items():
        if index in blocks and any(fragments):
            text = "".join(fragments)
            blocks[index] |= (
                {"input": parse_json_object(text) or text} if name == "partial_json" else {name: text}
            )
    return list(blocks.values())


def _format_content(content: object) -> str:
    """Convert `content` to text. A part with no text becomes a placeholder such as `[image]`."""
    if not isinstance(content, list):
        return "" if content is None else content if isinstance(content, str) else _encode_json(content)
    parts = map(as_object, content)
    return "\n".join(
        as_text(part.get("text")) or f"[{part.get('name') or part.get('type')}]" for part in parts
    )


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
