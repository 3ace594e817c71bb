"""The circuit breakers for repeated tool calls and for repeated errors."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ccxray_core.testing import Step
from gateway_requests import create_client, get_refusal_code, post_request
from polling import wait_until
from processes import run_codex_api
from providers import CLAUDE, build_provider_tables, set_provider_keys
from tool_rounds import FAILING_MAKE_ROUND, FORMAT_BY_ROUTE, PROMPT, build_messages_round, post_tool_rounds


@pytest.fixture
def budget(make_budget, provider):
    tables = build_provider_tables(provider) | {"controls": {"repeated_calls": 4, "repeated_errors": 3}}
    return set_provider_keys(make_budget(daily_tokens=10**6, **tables), provider)


@pytest.mark.parametrize("route", FORMAT_BY_ROUTE)
def test_repeated_call_with_same_result_is_refused_until_next_prompt(gateway, provider, route):
    assert post_tool_rounds(gateway, [FAILING_MAKE_ROUND] * 3, route).status_code == 200
    provider.received.clear()
    response = post_tool_rounds(gateway, [FAILING_MAKE_ROUND] * 4, route)
    assert (get_refusal_code(response), provider.received) == ("repeated_call", [])
    assert "same call 4 times" in response.text and "make" in response.text
    assert post_tool_rounds(gateway, [FAILING_MAKE_ROUND] * 4, route, then=[PROMPT]).status_code == 200


def test_loop_is_detected_despite_volatile_output_descriptions_and_cycles(gateway):
    failure_template = (
        "Chunk ID: a{0}\nWall time: 0.{0} seconds\nProcess exited with code 1\nOutput:\n1 failed in 0.{0}s"
    )
    for rounds in (
        [("exec_command", {"cmd": "pytest"}, failure_template.format(index)) for index in range(4)],
        [("Bash", {"command": "make", "description": f"Try {index}"}, "no") for index in range(4)],
        [FAILING_MAKE_ROUND, ("read", {"path": "Makefile"}, "all:")] * 4,
        [("write_stdin", {"session_id": 9}, "write_stdin failed: no such session")] * 4,
        [("exec_command", {"cmd": "pytest"}, "Process exited with code 1\nOutput:\nrunning 1 test")] * 4,
    ):
        assert get_refusal_code(post_tool_rounds(gateway, rounds)) == "repeated_call", rounds[0]


def test_progress_and_polling_are_not_loops(gateway):
    for rounds in (
        [("shell", {"command": "make"}, f"{index} errors") for index in range(20)],
        [("read", {"page": index}, "blank") for index in range(20)],
        [item for index in range(20) for item in (("edit", {"text": index}, "ok"), FAILING_MAKE_ROUND)],
        [("shell", {"command": "sleep 30; curl -f localhost"}, "Process exited with code 7")] * 20,
        [("sleep", {"seconds": 30}, "ok"), ("shell", {"command": "ls done"}, "not there")] * 20,
        [("write_stdin", {"session_id": 1, "chars": ""}, "Process running with session ID 1")] * 20,
        [("wait_agent", {"timeout_ms": 30_000}, "timed out")] * 20,
        [("job_status", {"id": 1}, '{"status": "in_progress"}')] * 20,
    ):
        assert post_tool_rounds(gateway, rounds).status_code == 200, rounds[0]


def test_loop_stops_its_whole_session_and_no_other(gateway):
    main_headers = {"x-claude-code-session-id": "one"}
    child_headers, sibling_headers = (main_headers | {"x-claude-code-agent-id": name} for name in "ab")
    tools = {"tools": [{"name": "shell"}]}

    def post_messages(headers, *items):
        with create_client(gateway.url, gateway.token) as client:
            body = {"model": CLAUDE, "messages": [PROMPT, *items], **tools}
            return get_refusal_code(client.post("/v1/messages", json=body, headers=headers))

    assert (
        get_refusal_code(
            post_tool_rounds(gateway, [FAILING_MAKE_ROUND] * 4, "messages", headers=child_headers)
        )
        == "repeated_call"
    )
    agent_round = build_messages_round(0, "Agent", {}, "It failed.")
    assert (post_messages(sibling_headers), post_messages(main_headers, *agent_round)) == (
        "repeated_call",
        "repeated_call",
    )
    assert post_messages({"x-claude-code-session-id": "two"}, *agent_round) is None
    assert (post_messages(main_headers, *agent_round, PROMPT), post_messages(sibling_headers)) == (None, None)


def test_threshold_of_zero_disables_each_breaker(make_budget, provider):
    with make_budget(controls={"repeated_calls": 0, "repeated_errors": 0}).gateway() as gateway:
        assert post_tool_rounds(gateway, [FAILING_MAKE_ROUND] * 50).status_code == 200
        provider.play(lambda request: Step(status=400))
        assert {post_request(gateway).status_code for _ in range(12)} == {400}


@pytest.mark.subprocess
def test_repeated_error_pauses_run_until_continued(gateway, provider):
    statuses = [400, 400, 200, 400, 400, 429, 500, 500, 500]
    provider.play([Step(status=status) for status in statuses])
    assert [post_request(gateway).status_code for _ in statuses] == statuses
    response = post_request(gateway)
    assert (get_refusal_code(response), len(provider.generations)) == ("repeated_error", 9)
    assert "3 times in a row, the provider returned status 500" in response.text
    run_codex_api("session", "continue")
    assert post_request(gateway).status_code == 200


def test_rejected_key_pauses_run_but_gateway_refusals_do_not(gateway, provider):
    assert {get_refusal_code(post_request(gateway, model="other")) for _ in range(5)} == {"model_not_allowed"}
    provider.api_key = "another"
    assert [get_refusal_code(post_request(gateway)) for _ in range(5)] == ["provider_rejected"] * 3 + [
        "repeated_error"
    ] * 2
    assert len(provider.received) == 3


def test_concurrent_failures_of_one_outage_count_as_one_error(gateway, provider):
    outage_start = threading.Event()
    provider.play([Step(until=outage_start, fault="cut")] * 6)
    with ThreadPoolExecutor(6) as executor:
        for _ in range(6):
            executor.submit(post_request, gateway)
        wait_until(lambda: len(provider.generations) == 6)
        outage_start.set()
    assert post_request(gateway).status_code == 200


def test_stopped_session_may_still_compact(gateway):
    main_headers = {"originator": "codex_exec", "session-id": "one", "thread-id": "one"}
    compaction_headers = main_headers | {"x-codex-turn-metadata": json.dumps({"request_kind": "compaction"})}
    assert (
        get_refusal_code(post_tool_rounds(gateway, [FAILING_MAKE_ROUND] * 4, headers=main_headers))
        == "repeated_call"
    )
    assert (
        post_tool_rounds(
            gateway, [FAILING_MAKE_ROUND] * 4, then=[PROMPT], headers=compaction_headers
        ).status_code
        == 200
    )
    assert (
        get_refusal_code(post_tool_rounds(gateway, [FAILING_MAKE_ROUND], headers=main_headers))
        == "repeated_call"
    )


@pytest.mark.subprocess
def test_session_continue_finds_paused_gateway_that_is_not_last_run(budget, provider):
    provider.play([Step(status=400)] * 3)
    with budget.gateway() as paused_gateway, budget.gateway() as later_gateway:
        assert [
            post_request(gateway).status_code
            for gateway in (paused_gateway, paused_gateway, paused_gateway, later_gateway)
        ] == [
            400,
            400,
            400,
            200,
        ]
        assert f"Run {paused_gateway.run_id} is paused" in post_request(paused_gateway).text
        assert paused_gateway.run_id in run_codex_api("session", "continue").stdout
        assert post_request(paused_gateway).status_code == 200
