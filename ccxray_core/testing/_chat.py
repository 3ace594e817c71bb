"""Convert a scripted Responses object to the Chat Completions and embeddings formats."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._script import DELTA_CHARACTERS, JsonObject, Step


def build_completion(response: JsonObject, step: Step, choice_count: int) -> JsonObject:
    """Convert `response` to a chat completion with `choice_count` identical choices."""
    output, usage = response["output"], response["usage"]
    text = "".join(item["content"][0]["text"] for item in output if item["type"] == "message")
    tool_calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {key: item[key] for key in ("name", "arguments")},
        }
        for item in output
        if item["type"] == "function_call"
    ]
    message = {
        "role": "assistant",
        "content": text or None,
        **({"tool_calls": tool_calls} if tool_calls else {}),
    }
    finish_reason = "length" if response["status"] == "incomplete" else "tool_calls" if tool_calls else "stop"
    completion_usage = {
        name.replace("input_", "prompt_").replace("output_", "completion_"): value
        for name, value in usage.items()
    }
    return {
        "id": response["id"],
        "object": "chat.completion",
        "created": response["created_at"],
        "model": response["model"],
        "service_tier": response["service_tier"],
        "choices": [
            {"index": index, "message": message, "finish_reason": finish_reason}
            for index in range(choice_count)
        ],
        "usage": None if step.fault in ("no_usage", "failed") else completion_usage,
    }


def build_completion_chunks(
    completion: JsonObject, step: Step, body: Mapping[str, Any]
) -> tuple[list[JsonObject], list[JsonObject]]:
    """Return the content chunks and terminal chunks of `completion`. `{}` represents `[DONE]`."""
    common_fields = {**completion, "object": "chat.completion.chunk", "usage": None}

    def build_chunk(choice: JsonObject, delta: JsonObject, finish_reason: str | None = None) -> JsonObject:
        return {
            **common_fields,
            "choices": [{"index": choice["index"], "delta": delta, "finish_reason": finish_reason}],
        }

    choices = completion["choices"]
    content_chunks = [
        build_chunk(choice, delta) for choice in choices for delta in _iter_deltas(choice["message"])
    ]
    if step.fault == "failed":
        return content_chunks, [
            {"error": {"type": "server_error", "message": "The fake provider failed, as scripted."}}
        ]
    terminal_chunks = [build_chunk(choice, {}, choice["finish_reason"]) for choice in choices]
    if (body.get("stream_options") or {}).get("include_usage") and completion["usage"]:
        terminal_chunks.append({**common_fields, "choices": [], "usage": completion["usage"]})
    return content_chunks, [*terminal_chunks, {}]


def build_embeddings_response(response: JsonObject, step: Step, body: Mapping[str, Any]) -> JsonObject:
    """Return an embeddings response with one constant vector for each input in the request `body`."""
    request_input, input_tokens = body.get("input"), response["usage"]["input_tokens"]
    input_count = (
        len(request_input)
        if isinstance(request_input, list) and request_input and not isinstance(request_input[0], int)
        else 1
    )
    return {
        "object": "list",
        "model": response["model"],
        "data": [
            {"object": "embedding", "index": index, "embedding": [0.6, 0.8]} for index in range(input_count)
        ],
        "usage": None
        if step.fault == "no_usage"
        else {"prompt_tokens": input_tokens, "total_tokens": input_tokens},
    }


def _iter_deltas(message: JsonObject) -> Iterator[JsonObject]:
    """Yield the deltas that stream `message`, with text and arguments split every `DELTA_CHARACTERS`."""
    yield {"role": "assistant", "content": ""}
    text = message["content"] or ""
    for start in range(0, len(text), DELTA_CHARACTERS):
        yield {"content": text[start : start + DELTA_CHARACTERS]}
    for index, call in enumerate(message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        yield {"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]}
        for start in range(0, len(arguments), DELTA_CHARACTERS):
            yield {
                "tool_calls": [
                    {"index": index, "function": {"arguments": arguments[start : start + DELTA_CHARACTERS]}}
                ]
            }
