"""Conversion of Chat Completions tool calls and results to equivalent Responses API items."""

from collections.abc import Mapping
from typing import Any

from .._bodies import as_list, as_object


def convert_chat_calls(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert the tool calls of a Chat Completions message to Responses API items.

    Args:
        message: A message, or a stream's delta, whose calls are fragments.

    Returns:
        An item for each entry of `tool_calls`, and one for a legacy `function_call`.
    """
    legacy_calls = [{"function": message["function_call"]}] if message.get("function_call") else []
    return [_convert_call(as_object(call)) for call in as_list(message.get("tool_calls")) + legacy_calls]


def convert_chat_result(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert a Chat Completions tool message to a Responses API item.

    Args:
        item: Any conversation item.

    Returns:
        A `function_call_output` item if the role is `tool` or `function`, and otherwise `item` unchanged.
    """
    if item.get("role") not in ("tool", "function"):
        return item
    return {
        "type": "function_call_output",
        "call_id": item.get("tool_call_id"),
        "output": item.get("content"),
    }


def _convert_call(call: Mapping[str, Any]) -> dict[str, Any]:
    invocation = as_object(call.get("function") or call.get("custom"))
    return {
        "type": "custom_tool_call" if call.get("custom") else "function_call",
        "index": call.get("index"),
        "call_id": call.get("id"),
        "name": invocation.get("name"),
        "arguments": invocation.get("arguments", invocation.get("input")),
    }
