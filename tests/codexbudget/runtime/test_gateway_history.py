"""The turns that a gateway records in ccxray's history."""

import json
import os
from pathlib import Path

import pytest

from ccxray_core import History
from ccxray_core.testing import Step, call, run_shell
from codexbudget import Budget
from gateway_requests import CODEX_HEADERS, build_request_body, create_client, post_request
from policies import KEY, build_policy_text, get_pool_usage
from processes import run_codex_api, start_codex_api

CONFIDENTIAL_FIELDS = {"instructions": "Confidential rules", "input": "Confidential words"}
SESSION_HEADERS = {**CODEX_HEADERS, "session-id": "s1"}


def has_confidential_text(history):
    files = (path for path in history.path.rglob("*") if path.is_file())
    return any(b"Confidential" in path.read_bytes() for path in files)


def test_gateway_records_counters_and_tool_names_but_no_text_by_default(budget, provider, history):
    provider.play([Step([call("exec_command", {"cmd": "echo Confidential"})], cached_tokens=400)])
    with Budget.open().gateway() as gateway:
        post_request(gateway, headers=SESSION_HEADERS, **CONFIDENTIAL_FIELDS)
    (turn,) = history.turns()
    assert (turn["input_tokens"], turn["cache_read_tokens"], turn["output_tokens"]) == (600, 400, 50)
    assert (turn["agent"], turn["session_id"], turn["tool_calls"]) == ("codex", "s1", {"Bash": 1})
    assert history.bodies(turn["response_id"]) is None
    assert not has_confidential_text(history)


@pytest.mark.subprocess
def test_serve_with_record_stores_bodies_without_the_key(budget, provider, history):
    with start_codex_api("serve", "--record", "--json") as process:
        address = json.loads(process.stdout.readline())
        with create_client(address["url"], address["token"]) as client:
            response = client.post("/v1/responses", json=build_request_body(**CONFIDENTIAL_FIELDS))
        process.terminate()
        process.wait(60)
    bodies = history.bodies(provider.bill[0].response_id)
    assert (json.loads(bodies.request), bodies.response) == (provider.generations[0].body, response.content)
    assert KEY not in str(dict(bodies.request_headers))


def test_created_budget_records_only_in_its_given_history(gateway, provider, home):
    post_request(gateway)
    with pytest.raises(ValueError, match="history"):
        gateway.budget.gateway(record=True)
    separate_budget = Budget.create(
        home / "own", build_policy_text(provider.base_url), api_key=KEY, history=home / "elsewhere"
    )
    with separate_budget.gateway() as separate_gateway:
        post_request(separate_gateway)
    separate_budget.close()
    with History.open(home / "elsewhere") as history:
        assert history.totals().turns == 1
    assert not Path(os.environ["CCXRAY_HOME"]).exists()


def test_unusable_history_warns_once_and_requests_still_settle(budget, notices, home):
    budget.history = home / "a file"
    budget.history.touch()
    with budget.gateway() as gateway:
        assert [post_request(gateway).status_code for _ in range(2)] == [200, 200]
    assert get_pool_usage(budget).settled == 2_100
    assert ["not recorded" in notice for notice in notices] == [True]


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_sandbox_launch_records_project_and_stores_text_only_with_record(
    make_budget, provider, project, history, backend
):
    make_budget(daily_tokens=100_000)
    provider.play([Step([run_shell("ls missing")])])
    run_codex_api("--approve-project", "exec", "Confidential task", cwd=project)
    turns = list(history.turns())
    assert {(turn["agent"], turn["cwd"]) for turn in turns} == {("codex", str(project))}
    assert [(turn["tool_calls"], turn["tool_failures"]) for turn in turns] == [({"Bash": 1}, 1), ({}, 0)]
    assert not has_confidential_text(history)
    run_codex_api("--record", "exec", "Confidential task", cwd=project)
    assert b"Confidential task" in history.bodies(provider.bill[-1].response_id).request


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_demo_creates_no_history(backend):
    run_codex_api("demo", "--sandbox", backend)
    assert not Path(os.environ["CCXRAY_HOME"]).exists()
