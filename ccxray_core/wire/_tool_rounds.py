"""Grouping of a request's tool calls and results into rounds, newest first, for every API."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from ._bodies import as_list, as_object, as_text
from ._requests import extract_texts, get_conversation_items
from .tools import convert_chat_calls, convert_chat_result

Item = Mapping[str, Any]


@attrs.frozen
class ToolRound:
    """The tool calls of one model response, with their results.

    Attributes:
        calls: The call items or content blocks of the request, last first.
        results: The result items or content blocks of the request, last first.
    """

    calls: list[Item] = attrs.field(factory=list)
    results: list[Item] = attrs.field(factory=list)


def iter_tool_rounds(fields: Mapping[str, Any], is_prompt: Callable[[str], bool]) -> Iterator[ToolRound]:
    """Iterate lazily over the tool rounds that follow the user's last prompt.

    Args:
        fields: The decoded request body.
        is_prompt: Returns whether a text in the user role is a prompt that the user typed.

    Yields:
        Each round that has a call, newest first.
    """
    tool_round = ToolRound()
    for part in _iter_parts_reversed(fields):
        if isinstance(part, str):
            if is_prompt(part):
                break
            continue
        part_type = as_text(part.get("type")) or ""
        if part_type.endswith(("_output", "tool_result")):
            if tool_round.calls:
                yield tool_round
                tool_round = ToolRound()
            tool_round.results.append(part)
        elif part_type.endswith(("_call", "tool_use")):
            tool_round.calls.append(part)
    if tool_round.calls:
        yield tool_round


def _iter_parts_reversed(fields: Mapping[str, Any]) -> Iterator[Item | str]:
    """Yield user texts as strings and all other non-system content as items, last first."""
    for item in map(as_object, reversed(get_conversation_items(fields))):
        role, content = item.get("role"), item.get("content")
        if role in ("user", "assistant"):
            yield from reversed(convert_chat_calls(item))
            for block in map(as_object, reversed(as_list(content) or [{"type": "text", "text": content}])):
                yield from extract_texts([block]) if role == "user" and "text" in block else [block]
        elif role not in ("system", "developer"):
            yield convert_chat_result(item)
