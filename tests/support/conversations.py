"""One sample conversation in each wire format and each agent's transcript format."""

import json

import transcript_files as files
from ccxray_core.observation import Bodies
from ccxray_core.wire import encode_event

EXPECTED_TIMELINE = [
    ("prompt", "Mend <b>it</b>", None),
    ("thinking", "Hm.", None),
    ("text", "Looking.", None),
    ("tool_call", '{"command":"ls"}', "no such file"),
]
SYSTEM_REMINDER = "<system-reminder>\nBe brief.\n</system-reminder>"
THINKING_BLOCK, TEXT_BLOCK = {"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Looking."}
TOOL_USE_BLOCK = files.build_tool_use("c1", "Bash", command="ls")
RESPONSE_ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    {"type": "function_call", "call_id": "c1", "name": "shell", "arguments": '{"command":"ls"}'},
]
USER_MESSAGE = {
    "role": "user",
    "content": [{"type": "text", "text": SYSTEM_REMINDER}, {"type": "text", "text": "Mend <b>it</b>"}],
}
FUNCTION_CALL_OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "no such file"}
TOOL_RESULT_BLOCK = {
    "type": "tool_result",
    "tool_use_id": "c1",
    "content": [{"type": "text", "text": "no such file"}],
}


def build_bodies(request, response=b"{}", **other_fields):
    response = response if isinstance(response, bytes) else json.dumps(response).encode()
    return Bodies(request=json.dumps(request).encode(), response=response, **other_fields)


def summarize_timeline(detail):
    return [(entry.kind, entry.text, entry.result) for entry in detail.timeline]


def build_message_stream():
    events = []
    for index, (block, name, text) in enumerate(
        [
            (THINKING_BLOCK, "thinking", "Hm."),
            (TEXT_BLOCK, "text", "Looking."),
            (TOOL_USE_BLOCK, "partial_json", '{"command": "ls"}'),
        ]
    ):
        events.append(
            {"type": "content_block_start", "index": index, "content_block": block | {name: "", "input": {}}}
        )
        events += [{"type": "content_block_delta", "index": index, "delta": {name: char}} for char in text]
    return b"".join(map(encode_event, events))


FOLLOW_UP_REQUEST = {
    "messages": [
        USER_MESSAGE,
        {"role": "assistant", "content": [TOOL_USE_BLOCK]},
        {"role": "user", "content": [TOOL_RESULT_BLOCK]},
    ]
}
CHAT_CALL = {"id": "c1", "type": "function", "function": {"name": "shell", "arguments": '{"command":"ls"}'}}


def build_claude_transcript(home):
    rows = [
        files.build_user_row(USER_MESSAGE["content"]),
        *(
            files.build_assistant_row("m1", 9, block)
            for block in (THINKING_BLOCK, TEXT_BLOCK, TOOL_USE_BLOCK)
        ),
    ]
    return files.get_claude_path(home), [
        *rows,
        files.build_user_row([TOOL_RESULT_BLOCK]),
        files.build_assistant_row("m2", 9, TEXT_BLOCK, at=9),
    ]


def build_codex_transcript(home):
    items = [
        files.build_codex_row("response_item", **item)
        for item in (USER_MESSAGE | {"type": "message"}, *RESPONSE_ITEMS, FUNCTION_CALL_OUTPUT)
    ]
    return files.get_rollout_path(home), [
        *files.build_codex_header(),
        *items[:-1],
        files.build_usage_record_row("r1", 9),
        items[-1],
        files.build_usage_record_row("r2", 9, at=20),
    ]


def build_grok_transcript(home):
    chunks = [
        ("user_message", "Mend <b>it</b>"),
        ("agent_thought", "Hm."),
        ("agent_message", "Look"),
        ("agent_message", "ing."),
    ]
    rows = [files.build_grok_row(f"{kind}_chunk", content={"text": text}) for kind, text in chunks]
    rows.append(
        files.build_grok_row("tool_call", toolCallId="c1", title="shell", rawInput='{"command":"ls"}')
    )
    rows.append(
        files.build_grok_row(
            "tool_call_update",
            toolCallId="c1",
            status="failed",
            rawOutput={"output_for_prompt": "no such file"},
        )
    )
    return files.write_grok_session(home, files.PARENT, []), [*rows, files.build_completed_row("p1", 9, 2)]
