"""The details of one turn, and a session's thread timelines and context composition."""

import json
import sqlite3
from compression import zstd
from contextlib import closing

import pytest

import transcript_files as files
from ccxray_core.analysis import diff_lines
from ccxray_core.turn import Prompt, ToolResult, ToolSchema
from ccxray_core.wire import encode_event
from conversations import (
    CHAT_CALL,
    EXPECTED_TIMELINE,
    FOLLOW_UP_REQUEST,
    FUNCTION_CALL_OUTPUT,
    RESPONSE_ITEMS,
    TEXT_BLOCK,
    THINKING_BLOCK,
    TOOL_USE_BLOCK,
    USER_MESSAGE,
    build_bodies,
    build_claude_transcript,
    build_codex_transcript,
    build_grok_transcript,
    build_message_stream,
    summarize_timeline,
)
from turns import START, build_tool_call, build_turn, build_usage, record_turns


@pytest.mark.parametrize(
    ("first_bodies", "second_request", "expected"),
    [
        (
            build_bodies(
                {"messages": [USER_MESSAGE]}, {"content": [THINKING_BLOCK, TEXT_BLOCK, TOOL_USE_BLOCK]}
            ),
            FOLLOW_UP_REQUEST,
            EXPECTED_TIMELINE,
        ),
        (
            build_bodies({"messages": [USER_MESSAGE]}, build_message_stream()),
            FOLLOW_UP_REQUEST,
            EXPECTED_TIMELINE,
        ),
        (
            build_bodies({"input": "Mend <b>it</b>"}, {"output": RESPONSE_ITEMS}),
            {"input": [USER_MESSAGE, *RESPONSE_ITEMS, FUNCTION_CALL_OUTPUT]},
            EXPECTED_TIMELINE,
        ),
        (
            build_bodies(
                {"input": [USER_MESSAGE]},
                b"".join(
                    encode_event({"type": "response.output_item.done", "item": item})
                    for item in RESPONSE_ITEMS
                ),
            ),
            {"previous_response_id": "a", "input": [FUNCTION_CALL_OUTPUT]},
            EXPECTED_TIMELINE,
        ),
        (
            build_bodies(
                {"messages": [USER_MESSAGE]},
                {"choices": [{"message": {"content": "Looking.", "tool_calls": [CHAT_CALL]}}]},
            ),
            {"messages": [{"role": "tool", "tool_call_id": "c1", "content": "no such file"}]},
            [EXPECTED_TIMELINE[0], *EXPECTED_TIMELINE[2:]],
        ),
    ],
    ids=["message", "message stream", "response", "response stream", "chat"],
)
def test_live_timeline_pairs_each_call_with_its_result(history, first_bodies, second_request, expected):
    record_turns(history, build_turn("a", tool_calls=(build_tool_call("c1", "Bash"),)), bodies=first_bodies)
    assert "results" in history.turn("a").missing
    record_turns(
        history,
        build_turn("child", 1, role="subagent", thread_id="t"),
        bodies=build_bodies({"input": [FUNCTION_CALL_OUTPUT | {"output": "?"}]}),
    )
    record_turns(
        history,
        build_turn("b", 2),
        bodies=build_bodies(second_request),
        results=[ToolResult(call_id="c1", failures=1)],
    )
    detail = history.turn("a")
    assert summarize_timeline(detail) == expected
    assert (detail.timeline[-1].name, detail.timeline[-1].failures) == ("Bash", 1)
    assert not {"results", "timeline", "raw"} & detail.missing.keys()


