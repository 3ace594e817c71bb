"""Recording, merging, aggregating, redacting and pruning turns."""

import json
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest

from ccxray_core import History, RecordError, Relay
from ccxray_core.history._ingest._writer import BatchWriter
from ccxray_core.history._storage._turn_rows import build_write_batch
from ccxray_core.observation import Bodies, Observation, Quota, Title
from ccxray_core.testing import FakeProvider, Step, call
from ccxray_core.turn import Prompt, ToolResult
from gateway_requests import build_request_body, create_client
from processes import ROOT
from turns import (
    SECRET,
    START,
    build_tool_call,
    build_turn,
    build_usage,
    read_history_bytes,
    record_turns,
    write_transcript,
)


@pytest.mark.parametrize("live_first", [True, False])
def test_live_and_imported_copies_merge_into_one_turn_in_either_order(history, home, live_first):
    write_transcript(home, output=159, calls=["c2"])
    aborted_turn = build_turn(
        usage=None, launch_id="L", tool_calls=(build_tool_call("c1", "Bash"),), first_token_seconds=0.5
    )
    steps = [lambda: record_turns(history, aborted_turn), history.import_transcripts]
    for step in (steps if live_first else steps[::-1]) * 2:
        step()
        assert history.totals().turns == 1
    (row,) = history.turns()
    assert (row["source"], row["output_tokens"], row["git_branch"], row["launch_id"]) == (
        "live",
        159,
        "main",
        "L",
    )
    assert (row["tool_calls"], row["started_at"].timestamp()) == ({"Bash": 1, "Read": 1}, START)
    assert history.totals().output_tokens == 159


def test_import_keeps_turns_when_transcript_is_deleted(history, home):
    write_transcript(home, ids=["r1", "r2"])
    assert history.import_transcripts().new_turns == 2
    assert history.import_transcripts().files == 0
    write_transcript(home).unlink()
    history.import_transcripts()
    assert history.totals().turns == 2


@pytest.mark.subprocess
def test_import_with_workers_stores_every_turn_and_reports_monotonic_progress(history, home):
    for file_index in range(4):
        ids = [f"r{file_index}-{n}" for n in range(3_000)]
        write_transcript(home, f"s{file_index}", ids=ids, prompt="x" * 13_000_000)
    progress_fractions = []
    history.import_transcripts(
        progress=lambda read_bytes, total_bytes: progress_fractions.append(read_bytes / total_bytes)
    )
    assert (history.totals().turns, history.totals().output_tokens) == (12_000, 120_000)
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1


@pytest.mark.subprocess
def test_concurrent_processes_store_each_turn_once(history, home):
    write_transcript(home, ids=[f"shared{n}" for n in range(40)])
    program = """
import sys, ccxray_core, turns
history = ccxray_core.History.open()
history.import_transcripts()
for n in range(40):
    turns.record_turns(history, turns.build_turn(f"shared{n}"), turns.build_turn(f"{sys.argv[1]}-{n}"))
"""
    with ThreadPoolExecutor() as executor:
        list(
            executor.map(
                lambda n: subprocess.check_call(
                    [sys.executable, "-c", program, n], cwd=ROOT / "tests/support"
                ),
                "abc",
            )
        )
    assert history.totals().turns == len(list(history.turns())) == 160


def test_totals_of_any_time_range_equal_sum_of_its_turns(history):
    rng = random.Random(3)
    turns = [
        build_turn(
            f"r{n}",
            rng.choice([rng.uniform(0, 9_000), 900 * n % 9_000]),
            session_id=f"s{n % 3}",
            usage=build_usage(n),
        )
        for n in range(200)
    ]
    record_turns(history, *turns, build_turn("undated", started_at=None))
    for _ in range(100):
        since = START + rng.choice([rng.uniform(0, 9_000), 1_800])
        until = since + rng.choice([100, 900, rng.uniform(1, 5_000)])
        turns_in_range = [turn for turn in turns if since <= turn.started_at < until]
        assert history.totals(since=since, until=until).input_tokens == sum(
            turn.usage.input_tokens for turn in turns_in_range
        )
        assert len(list(history.turns(since=since, until=until))) == len(turns_in_range)
    assert history.totals().turns == 201


def test_groups_and_date_filters_use_given_time_zone(history):
    record_turns(
        history,
        build_turn("a", 6 * 3_600 + 14 * 60),
        build_turn("b", 6 * 3_600 + 15 * 60),
        build_turn("c", started_at=None),
    )
    nepal = ZoneInfo("Asia/Kathmandu")
    assert list(history.groups("day", tz=nepal)) == [None, "2026-11-02", "2026-11-03"]
    assert history.groups("day", tz=UTC)["2026-11-02"].turns == 2
    assert history.totals(until="2026-11-02", tz=nepal).turns == 1
    assert history.totals(since="2026-11-03", tz=nepal).turns == 1
    assert list(history.groups("week", tz=nepal, since="2026-01-01")) == ["2026-11-02"]


