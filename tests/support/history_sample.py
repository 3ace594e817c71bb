"""The sample history that tests compare with the databases written by each release.

Before a release with a new format, run this file with an empty scratch directory as its argument, and commit
the database that it writes to `SAMPLE_DIRECTORY`.
"""

import sys
from compression import zstd
from pathlib import Path

import transcript_files as files
from ccxray_core import History
from ccxray_core.history._storage._migrations import MIGRATIONS
from ccxray_core.observation import Quota, Title
from ccxray_core.turn import Prompt, ToolResult, ToolSchema
from conversations import (
    FOLLOW_UP_REQUEST,
    USER_MESSAGE,
    build_bodies,
    build_codex_transcript,
    build_message_stream,
)
from processes import ROOT
from turns import START, build_tool_call, build_turn, build_usage, record_turns

SAMPLE_DIRECTORY = ROOT / "tests/fixtures/released"
CURRENT_FORMAT = len(MIGRATIONS)


def write_sample_history(home):
    """Write a history that uses every table under `home`, and return its directory."""
    files.write_rows(*build_codex_transcript(home))
    with History.open(home / "state") as history:
        prompt = Prompt(
            system="Be kind.", tools=(ToolSchema(name="mcp__db__q", server="db", size_bytes=400),)
        )
        record_turns(
            history,
            build_turn(
                "a",
                prompt=prompt,
                tool_calls=(build_tool_call("live-call", "Bash", arguments="ls"),),
                launch_id="L",
            ),
            bodies=build_bodies(
                {"messages": [USER_MESSAGE]},
                build_message_stream(),
                original_request=b"{}",
                timeline=[(0.5, 9)],
            ),
            titles=[Title(session_id="s1", text="Mend it")],
            quotas=[Quota(agent="claude", window_minutes=300, used_percent=12, observed_at=START)],
            rate_limited=[("s1", START)],
        )
        failure = ToolResult(call_id="live-call", failures=1, size_bytes=12)
        record_turns(
            history,
            build_turn("b", 9, usage=build_usage(5, 7, 900, 30)),
            bodies=build_bodies(FOLLOW_UP_REQUEST),
            results=[failure],
        )
        record_turns(
            history, build_turn("gone", session_id="pruned"), build_turn("bare", session_id="private")
        )
        history.import_transcripts({}, home)
        history.index_text({}, home)
        history.prune(history.plan_prune(session="pruned"))
        history.prune(history.plan_prune(session="private"), text_only=True)
        history.star("session", "s1")
    return home / "state"


if __name__ == "__main__":
    database_path = write_sample_history(Path(sys.argv[1])) / "history.sqlite3"
    sample_path = SAMPLE_DIRECTORY / f"history-{CURRENT_FORMAT}.sqlite3.zst"
    sample_path.write_bytes(zstd.compress(database_path.read_bytes(), 19))
