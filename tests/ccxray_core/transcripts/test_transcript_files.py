"""Discovery of transcripts, and incremental reading of growing, rewritten and damaged files."""

import os
import pickle
import random
import subprocess
import sys
import tracemalloc
from codecs import BOM_UTF8
from compression import zstd

import pytest

from ccxray_core import transcripts
from ccxray_core.errors import RecordError
from ccxray_core.history import History
from transcript_files import (
    PARENT,
    append_bytes,
    build_assistant_row,
    build_claude_usage,
    build_codex_header,
    build_tool_result,
    build_usage_record_row,
    encode_lines,
    generate_transcripts,
    get_claude_path,
    get_rollout_path,
    write_grok_session,
    write_rows,
)

LINE_1, LINE_2, LINE_3 = (encode_lines([build_assistant_row(f"m{index}", index)]) for index in (1, 2, 3))


def read_transcript(home, cursor=None):
    """Read the only transcript in `home`. Return each turn's output tokens, and the last batch."""
    (transcript_file,) = transcripts.discover_transcripts({}, home)
    batches = list(transcripts.read_batches(transcript_file, cursor))
    return [turn.usage.output_tokens for batch in batches for turn in batch.observation.turns], batches[-1]


def test_discovery_finds_each_file_once_in_every_agent_home(home, tmp_path):
    for directory in (".claude", ".claude-work", ".config/claude"):
        write_rows(get_claude_path(home, directory=directory), LINE_1)
    write_rows(get_rollout_path(home, directory=".codex-side"), LINE_1)
    write_rows(get_rollout_path(tmp_path, directory="elsewhere"), LINE_1)
    write_rows(tmp_path / "old/logs/index.ndjson", LINE_1)
    write_grok_session(home, PARENT, [])
    write_rows(get_claude_path(home).with_suffix("") / "tool-results/output.jsonl", LINE_1)
    (home / ".claude-link").symlink_to(home / "nowhere")
    (home / ".claude-zlink").symlink_to(home / ".claude")
    (home / ".claude/projects/loop").symlink_to(home / ".claude/projects")
    environ = {
        "CLAUDE_CONFIG_DIR": str(home / ".claude-work"),
        "CODEX_HOME": str(tmp_path / "elsewhere"),
        "CCXRAY_HOME": str(tmp_path / "old"),
    }
    transcript_files = transcripts.discover_transcripts(environ, home)
    assert sorted(
        f"{transcript_file.agent} {transcript_file.account}" for transcript_file in transcript_files
    ) == [
        *("ccxray default", "claude default", "claude default", "claude work"),
        *("codex elsewhere", "codex side", "grok default"),
    ]
    assert not any("loop" in transcript_file.path for transcript_file in transcript_files)
    assert pickle.loads(pickle.dumps(transcript_files)) == transcript_files


