"""Databases written by each release, and migration between formats."""

import copy
import sqlite3
from compression import zstd
from contextlib import closing

import pytest

import transcript_files as files
from ccxray_core import History, RecordError
from ccxray_core.analysis import plain
from ccxray_core.history._storage import _database
from ccxray_core.history._storage._migrations import MIGRATIONS
from conversations import (
    EXPECTED_TIMELINE,
    summarize_timeline,
)
from history_sample import CURRENT_FORMAT, SAMPLE_DIRECTORY, write_sample_history
from turns import build_turn, record_turns


def run_all_queries(history):
    ids = [row["id"] for row in history.turns()]
    summaries = [copy.replace(summary, as_of=0) for summary in history.summaries().items]
    other_results = [
        history.search("looking"),
        history.prompt_versions("s1"),
        history.quotas(),
        history.footprint(),
    ]
    return (
        list(history.turns()),
        plain([summaries, list(map(history.turn, ids)), other_results]),
        list(map(history.bodies, ids)),
    )


def open_released_history(format_number, directory):
    directory.mkdir()
    compressed_path = SAMPLE_DIRECTORY / f"history-{format_number}.sqlite3.zst"
    (directory / "history.sqlite3").write_bytes(zstd.decompress(compressed_path.read_bytes()))
    return History.open(directory)


def read_schema(directory):
    with closing(sqlite3.connect(directory / "history.sqlite3")) as db:
        return db.execute(
            "SELECT name, sql FROM sqlite_master WHERE name NOT GLOB 'words_*' ORDER BY 1"
        ).fetchall()


@pytest.mark.parametrize("format_number", range(1, CURRENT_FORMAT + 1))
def test_released_database_gives_same_results_as_newly_written_one(home, tmp_path, format_number):
    with (
        open_released_history(format_number, tmp_path / "old") as old,
        History.open(write_sample_history(home)) as new,
    ):
        assert run_all_queries(old) == run_all_queries(new)
        assert read_schema(old.path) == read_schema(new.path)
        assert (old.totals().turns, old.totals().output_tokens, old.summary("s1").is_starred) == (5, 45, True)
        assert summarize_timeline(old.turn("a")) == summarize_timeline(old.turn("r1")) == EXPECTED_TIMELINE
        assert old.import_transcripts({}, home).new_turns == 0
        old.prune(old.plan_prune(session=files.PARENT))
        assert [hit.turn_id for hit in old.search("looking").items] == ["a"]
    with closing(sqlite3.connect(old.path / "history.sqlite3")) as db:
        assert db.execute("SELECT COUNT(*) FROM words WHERE words MATCH 'looking'").fetchone() == (1,)


def test_migration_backs_up_database_and_older_release_then_rejects_it(tmp_path, monkeypatch):
    with (
        open_released_history(CURRENT_FORMAT, tmp_path / "state") as running,
        History.open(running.path) as upgraded,
    ):
        initial_totals = running.totals()
        with monkeypatch.context() as patch:
            patch.setattr(_database, "MIGRATIONS", [*MIGRATIONS, "DELETE FROM sums; SELECT nonsense"])
            with pytest.raises(RecordError):
                upgraded.totals()
            patch.setattr(_database, "MIGRATIONS", [*MIGRATIONS, "DELETE FROM stars"])
            assert (upgraded.totals(), upgraded.stars()) == (initial_totals, [])
        for older_history in (running, History.open(running.path)):
            with pytest.raises(
                RecordError, match=rf"A newer ccxray wrote .*format {CURRENT_FORMAT + 1}.*Upgrade"
            ):
                record_turns(older_history, build_turn("late"))
    backup = running.path / f"history-format-{CURRENT_FORMAT}.sqlite3"
    assert backup.stat().st_mode & 0o777 == 0o600
    backup.replace(running.path / "history.sqlite3")
    with History.open(running.path) as restored:
        assert (restored.totals(), len(restored.stars())) == (initial_totals, 1)
