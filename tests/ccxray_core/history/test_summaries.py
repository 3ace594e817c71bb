"""Session summaries, attention ranking, and the paginated lists of projects, sessions and turns."""

import copy
import json
import os
import shlex
import subprocess
import sys
import time
from datetime import UTC

import platformdirs
import pytest

import transcript_files as files
from ccxray_core import History
from ccxray_core.analysis import Totals, attention, plain
from ccxray_core.history import get_default_history_directory
from ccxray_core.launch_registry import register_launch
from ccxray_core.observation import Quota, Title
from ccxray_core.turn import Prompt, ToolResult
from turns import START, build_tool_call, build_turn, build_usage, record_turns, write_transcript


def build_turns_with_contexts(*contexts, session="s1", **fields):
    return [
        build_turn(
            f"{session}-{n}",
            n,
            session_id=session,
            usage=size and build_usage(size),
            **{"context_window": 100_000} | fields,
        )
        for n, size in enumerate(contexts)
    ]


def build_tool_failure_case(*failures):
    turns = [
        build_turn(f"r{n}", n, tool_calls=(build_tool_call(f"c{n}", "Read"),)) for n in range(len(failures))
    ]
    return turns, {"results": [ToolResult(call_id=f"c{n}", failures=f) for n, f in enumerate(failures)]}


def test_summary_covers_whole_session_that_exceeds_recent_turn_limit(history):
    first_turn = build_turn("first", -5_000, context_window=10**6, usage=build_usage(7))
    later_turns = [build_turn(f"r{n}", n, usage=build_usage(1_000 * n)) for n in range(1, 151)]
    record_turns(
        history,
        first_turn,
        *later_turns,
        build_turn("child", 200, role="subagent", usage=build_usage(5), model="other"),
    )
    record_turns(
        history, build_turn("another", session_id="s2"), titles=[Title(session_id="s1", text="Mend it")]
    )
    summary = history.summary("s1")
    assert summary.totals == history.totals(session="s1")
    assert (summary.totals.turns, summary.first_at, summary.last_at) == (152, START - 5_000, START + 200)
    assert (summary.title, summary.project, summary.model) == ("Mend it", "/code/app", "claude-sonnet-4-5")
    assert (summary.context.text, summary.context.window.source, summary.band) == ("15%", "declared", "green")
    assert summary.trend == tuple(n / 10 for n in range(87, 151))
    assert copy.replace(history.session(session="s1"), as_of=summary.as_of) == summary
    assert history.summary("s") is None


@pytest.mark.parametrize(
    ("contexts", "text", "direction", "band"),
    [
        ([10_000, 30_000], "30%", None, "green"),
        ([33_000, None, 35_000, 41_000], "41%", "up", "yellow"),
        ([90_000, 90_000, 81_000], "81%", "down", "red"),
        ([10_000, 20_000, 30_000, None], "30%", None, "green"),
        ([130_000], "130%✗", None, "neutral"),
        ([None], "?", None, "neutral"),
    ],
)
def test_summary_trend_keeps_none_for_turns_without_usage(history, contexts, text, direction, band):
    record_turns(history, *build_turns_with_contexts(*contexts))
    summary = history.summary("s1")
    assert summary.trend == tuple(size and size / 1_000 for size in contexts)
    assert (summary.context.text, summary.direction, summary.band) == (text, direction, band)


def test_cache_expiry_is_last_use_plus_lifetime_of_last_write(history):
    record_turns(
        history,
        build_turn("a", 0, usage=build_usage(written=5_000, cache_write_1h_tokens=5_000)),
        build_turn("b", 60, usage=build_usage(read=5_000)),
    )
    record_turns(
        history,
        build_turn("c", 0, session_id="short", usage=build_usage(written=5_000)),
        build_turn("d", session_id="none"),
    )
    expiries = [history.summary(session_id).cache_expires_at for session_id in ("s1", "short", "none")]
    assert expiries == [START + 3_660, START + 300, None]


def build_prompt_change_case():
    cached_turn = build_turn("a", 0, prompt=Prompt(system="one"), usage=build_usage(100, read=9_000))
    return [cached_turn, build_turn("b", 9, prompt=Prompt(system="two"), usage=build_usage(9_500))], {}


LOW_QUOTA = Quota(
    agent="claude", window_minutes=300, used_percent=93, observed_at=time.time(), resets_at=2**33
)


