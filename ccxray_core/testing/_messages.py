"""Convert a scripted Responses object to the format of Anthropic's Messages API."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ._script import DELTA_CHARACTERS, JsonObject, Step


def find_request_error(body: Mapping[str, Any]) -> str | None:
    """Return the reason that Anthropic would reject the request `body` with HTTP 400, or None."""
    thinking_budget = (body.get("thinking") or {}).get("budget_tokens")
    if "max_tokens" not in body:
        return "max_tokens is required."
    if thinking_budget is not None and not 1_024 <= thinking_budget < body["max_tokens"]:
        return "budget_tokens must be at least 1024, and less than max_tokens."
    return None


def build_message(response: JsonObject, step: Step) -> JsonObject:
    """Convert `response` to a message object, with the cache usage, tier and region of `step`."""
    usage = response["usage"]
    cache_write_tokens, cache_write_1h_tokens = step.cache_write_tokens, step.cache_write_1h_tokens
    content = [_build_content_block(item) for item in response["output"]]
    stop_reason = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    return {
        "id": response["id"],
        "type": "message",
        "role": "assistant",
        "model": response["model"],
        "content": content,
        "stop_reason": "max_tokens" if response["status"] == "incomplete" else stop_reason,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage["input_tokens"] - step.cached_tokens - cache_write_tokens,
            "cache_read_input_tokens": step.cached_tokens,
            "cache_creation_input_tokens": cache_write_tokens,
            "cache_creation": {
                "ephemeral_5m_input_tokens": cache_write_tokens - cache_write_1h_tokens,
                "ephemeral_1h_input_tokens": cache_write_1h_tokens,
            },
            "output_tokens": usage["output_tokens"],
            "output_tokens_details": {"thinking_tokens": usage["output_tokens_details"]["reasoning_tokens"]},
            "service_tier": step.service_tier or "standard",
            "inference_geo": step.region,
        },
    }


def build_message_events(message: JsonObject, step: Step) -> tuple[list[JsonObject], list[JsonObject]]:
    """Return the content events and the terminal events that stream `message`."""
    usage = message["usage"]
    initial_usage = {**usage, "output_tokens": 1, "output_tokens_details": None}
    content_events: list[JsonObject] = [
        {
            "type": "message_start",
            "message": {**message, "content": [], "stop_reason": None, "usage": initial_usage},
        }
    ]
    for index, block in enumerate(message["content"]):
        content_events += [{**event, "index": index} for event in _iter_block_events(block)]
    if step.fault == "failed":
        error = {"type": "api_error", "message": "The fake provider failed, as scripted."}
        return content_events, [{"type": "error", "error": error}]
    delta_event = {
        "type": "message_delta",
        "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
        "usage": {name: usage[name] for name in ("output_tokens", "output_tokens_details")},
    }
    return content_events, [
        {**delta_event, "usage": {}} if step.fault == "no_usage" else delta_event,
        {"type": "message_stop"},
    ]


def _build_content_block(item: JsonObject) -> JsonObject:
    if item["type"] == "message":
        return {"type": "text", "text": item["content"][0]["text"]}
    if item["type"] == "reasoning":
        return {
            "type": "thinking",
            "thinking": item["summary"][0]["text"],
            "signature": item["encrypted_content"],
        }
    if item["type"] != "function_call":
        raise ValueError(
            f"the Messages API has no equivalent of a {item['type']} item; use say, think or call"
        )
    call_id = item["call_id"].replace("call_", "toolu_")
    return {"type": "tool_use", "id": call_id, "name": item["name"], "input": json.loads(item["arguments"])}


def _iter_block_events(block: JsonObject) -> Iterator[JsonObject]:
    """Yield the start, delta and stop events of the content block `block`."""
    empty_fields: JsonObject
    if block["type"] == "tool_use":
        empty_fields, delta_type, field, full_text = (
            {"input": {}},
            "input_json_delta",
            "partial_json",
            json.dumps(block["input"]),
        )
    else:
        field = block["type"]
        empty_fields, delta_type, full_text = (
            dict.fromkeys(block.keys() - {"type"}, ""),
            f"{field}_delta",
            block[field],
        )
    yield {"type": "content_block_start", "content_block": {**block, **empty_fields}}
    for start in range(0, len(full_text), DELTA_CHARACTERS):
        yield {
            "type": "content_block_delta",
            "delta": {"type": delta_type, field: full_text[start : start + DELTA_CHARACTERS]},
        }
    if "signature" in block:
        yield {
            "type": "content_block_delta",
            "delta": {"type": "signature_delta", "signature": block["signature"]},
        }
    yield {"type": "content_block_stop"}
