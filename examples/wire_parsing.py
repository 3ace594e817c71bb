"""One captured exchange becomes a turn, a title and a quota reading, with no files, sockets or clock."""

import json

from ccxray_core import agents, wire

request = {
    "model": "claude-opus-5-6",
    "system": "Be brief.",
    "tools": [{"name": "mcp__notes__search", "input_schema": {"type": "object"}}],
    "messages": [{"role": "user", "content": "Find my notes on caching"}],
}
usage = {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 1}
search = {"type": "tool_use", "id": "toolu_1", "name": "mcp__notes__search", "input": {}}
events = [
    {"type": "message_start", "message": {"id": "msg_1", "model": "claude-opus-5-6", "usage": usage}},
    {"type": "content_block_start", "index": 0, "content_block": search},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 50}},
    {"type": "message_stop"},
]
chunks = [(0.25 * index, wire.encode_event(event)) for index, event in enumerate(events)]

# The response alone.
turn = wire.parse_message_stream(b"".join(chunk for _, chunk in chunks))
print(f"{turn.usage.context_tokens} in, {turn.usage.output_tokens} out; calls {turn.tool_calls[0].name}")

# The whole exchange, which also identifies the agent and the session.
capture = wire.Capture(
    api="messages",
    request_headers={"x-claude-code-session-id": "s1"},
    request=json.dumps(request).encode(),
    response_headers={"anthropic-ratelimit-unified-5h-utilization": "0.42"},
    chunks=chunks,
)
(observation,) = agents.Observer().observe(capture)
(turn,) = observation.turns
print(f"{turn.agent}, {observation.titles[0].text!r}: first token after {turn.first_token_seconds} s")
print(f"MCP server {turn.prompt.tools[0].server}; {observation.quotas[0].used_percent:.0f}% of the plan used")