@pytest.mark.parametrize("text_only", [False, True])
def test_prune_retains_only_own_tool_results_of_starred_turn(history, text_only):
    unrelated_output = FUNCTION_CALL_OUTPUT | {"call_id": "c0", "output": "not its own"}
    record_turns(
        history, build_turn("a"), bodies=build_bodies({"input": "Mend <b>it</b>"}, {"output": RESPONSE_ITEMS})
    )
    record_turns(
        history, build_turn("b", 2), bodies=build_bodies({"input": [FUNCTION_CALL_OUTPUT, unrelated_output]})
    )
    history.star("turn", "a")
    for later_turn_id in ("c", "d"):
        record_turns(history, build_turn(later_turn_id, 3))
        assert history.prune(history.plan_prune(session="latest"), text_only=text_only)
        assert (summarize_timeline(history.turn("a")), history.bodies("b")) == (EXPECTED_TIMELINE, None)
    with closing(sqlite3.connect(history.path / "history.sqlite3")) as db:
        (envelope,) = db.execute("SELECT envelope FROM bodies").fetchone()
    assert b"not its own" not in zstd.decompress(envelope)


@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize(
    "build_transcript", [build_claude_transcript, build_codex_transcript, build_grok_transcript]
)
def test_imported_turn_has_same_timeline_and_lists_missing_views(history, home, build_transcript, by_line):
    path, rows = build_transcript(home)
    path.parent.mkdir(parents=True, exist_ok=True)
    for appended_rows in [[row] for row in rows] if by_line else [rows]:
        files.append_bytes(
            path, files.encode_lines(appended_rows).replace(b'{"command": "ls"}', b'{"command":"ls"}')
        )
        history.index_text()
    first_turn = history.briefs(files.PARENT).items[0]
    detail = history.turn(first_turn.id)
    assert (summarize_timeline(detail), first_turn.label) == (EXPECTED_TIMELINE, "Mend <b>it</b>")
    assert detail.missing.keys() == {"raw", "timing", "system", "change"}
    assert "imported" in detail.missing["raw"]


def test_turn_without_text_lists_tool_calls_and_explains_missing_views(history):
    record_turns(
        history,
        build_turn(
            prompt=Prompt(system="Private"), tool_calls=(build_tool_call("c", "Read", arguments="x"),)
        ),
        keep_text=False,
    )
    detail = history.turn("r1")
    assert [(entry.name, entry.text) for entry in detail.timeline] == [("Read", "")]
    assert all("not stored" in detail.missing[view] for view in ("timeline", "system", "raw"))
    assert history.prompt_diff(detail.system_hash, detail.system_hash) is None
    assert history.turn("unknown") is None


def test_turn_change_describes_request_differences_and_cache_miss(history):
    def record_and_diff(name, at, system, tools, messages, cache_read_tokens, **settings):
        prompt = Prompt(system=system, tools=tuple(ToolSchema(name=tool, size_bytes=9) for tool in tools))
        turn = build_turn(
            name, at, prompt=prompt, usage=build_usage(9_000 + at - cache_read_tokens, read=cache_read_tokens)
        )
        record_turns(history, turn, bodies=build_bodies({"messages": messages, **settings}))
        return history.turn(name).change

    message_with_cache_marker = {
        "role": "user",
        "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}],
    }
    plain_message = {"role": "user", "content": "Hi"}
    assert record_and_diff("a", 0, "Be kind.\nBe brief.", "AB", [message_with_cache_marker], 0) is None
    append_diff = record_and_diff("b", 10, "Be kind.\nBe brief.", "AB", [plain_message, USER_MESSAGE], 9_000)
    assert (append_diff.what, append_diff.broke_cache) == (
        ("The conversation gained 1 item.", "The context grew by 10 tokens."),
        False,
    )
    rewrite_diff = record_and_diff(
        "c", 20, "Be kind.\nBe quick!!", "BC", [plain_message, plain_message], 0, temperature=1
    )
    assert rewrite_diff.what[:-1] == (
        "The system prompt changed (+1 bytes).",
        "Tools added: C.",
        "Tools removed: A.",
        "The conversation was rewritten from item 2 of 2.",
        "Settings changed: temperature.",
    )
    assert (rewrite_diff.broke_cache, rewrite_diff.missed_tokens, rewrite_diff.cause) == (
        True,
        9_010,
        "prompt_changed",
    )
    assert (
        record_and_diff("d", 900, "Be kind.\nBe quick!!", "BC", [plain_message, plain_message], 0).cause
        == "idle"
    )
    assert [brief.broke_cache for brief in history.briefs("s1").items] == [False, False, True, True]
    assert history.why().cache_miss_causes == {"idle": 9_020, "prompt_changed": 9_010}
    old, new = history.prompt_versions("s1")
    assert [(version.first_turn_id, version.turns) for version in (old, new)] == [("a", 2), ("c", 2)]
    assert [(line.op, line.text) for line in history.prompt_diff(old.system_hash, new.system_hash)[1:]] == [
        (" ", "Be kind."),
        ("-", "Be brief."),
        ("+", "Be quick!!"),
    ]


