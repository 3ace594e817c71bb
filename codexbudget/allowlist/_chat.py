"""The allowlist of the Chat Completions API at OpenAI and xAI."""

from typing import Any, Final

import attrs

from ..errors import Code
from ._validated_request import JsonObject, ProviderRoute, ValidatedRequest, build_malformed_error
from ._validation import (
    Endpoint,
    RequestValidator,
    build_xai_route,
    drop_unset_fields,
    require_choice,
    require_integer,
    require_known_fields,
    require_list,
    require_object,
    require_optional_object,
    split_names,
)

_ALLOWED_FIELDS: Final = split_names(
    "model messages tools tool_choice parallel_tool_calls functions function_call response_format "
    "reasoning_effort verbosity max_completion_tokens max_tokens n stream stream_options store service_tier "
    "temperature top_p frequency_penalty presence_penalty logit_bias logprobs top_logprobs seed stop "
    "modalities prompt_cache_key metadata safety_identifier user"
)
# `prediction` is not allowed, because its rejected tokens are billed as output beyond the cap.
_FIELDS_DROPPED_IF_UNSET: Final = split_names("audio prediction web_search_options moderation modalities")
# Clients send an assistant message back as they received it, including its empty fields. The last two fields
# are Grok's.
_MESSAGE_FIELDS: Final = split_names(
    "role content name refusal annotations parsed tool_calls tool_call_id function_call "
    "reasoning_content model_id"
)
_TOOL_TYPES: Final = split_names("function custom")
_MAX_CHOICES: Final = 128


def _validate_body(body: dict[str, Any], validator: RequestValidator) -> ValidatedRequest:
    """Validate a Chat Completions `body`, and set its tier, effort, storage and usage options."""
    drop_unset_fields(body, _FIELDS_DROPPED_IF_UNSET)
    require_known_fields(body, _ALLOWED_FIELDS)
    validator.pin_tier(body)
    body.pop("store", None)
    if validator.provider == "openai":
        body["store"] = False
    if effort := validator.resolve_effort(body.get("reasoning_effort")):
        body["reasoning_effort"] = effort
    for modality in require_list(body.get("modalities"), "modalities"):
        require_choice(modality, ["text"], Code.FIELD_NOT_ALLOWED, "The modality")
    _check_tools(body.get("tools"))
    _check_tool_choice(body.get("tool_choice"))
    for message in require_list(body.get("messages"), "messages"):
        _check_message(require_object(message, "a message"), validator)

    stream_options = require_optional_object(body.get("stream_options"), "stream_options")
    require_known_fields(stream_options, ["include_usage", "include_obfuscation"], "The stream option {}")
    if not isinstance(is_streaming := body.get("stream"), bool | None):
        raise build_malformed_error("stream must be true or false")
    if is_streaming:
        # A stream reports no usage without `include_usage`.
        body["stream_options"] = {**stream_options, "include_usage": True}
    if (choice_count := require_integer(body.get("n"), "n") or 1) > _MAX_CHOICES:
        raise build_malformed_error(f"n must be at most {_MAX_CHOICES}, got {choice_count}")
    output_cap = validator.pop_output_cap(body, "max_completion_tokens", "max_tokens")
    validated = validator.build_validated_request(
        body, output_cap, lambda output_cap: {"max_completion_tokens": output_cap}, choice_count=choice_count
    )
    return attrs.evolve(
        validated, adds_usage_chunk=bool(is_streaming) and not stream_options.get("include_usage")
    )


def _check_message(message: JsonObject, validator: RequestValidator) -> None:
    """Refuse a disallowed field or part of `message`, and add its images' tokens to `validator`."""
    require_known_fields(
        {name: 0 for name, value in message.items() if value is not None},
        _MESSAGE_FIELDS,
        "A message's field {}",
    )
    _check_tools(message.get("tool_calls"))
    if isinstance(message.get("content"), str):
        return
    for raw_part in require_list(message.get("content"), "content"):
        part = require_object(raw_part, "a content part")
        if (part_type := part.get("type")) == "file":
            validator.check_inline_file()
        require_choice(
            part_type, ["text", "refusal", "image_url"], Code.INPUT_NOT_ALLOWED, "The content part"
        )
        require_known_fields(part, ["type", str(part_type)], "A content part's field {}")
        if part_type == "image_url":
            validator.add_inline_image(require_object(part.get("image_url"), "image_url").get("url"))


def _check_tools(tools: object) -> None:
    for tool in require_list(tools, "tools"):
        require_choice(
            require_object(tool, "a tool").get("type", "function"),
            _TOOL_TYPES,
            Code.TOOL_NOT_ALLOWED,
            "The tool",
        )


def _check_tool_choice(choice: object) -> None:
    if isinstance(choice, dict):
        _check_tools(require_optional_object(choice.get("allowed_tools"), "allowed_tools").get("tools"))
        choice = choice.get("type", "")
    if choice is not None:
        allowed = _TOOL_TYPES | split_names("none auto required allowed_tools")
        require_choice(choice, allowed, Code.TOOL_NOT_ALLOWED, "The tool choice")


_PATH: Final = "/chat/completions"
ENDPOINT: Final = Endpoint(
    f"/v1{_PATH}",
    # The most expensive image is one of eight tiles on gpt-4o-mini, at 48,169 tokens.
    {"openai": ProviderRoute(path=_PATH, pad_tokens=256, image_tokens=50_000), "xai": build_xai_route(_PATH)},
    _validate_body,
)