@pytest.mark.parametrize(
    ("recording", "options", "expected"),
    [
        (build_tool_failure_case(0), {}, ("fine", "green", None, None)),
        (build_tool_failure_case(0), {"pane_state": "done"}, ("done", "ready", None, None)),
        (
            build_tool_failure_case(1, 0),
            {"pane_state": "done"},
            ("failed_once", "yellow", "tool failed", "r0"),
        ),
        (build_tool_failure_case(1, 1, 0, 0, 0, 0, None, 0), {}, ("fine", "green", None, None)),
        (build_tool_failure_case(1, 0, 2), {}, ("failing", "red", "tools failing", "r2")),
        (build_tool_failure_case(1, 1), {"pane_state": "blocked"}, ("blocked", "red", "tools failing", None)),
        (
            ([build_turn()], {"rate_limited": [("s1", START + 1)]}),
            {},
            ("rate_limited", "red", "rate limited", None),
        ),
        (
            (build_tool_failure_case(*[0] * 7)[0], {"rate_limited": [("s1", START)]}),
            {},
            ("fine", "green", None, None),
        ),
        ((build_turns_with_contexts(81_000), {}), {}, ("context_full", "red", None, None)),
        ((build_turns_with_contexts(41_000), {}), {}, ("context_filling", "yellow", None, None)),
        ((build_turns_with_contexts(190_000, context_window=None), {}), {}, ("fine", "green", None, None)),
        (build_prompt_change_case(), {}, ("cache_broken", "yellow", "cache broken", "b")),
        (
            ([build_turn(account="default")], {"quotas": [LOW_QUOTA]}),
            {},
            ("quota_low", "yellow", "quota low", None),
        ),
        (([build_turn(account="work")], {"quotas": [LOW_QUOTA]}), {}, ("fine", "green", None, None)),
        (
            build_tool_failure_case(0),
            {"budget_left_percent": 40, "is_budget_low": True},
            ("budget_low", "yellow", "budget low", None),
        ),
        (
            build_tool_failure_case(1, 1),
            {"budget_left_percent": 0},
            ("budget_spent", "red", "budget spent", None),
        ),
        (([], {}), {}, ("waiting", "green", None, None)),
        (([], {}), {"is_linked": False}, ("no_telemetry", "yellow", None, None)),
    ],
)
def test_attention_reports_highest_priority_concern(history, recording, options, expected):
    record_turns(history, *recording[0], **recording[1])
    result = attention(history.summary("s1"), **options)
    assert (result.concern, result.level, result.alert, result.turn_id) == expected


def test_live_orders_sessions_by_urgency_then_recency(history):
    now = time.time() - START
    for session_id, age, size in [
        ("old", 9_000, 99_000),
        ("calm", 20, 1),
        ("calmer", 10, 1),
        ("full", 400, 90_000),
    ]:
        record_turns(
            history,
            build_turn(
                session_id, now - age, session_id=session_id, usage=build_usage(size), context_window=100_000
            ),
        )
    live_sessions = history.live()
    assert [(session.summary.id, session.summary.recent.turns) for session in live_sessions] == [
        ("full", 0),
        ("calmer", 1),
        ("calm", 1),
    ]
    json_object = json.loads(json.dumps(plain(live_sessions)))[0]
    assert (json_object["summary"]["totals"]["cost"]["text"], json_object["attention"]["confidence"]) == (
        "$0.27",
        "high",
    )


def test_session_of_launch_is_session_of_latest_main_turn(history):
    record_turns(history, build_turn("t", launch_id="L", session_id="title", role="side"))
    assert history.session_of_launch("L") is None
    record_turns(
        history, build_turn("a", 1, launch_id="L"), build_turn("b", 2, launch_id="L", session_id="cleared")
    )
    record_turns(
        history,
        build_turn("c", 3, launch_id="L", role="subagent"),
        build_turn("d", 4, launch_id="M", session_id="other"),
    )
    assert history.session_of_launch("L") == "cleared"


def test_list_active_sessions_joins_running_launches_to_recent_sessions(history):
    now = time.time() - START
    record_turns(
        history,
        build_turn("a", now - 9_000, session_id="idle", launch_id="idle-launch"),
        build_turn("b", now - 30, session_id="recent", launch_id="recent-launch", agent="codex"),
        build_turn(
            "c",
            now - 60,
            session_id="full",
            launch_id="ended",
            usage=build_usage(90_000),
            context_window=100_000,
        ),
        build_turn("d", now - 9_000, session_id="old"),
    )
    with (
        register_launch(history.path, "idle-launch", agent="claude"),
        register_launch(history.path, "recent-launch"),
        register_launch(history.path, "new-launch", agent="grok"),
        register_launch(history.path, "unused-relay"),
    ):
        sessions = history.list_active_sessions()
    assert [
        (session.launch_id, session.agent, session.summary and session.summary.id) for session in sessions
    ] == [
        (None, "claude", "full"),
        ("new-launch", "grok", None),
        ("recent-launch", "codex", "recent"),
        ("idle-launch", "claude", "idle"),
    ]


