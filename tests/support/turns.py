"""Synthetic turns, and Claude transcripts that contain them."""

import json
from datetime import UTC, datetime

from ccxray_core import ToolCall, Turn, Usage
from ccxray_core.observation import Observation

SONNET = "claude-sonnet-4-5"
START = datetime(2026, 11, 2, 12, tzinfo=UTC).timestamp()
SECRET = "sk-ant-api03-" + "Ab1" * 12


def build_usage(uncached=100, output=10, read=0, written=0, **other_counts):
    return Usage(
        input_tokens=uncached,
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        **other_counts,
    )


def build_turn(name="r1", at=0, **fields):
    """Build a main turn with the response id `name` that starts `at` seconds after `START`."""
    defaults = {
        "agent": "claude",
        "provider": "anthropic",
        "model": SONNET,
        "session_id": "s1",
        "role": "main",
    }
    defaults |= {"usage": build_usage(), "cwd": "/code/app", "tool_calls": (), "started_at": START + at}
    return Turn(response_id=name, **defaults | fields)


def build_tool_call(call_id, *names, **fields):
    return ToolCall(call_id=call_id, name=names[0], counts_as=names, **fields)


def record_turns(history, *turns, keep_text=True, **observation_fields):
    history.add(Observation(turns=turns, **observation_fields), keep_text=keep_text)


def write_transcript(
    home, session="s1", *, ids=("r1",), prompt="Fix the bug", output=10, cwd="/code/app", calls=()
):
    """Write a Claude transcript with one response for each of `ids`, and return its path."""
    common_fields = {
        "sessionId": session,
        "cwd": cwd,
        "gitBranch": "main",
        "timestamp": "2026-11-02T12:00:05Z",
    }
    rows = [{"type": "user", "message": {"role": "user", "content": prompt}}]
    for response_id in ids:
        content = [
            {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": "a.py"}}
            for call_id in calls
        ]
        usage = {"input_tokens": 100, "output_tokens": output, "cache_read_input_tokens": 0}
        usage["cache_creation_input_tokens"] = 0
        rows.append(
            {
                "type": "assistant",
                "message": {"id": response_id, "model": SONNET, "content": content, "usage": usage},
            }
        )
    path = home / f".claude/projects/app/{session}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(common_fields | row) + "\n" for row in rows))
    return path


def read_history_bytes(history):
    """Close `history`, and return the concatenated contents of the files in its directory."""
    history.close()
    return b"".join(path.read_bytes() for path in history.path.iterdir() if path.is_file())