@pytest.mark.subprocess
def test_discovery_does_not_import_parsers(home):
    write_rows(get_claude_path(home), LINE_1)
    program = (
        "import pathlib, sys; from ccxray_core.transcripts import discover_transcripts;"
        "print(len(discover_transcripts({}, pathlib.Path.home())), 'msgspec' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"


@pytest.mark.parametrize(
    "data",
    [
        BOM_UTF8 + LINE_1 + LINE_2,
        (LINE_1 + LINE_2).replace(b"\n", b"\r\n"),
        b"\n \n" + LINE_1 + b"\r\n\n" + LINE_2 + b"\n",
        LINE_1 + LINE_2.rstrip(),
        LINE_1 + BOM_UTF8 + LINE_2.rstrip(),
        LINE_1 + LINE_2.replace(b"fix", "a\u2028b\u0085c".encode()),
        LINE_1 + LINE_2.replace(b"fix", b"half \\ud83d"),
        LINE_1 + LINE_2.replace(b"fix", b"latin \xe9"),
        LINE_1 + LINE_2.replace(b'"fix"', b"[7]").replace(b'"content": []', b'"content": [3, {"name": {}}]'),
    ],
    ids=[
        "bom",
        "crlf",
        "blank",
        "no final newline",
        "bom and no final newline",
        "separators",
        "surrogate",
        "not utf-8",
        "wrong types",
    ],
)
def test_reader_tolerates_bom_line_endings_and_invalid_text(home, data):
    write_rows(get_claude_path(home), data)
    output_counts, batch = read_transcript(home)
    assert (output_counts, batch.damaged_lines, batch.unknown_records) == ([1, 2], 0, {})


@pytest.mark.parametrize(
    "line",
    [
        LINE_2[:90],
        b"\0" * 99,
        b"[1]",
        b'{"a":' * 100_000,
        b'{"type": "assistant", "message": "gone"}',
        *(
            encode_lines([build_assistant_row("m2", 0, usage=build_claude_usage(invalid_count))])
            for invalid_count in ("2", -2, 10**30, True)
        ),
    ],
    ids=range(9),
)
def test_reader_counts_damaged_line_and_continues(home, line):
    path = write_rows(get_claude_path(home), LINE_1 + line + b"\n")
    output_counts, batch = read_transcript(home)
    append_bytes(path, LINE_3)
    later_output_counts, batch = read_transcript(home, batch.cursor)
    assert (output_counts + later_output_counts, batch.damaged_lines) == ([1, 3], 1)


def test_reader_defers_incomplete_last_line_and_resumes_from_cursor(home):
    path = write_rows(
        get_claude_path(home), LINE_1 + encode_lines([build_tool_result("a", "x" * 7_000_000)]) + LINE_2[:50]
    )
    output_counts, batch = read_transcript(home)
    assert (output_counts, batch.damaged_lines) == ([1], 0)
    append_bytes(path, LINE_2[50:])
    output_counts, batch = read_transcript(home, batch.cursor)
    assert (output_counts, batch.observation.results, batch.damaged_lines) == ([2], [], 0)
    assert read_transcript(home, batch.cursor)[0] == []


@pytest.mark.parametrize(
    ("data", "output_counts"),
    [(LINE_3, [3]), (LINE_1 + LINE_3, [1, 3]), (LINE_3 + LINE_2 + LINE_1, [3, 2, 1]), (b"", [])],
    ids=["shorter", "same size", "longer", "empty"],
)
def test_reader_restarts_when_file_is_rewritten(home, data, output_counts):
    path = write_rows(get_claude_path(home), LINE_1 + LINE_2)
    cursor = read_transcript(home)[1].cursor
    path.write_bytes(data)
    assert read_transcript(home, cursor)[0] == output_counts


def test_reader_restarts_when_cursor_is_invalid(home):
    write_rows(get_claude_path(home), LINE_1)
    assert read_transcript(home, b"\xc1 nonsense")[0] == [1]


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_reader_parses_50_mb_line_in_bounded_memory(home):
    write_rows(
        get_claude_path(home), LINE_1 + encode_lines([build_tool_result("a", "x" * 50_000_000)]) + LINE_2
    )
    (transcript_file,) = transcripts.discover_transcripts({}, home)
    batches, peak_bytes = measure_peak_bytes(
        lambda: [batch.observation for batch in transcripts.read_batches(transcript_file, None)]
    )
    assert [result.size_bytes for batch in batches for result in batch.results] == [50_000_000]
    assert sum(len(batch.turns) for batch in batches) == 2
    assert peak_bytes < 120_000_000


@pytest.mark.slow
def test_reader_skips_line_over_size_limit_in_bounded_memory(home):
    path = write_rows(get_claude_path(home), LINE_1)
    os.truncate(path, 4 * transcripts.MAX_LINE_BYTES)
    append_bytes(path, b"\n" + LINE_2)
    (output_counts, batch), peak_bytes = measure_peak_bytes(lambda: read_transcript(home))
    assert (output_counts, batch.damaged_lines) == ([1, 2], 1)
    assert peak_bytes < 2.2 * transcripts.MAX_LINE_BYTES


@pytest.mark.slow
def test_reader_splits_long_file_into_resumable_batches(home):
    write_rows(get_claude_path(home), [build_assistant_row(f"m{index}", index) for index in range(25_000)])
    first_batch, *remaining_batches = transcripts.read_batches(
        *transcripts.discover_transcripts({}, home), None
    )
    assert len(remaining_batches) == 2
    assert read_transcript(home, first_batch.cursor)[0] == list(
        range(len(first_batch.observation.turns), 25_000)
    )


def test_reader_keeps_rows_before_corruption_in_compressed_rollout(home):
    valid_frame = zstd.compress(encode_lines([*build_codex_header(), build_usage_record_row("r1", 5)]))
    write_rows(
        get_rollout_path(home).with_suffix(".jsonl.zst"),
        valid_frame + zstd.compress(encode_lines([build_usage_record_row("r2", 6)]))[:-9],
    )
    output_counts, batch = read_transcript(home)
    assert (output_counts, batch.damaged_lines) == ([5], 1)


def test_import_reports_unreadable_file_and_imports_the_others(home, tmp_path):
    unreadable_path = write_rows(get_rollout_path(home).with_suffix(".jsonl.zst"), b"not zstd")
    with pytest.raises(RecordError, match=unreadable_path.name):
        read_transcript(home)
    damaged_path = write_rows(get_claude_path(home), LINE_1 + b"oops\n" + LINE_2)
    with History.open(tmp_path / "history") as history:
        assert set(history.import_transcripts({}, home).problems) == {str(unreadable_path), str(damaged_path)}
        assert history.totals().output_tokens == 3


@pytest.mark.parametrize("seed", range(12))
def test_incremental_import_equals_single_import(home, tmp_path, seed):
    rng = random.Random(seed)
    unwritten = generate_transcripts(rng, home)
    for path in unwritten:
        write_rows(path, b"")
    with (
        History.open(tmp_path / "incremental") as incremental_history,
        History.open(tmp_path / "reference") as reference_history,
    ):
        while unwritten:
            for path, data in list(unwritten.items()):
                size = rng.choice([rng.randrange(900), data.find(b"\n"), data.find(b"\n") + 1])
                append_bytes(path, data[:size])
                unwritten[path] = data[size:]
            unwritten = {path: data for path, data in unwritten.items() if data}
            incremental_history.import_transcripts({}, home)
        assert len(reference_history.import_transcripts({}, home).problems) == 4
        assert len(list(reference_history.turns())) == 33
        assert sorted(map(repr, incremental_history.turns())) == sorted(map(repr, reference_history.turns()))
        assert incremental_history.totals() == reference_history.totals()
