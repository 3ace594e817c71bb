"""Context windows, session health, token attribution, MCP overhead and redaction."""

import json
import random

import attrs
import pytest

from ccxray_core import History
from ccxray_core.analysis import PromptMetadata, Step, attribute, context_use, context_window, footprint
from ccxray_core.redact import redact_bytes
from ccxray_core.turn import ToolResult, ToolSchema
from turns import SONNET, START, build_tool_call, build_turn, build_usage, record_turns


@pytest.mark.parametrize(
    ("model", "evidence", "expected"),
    [
        (SONNET, {}, (200_000, "default")),
        (SONNET, {"declared": 10**6}, (10**6, "declared")),
        (SONNET, {"peak_tokens": 200_001}, (10**6, "observed")),
        (SONNET, {"hint": 10**6}, (10**6, "imported")),
        ("claude-haiku-4-5", {"declared": 10**6}, (200_000, "default")),
        ("claude-haiku-4-5", {"peak_tokens": 260_000}, (200_000, "contradicted")),
        ("claude-opus-5-6", {}, (10**6, "observed")),
        ("gpt-5.5", {}, (258_400, "observed")),
        ("gpt-5.5", {"declared": 100_000, "peak_tokens": 130_000}, (100_000, "contradicted")),
        ("grok-4.6", {}, (500_000, "observed")),
    ],
)
def test_context_window_returns_size_and_source_of_best_evidence(model, evidence, expected):
    window = context_window(model, **evidence)
    assert (window.size_tokens, window.source) == expected


def test_context_use_formats_latest_main_turn_with_certainty_marker():
    main_turn = build_turn(usage=build_usage(20_000, 9_999, 90_000, 10_000))
    ignored_turns = [build_turn(role="subagent"), build_turn(role="side"), build_turn(usage=None)]
    assert str(context_use([main_turn, *ignored_turns])) == "60%?"
    assert str(context_use([build_turn(usage=build_usage(130), context_window=100)])) == "130%✗"
    assert str(context_use([build_turn(usage=build_usage(0), context_window=100)])) == "0%"
    assert [
        str(context_use(turns)) for turns in ([], [build_turn(usage=None)], [build_turn(responses=4)])
    ] == ["?"] * 3


def build_command_steps(outcomes):
    results = {str(n): ToolResult(call_id=str(n), failures=failures) for n, failures in enumerate(outcomes)}
    return [
        Step(build_turn(tool_calls=(build_tool_call(name, "Bash"),)), results=results) for name in results
    ]


@pytest.mark.parametrize(
    ("steps", "signals", "level"),
    [
        ([Step(build_turn())], {}, "sunny"),
        ([Step(build_turn(usage=build_usage(140_000)))], {"context": 0.5}, "fair"),
        ([Step(build_turn(usage=build_usage(950_000), context_window_hint=10**6, model="x"))], {}, "sunny"),
        ([Step(build_turn(purpose="compaction", role="side"))] * 2, {"compaction": 0.4}, "fair"),
        (
            [Step(build_turn(purpose="compaction", role="side")), Step(build_turn())] * 2,
            {"compaction": 0.6},
            "cloudy",
        ),
        ([Step(build_turn(usage=build_usage(70_000))), Step(build_turn())], {"compaction": 0.4}, "fair"),
        *(
            (
                [Step(build_turn(stop_reason=reason, usage=build_usage(1, 16_000)))],
                {"truncation": 0.5},
                "fair",
            )
            for reason in ("max_tokens", "max_output_tokens", "length")
        ),
        ([Step(build_turn(stop_reason="content_filter", usage=build_usage(1, 16_000)))], {}, "sunny"),
        ([Step(build_turn(duration_seconds=60))] * 5, {"latency": 1}, "stormy"),
        ([Step(build_turn(duration_seconds=60))] * 4, {}, "sunny"),
        ([Step(build_turn(usage=build_usage(9_000, read=1_000)))] * 6, {"cache": 0.4}, "fair"),
        (build_command_steps([1, None, 1, 1]), {"error_cluster": 0.5}, "fair"),
        (build_command_steps([1, 0, 0, 0, 0] * 2), {"errors": 0.5, "error_cluster": 0.1}, "fair"),
        (
            build_command_steps([1] * 10 + [0] * 90),
            {"stuck": 0.9, "error_cluster": 0.5, "errors": 0.25},
            "stormy",
        ),
        (build_command_steps([None] * 20), {}, "sunny"),
    ],
)
def test_session_health_reports_each_signal_with_its_severity(tmp_path, steps, signals, level):
    turns = [attrs.evolve(step.turn, response_id=f"r{index}") for index, step in enumerate(steps)]
    with History.open(tmp_path) as history:
        record_turns(history, *turns, results=list(steps[0].results.values()))
        health = history.session().weather
    assert ({signal.name: signal.severity for signal in health.signals}, health.level) == (
        pytest.approx(signals),
        level,
    )


