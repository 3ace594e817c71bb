"""The steps of a fake provider's script, and their conversion to Responses objects and events."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs

JsonObject = dict[str, Any]
"""A decoded JSON object."""

DELTA_CHARACTERS = 16
"""The length of the text or arguments in one streamed delta."""

_OUTPUT_CAP_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


def say(text: str) -> JsonObject:
    """Build an assistant message.

    Args:
        text: The message's text.

    Returns:
        An output item for `Step.items`.
    """
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "role": "assistant", "status": "completed", "content": [part]}


def think(summary: str) -> JsonObject:
    """Build a reasoning item.

    Args:
        summary: The text of the reasoning summary.

    Returns:
        An output item for `Step.items`.
    """
    parts = [{"type": "summary_text", "text": summary}]
    return {"type": "reasoning", "summary": parts, "encrypted_content": "c2VhbGVk"}


def call(name: str, arguments: Mapping[str, object], namespace: str | None = None) -> JsonObject:
    """Build a function call.

    Args:
        name: The tool's name.
        arguments: The arguments, which are encoded as JSON.
        namespace: The tool's namespace, or None if it has none.

    Returns:
        An output item for `Step.items`.
    """
    item = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
    return item | {"namespace": namespace} if namespace else item


def run_script(javascript: str) -> JsonObject:
    """Build a call to Codex's `exec` tool, through which newer models run commands and apply patches.

    Args:
        javascript: The source code of the script.

    Returns:
        An output item for `Step.items`.
    """
    return {"type": "custom_tool_call", "name": "exec", "input": javascript}


def run_shell(command: str) -> JsonObject:
    """Build an `exec` call that makes Codex run a shell command and return its result to the model.

    Args:
        command: The shell command.

    Returns:
        An output item for `Step.items`.
    """
    return run_script(f"text(await tools.exec_command({json.dumps({'cmd': command})}));")


@attrs.frozen
class Step:
    """One scripted response of a `FakeProvider`. All fields except `items` are keyword-only.

    Attributes:
        items: The output items. The default is the message "Done.".
        output_tokens: The output tokens to generate. If they exceed the request's output cap, the response
            stops at the cap and is incomplete.
        input_tokens: The input tokens to bill, or None to bill what the token count endpoint reports.
        cached_tokens: The part of the input that is read from the cache, in any API.
        cache_write_tokens: The part of the input that is written to the cache, in any API.
        cache_write_1h_tokens: The part of `cache_write_tokens` that the Messages API caches for one hour.
        reasoning_tokens: The part of `output_tokens` that is reasoning.
        uncapped_reasoning_tokens: Reasoning tokens as xAI may bill them: not limited by the output cap, and
            included in the total but not in the output tokens.
        service_tier: The service tier to report, or None to report the requested one. The Messages API
            reports `standard` for None.
        region: The inference region that the Messages API reports.
        headers: Additional response headers, such as an account's rate limits.
        events: Additional stream events, which are sent after the first event.
        status: The HTTP status. Any status but 200 has an error body. A 5xx or 408 is billed, as it may be by
            a real provider.
        fault: The failure to simulate, or None. `drop` closes the connection before responding, and `cut`
            closes it before the terminal event. `eof` ends the stream cleanly without a terminal event.
            `no_usage` omits the usage, `failed` reports a server error in the response, and `ignore_cap`
            ignores the output cap.
        delay_seconds: The delay before the terminal event.
        until: An event that must be set before the terminal event is sent, or None not to wait.
    """

    items: Sequence[JsonObject] = attrs.field(factory=lambda: [say("Done.")])
    output_tokens: int = attrs.field(default=50, kw_only=True)
    input_tokens: int | None = attrs.field(default=None, kw_only=True)
    cached_tokens: int = attrs.field(default=0, kw_only=True)
    cache_write_tokens: int = attrs.field(default=0, kw_only=True)
    cache_write_1h_tokens: int = attrs.field(default=0, kw_only=True)
    reasoning_tokens: int = attrs.field(default=0, kw_only=True)
    uncapped_reasoning_tokens: int = attrs.field(default=0, kw_only=True)
    service_tier: str | None = attrs.field(default=None, kw_only=True)
    region: str = attrs.field(default="global", kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    events: Sequence[JsonObject] = attrs.field(default=(), kw_only=True)
    status: int = attrs.field(default=200, kw_only=True)
    fault: Literal["drop", "cut", "eof", "no_usage", "failed", "ignore_cap"] | None = attrs.field(
        default=None, kw_only=True
    )
    delay_seconds: float = attrs.field(default=0, kw_only=True)
    until: threading.Event | None = attrs.field(default=None, kw_only=True)


def build_response(
    step: Step, body: Mapping[str, Any], response_number: int, input_tokens: int, now: float
) -> JsonObject:
    """Build the Responses object for `step`, limited by the output cap in the request `body`."""
    output_caps = (
        body[name] for name in _OUTPUT_CAP_FIELDS if body.get(name) is not None and step.fault != "ignore_cap"
    )
    output_tokens = min(step.output_tokens, next(output_caps, step.output_tokens))
    is_capped = output_tokens < step.output_tokens
    reasoning_tokens = min(step.reasoning_tokens, output_tokens)
    output_tokens *= body.get("n") or 1
    total_tokens = input_tokens + output_tokens + step.uncapped_reasoning_tokens
    items = [{**item, "id": f"item_{response_number}_{index}"} for index, item in enumerate(step.items)]
    for item in items:
        if item["type"].endswith("_call"):
            item.update(call_id=f"call_{item['id']}", status="completed")
    return {
        "id": f"resp_{response_number:06d}",
        "object": "response",
        "created_at": int(now),
        "model": body.get("model", ""),
        "status": "incomplete" if is_capped else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_capped else None,
        "output": items,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "service_tier": step.service_tier or body.get("service_tier", "default"),
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {
                "cached_tokens": step.cached_tokens,
                "cache_write_tokens": step.cache_write_tokens,
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": step.uncapped_reasoning_tokens or reasoning_tokens},
            "total_tokens": total_tokens,
        },
    }


def apply_fault(response: JsonObject, step: Step) -> JsonObject:
    """Return `response` as the client receives it under a `no_usage` or `failed` fault of `step`."""
    if step.fault == "no_usage":
        return {**response, "usage": None}
    if step.fault == "failed":
        error = {"code": "server_error", "message": "The fake provider failed, as scripted."}
        return {**response, "status": "failed", "error": error, "usage": None}
    return response


def build_response_events(response: JsonObject) -> list[JsonObject]:
    """Return the numbered events that stream `response`. The last one is the terminal event."""
    return [
        {**event, "sequence_number": sequence_number}
        for sequence_number, event in enumerate(_iter_events(response))
    ]


def _iter_events(response: JsonObject) -> Iterator[JsonObject]:
    null_fields = dict.fromkeys(("usage", "error", "incomplete_details"))
    yield {
        "type": "response.created",
        "response": {**response, **null_fields, "status": "in_progress", "output": []},
    }
    for index, item in enumerate(response["output"]):
        is_message = item["type"] == "message"
        initial_item = {**item, "status": "in_progress", "content": []} if is_message else item
        yield {"type": "response.output_item.added", "output_index": index, "item": initial_item}
        if is_message:
            yield from _iter_text_events(
                item["content"][0], item_id=item["id"], output_index=index, content_index=0
            )
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def _iter_text_events(part: JsonObject, **position_fields: object) -> Iterator[JsonObject]:
    yield {"type": "response.content_part.added", "part": {**part, "text": ""}, **position_fields}
    for start in range(0, len(part["text"]), DELTA_CHARACTERS):
        delta = part["text"][start : start + DELTA_CHARACTERS]
        yield {"type": "response.output_text.delta", "delta": delta, "logprobs": [], **position_fields}
    yield {"type": "response.output_text.done", "text": part["text"], "logprobs": [], **position_fields}
    yield {"type": "response.content_part.done", "part": part, **position_fields}