def test_project_is_first_cwd_and_filter_matches_whole_path_components(history):
    record_turns(
        history,
        build_turn("a"),
        build_turn("b", 5, cwd="/elsewhere"),
        build_turn("c", session_id="s2", cwd="/code/apple"),
    )
    assert {name: group.turns for name, group in history.groups("project").items()} == {
        "/code/app": 2,
        "/code/apple": 1,
    }
    assert [history.totals(cwd=directory).turns for directory in ("/code/app", "/code/", "/code/a%")] == [
        2,
        3,
        0,
    ]


def test_session_selector_matches_rank_id_prefix_or_title(history):
    titles = [
        Title(session_id="abc-1", text="First words"),
        Title(session_id="abc-1", text="Émile's", is_given=True),
    ]
    record_turns(
        history,
        build_turn("a", session_id="abc-1", usage=build_usage(900)),
        build_turn("b", 60, session_id="abd-2"),
        titles=titles,
    )
    record_turns(history, titles=titles[:1])
    session_ids = [
        history.session(session=selector).id for selector in ("latest", "costliest", "ABD", "émile")
    ]
    assert session_ids == ["abd-2", "abc-1", "abd-2", "abc-1"]
    for selector, message in (("ab", "2 sessions match"), ("zzz", "No session matches")):
        with pytest.raises(RecordError, match=message):
            history.totals(session=selector)


def test_tools_counts_failure_of_multi_tool_script_as_unknown(history):
    record_turns(
        history, results=[ToolResult(call_id="a", failures=1), ToolResult(call_id="mixed", failures=1)]
    )
    calls = (
        build_tool_call("a", "Bash", "Bash"),
        build_tool_call("b", "Bash"),
        build_tool_call("mixed", "Bash", "Edit"),
        build_tool_call("s", "Skill", skill="pdf"),
    )
    record_turns(history, build_turn(tool_calls=calls), results=[ToolResult(call_id="a", failures=None)])
    assert [(use.name, use.calls, use.failures, use.unknown) for use in history.tools()] == [
        ("Bash", 4, 1, 2),
        ("Edit", 1, 0, 1),
        ("Skill", 1, 0, 1),
    ]
    assert [use.name for use in history.tools(skills=True)] == ["pdf"]
    (row,) = history.turns()
    assert (row["tool_failures"], row["tool_outcomes_unknown"]) == (2, 2)


def test_missing_usage_and_price_are_none_instead_of_zero(history):
    record_turns(history, build_turn("a", usage=None, tool_calls=None), build_turn("b", 1, model="mystery-1"))
    row_without_usage, unpriced_row = history.turns()
    assert [
        row_without_usage[name] for name in ("input_tokens", "tool_calls", "tool_failures", "cost_usd")
    ] == [None] * 4
    assert (unpriced_row["cost_usd"], unpriced_row["context_window"]) == (None, None)
    assert (history.totals().turns_without_usage, history.totals().cost.usd) == (1, None)


def test_declared_context_window_applies_to_later_turns_of_same_model(history):
    large_usage = build_usage(79_000)
    record_turns(
        history,
        build_turn("a", usage=large_usage, context_window=1_000_000),
        *(build_turn(f"b{n}", n + 1, usage=large_usage) for n in range(3)),
    )
    assert {(row["context_window"], row["context_window_source"]) for row in history.turns()} == {
        (10**6, "declared")
    }
    assert str(history.session().context) == "8%"


def test_bodies_round_trip_and_repeated_conversation_items_are_stored_once(history):
    rng, items, bodies_by_id = random.Random(1), [], {}
    for n in range(60):
        items += [
            {"type": "note", "text": 'é },{" \u2028'},
            {"type": "result", "text": rng.randbytes(1_500).hex()},
        ]
        request = json.dumps({"turn": n, "input": items}, separators=(",", ":") if n % 2 else None).encode()
        bodies_by_id[f"r{n}"] = Bodies(
            request=request, response=b"data: \xff\n\n", timeline=((0.25, 9),), request_headers={"a": "b"}
        )
        record_turns(history, build_turn(f"r{n}", n), bodies=bodies_by_id[f"r{n}"])
    assert all(history.bodies(turn_id) == bodies for turn_id, bodies in bodies_by_id.items())
    assert len(read_history_bytes(history)) < sum(len(bodies.request) for bodies in bodies_by_id.values()) / 8


