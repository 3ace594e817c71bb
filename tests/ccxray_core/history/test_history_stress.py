"""Import under random ordering, corrupted input, `kill -9`, a full disk and a memory limit.

TEST_FUZZ_ROUNDS and TEST_IMPORT_KILLS set the number of fuzzing rounds and of kills.
"""

import json
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from compression import zstd
from contextlib import closing, suppress
from pathlib import Path

import pytest

import transcript_files as files
from ccxray_core import History
from ccxray_core.analysis import Totals, plain
from ccxray_core.observation import Bodies
from ccxray_core.transcripts import MAX_LINE_BYTES
from conversations import (
    CHAT_CALL,
    FOLLOW_UP_REQUEST,
    FUNCTION_CALL_OUTPUT,
    RESPONSE_ITEMS,
    build_claude_transcript,
    build_codex_transcript,
    build_grok_transcript,
    build_message_stream,
)
from corpus import write_corpus
from processes import build_user_environment
from transcript_files import generate_transcripts
from turns import build_tool_call, build_turn, build_usage, record_turns, write_transcript

FUZZ_ROUNDS = int(os.environ.get("TEST_FUZZ_ROUNDS", "25"))
KILL_COUNT = int(os.environ.get("TEST_IMPORT_KILLS", "6"))
CCXRAY = str(Path(sys.executable).with_name("ccxray"))
EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    2**63,
    10**15,
    10**30,
    1e308,
    "",
    "\ud800",
    "\0",
    "../..",
    "x" * 300,
    [],
    {},
    [[]],
    [None],
    {"type": {}},
]


@pytest.mark.parametrize("seed", range(10))
def test_totals_are_same_for_any_order_of_live_and_imported_copies(history, home, seed):
    rng = random.Random(seed)
    usage = build_usage(100, 10, 900, None)
    codex_fields = {"session_id": "codex", "agent": "codex", "usage": usage, "model": "gpt-5.5"}
    live_turns = [
        build_turn("m1", session_id="claude", usage=None, tool_calls=(build_tool_call("c1", "Bash"),)),
        build_turn("m2", session_id="claude", usage=build_usage(100, 7, 900, 30)),
        build_turn("r1", **codex_fields),
        build_turn("r2", **codex_fields | {"session_id": files.OTHER}),
        *(
            build_turn(f"g{n}", prompt_id="p1", **codex_fields | {"session_id": "grok", "model": "grok-4.6"})
            for n in (1, 2)
        ),
    ]
    assistant_rows = [
        files.build_assistant_row("m1", 5, files.build_tool_use("c1", "Bash")),
        files.build_assistant_row("m2", 7),
    ]
    transcript_writers = [
        lambda: files.write_rows(
            files.get_claude_path(home, "claude"), [row | {"sessionId": "claude"} for row in assistant_rows]
        ),
        lambda: files.write_rows(
            files.get_claude_path(home, "fork"), [row | {"forkedFrom": {}} for row in assistant_rows]
        ),
        lambda: files.write_rows(
            files.get_rollout_path(home),
            [*files.build_codex_header("codex"), files.build_usage_record_row("r1", 10, "codex")],
        ),
        lambda: files.write_rows(
            files.get_rollout_path(home, files.OTHER),
            [*files.build_codex_header(files.OTHER), files.build_token_count_row(10, 10, 1)],
        ),
        lambda: files.write_grok_session(
            home, "grok", [files.build_completed_row("p1", 50, 3, author="grok")]
        ),
    ]
    for step in rng.sample([*live_turns, *transcript_writers] * 2, 22):
        step() if callable(step) else record_turns(history, step)
        rng.choice([history.import_transcripts, history.index_text, history.totals])()
    history.import_transcripts()
    summaries = history.summaries().items
    counts_by_session = {
        summary.id: (summary.totals.turns, summary.totals.cache_read_tokens, summary.totals.output_tokens)
        for summary in summaries
    }
    assert counts_by_session == {
        "claude": (2, 1_800, 12),
        "codex": (1, 900, 10),
        files.OTHER: (1, 900, 10),
        "grok": (3, 2_700, 50),
    }
    assert Totals.aggregate(summary.totals for summary in summaries) == history.totals()
    assert [(use.name, use.calls) for use in history.tools()] == [("Bash", 1)]


