"""A transcript of each agent in two parts: what the sample has imported, and what is appended afterwards."""

import transcript_files as files

CLAUDE_SESSION, CODEX_SESSION, GROK_SESSION = files.PARENT, files.CHILD, files.OTHER
PADDING = b" " * 10_000 + b"\n"
"""A blank line whose middle is outside the first and last 4 KiB, which a cursor's checksum covers."""


def build_transcripts(home):
    """Map each transcript's path to its imported rows and its appended rows."""
    codex_call = files.build_item_row("function_call", call_id="codex-call", name="shell", arguments="{}")
    grok_call = files.build_grok_row(
        "tool_call", author=GROK_SESSION, toolCallId="grok-call", title="read_file"
    )
    return {
        files.get_claude_path(home, CLAUDE_SESSION): (
            [
                files.build_user_row("First prompt"),
                files.build_assistant_row("claude-1", 11, files.build_tool_use("claude-call", "Read")),
            ],
            [
                files.build_tool_result("claude-call"),
                files.build_user_row("Second prompt"),
                files.build_assistant_row("claude-2", 12, at=20),
            ],
        ),
        files.get_rollout_path(home, CODEX_SESSION): (
            [
                *files.build_codex_header(CODEX_SESSION, git={"branch": "fix"}),
                files.build_event_row("user_message", message="First prompt"),
                files.build_token_count_row(21, 21, 1),
                codex_call,
            ],
            # The repeated running total is no turn, which only the cursor's state can tell.
            [files.build_token_count_row(21, 21, 1), files.build_token_count_row(22, 43, 2, at=20)],
        ),
        home / ".grok/sessions/%2Fsrc%2Fshop" / GROK_SESSION / "updates.jsonl": (
            [files.build_completed_row("grok-1", 31, 1, author=GROK_SESSION), grok_call],
            [files.build_completed_row("grok-2", 32, 1, at=20, author=GROK_SESSION)],
        ),
    }


def write_transcripts(home):
    """Write the first part of each transcript."""
    files.write_grok_session(home, GROK_SESSION, [])
    for path, (rows, _) in build_transcripts(home).items():
        files.write_rows(path, files.encode_lines(rows[:1]) + PADDING + files.encode_lines(rows[1:]))