def test_add_redacts_credentials_and_known_secrets_and_files_are_owner_only(history):
    deltas = "".join(
        f'data: {{"delta":"{SECRET[offset : offset + 5]}"}}\n\n' for offset in range(0, len(SECRET), 5)
    )
    bodies = Bodies(
        request=json.dumps({"input": f"key:\n{SECRET} and my-own-odd-token"}).encode(),
        response=deltas.encode(),
        request_headers={"authorization": "Bearer my-own-odd-token"},
        response_headers={"set-cookie": "session=1"},
    )
    text_fields = {
        "tool_calls": (build_tool_call("c", "Bash", arguments="x" * 100 + f" {SECRET}"),),
        "prompt": Prompt(system=SECRET),
    }
    record_turns(
        history,
        build_turn(**text_fields),
        bodies=bodies,
        titles=[Title(session_id="s1", text=f"Use {SECRET}")],
    )
    stored_bodies, (row,) = history.bodies("r1"), history.turns()
    assert json.loads(stored_bodies.request) == {"input": "key:\n[redacted] and [redacted]"}
    assert (
        "".join(json.loads(line[6:])["delta"] for line in stored_bodies.response.split(b"\n\n") if line)
        == "[redacted]"
    )
    assert (*stored_bodies.request_headers.values(), *stored_bodies.response_headers.values()) == (
        "[redacted]",
    ) * 2
    assert (row["title"], history.system_prompt(row["system_hash"])) == ("Use [redacted]", "[redacted]")
    assert b"sk-ant" not in read_history_bytes(history)
    assert [path for path in (history.path, *history.path.iterdir()) if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize(
    "settings", [{"exclude": ["/code"]}, {"bodies": False}, {}], ids=["excluded", "setting", "launch"]
)
def test_counters_only_mode_stores_no_text_from_live_turns_or_transcripts(history, home, settings):
    history.configure(**settings)
    text_fields = {
        "tool_calls": (build_tool_call("c", "Bash", arguments="canary"),),
        "prompt": Prompt(system="canary"),
    }
    titles, bodies = [Title(session_id="s1", text="canary")], Bodies(request=b"canary", response=b"")
    record_turns(history, build_turn(**text_fields), titles=titles, bodies=bodies, keep_text=bool(settings))
    record_turns(history, build_turn("side", cwd=None, role="side"), bodies=bodies, keep_text=bool(settings))
    write_transcript(home, prompt="canary")
    history.import_transcripts()
    row = next(iter(history.turns()))
    assert (row["tool_calls"], history.system_prompt(row["system_hash"])) == ({"Bash": 1}, None)
    assert (history.bodies("r1"), history.bodies("side")) == (None, None)
    assert b"canary" not in read_history_bytes(history)


def test_prune_erases_only_selected_turns_and_import_does_not_restore_them(history, home):
    request = json.dumps([{"text": "shared " * 100}, {"text": "canary"}]).encode()
    record_turns(
        history,
        build_turn(),
        bodies=Bodies(request=request, response=b""),
        titles=[Title(session_id="s1", text="canary")],
    )
    retained_bodies = Bodies(request=request.replace(b"canary", b"other"), response=b"")
    record_turns(history, build_turn("r2", session_id="s2", cwd="/other"), bodies=retained_bodies)
    assert history.prune(history.plan_prune(cwd="/code")) == 1
    write_transcript(home, prompt="canary")
    history.import_transcripts()
    assert ([row["id"] for row in history.turns()], history.totals().turns) == (["r2"], 1)
    assert (history.bodies("r1"), history.bodies("r2")) == (None, retained_bodies)
    assert b"canary" not in read_history_bytes(history)
    history.prune(history.plan_prune(session="s2"), text_only=True)
    assert (history.totals().turns, history.bodies("r2")) == (1, None)


def test_old_turns_are_deleted_only_when_retention_is_set(history):
    record_turns(
        history,
        build_turn("old", started_at=time.time() - 400 * 86_400),
        build_turn("new", started_at=time.time()),
    )
    history.import_transcripts()
    assert history.totals().turns == 2
    history.configure(retention_days=30)
    history.import_transcripts()
    assert [row["id"] for row in history.turns()] == ["new"]


def test_quotas_ignores_sample_older_than_stored_one(history):
    for observed_at, used_percent in ((20, 55.0), (10, 5.0)):
        record_turns(
            history,
            quotas=[
                Quota(agent="codex", window_minutes=300, used_percent=used_percent, observed_at=observed_at)
            ],
        )
    assert [(quota.window_name, quota.used_percent) for quota in history.quotas()] == [("5h", 55.0)]


def test_newer_or_corrupt_database_raises_and_is_not_overwritten(history):
    record_turns(history, build_turn())
    history.close()
    path = history.path / "history.sqlite3"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(RecordError, match="Upgrade"):
        History.open().totals()
    path.write_bytes(b"garbage " * 999)
    with pytest.raises(RecordError, match="Restore it"):
        History.open().totals()
    assert path.read_bytes() == b"garbage " * 999


@pytest.mark.slow
def test_turns_table_is_accepted_by_polars_pandas_and_duckdb(history):
    import duckdb
    import pandas
    import polars

    assert polars.DataFrame(history.turns()).height == 0
    record_turns(
        history, build_turn("a", tool_calls=(build_tool_call("c", "Bash"),)), build_turn("b", 1, usage=None)
    )
    turns = history.turns(since="2026-01-01")
    frame = polars.DataFrame(turns)
    assert (frame["input_tokens"].to_list(), frame["input_tokens"].dtype) == ([100, None], polars.Int64)
    assert frame["started_at"][0].timestamp() == START
    assert pandas.DataFrame(turns)["output_tokens"].sum() == 10
    assert pandas.DataFrame.from_arrow(turns)["id"].tolist() == ["a", "b"]
    assert duckdb.execute("SELECT SUM(input_tokens), MAX(tool_calls ->> 'Bash') FROM turns").fetchall() == [
        (100, "1")
    ]


@pytest.mark.parametrize("first_import_index", range(4))
def test_aggregated_imported_row_retains_usage_that_was_not_recorded_live(history, first_import_index):
    """Grok's transcript sums a prompt's three responses, which the relay records separately or not at all."""
    calls = [build_tool_call(f"c{n}", "Bash") for n in range(3)]
    aggregated_turn = build_turn(
        None, usage=build_usage(600, 60), tool_calls=tuple(calls), prompt_id="p", import_key="k", responses=3
    )

    def import_aggregated_turn():
        with history._database.open_transaction(write=True) as db:
            BatchWriter(db, history.settings).write(
                [build_write_batch(Observation(turns=[aggregated_turn]), is_live=False)]
            )

    for n in range(4):
        if n >= first_import_index:
            import_aggregated_turn()
            totals = history.totals()
            assert (totals.turns, totals.input_tokens, totals.context_tokens, totals.output_tokens) == (
                3,
                600,
                600,
                60,
            )
            assert history.tools()[0].calls == 3
        for _ in range(2 * (n < 3)):
            live_turn = build_turn(
                f"r{n}", usage=build_usage(100 * (n + 1), 10 * (n + 1)), tool_calls=(calls[n],), prompt_id="p"
            )
            record_turns(history, live_turn)
    assert [row["source"] for row in history.turns()] == ["live"] * 3


def test_title_call_before_first_turn_stores_no_text_of_excluded_project(history):
    history.configure(exclude=["/secret"])
    bodies, titles = Bodies(request=b"canary", response=b""), [Title(session_id="s1", text="canary")]
    record_turns(
        history, build_turn("title", role="side", cwd="/launched/here"), bodies=bodies, titles=titles
    )
    record_turns(history, build_turn("main", 1, cwd="/secret/app"), bodies=bodies)
    assert history.bodies("title") is None
    assert [(session.project, session.title) for session in history.sessions()] == [("/secret/app", None)]


def test_imported_title_is_erased_by_first_counters_only_turn(history, home):
    write_transcript(home, ids=[], prompt="canary")
    history.import_transcripts()
    record_turns(history, build_turn(), keep_text=False)
    assert history.sessions()[0].title is None


def test_request_key_of_unknown_format_is_redacted_from_all_stored_text(history):
    key = "gw_9f8e7d6c5b4a3210"
    with (
        FakeProvider([Step([call("shell", {"cmd": f"echo {key}"})])]) as provider,
        Relay(provider.url, on_observation=history.add) as relay,
        create_client(relay.url, key) as client,
    ):
        body = build_request_body(instructions=f"Use {key}", input=f"My key is {key}")
        client.post("/v1/responses", json=body, headers={"session-id": "s1", "originator": "codex_exec"})
    (row,), (step,) = history.turns(), history.steps()
    stored_bodies = history.bodies(row["id"])
    texts = [
        stored_bodies.request.decode(),
        stored_bodies.response.decode(),
        step.turn.tool_calls[0].arguments,
    ]
    for text in (*texts, history.system_prompt(row["system_hash"]), row["title"]):
        assert "[redacted]" in text
        assert key not in text


def test_cache_hit_rate_is_none_until_a_turn_reports_cache_counts(history):
    record_turns(history, build_turn("silent", usage=build_usage(read=None, written=None)))
    assert history.totals().cache_hit_rate is None
    record_turns(history, build_turn("missed", 1))
    assert history.totals().cache_hit_rate == 0