def build_prompt_metadata(*tools):
    return PromptMetadata(system_hash="h", system_bytes=4_000, tools=tools)


def test_attribute_counts_tool_result_once_for_each_request_that_includes_it():
    prompt = build_prompt_metadata(
        ToolSchema(name="Read", size_bytes=2_000), ToolSchema(name="q", server="db", size_bytes=1_200)
    )
    results = {"big": ToolResult(call_id="big", failures=0, size_bytes=40_000)}
    turns = [
        build_turn(
            usage=build_usage(2_000), tool_calls=(build_tool_call("big", "Read", arguments="big.json"),)
        ),
        build_turn(at=10, usage=build_usage(10_100, read=2_000)),
        build_turn(at=20, role="subagent", usage=build_usage(700, 7)),
        build_turn(at=900, usage=build_usage(12_200)),
        build_turn(at=910, role="side", purpose="compaction", usage=build_usage(500, 5)),
        build_turn(at=920, usage=build_usage(2_500)),
    ]
    steps = [Step(turn, prompt=prompt, results=results) for turn in turns]
    attribution = attribute(steps)
    assert {(share.kind, share.name): share.tokens for share in attribution.shares} == {
        ("tool_result", "Read"): 20_000,
        ("system_prompt", ""): 4_000,
        ("tool_schemas", ""): 2_000,
        ("conversation", ""): 1_600,
        ("mcp_server", "db"): 1_200,
        ("subagent", ""): 707,
        ("side_call", "compaction"): 505,
        ("output", ""): 40,
    }
    assert [
        (result.arguments, result.size_tokens, result.requests) for result in attribution.largest_results
    ] == [("big.json", 10_000, 2)]
    assert attribution.cache_miss_causes == {"idle": 12_100}
    later_attribution = attribute(steps, since=START + 800)
    assert (later_attribution.shares[0].tokens, later_attribution.total_tokens) == (
        10_000,
        12_210 + 505 + 2_510,
    )


def test_attribution_shares_sum_to_reported_tokens():
    rng, steps = random.Random(5), []
    for n in range(300):
        results = {str(n): ToolResult(call_id=str(n), failures=0, size_bytes=rng.randrange(90_000))}
        fields = {"session_id": rng.choice(["a", "b", None]), "responses": rng.choice([1, 1, 3])}
        turn = build_turn(
            usage=build_usage(rng.randrange(30_000)),
            tool_calls=(build_tool_call(str(n), "Bash", "x__y"),),
            **fields,
        )
        steps.append(Step(turn, prompt=rng.choice([None, build_prompt_metadata()]), results=results))
    assert attribute(steps).total_tokens == sum(step.turn.usage.total_tokens for step in steps)


@pytest.mark.parametrize(
    ("session_count", "calling_session_count", "is_deferred", "verdict"),
    [
        (10, 0, True, "deferred"),
        (4, 0, False, "observe"),
        (10, 5, False, "keep"),
        (10, 1, False, "defer candidate"),
        (10, 2, False, "filter candidate"),
    ],
)
def test_footprint_verdict_depends_on_schema_size_and_usage(
    session_count, calling_session_count, is_deferred, verdict
):
    prompt = build_prompt_metadata(
        *(ToolSchema(name=f"t{n}", server="db", size_bytes=1_000, is_deferred=is_deferred) for n in range(4))
    )
    calls = (build_tool_call("c", "mcp__db__t0"),)
    steps = [
        Step(build_turn(session_id=str(n), tool_calls=calls * (n < calling_session_count)), prompt=prompt)
        for n in range(session_count)
    ]
    (overhead,) = footprint(steps)
    assert (overhead.verdict, overhead.schema_tokens, overhead.calls) == (
        verdict,
        0 if is_deferred else 1_000,
        calling_session_count,
    )


@pytest.mark.parametrize(
    "secret",
    [
        "sk-proj-" + "aB3_" * 12,
        "xai-" + "aB3" * 20,
        "ghp_" + "aB3" * 12,
        "AKIA" + "A1" * 8,
        "eyJ" + "a" * 12 + ".eyJ" + "b" * 12 + ".c2ln",
        "-----BEGIN RSA PRIVATE KEY-----\nTUlJ+/=\nQUJD\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_redact_bytes_removes_secret_and_keeps_json_valid(secret):
    nested = json.dumps({"arguments": json.dumps({"text": f"before\n{secret}\nafter"})})
    assert json.loads(json.loads(redact_bytes(nested.encode()))["arguments"]) == {
        "text": "before\n[redacted]\nafter"
    }


def test_redact_bytes_keeps_text_that_only_resembles_a_secret():
    text = b"task-management-system-design-2027 sk-learn-is-a-library-for-this disk-AAAAAAAAAAAAAAAAAAAAAAAA"
    assert redact_bytes(text) == text
