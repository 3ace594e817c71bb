"""Parsing of tool calls, and normalization of the names under which reports count them."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from ...turn import ToolCall
from .._bodies import as_text, parse_json_object
from ._exec_script import find_called_tools

_SHELL_TOOL_NAMES: Final = (
    "container.exec exec exec_command local_shell PowerShell process run_terminal_cmd run_terminal_command "
    "shell shell_command write_stdin"
)
_EDIT_TOOL_NAMES: Final = "apply_patch MultiEdit NotebookEdit search_replace"
_NORMALIZED_NAMES: Final = {
    **dict.fromkeys(_SHELL_TOOL_NAMES.split(), "Bash"),
    **dict.fromkeys(_EDIT_TOOL_NAMES.split(), "Edit"),
    "read_mcp_resource": "Read",
}
# The namespaces of Codex's built-in tools. Any other namespace becomes a prefix of the tool name, as in an
# `exec` script.
_BUILTIN_NAMESPACES: Final = frozenset({"functions", "collaboration", "multi_agent_v1", "clock"})
_TOOL_USE_BLOCK_TYPES: Final = frozenset({"tool_use", "server_tool_use", "mcp_tool_use"})


def parse_tool_call(item: Mapping[str, Any]) -> ToolCall | None:
    """Parse a tool call.

    Args:
        item: A Responses API output item or a Messages API content block.

    Returns:
        The call, or `None` if `item` is not a tool call.
    """
    item_type = as_text(item.get("type")) or ""
    if not item_type.endswith("_call") and item_type not in _TOOL_USE_BLOCK_TYPES:
        return None
    arguments = item.get("arguments", item.get("input"))
    if not isinstance(arguments, str | None):
        arguments = msgspec.json.encode(arguments).decode()
    server = as_text(item.get("server_label")) or as_text(item.get("server_name"))
    return build_tool_call(
        as_text(item.get("call_id")) or as_text(item.get("id")),
        as_text(item.get("name")) or item_type.removesuffix("_call"),
        namespace=f"mcp__{server}" if server else as_text(item.get("namespace")),
        arguments=arguments,
        is_custom=item_type == "custom_tool_call",
    )


def build_tool_call(
    call_id: str | None,
    name: str,
    *,
    namespace: str | None = None,
    arguments: str | None = None,
    is_custom: bool = False,
) -> ToolCall:
    """Build a tool call, deriving the normalized names in `counts_as`.

    Args:
        call_id: The id that links the call to its result, if any.
        name: The tool name as transmitted.
        namespace: The tool's namespace, such as `mcp__server`.
        arguments: The arguments as text.
        is_custom: Whether the tool is a custom tool, whose arguments are free text and not JSON.

    Returns:
        The call. A Codex `exec` script counts as the tools that it calls. If none is recognized, it counts as
            `exec` and `is_lower_bound` is true.
    """
    counts_as = (_NORMALIZED_NAMES.get(name, name),)
    script_tool_names: tuple[str, ...] | None = None
    skill = None
    if namespace and namespace not in _BUILTIN_NAMESPACES:
        counts_as = (f"{namespace.removesuffix('__')}__{name}",)
    elif name == "exec" and is_custom:
        script_tool_names = tuple(
            _NORMALIZED_NAMES.get(tool_name, tool_name) for tool_name in find_called_tools(arguments or "")
        )
        counts_as = (name,)
    elif name == "use_tool":
        counts_as = (as_text(parse_json_object(arguments or "").get("tool_name")) or name,)
    elif name == "Skill":
        fields = parse_json_object(arguments or "")
        skill = as_text(fields.get("skill")) or as_text(fields.get("command"))
    return ToolCall(
        call_id=call_id,
        name=name,
        namespace=namespace,
        arguments=arguments,
        counts_as=script_tool_names or counts_as,
        is_lower_bound=script_tool_names == (),
        skill=skill,
    )
