"""The allowlist of Anthropic's Messages API."""

from functools import partial
from typing import Any, Final

import attrs

from ..errors import Code, Refused
from ._validated_request import JsonObject, ProviderRoute, ValidatedRequest, encode_json
from ._validation import (
    Endpoint,
    RequestValidator,
    drop_unset_fields,
    require_choice,
    require_integer,
    require_known_fields,
    require_list,
    require_object,
    require_optional_object,
    split_names,
)

_COUNTED_FIELDS: Final = split_names(
    "model messages system tools tool_choice output_config context_management cache_control"
)
_ALLOWED_FIELDS: Final = _COUNTED_FIELDS | split_names(
    "max_tokens thinking stream stop_sequences temperature top_p top_k metadata "
    "service_tier speed inference_geo"
)
_FIELDS_DROPPED_IF_UNSET: Final = split_names(
    "container mcp_servers compaction fallbacks thread speed inference_geo"
)
_BLOCK_TYPES: Final = split_names(
    "text image document search_result thinking redacted_thinking tool_use tool_result tool_reference "
    "browser_state tool_addition tool_removal"
)
_SOURCE_TYPES: Final = split_names("base64 text content")
_TOOL_TYPES: Final = split_names(
    "custom bash_20241022 bash_20250124 computer_20241022 computer_20250124 computer_20251124 "
    "computer_toolset_20260801 browser_toolset_20260801 memory_20250818 wait_20261101 "
    "text_editor_20241022 text_editor_20250124 text_editor_20250429 text_editor_20250728"
)
_CLEAR_THINKING_EDIT: Final = "clear_thinking_20251015"
# Compaction is excluded, because it runs the model a second time.
_CONTEXT_EDIT_TYPES: Final = split_names(f"{_CLEAR_THINKING_EDIT} clear_tool_uses_20250919")
_MIN_THINKING_TOKENS: Final = 1_024


def _validate_body(body: dict[str, Any], validator: RequestValidator) -> ValidatedRequest:
    """Validate a Messages `body`, set its tier and effort, and fit its thinking budget to the cap."""
    drop_unset_fields(body, _FIELDS_DROPPED_IF_UNSET)
    require_known_fields(body, _ALLOWED_FIELDS)
    validator.check_tier(body.get("service_tier"), ["standard_only"])
    validator.check_tier(body.pop("speed", None), ["standard"])
    # The default tier is `auto`, which can use Priority capacity.
    body["service_tier"] = "standard_only"
    require_choice(body.get("inference_geo", "global"), ["global"], Code.FIELD_NOT_ALLOWED, "The region")

    output_config = _validate_output_config(body)
    if effort := validator.resolve_effort(output_config.get("effort")):
        body["output_config"] = {**output_config, "effort": effort}
    for tool in require_list(body.get("tools"), "tools"):
        _check_tool(tool)
    tool_choice_type = require_optional_object(body.get("tool_choice"), "tool_choice").get("type", "auto")
    require_choice(
        tool_choice_type, ["auto", "any", "tool", "none"], Code.TOOL_NOT_ALLOWED, "The tool choice"
    )
    _check_content(body.get("system"))
    for raw_message in require_list(body.get("messages"), "messages"):
        message = require_object(raw_message, "a message")
        require_known_fields(
            message, ["role", "content", "output_config", "clear_at"], "A message's field {}"
        )
        if "output_config" in message:
            validator.resolve_effort(_validate_output_config(message).get("effort"))
        _check_content(message.get("content"))

    output_cap, edits = validator.pop_output_cap(body, "max_tokens", minimum=0), _validate_context_edits(body)
    thinking, min_output_tokens = require_optional_object(body.pop("thinking", None), "thinking"), 0
    if require_integer(thinking.get("budget_tokens"), "budget_tokens"):
        min_output_tokens = _MIN_THINKING_TOKENS + 1
        if output_cap < min_output_tokens:
            # The minimum thinking budget does not fit under `output_cap`, so disable thinking. Also remove
            # the clear-thinking edit, which the provider rejects without thinking.
            thinking = {"type": "disabled"}
            body.pop("context_management", None)
            if remaining_edits := [edit for edit in edits if edit["type"] != _CLEAR_THINKING_EDIT]:
                body["context_management"] = {"edits": remaining_edits}
    validated = validator.build_validated_request(
        body,
        output_cap,
        partial(_build_cap_fields, thinking),
        counted_fields=_COUNTED_FIELDS,
        min_output_tokens=min_output_tokens,
    )
    return attrs.evolve(validated, count_only_json=encode_json(_build_thinking_field(thinking, output_cap)))


