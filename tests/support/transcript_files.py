"""Small transcripts with the structure that the real agents write."""

import json
from datetime import UTC, datetime

START = datetime(2026, 3, 2, 12, tzinfo=UTC).timestamp()
DAY = 86_400
PARENT, CHILD, OTHER = (f"0199aaaa-0000-7000-8000-00000000000{n}" for n in (1, 2, 3))


def format_timestamp(at):
    return datetime.fromtimestamp(START + at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def encode_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(rows if isinstance(rows, bytes) else encode_lines(rows))
    return path


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def get_claude_path(home, session=PARENT, directory=".claude"):
    return home / directory / "projects" / "-src-shop" / f"{session}.jsonl"


def build_claude_row(kind, at=0, session=PARENT, **fields):
    common_fields = {"cwd": "/src/shop", "sessionId": session, "version": "2.1.358", "gitBranch": "fix"}
    return {"type": kind, "timestamp": format_timestamp(at), **common_fields, **fields}


def build_claude_usage(output, **more):
    cache = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 30}
    return {"input_tokens": 100, **cache, "output_tokens": output, **more}


def build_assistant_row(message_id, output, *blocks, usage=None, **fields):
    message = {"id": message_id, "model": "claude-opus-4-5", "content": blocks, "stop_reason": "end_turn"}
    return build_claude_row(
        "assistant", message={**message, "usage": usage or build_claude_usage(output)}, **fields
    )


def build_tool_use(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def build_user_row(content, **fields):
    return build_claude_row("user", message={"role": "user", "content": content}, **fields)


def build_tool_result(call_id, content="fine", **flags):
    return build_user_row([{"type": "tool_result", "tool_use_id": call_id, "content": content, **flags}])


def get_rollout_path(home, thread=PARENT, directory=".codex"):
    return home / directory / "sessions/2026/03/02" / f"rollout-2026-03-02T12-00-00-{thread}.jsonl"


def build_codex_row(kind, at=0, **payload):
    return {"timestamp": format_timestamp(at), "type": kind, "payload": payload}


def build_codex_header(thread=PARENT, at=0, **fields):
    return [
        build_codex_row("session_meta", at, id=thread, cwd="/src/shop", cli_version="0.177.4", **fields),
        build_codex_row("turn_context", at, model="gpt-5.5", cwd="/src/shop"),
    ]


def build_codex_usage(output, calls=1):
    return {"input_tokens": 1000 * calls, "cached_input_tokens": 900 * calls, "output_tokens": output}


def build_token_count_row(output, total, calls, at=10, **fields):
    info = {
        "total_token_usage": build_codex_usage(total, calls),
        "last_token_usage": build_codex_usage(output),
    }
    return build_codex_row(
        "event_msg", at, type="token_count", info={**info, "model_context_window": 258_400}, **fields
    )


def build_usage_record_row(response_id, output, thread=PARENT, at=10):
    return build_codex_row(
        "token_usage_record", at, response_id=response_id, thread_id=thread, usage=build_codex_usage(output)
    )


def build_item_row(kind, **fields):
    return build_codex_row("response_item", type=kind, **fields)


def build_event_row(kind, **fields):
    return build_codex_row("event_msg", type=kind, **fields)


def build_grok_row(kind, at=0, author=PARENT, **update):
    meta = {"eventId": f"{author}-{at}", "agentTimestampMs": int(START + at) * 1000}
    return {
        "timestamp": int(START + at),
        "params": {"update": {"sessionUpdate": kind, **update}, "_meta": meta},
    }


def build_completed_row(prompt_id, output, calls, own_calls=None, **fields):
    token_counts = {"inputTokens": 1000 * calls, "cachedReadTokens": 900 * calls, "outputTokens": output}
    token_counts["modelCalls"] = calls
    usage = {**token_counts, "modelUsage": {"grok-4.6": token_counts}, "numTurns": own_calls or calls}
    return build_grok_row(
        "turn_completed", prompt_id=prompt_id, stop_reason="end_turn", usage=usage, **fields
    )


def write_grok_session(home, session, rows, parent=None, **summary):
    project = home / ".grok/sessions/%2Fsrc%2Fshop"
    kind = "subagent" if parent else "headless"
    write_rows(
        project / session / "summary.json", [{"info": {"cwd": "/src/shop"}, "session_kind": kind, **summary}]
    )
    if parent:
        write_rows(project / parent / "subagents" / session / "meta.json", [{"parent_session_id": parent}])
    return write_rows(project / session / "updates.jsonl", rows)


def generate_transcripts(rng, home):
    """Return random transcript bytes by path for every agent, with a damaged line in four of the files."""
    claude_rows, legacy_codex_rows, codex_rows, grok_rows = (
        [build_user_row("Mend the cart")],
        build_codex_header(),
        build_codex_header(OTHER),
        [],
    )
    total = 0
    for n in range(1, 9):
        output = rng.randrange(1, 999)
        total += output
        for block in range(rng.randrange(1, 4)):
            call_id = f"t{n}.{block}"
            claude_rows += [
                build_assistant_row(f"m{n}", output + block, build_tool_use(call_id, "Bash"), at=n),
                build_tool_result(call_id, is_error=n % 2 == 0),
            ]
        legacy_codex_rows += [
            build_item_row("function_call", call_id=f"o{n}", name="shell"),
            build_item_row("function_call_output", call_id=f"o{n}", output=f"Exit code: {n % 2}"),
        ]
        legacy_codex_rows += [
            build_token_count_row(output, total, n, 9 * n + repeat) for repeat in range(rng.randrange(1, 3))
        ]
        codex_rows += [
            build_item_row("custom_tool_call", call_id=f"n{n}", name="exec", input="tools.apply_patch('é')"),
            build_usage_record_row(f"r{n}", output, OTHER, n),
            build_codex_row("compacted", compaction_response_id=f"r{n}" if n == 4 else None),
            build_event_row(
                "item_completed", item={"type": "FileChange", "id": "exec-1", "status": "failed"}
            ),
            build_item_row("custom_tool_call_output", call_id=f"n{n}", output=[]),
            build_token_count_row(output, total, n),
        ]
        grok_rows += [
            build_grok_row("tool_call", toolCallId=f"g{n}", title="grep"),
            build_completed_row(f"p{n}", output, 2, at=n),
        ]
    fork_rows = [*build_codex_header(CHILD, 500, forked_from_id=PARENT), build_token_count_row(1, 1, 1, 900)]
    for rows in (claude_rows, legacy_codex_rows, codex_rows, grok_rows):
        rows.insert(rng.randrange(2, len(rows)), "not a row")
    paths = [
        get_claude_path(home),
        get_rollout_path(home),
        get_rollout_path(home, OTHER),
        get_rollout_path(home, CHILD),
    ]
    paths.append(write_grok_session(home, PARENT, []))
    return dict(
        zip(
            paths,
            map(encode_lines, (claude_rows, legacy_codex_rows, codex_rows, fork_rows, grok_rows)),
            strict=True,
        )
    )
