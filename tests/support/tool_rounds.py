"""Requests that contain rounds of tool calls, in each API's format."""

import json

from gateway_requests import create_client
from policies import MODEL
from providers import CLAUDE

PROMPT = {"role": "user", "content": "Fix it"}


def build_responses_round(index, name, arguments, result):
    call = {
        "type": "function_call",
        "call_id": f"c{index}",
        "name": name,
        "arguments": json.dumps(arguments),
    }
    return [call, {"type": "function_call_output", "call_id": f"c{index}", "output": result}]


def build_messages_round(index, name, arguments, result):
    reminder = {"type": "text", "text": f"<system-reminder>{index}</system-reminder>"}
    return [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": f"c{index}", "name": name, "input": arguments}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": f"c{index}", "content": result}, reminder],
        },
    ]


def build_chat_round(index, name, arguments, result):
    call = {
        "id": f"c{index}",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{index}", "content": result},
    ]


# The round builder, the body field that contains the conversation, and a model that the route accepts.
FORMAT_BY_ROUTE = {
    "responses": (build_responses_round, "input", MODEL),
    "messages": (build_messages_round, "messages", CLAUDE),
    "chat/completions": (build_chat_round, "messages", MODEL),
}
FAILING_MAKE_ROUND = ("shell", {"command": "make"}, "error: no rule")


def post_tool_rounds(gateway, rounds, route="responses", *, then=(), headers=None):
    """Post a prompt, then `rounds` of `(tool name, arguments, result)`, then the items `then`."""
    build_round, items_field, model = FORMAT_BY_ROUTE[route]
    items = [
        PROMPT,
        *(item for index, tool_round in enumerate(rounds) for item in build_round(index, *tool_round)),
        *then,
    ]
    with create_client(gateway.url, gateway.token) as client:
        return client.post(f"/v1/{route}", json={"model": model, items_field: items}, headers=headers)