def mutate_value(rng, value):
    """Return `value` with one item, at any depth, removed or replaced by an edge-case value."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.12:
        return rng.choice(EDGE_CASE_VALUES)
    mutated = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    mutated[key] = mutate_value(rng, value[key])
    if rng.random() < 0.05:
        del mutated[key]
    return mutated


def mutate_lines(rng, data, line_prefix=b""):
    lines = data.splitlines()
    for _ in range(1 + len(lines) // 3):
        line_index, sample = rng.randrange(len(lines)), rng.random()
        if sample < 0.8:
            with suppress(ValueError):
                lines[line_index] = (
                    line_prefix
                    + json.dumps(
                        mutate_value(rng, json.loads(lines[line_index].removeprefix(line_prefix)))
                    ).encode()
                )
        elif sample < 0.9:
            lines.insert(line_index, rng.choice(lines))
        else:
            offset = rng.randrange(len(lines[line_index]) + 1)
            lines[line_index] = (
                lines[line_index][:offset] + rng.randbytes(rng.randrange(3)) + lines[line_index][offset + 1 :]
            )
    return b"\n".join(lines) + b"\n"


def generate_sample_files(rng, home):
    content_by_path = generate_transcripts(rng, home)
    for path, rows in (
        build_transcript(home)
        for build_transcript in (build_claude_transcript, build_codex_transcript, build_grok_transcript)
    ):
        content_by_path[path] += files.encode_lines(rows)
    window = {"used_percent": 5, "window_minutes": 300, "resets_at": 1.8e9, "resets_in_seconds": 9}
    rate_limit_row = files.build_token_count_row(
        1, 1, 1, rate_limits={"primary": window, "plan_type": "pro", "limit_id": "x"}
    )
    content_by_path[files.get_rollout_path(home)] += files.encode_lines([rate_limit_row] * 3)
    log_entry = {
        "id": "2026-03-02T12-00-00-000",
        "receivedAt": 1.7e12,
        "elapsed": "1.5",
        "sessionId": "s",
        "status": 200,
    }
    log_entry |= {
        "provider": "anthropic",
        "model": "claude-opus-4-5",
        "usage": files.build_claude_usage(5),
        "beta1m": True,
    }
    log_entry |= {
        "turnToolCalls": {"Bash": 1},
        "turnToolCallIds": {"c": "Bash"},
        "turnToolResults": [{"callId": "c"}],
    }
    return content_by_path | {
        home / ".ccxray/logs/index.ndjson": files.encode_lines(
            [log_entry | {"responseId": f"x{n}"} for n in range(9)]
        )
    }


def check_all_queries(history):
    results = [
        history.projects(),
        history.why().to_json(),
        history.tools(),
        history.search("mend"),
        history.quotas(),
    ]
    for summary in history.summaries().items:
        briefs = history.briefs(summary.id).items
        assert sum(brief.responses for brief in briefs) == summary.totals.turns
        results += [summary, briefs, history.lanes(summary.id), history.makeup(summary.id)]
        results += [history.turn(brief.id) for brief in briefs[-3:]]
    json.dumps(plain(results), allow_nan=False)
    assert sum(row["responses"] for row in history.turns()) == history.totals().turns


@pytest.mark.slow
def test_mutated_transcripts_and_bodies_raise_no_error_and_keep_totals_consistent(tmp_path):
    for seed in range(FUZZ_ROUNDS):
        rng, home = random.Random(seed), tmp_path / f"seed-{seed}"
        for path, data in generate_sample_files(rng, home).items():
            files.write_rows(path, mutate_lines(rng, data))
        with History.open(home / "state") as history:
            problems = history.import_transcripts({}, home).problems
            assert [message for message in problems.values() if "damaged line" not in message] == [], seed
            for n in range(4):
                request = mutate_value(
                    rng,
                    rng.choice([FOLLOW_UP_REQUEST, {"input": [*RESPONSE_ITEMS, FUNCTION_CALL_OUTPUT]}]),
                )
                response_object = rng.choice(
                    [{"output": RESPONSE_ITEMS}, {"choices": [{"message": {"tool_calls": [CHAT_CALL]}}]}]
                )
                responses = [
                    json.dumps(mutate_value(rng, response_object)).encode(),
                    mutate_lines(rng, build_message_stream(), b"data: "),
                ]
                record_turns(
                    history,
                    build_turn(f"live{n}", n),
                    bodies=Bodies(request=json.dumps(request).encode(), response=rng.choice(responses)),
                )
            history.index_text({}, home)
            check_all_queries(history)
        shutil.rmtree(home)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_import_accepts_non_utf8_file_names_and_discards_invalid_durations(history, home):
    name = os.fsdecode(b"caf\xe9")
    files.write_rows(
        files.get_claude_path(home, name, f".claude-{name}"),
        [files.build_assistant_row("m1", 5, session=None)],
    )
    files.write_rows(files.get_rollout_path(home, name), [files.build_token_count_row(5, 5, 1)])
    files.write_grok_session(home, name, [files.build_completed_row("p", 5, 1, author="")])
    log_entry = {"receivedAt": 1.7e12, "sessionId": "s", "usage": files.build_claude_usage(5)}
    files.write_rows(
        home / ".ccxray/logs/index.ndjson",
        [log_entry | {"responseId": elapsed, "elapsed": elapsed} for elapsed in ("inf", "nan", "-5")],
    )
    record_turns(history, build_turn(cwd=f"/code/{name}"))
    assert history.import_transcripts().problems == {}
    assert history.totals().turns == 7
    assert {row["duration_seconds"] for row in history.turns()} == {None}
    history.index_text()
    check_all_queries(history)


# Transactions are small, so that a small corpus has many commit boundaries at which to be killed.
IMPORT_PROGRAM = """
import sys
from unittest.mock import patch
from ccxray_core import History
from ccxray_core.history._ingest import _importer, _indexer, _workers, _writer
# `patch.object` raises if the attribute does not exist.
patch.object(_importer, "_ROWS_PER_TRANSACTION", 60).start()
patch.object(_indexer, "_SEGMENTS_PER_TRANSACTION", 60).start()
if sys.argv[1] == "workers":
    patch.object(_workers, "_PARALLEL_MIN_BYTES", 0).start()
