"""The allowlist of the Responses API at OpenAI and xAI."""

from typing import Any, Final

from ..errors import Code, Refused
from ._validated_request import JsonObject, ProviderRoute, ValidatedRequest, build_malformed_error
from ._validation import (
    Endpoint,
    RequestValidator,
    build_xai_route,
    drop_unset_fields,
    quote_value,
    require_choice,
    require_known_fields,
    require_list,
    require_object,
    require_optional_object,
    split_names,
)

_COUNTED_FIELDS: Final = split_names(
    "model input instructions tools tool_choice parallel_tool_calls reasoning text truncation"
)
_ALLOWED_FIELDS: Final = _COUNTED_FIELDS | split_names(
    "stream stream_options store include service_tier max_output_tokens temperature top_p top_logprobs "
    "prompt_cache_key metadata client_metadata safety_identifier user"
)
_FIELDS_DROPPED_IF_UNSET: Final = split_names(
    "background conversation previous_response_id prompt max_tool_calls"
)
_REASONING_FIELDS: Final = split_names("effort summary generate_summary context")
_INCLUDE_VALUES: Final = split_names("reasoning.encrypted_content message.output_text.logprobs")
_ITEM_TYPES: Final = split_names(
    "message agent_message reasoning compaction compaction_trigger additional_tools configuration_update "
    "function_call function_call_output custom_tool_call custom_tool_call_output "
    "apply_patch_call apply_patch_call_output local_shell_call local_shell_call_output "
    "shell_call shell_call_output computer_call computer_call_output tool_search_call tool_search_output"
)
_PART_TYPES: Final = split_names(
    "input_text output_text refusal reasoning_text text encrypted_content "
    "input_image input_file computer_screenshot"
)
_REMOTE_PART_FIELDS: Final = ("file_id", "file_url", "prompt_cache_breakpoint")
_TOOL_TYPES: Final = split_names(
    "function custom namespace apply_patch local_shell computer computer_use_preview"
)
_TOOL_CHOICES: Final = split_names("none auto required function custom apply_patch shell allowed_tools")


def _validate_body(body: dict[str, Any], validator: RequestValidator) -> ValidatedRequest:
    """Validate a Responses `body`, and set its tier, effort and storage options."""
    drop_unset_fields(body, _FIELDS_DROPPED_IF_UNSET)
    require_known_fields(body, _ALLOWED_FIELDS)
    validator.pin_tier(body)
    # `store` defaults to true, which keeps the conversation at the provider.
    body["store"] = False

    reasoning = _validate_reasoning(body)
    if effort := validator.resolve_effort(reasoning.get("effort")):
        body["reasoning"] = {**reasoning, "effort": effort}
    for name in require_list(body.get("include"), "include"):
        require_choice(name, _INCLUDE_VALUES, Code.FIELD_NOT_ALLOWED, "The include value")
    _check_tools(body.get("tools"))
    _check_tool_choice(body.get("tool_choice"))
    if not isinstance(body.get("instructions"), str | None):
        raise build_malformed_error("instructions must be a string")
    if not isinstance(body.get("input"), str):
        for item in require_list(body.get("input"), "input"):
            _check_item(require_object(item, "an input item"), validator)

    output_cap = validator.pop_output_cap(body, "max_output_tokens")
    return validator.build_validated_request(
        body, output_cap, lambda output_cap: {"max_output_tokens": output_cap}, counted_fields=_COUNTED_FIELDS
    )


def _validate_reasoning(parent: JsonObject) -> JsonObject:
    """Return the `reasoning` of `parent`, which is empty if absent. Refuse a disallowed key or mode."""
    reasoning = require_optional_object(parent.get("reasoning"), "reasoning")
    if reasoning.get("mode") not in (None, "standard"):
        raise Refused(
            Code.FIELD_NOT_ALLOWED, f"Reasoning mode {quote_value(reasoning['mode'])} is not allowed."
        )
    require_known_fields(reasoning, _REASONING_FIELDS | {"mode"}, "The reasoning field {}")
    return reasoning