def _build_cap_fields(thinking: JsonObject, output_cap: int) -> JsonObject:
    return {"max_tokens": output_cap, **_build_thinking_field(thinking, output_cap)}


def _build_thinking_field(thinking: JsonObject, output_cap: int) -> JsonObject:
    """Return the `thinking` field with `budget_tokens` below `output_cap`, as the provider requires.

    A budget that must be lowered leaves a quarter of the cap for the visible output.
    """
    if (budget_tokens := thinking.get("budget_tokens")) and budget_tokens >= output_cap:
        thinking = {**thinking, "budget_tokens": max(_MIN_THINKING_TOKENS, output_cap * 3 // 4)}
    return {"thinking": thinking} if thinking else {}


def _validate_output_config(parent: JsonObject) -> JsonObject:
    """Return the `output_config` of `parent`, which is empty if absent. Refuse an unknown key."""
    output_config = require_optional_object(parent.get("output_config"), "output_config")
    require_known_fields(output_config, ["effort", "format", "task_budget"], "The output setting {}")
    return output_config


def _validate_context_edits(body: JsonObject) -> list[JsonObject]:
    """Return the `context_management.edits` of `body`. Refuse a disallowed key or edit type."""
    context_management = require_optional_object(body.get("context_management"), "context_management")
    require_known_fields(context_management, ["edits"], "The context setting {}")
    edits = [
        require_object(edit, "an edit") for edit in require_list(context_management.get("edits"), "edits")
    ]
    for edit in edits:
        require_choice(edit.get("type"), _CONTEXT_EDIT_TYPES, Code.FIELD_NOT_ALLOWED, "The context edit")
    return edits


def _check_tool(value: object) -> None:
    tool = require_object(value, "a tool")
    require_choice(tool.get("type") or "custom", _TOOL_TYPES, Code.TOOL_NOT_ALLOWED, "The tool")
    for caller in require_list(tool.get("allowed_callers"), "allowed_callers"):
        require_choice(caller, ["direct"], Code.TOOL_NOT_ALLOWED, "The tool caller")


def _check_content(content: object) -> None:
    """Check the type of every block in `content`, including nested blocks and their sources."""
    pending = [content]
    while pending:
        if isinstance(blocks := pending.pop(), str):
            continue
        for raw_block in require_list(blocks, "content"):
            block = require_object(raw_block, "a content block")
            require_choice(block.get("type"), _BLOCK_TYPES, Code.INPUT_NOT_ALLOWED, "The content block")
            if "content" in block:
                pending.append(block["content"])
            if block["type"] in ("image", "document"):
                source = require_object(block.get("source"), "a source")
                require_choice(source.get("type"), _SOURCE_TYPES, Code.INPUT_NOT_ALLOWED, "A source of type")
                pending.append(source.get("content"))
            elif block["type"] in ("tool_addition", "tool_removal"):
                _check_tool_change(require_object(block.get("tool"), "a tool"))


def _check_tool_change(change: JsonObject) -> None:
    """Allow only a client tool's definition or reference in a tool addition or removal."""
    if change.get("type") == "tool_definition":
        _check_tool(change.get("definition"))
    elif change.get("type") != "tool_reference":
        raise Refused(Code.TOOL_NOT_ALLOWED, "A change to the tools of a remote MCP server is not allowed.")


ENDPOINT: Final = Endpoint(
    "/v1/messages",
    # Anthropic documents its token count as an estimate, so the count is padded.
    {
        "anthropic": ProviderRoute(
            path="/v1/messages", count_path="/v1/messages/count_tokens", pad_percent=5, pad_tokens=100
        )
    },
    _validate_body,
)
