"""Isolation between members, confidentiality of the owner's details, and coordinator shutdown."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import pytest

from ccxray_core.redact import redact_text
from ccxray_core.relay import RelayFailure, Request
from ccxray_core.testing import Step, say
from codexbudget import Budget, BudgetError, Refused
from codexbudget.team import Coordinator, Invitation, Limits, start_team
from codexbudget.team_client import LAUNCH_HEADER
from codexbudget.team_client._forwarding_gate import _ForwardedRequest
from gateway_requests import build_request_body, create_client, get_refusal_code, post_request
from policies import MODEL, build_policy_text, get_pool_usage
from polling import wait_until
from postgres import get_cluster
from processes import run_codex_api
from providers import GROK, build_provider_tables, set_provider_keys
from team_fixtures import (
    add_coordinator_installation,
    create_direct_client,
    create_pinned_ssl_context,
    spend_tokens,
)

# Each test starts a TLS coordinator and creates several installations.
pytestmark = pytest.mark.slow

ENCODED_RUN = b'{"id": "run_00000000000a", "started_at": 0}'.hex()
use_postgresql = pytest.mark.parametrize("engine", ["postgresql"])


def send_request_head(member, port, size_bytes):
    """Connect to the coordinator, send a request's head without its body, and return the connection."""
    coordinator_client = member.installation.membership.client
    connection = create_pinned_ssl_context(coordinator_client.certificate).wrap_socket(
        socket.create_connection(("127.0.0.1", port), 60)
    )
    headers = {
        **coordinator_client.auth_headers,
        LAUNCH_HEADER: ENCODED_RUN,
        "host": "coordinator",
        "content-length": size_bytes,
    }
    lines = ["POST /v1/responses HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def test_member_request_limit_counts_disconnected_requests(team_fixture, provider, monkeypatch):
    monkeypatch.setattr("codexbudget.team._concurrency_limits.MAX_REQUESTS_PER_MEMBER", 2)
    dev, ops = team_fixture.open_member_gateway("dev", 9_000), team_fixture.open_member_gateway("ops")
    finish_event = threading.Event()
    provider.play([Step(until=finish_event)] * 2)
    body = json.dumps(build_request_body()).encode()
    try:
        for number in (1, 2):
            with send_request_head(dev.budget, team_fixture.coordinator.port, len(body)) as connection:
                connection.sendall(body)
                wait_until(lambda number=number: len(provider.generations) == number)
        wait_until(lambda: not team_fixture.coordinator._in_flight_count)
        assert (get_refusal_code(post_request(dev)), get_refusal_code(post_request(ops))) == (
            "gateway_busy",
            None,
        )
    finally:
        finish_event.set()
    wait_until(lambda: post_request(dev).status_code == 200)


def test_incomplete_uploads_of_one_member_do_not_block_another(team_fixture):
    dev, ops, size_bytes = team_fixture.add_member("dev"), team_fixture.open_member_gateway("ops"), 32 * 2**20
    connections = [
        team_fixture.stack.enter_context(send_request_head(dev, team_fixture.coordinator.port, size_bytes))
        for _ in range(32)
    ]
    wait_until(
        lambda: (
            team_fixture.coordinator._in_flight_count
            + team_fixture.coordinator._outcome_counts["gateway_busy"]
            == 32
        )
    )
    assert post_request(ops).status_code == 200
    assert b"gateway_busy" in connections[-1].recv(65_536)


def test_unauthenticated_connections_are_capped_without_evicting_members(team_fixture, monkeypatch):
    monkeypatch.setattr("codexbudget.team._listener.MAX_UNAUTHENTICATED_CONNECTIONS", 3)
    dev, port = team_fixture.add_member("dev"), team_fixture.coordinator.port
    body = json.dumps(build_request_body()).encode()
    with send_request_head(dev, port, len(body)) as member_connection:
        wait_until(lambda: team_fixture.coordinator._in_flight_count)
        idle_connections = [
            team_fixture.stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            for _ in range(8)
        ]
        assert [connection.recv(1) for connection in idle_connections[:5]] == [b""] * 5
        assert select.select(idle_connections[5:], [], [], 0)[0] == []
        member_connection.sendall(body)
        assert b" 200 " in member_connection.recv(65_536)
    assert post_request(team_fixture.open_member_gateway("ops")).status_code == 200


@pytest.mark.parametrize("day", [date.min, date.max])
def test_out_of_range_day_is_refused_with_its_value(team_fixture, day):
    for get_report in (
        team_fixture.owner.usage,
        team_fixture.add_member("dev").usage,
        team_fixture.team.report,
    ):
        with pytest.raises(BudgetError, match=f"{day}.*bad_argument"):
            get_report(day)


def test_rpc_calls_are_serialized_per_member(team_fixture, monkeypatch):
    dev, ops = team_fixture.add_member("dev"), team_fixture.add_member("ops")
    member_service = team_fixture.coordinator._member_service
    handle_rpc, started_calls, finish_event = member_service.handle_rpc, [], threading.Event()

    def handle_rpc_slowly(token_hash, rpc_method, body):
        if rpc_method == "report":
            started_calls.append(rpc_method)
            finish_event.wait(60)
        return handle_rpc(token_hash, rpc_method, body)

    monkeypatch.setattr(member_service, "handle_rpc", handle_rpc_slowly)
    with ThreadPoolExecutor() as executor:
        reports = [executor.submit(dev.report) for _ in range(3)]
        try:
            wait_until(
                lambda: (
                    started_calls
                    and len(team_fixture.coordinator._concurrency_limiter._slots_by_member["dev"]) == 3
                )
            )
            assert (get_pool_usage(ops).remaining, len(started_calls)) == (5_000, 1)
        finally:
            finish_event.set()
    assert [report.result().recent for report in reports] == [()] * 3


@pytest.mark.parametrize("route", ["responses", "chat/completions"])
def test_unreachable_provider_error_hides_provider_address_from_member(
    make_team_fixture, provider, notices, route
):
    tables = build_provider_tables(provider)
    tables["providers"] = {name: {"base_url": "http://127.0.0.1:1/v1"} for name in ("openai", "xai")}
    del tables["models"]["claude-sonnet-5-6"]
    team_fixture = make_team_fixture(**tables)
    set_provider_keys(team_fixture.owner, provider)
    dev = team_fixture.open_member_gateway("dev", 10_000)
    chat = {"model": GROK, "messages": [{"role": "user", "content": "Hello"}]}
    with create_client(dev.url, dev.token) as client:
        response = client.post(f"/v1/{route}", json=build_request_body() if route == "responses" else chat)
    assert get_refusal_code(response) == "provider_unreachable" and "127.0.0.1" not in response.text
    assert any("127.0.0.1:1" in notice for notice in notices)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("stage", ["count", "generation"])
def test_provider_key_rejection_is_hidden_from_member_and_reported_to_owner(
    team_fixture, provider, notices, stage, status
):
    provider.count_status = status if stage == "count" else 200
    provider.play([Step(status=status)])
    response = post_request(team_fixture.open_member_gateway("dev"))
    assert "refused the team's key" in response.text and "scripted" not in response.text
    assert any(f"returned {status}" in notice for notice in notices)
    assert get_pool_usage(team_fixture.owner).remaining == 10_000


def test_request_uploading_when_shutdown_begins_is_served(team_fixture):
    dev, body = team_fixture.add_member("dev"), json.dumps(build_request_body()).encode()
    with (
        ThreadPoolExecutor() as executor,
        send_request_head(dev, team_fixture.coordinator.port, len(body)) as connection,
        create_direct_client(dev.installation.membership.client) as client,
    ):
        wait_until(lambda: team_fixture.coordinator._in_flight_count)
        executor.submit(team_fixture.coordinator.__exit__)
        wait_until(lambda: "is stopping" in client.post("/team/v1/usage").text)
        assert client.get("/health").status_code == 503
        connection.sendall(body)
        assert b"response.completed" in b"".join(iter(lambda: connection.recv(65_536), b""))
    assert get_pool_usage(team_fixture.owner).settled == 1_050


def test_shutdown_disconnects_at_drain_deadline_despite_http_server_timeout(
    team_fixture, provider, monkeypatch
):
    from aiohttp import web

    runner_class, finish_event = web.ServerRunner, threading.Event()
    provider.play([Step(until=finish_event)])
    monkeypatch.setattr(web, "ServerRunner", lambda server, **_: runner_class(server, shutdown_timeout=40))
    with (
        ThreadPoolExecutor() as executor,
        Coordinator(team_fixture.owner.installation, drain_seconds=0.1) as coordinator,
    ):
        response_future = executor.submit(
            post_request, team_fixture.open_member_gateway("dev", url=coordinator.url)
        )
        wait_until(lambda: provider.generations)
        shutdown_future = executor.submit(coordinator.__exit__)
        try:
            assert "outcome_uncertain" in response_future.result(20).text
        finally:
            finish_event.set()
            shutdown_future.result()


def test_merging_pools_sums_member_allocations_and_defaults(make_team_fixture, make_budget):
    pools = {name: {"daily_tokens": 10_000} for name in ("Daily", "Small")}
    team_fixture = make_team_fixture(
        pools=pools, models={MODEL: {"pool": "Daily"}, "small": {"pool": "Small"}}
    )
    team_fixture.team.set_defaults(Limits(daily={"Daily": 1_000, "Small": 200}))
    for name, allocations in {"dev": {"Small": 30}, "ops": {"Daily": 4_000}, "qa": {}}.items():
        team_fixture.invite(name, daily=allocations)
    make_budget(models={name: {"pool": "Daily"} for name in (MODEL, "small")})
    assert [team_fixture.get_allocation_usage(name).allowance for name in ("dev", "ops", "qa")] == [
        1_030,
        4_200,
        1_200,
    ]


@use_postgresql
def test_running_owner_gateway_follows_policy_set_on_another_machine(team_fixture, provider):
    second_installation = add_coordinator_installation(team_fixture, "second")
    team_fixture.coordinator.__exit__()

    def replace_policy(base_url, tokens):
        second_installation.policy.apply(
            second_installation.policy.review(build_policy_text(base_url, daily_tokens=tokens))
        )

    with team_fixture.owner.gateway() as gateway:
        assert post_request(gateway).status_code == 200
        replace_policy(provider.base_url, 1_500)
        assert get_refusal_code(post_request(gateway)) == "pool_exhausted"
        replace_policy(provider.base_url, 9_000)
        team_fixture.owner.check_ready()
        assert post_request(gateway).status_code == 200
        replace_policy(f"{provider.url}/elsewhere/v1", 9_000)
        with pytest.raises(Refused, match="review_required"):
            spend_tokens(team_fixture.owner, 1)


@use_postgresql
@pytest.mark.parametrize("target_team", ["no", "another"])
def test_start_team_refuses_other_database_while_current_ledger_works(team_fixture, provider, target_team):
    url = get_cluster().create_database()
    if target_team == "another":
        with closing(
            Budget.create(team_fixture.home / "other", build_policy_text(provider.base_url))
        ) as other_budget:
            start_team(other_budget.installation, database=url)
    post_request(team_fixture.open_member_gateway("dev"))
    with pytest.raises(BudgetError, match=f"has {target_team} team"):
        start_team(team_fixture.owner.installation, database=url)
    team_fixture.owner.installation.reopen()
    assert team_fixture.get_allocation_usage("dev").used == 1_050


@pytest.mark.subprocess
def test_member_messages_name_no_owner_only_command(team_fixture, provider, home):
    provider.play([Step(fault="cut"), Step(fault="drop")])
    dev = team_fixture.open_member_gateway("dev")
    for response in (post_request(dev), post_request(dev)):
        assert "owner reconciles it" in response.text and "codex-api reconcile" not in response.text
    for command, expected_text in (("policy show", "downloads.hosts"), ("report", "team's owner")):
        result = run_codex_api(*command.split(), env={"CODEX_API_HOME": str(home / "dev")})
        output = result.stdout + result.stderr
        assert (
            expected_text in output
            and "codex-api setup" not in output
            and "codex-api reconcile" not in output
        )


@pytest.mark.subprocess
def test_project_command_warns_when_project_has_no_member(team_fixture):
    team_fixture.invite("dev")
    output = [run_codex_api("team", "project", name, "--daily", "Daily=1").stderr for name in ("wbe", "WEB")]
    assert ["No member is in project" in text for text in output] == [True, False]


def test_redact_text_removes_team_tokens_and_invitation_secrets(team_fixture):
    token = team_fixture.add_member("dev").installation.membership.client.token
    for secret in (
        token,
        Invitation.read(team_fixture.invite("ops")).secret,
        team_fixture.team.new_metrics_token(),
    ):
        assert redact_text(f'"secret": "{secret}"') == '"secret": "[redacted]"'


def test_interrupted_member_stream_ends_with_one_error_event(team_fixture, provider):
    provider.play([Step(fault="cut")])
    assert post_request(team_fixture.open_member_gateway("dev")).text.count("event: error") == 1


def test_model_text_that_quotes_error_code_does_not_suppress_error_event(team_fixture, provider):
    provider.play([Step([say("The log says [outcome_uncertain].")])])
    gateway = team_fixture.open_member_gateway("dev")
    events = post_request(gateway).content
    assert b"[outcome_uncertain]" in events
    request = Request("POST", "/v1/responses", {})
    forwarded_request = _ForwardedRequest(request, request, 1, gate=None)
    forwarded_request.rewrite_events(events.partition(b"event: response.completed")[0])
    assert b"event: error" in forwarded_request.build_terminal_event(
        RelayFailure("cut_off", "it ended early")
    )