def _check_item(item: JsonObject, validator: RequestValidator) -> None:
    """Refuse an input `item` that is unknown, stored at the provider or executed by the provider.

    The extra tokens of its images and encrypted content are added to `validator`.
    """
    # An item with no type is a message if it has a role and content, and otherwise refers to an item that is
    # stored at the provider.
    item_type = item.get("type") or ("message" if "role" in item and "content" in item else "item_reference")
    require_choice(item_type, _ITEM_TYPES, Code.INPUT_NOT_ALLOWED, "The input item")
    if "id" in item and item.keys() <= {"type", "id", "status"} and item_type != "compaction_trigger":
        raise Refused(
            Code.INPUT_NOT_ALLOWED, f"The input item {quote_value(item_type)} is only an id, with no content."
        )
    if item_type == "configuration_update":
        require_known_fields(item, split_names("type id reasoning text tools"), "The update of {}")
        validator.resolve_effort(_validate_reasoning(item).get("effort"))
        tool_update = require_object(item.get("tools") or {}, "a tool update")
        require_known_fields(tool_update, split_names("add replace remove"), "The tool update {}")
        _check_tools(tool_update.get("add"))
        _check_tools(tool_update.get("replace"))
        return
    if "encrypted_content" in item:
        validator.add_encrypted_item()
    if "tools" in item:
        _check_tools(item["tools"])
    if item.get("execution", "client") != "client" or not _is_local_environment(
        item.get("environment") or {"type": "local"}
    ):
        raise Refused(
            Code.INPUT_NOT_ALLOWED, f"The input item {quote_value(item_type)} was run by the provider."
        )
    for parts in (item.get("content"), None if item_type == "shell_call_output" else item.get("output")):
        if parts is not None and not isinstance(parts, str):
            for part in parts if isinstance(parts, list) else [parts]:
                _check_part(require_object(part, "a content part"), validator)


def _check_part(part: JsonObject, validator: RequestValidator) -> None:
    """Refuse a content `part` that is unknown or remote, and add its extra tokens to `validator`."""
    require_choice(part.get("type"), _PART_TYPES, Code.INPUT_NOT_ALLOWED, "The content part")
    for name in _REMOTE_PART_FIELDS:
        if part.get(name) is not None:
            raise Refused(Code.INPUT_NOT_ALLOWED, f"A content part with {name} is not allowed.")
    if part.get("image_url") is not None:
        validator.add_inline_image(part["image_url"])
    if part["type"] == "input_file":
        validator.check_inline_file()
    elif part["type"] == "encrypted_content":
        validator.add_encrypted_item()


def _check_tools(tools: object) -> None:
    """Refuse any of `tools`, including those in namespaces, that the client does not execute itself."""
    pending = list(require_list(tools, "tools"))
    while pending:
        tool = require_object(pending.pop(), "a tool")
        tool_type = tool.get("type")
        is_client_tool = (tool_type == "tool_search" and tool.get("execution") == "client") or (
            tool_type == "shell" and _is_local_environment(tool.get("environment"))
        )
        if not is_client_tool:
            require_choice(tool_type, _TOOL_TYPES, Code.TOOL_NOT_ALLOWED, "The tool")
        pending.extend(require_list(tool.get("tools"), "a namespace's tools"))


def _check_tool_choice(choice: object) -> None:
    if isinstance(choice, dict):
        _check_tools(choice.get("tools"))
        choice = choice.get("type", "")
    if choice is not None:
        require_choice(choice, _TOOL_CHOICES, Code.TOOL_NOT_ALLOWED, "The tool choice")


def _is_local_environment(environment: object) -> bool:
    return isinstance(environment, dict) and environment.get("type") == "local"


ENDPOINT: Final = Endpoint(
    "/v1/responses",
    {
        "openai": ProviderRoute(path="/responses", count_path="/responses/input_tokens"),
        "xai": build_xai_route("/responses"),
    },
    _validate_body,
)