def test_diff_lines_returns_replacement_when_changed_region_exceeds_limit():
    lines = diff_lines("top\n" + "a\nb\n" * 9_000 + "end", "top\n" + "b\nc\n" * 9_000 + "end")
    assert [line.op for line in lines] == ["-"] * 18_000 + ["+"] * 18_000


def test_turn_costs_split_by_token_type_at_rates_of_context_band_and_region(history):
    usage = build_usage(1_000, 100, 200_000, 2_000, cache_write_1h_tokens=0)
    record_turns(
        history,
        build_turn("a", usage=usage),
        build_turn("us", usage=usage, region="us"),
        build_turn("x", model="unknown"),
    )
    detail = history.turn("a")
    dollars = {name: float(cost.usd) for name, cost in detail.costs.items()}
    assert dollars == {"input": 0.006, "cache_read": 0.12, "cache_write": 0.015, "output": 0.00225}
    assert sum(cost.nano_usd for cost in detail.costs.values()) == detail.brief.cost.nano_usd
    assert history.turn("us").brief.cost.nano_usd * 10 == detail.brief.cost.nano_usd * 11
    assert history.turn("x").costs is None


def test_edited_request_stores_both_versions_redacted(history):
    original = json.dumps({"input": "use sk-ant-api03-" + "Ab1" * 12}).encode()
    record_turns(
        history, build_turn("a"), bodies=build_bodies({"input": "edited"}, original_request=original)
    )
    record_turns(history, build_turn("b", session_id="s2"), bodies=build_bodies({}))
    history.prune(history.plan_prune(session="s2"))
    stored_bodies = history.bodies("a")
    assert (stored_bodies.request, stored_bodies.original_request) == (
        b'{"input": "edited"}',
        b'{"input": "use [redacted]"}',
    )
    assert history.turn("a").is_edited


def test_lanes_and_makeup_separate_main_conversation_from_other_threads(history):
    read_calls = (build_tool_call("big", "Read", arguments="big.json"),)
    record_turns(
        history,
        build_turn("title", 0, role="side", purpose="title"),
        build_turn("a", 1, usage=build_usage(2_000), tool_calls=read_calls),
        build_turn("x", 2, role="subagent", thread_id="t1", duration_seconds=30),
        build_turn("y", 3, role="subagent", thread_id="t2", status="failed"),
        build_turn("z", 4, role="subagent", thread_id="t1"),
        build_turn("b", 40, usage=build_usage(12_500)),
        results=[ToolResult(call_id="big", failures=0, size_bytes=40_000)],
    )
    lanes = history.lanes("s1")
    assert [(lane.label, [span.turn_id for span in lane.spans], lane.totals.turns) for lane in lanes] == [
        ("Main", ["a", "b"], 2),
        ("Subagent 1", ["x", "z"], 2),
        ("Subagent 2", ["y"], 1),
        ("Side calls", ["title"], 1),
    ]
    assert (lanes[1].last_at, lanes[2].spans[0].has_error) == (START + 32, True)
    makeup = history.makeup("s1")
    points, (largest,) = makeup.points, makeup.largest
    assert [point.turn_id for point in points] == ["a", "b"]
    assert points[1].parts == {"opening": 2_000, "tool_result": 10_000, "conversation": 500}
    assert (largest.turn_id, largest.call_id, largest.size_tokens) == ("a", "big", 10_000)