print(flush=True)
with History.open() as history:
    history.import_transcripts()
    history.index_text()
"""


@pytest.mark.subprocess
def test_import_killed_at_random_times_neither_loses_nor_duplicates_turns(home):
    expected_totals, rng, history_directory = write_corpus(home, 6), random.Random(1), home / "ccxray"
    prices = {name: {"input": 1, "output": 2} for name in ("claude-sonnet-4-5", "claude-opus-4-5", "gpt-5.5")}

    def reset_history():
        shutil.rmtree(history_directory, ignore_errors=True)
        History.open().configure(prices=prices)

    def run_import(mode="serial", kill_after=None):
        with subprocess.Popen(
            [sys.executable, "-c", IMPORT_PROGRAM, mode], stdout=subprocess.PIPE
        ) as process:
            process.stdout.readline()
            started_at = time.monotonic()
            with suppress(subprocess.TimeoutExpired):
                process.wait(kill_after)
            process.kill()
        assert process.returncode in (0, -9)
        return process.returncode == -9, time.monotonic() - started_at

    def read_checked_results():
        with History.open() as history, closing(sqlite3.connect(history_directory / "history.sqlite3")) as db:
            assert expected_totals.items() <= history.totals().to_dict().items()
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            hits = sorted(map(repr, history.search("self", limit=10_000).items))
            return hits, history.groups("session"), history.tools()

    reset_history()
    (_, seconds), expected_results, kill_count = run_import(), read_checked_results(), 0
    while kill_count < KILL_COUNT:
        reset_history()
        for _ in range(10):
            was_killed, _ = run_import(
                rng.choice(["serial", "serial", "workers"]), rng.uniform(0, seconds / 2)
            )
            kill_count += was_killed
            if not was_killed:
                break
        else:
            run_import()
        assert read_checked_results() == expected_results


@pytest.mark.parametrize("remount", ["size=600k", "ro"])
@pytest.mark.subprocess
def test_full_or_read_only_disk_is_reported_and_next_import_completes(home, remount):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs Linux namespaces and unshare")
    write_transcript(home)
    large_transcript = write_transcript(home, "s2", ids=[f"m{n}" for n in range(5_000)]).rename(home / "late")
    script = """
        mkdir "$CCXRAY_HOME" && mount -t tmpfs none "$CCXRAY_HOME" && "$0" import >/dev/null || exit 1
        mount -o "remount,$1" "$CCXRAY_HOME" && mv "$2" "$HOME/.claude/projects/app/s2.jsonl" || exit 1
        "$0" usage --json && exit 1
        mount -o remount,rw,size=50m "$CCXRAY_HOME" && "$0" usage --json --no-import && "$0" usage --json
    """
    process = subprocess.run(
        [*unshare, "sh", "-c", script, CCXRAY, remount, large_transcript],
        env=build_user_environment(),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert ("Read-only file system" if remount == "ro" else "disk is full") in process.stderr
    assert "Check the free disk space" in process.stderr
    assert [json.loads(line)["totals"]["turns"] for line in process.stdout.splitlines()] == [1, 5_001]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces an address space limit")
@pytest.mark.subprocess
def test_oversized_input_is_skipped_within_memory_limit(home):
    valid_lines = files.encode_lines([*files.build_codex_header(), files.build_usage_record_row("r1", 5)])
    path = files.write_rows(files.get_rollout_path(home).with_suffix(".jsonl.zst"), b"")
    with zstd.open(path, "wb") as compressed_file:
        for _ in range(8):
            compressed_file.write(b"x" * MAX_LINE_BYTES)
        compressed_file.write(b"\n" + valid_lines)
    deeply_nested_line = (
        b'{"type":"user","message":{"content":[{"content":' + b"[" * 10**6 + b"]" * 10**6 + b"}]}}\n"
    )
    oversized_usage_row = files.build_assistant_row("wild", 10**14)
    files.write_rows(
        files.get_claude_path(home),
        deeply_nested_line
        + files.encode_lines(
            [
                files.build_user_row("needle " * 2_000_000),
                files.build_assistant_row("m1", 5),
                oversized_usage_row,
            ]
        ),
    )
    log_entry = {
        "receivedAt": 1.7e12,
        "responseId": "x",
        "usage": files.build_claude_usage(5),
        "turnToolCalls": {"Bash": 10**15},
    }
    files.write_rows(home / ".ccxray/logs/index.ndjson", [log_entry])

    def run_with_memory_limit(*arguments):
        def limit_memory():
            resource.setrlimit(resource.RLIMIT_AS, (600 * 2**20,) * 2)

        return subprocess.run(
            [CCXRAY, *arguments, "--json"],
            env=build_user_environment(),
            capture_output=True,
            text=True,
            preexec_fn=limit_memory,
        )

    process = run_with_memory_limit("usage")
    assert process.stderr.count("1 damaged line skipped") == 2, process.stderr
    totals = json.loads(process.stdout)["totals"]
    assert (totals["turns"], totals["output_tokens"], totals["turns_without_usage"]) == (4, 15, 1)
    assert [
        hit["turn_id"] for hit in json.loads(run_with_memory_limit("search", "needle").stdout)["hits"]
    ] == ["m1"]
    with History.open() as history:
        assert [(len(entry.text), entry.is_clipped) for entry in history.turn("m1").timeline] == [
            (20_000, True)
        ]