def test_follow_imports_nothing_until_launch_has_recorded_a_turn(history, home):
    write_transcript(home, ids=["r1", "r2"])
    assert history.follow("s1", launch_id="L").files == 0
    assert history.summary("s1") is None
    record_turns(history, build_turn("r1", launch_id="L"))
    assert history.follow("s1", launch_id="L").new_turns == 1


def test_export_and_turn_detail_give_same_context_window_for_each_role(history):
    record_turns(
        history,
        build_turn("main", 0, context_window=500_000),
        build_turn("subagent", 1, role="subagent", context_window=10**6),
        build_turn("side", 2, role="side"),
    )
    expected = {"main": 500_000, "subagent": 10**6, "side": 200_000}
    assert {row["id"]: row["context_window"] for row in history.turns()} == expected
    assert {turn_id: history.turn(turn_id).context.window.size_tokens for turn_id in expected} == expected


def test_resume_command_sets_agent_home_of_non_default_account(history, home):
    write_transcript(home)
    os.renames(home / ".claude", agent_home := home / "projects/my claude")
    history.import_transcripts({"CLAUDE_CONFIG_DIR": str(agent_home)}, home)
    argv = shlex.split(history.summary("s1").resume_command)
    assert argv[3:] == [f"CLAUDE_CONFIG_DIR={agent_home.resolve()}", "ccxray", "claude", "--resume", "s1"]
    record_turns(history, build_turn("b", session_id="live", agent="codex", account="work", cwd=None))
    assert history.summary("live").resume_command is None
    (home / ".codex-work").mkdir()
    assert history.summary("live").resume_command == f"CODEX_HOME={home}/.codex-work ccxray codex resume live"


def test_resume_command_quotes_arguments_and_rejects_option_like_id(history):
    directory, session_id = "/code/it's $(here)", "x; echo"
    record_turns(
        history, build_turn(session_id=session_id, cwd=directory), build_turn("b", session_id="--help")
    )
    record_turns(history, build_turn("c", session_id="boxed", agent="codex", launch_id="run"))
    argv = shlex.split(history.summary(session_id).resume_command)
    assert argv == ["cd", directory, "&&", "ccxray", "claude", "--resume", session_id]
    assert history.summary("--help").resume_command is None
    assert history.summary("boxed").resume_command == "cd /code/app && codex-api resume boxed"


def test_revision_increases_only_when_history_changes(history):
    history.totals()
    initial_revision = history.revision()
    history.import_transcripts(), history.index_text(), history.live(), history.search("x")
    assert history.revision() == initial_revision
    with History.open() as other_history:
        record_turns(other_history, build_turn())
    assert history.revision() > initial_revision


def test_follow_imports_only_transcripts_of_given_session(history, home):
    for session_id in (files.PARENT, files.OTHER):
        files.write_rows(
            files.get_claude_path(home, session_id),
            [files.build_assistant_row(f"m-{session_id}", 5, session=session_id)],
        )
    subagent_path = files.get_claude_path(home).with_suffix("") / "subagents/agent-a.jsonl"
    files.write_rows(subagent_path, [files.build_assistant_row("m-child", 7, isSidechain=True)])
    files.write_rows(
        files.get_rollout_path(home, "0" * 36),
        [*files.build_codex_header("0" * 36), files.build_usage_record_row("r0", 1, "0" * 36)],
    )
    files.write_rows(
        files.get_rollout_path(home, "1" * 36),
        [
            *files.build_codex_header("1" * 36, session_id="0" * 36),
            files.build_usage_record_row("r1", 2, "1" * 36),
        ],
    )
    files.write_rows(
        files.get_rollout_path(home, "2" * 36),
        [*files.build_codex_header("2" * 36), files.build_usage_record_row("r2", 4, "2" * 36)],
    )
    files.write_grok_session(home, "g", [files.build_completed_row("p", 10, 1, author="g")])
    files.write_grok_session(home, "g2", [files.build_completed_row("q", 20, 1, author="g2")], parent="g")
    for session_id in (files.PARENT, "0" * 36, "g", "../projects", ""):
        history.follow(session_id)
    outputs = {session_id: totals.output_tokens for session_id, totals in history.groups("session").items()}
    assert outputs == {files.PARENT: 12, "0" * 36: 3, "g": 30}
    assert history.follow(files.PARENT).files == 0


def test_summary_is_stale_only_when_transcript_has_much_later_turn(history, home):
    path = files.write_rows(files.get_claude_path(home), [files.build_assistant_row("m1", 5)])
    history.import_transcripts()
    files.append_bytes(
        path,
        files.encode_lines(
            [files.build_assistant_row("m2", 5, at=30), files.build_user_row("Later", at=5_000)]
        ),
    )
    assert not history.summary(files.PARENT).is_stale
    files.append_bytes(path, files.encode_lines([files.build_assistant_row("m3", 5, at=5_010)]))
    stale_attention = attention(history.summary(files.PARENT))
    assert (stale_attention.concern, stale_attention.confidence) == ("stale", "low")
    history.follow(files.PARENT)
    assert not history.summary(files.PARENT).is_stale


