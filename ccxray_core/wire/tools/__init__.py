"""Parsers for tool calls and tool results, with tool names normalized across agents."""

from ._calls import build_tool_call as build_tool_call, parse_tool_call as parse_tool_call
from ._chat import convert_chat_calls as convert_chat_calls, convert_chat_result as convert_chat_result
from ._results import measure_text_bytes as measure_text_bytes, parse_tool_result as parse_tool_result