def collect_pages(query, **options):
    page = query(limit=2, **options)
    items = page.items
    while page.next:
        page = query(limit=2, after=page.next, **options)
        items = items + page.items
    return items


def test_summary_and_project_pages_list_each_item_once(history):
    for n in range(7):
        turn_fields = {"session_id": f"s{n}", "cwd": f"/code/p{n % 3}", "usage": build_usage(1_000 - n)}
        record_turns(
            history,
            build_turn(f"r{n}", n // 2, **turn_fields),
            titles=[Title(session_id=f"s{n}", text=f"ÉTÉ {n}%")],
        )
    record_turns(history, build_turn("stray", -9, session_id=None, cwd=None, model="x"))

    def list_session_numbers(**options):
        return "".join(summary.id[1:] or "-" for summary in collect_pages(history.summaries, **options))

    assert (
        list_session_numbers(),
        list_session_numbers(order="costliest"),
        list_session_numbers(project="/code/p0"),
        list_session_numbers(project=""),
    ) == (
        "6543210-",
        "0123456-",
        "630",
        "-",
    )
    assert (
        list_session_numbers(title="3% été"),
        list_session_numbers(since=START + 2),
        list_session_numbers(model="x"),
    ) == ("3", "654", "-")
    projects = collect_pages(history.projects)
    assert [(project.path, project.sessions) for project in projects] == [
        ("/code/p0", 3),
        ("/code/p2", 2),
        ("/code/p1", 2),
        (None, 1),
    ]
    assert Totals.aggregate(project.totals for project in projects) == history.totals()


def test_briefs_are_paginated_and_filtered_by_kind(history):
    calls = [
        build_tool_call("c0", "Bash"),
        build_tool_call("c1", "mcp__db__q"),
        build_tool_call("c2", "Skill", skill="tidy"),
    ]
    turns = [build_turn(f"r{n}", tool_calls=(call,)) for n, call in enumerate(calls)]
    record_turns(
        history,
        *turns,
        build_turn("r3", role="subagent"),
        build_turn("r4"),
        results=[ToolResult(call_id="c0", failures=1)],
    )
    history.star("turn", "r4")
    for only, expected in {
        None: "01234",
        "error": "0",
        "mcp": "1",
        "skill": "2",
        "subagent": "3",
        "starred": "4",
    }.items():
        assert (
            "".join(brief.id[1] for brief in collect_pages(history.briefs, session_id="s1", only=only))
            == expected
        )


def test_series_includes_empty_periods_and_sums_to_group_totals(history):
    record_turns(
        history,
        build_turn("a"),
        build_turn("b", 3 * 86_400, usage=build_usage(900)),
        build_turn("c", 3_600, model="claude-opus-4-5"),
    )
    series = history.series("model", tz=UTC)
    assert series.periods == ["2026-11-02", "2026-11-03", "2026-11-04", "2026-11-05"]
    assert [[point.input_tokens for point in line.points] for line in series.lines] == [
        [100, 0, 0, 900],
        [100, 0, 0, 0],
    ]
    assert {line.name: line.totals for line in series.lines} == history.groups("model")
    assert history.series("agent", "hour", tz=UTC, until=START + 4_000).periods == [
        "2026-11-02T12:00",
        "2026-11-02T13:00",
    ]


@pytest.mark.subprocess
@pytest.mark.parametrize("settings", [{}, {"exclude": ["/x"], "prices": {"m": {"input": 1, "output": 2}}}])
def test_summary_totals_and_quotas_import_no_slow_library(history, settings):
    history.configure(**settings)
    record_turns(history, build_turn())
    program = """
import sys
from ccxray_core import History
from ccxray_core.analysis import attention, plain
history = History.open()
history.follow("s1"), history.import_transcripts(), history.add_quotas([])
plain([history.totals(), history.sessions(), history.tools(), history.quotas(), history.summary("s1")])
print(attention(history.summary("s1")).concern, *sys.modules)
"""
    concern, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert concern == "fine"
    slow_modules = {"attr", "cattrs", "msgspec", "click", "platformdirs", "statistics", "genai_prices"}
    assert slow_modules.intersection(modules) == set()


@pytest.mark.parametrize("xdg_state_home", ["", "/var/my state"])
def test_default_history_directory_matches_platformdirs(monkeypatch, xdg_state_home):
    monkeypatch.delenv("CCXRAY_HOME")
    monkeypatch.setitem(os.environ, "XDG_STATE_HOME", xdg_state_home)
    assert get_default_history_directory() == platformdirs.user_state_path("ccxray")
