"""A team's allocations, enrolment and privacy, through real members' gateways and a real coordinator."""

import json
import re
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import attrs
import httpx
import pytest

from ccxray_core import History
from ccxray_core.testing import Step
from codexbudget import Budget, BudgetError, Installation, Refused, RunLimits
from codexbudget.team import Coordinator, Edit, Invitation, Limits, Team, join, start_team
from gateway_requests import CODEX_HEADERS, build_request_body, create_client, get_refusal_code, post_request
from policies import KEY, MODEL, build_policy_text, get_pool_usage
from polling import wait_until
from postgres import ENGINES
from processes import ROOT
from team_fixtures import create_direct_client

# Each test starts a TLS coordinator and creates several installations.
pytestmark = pytest.mark.slow

parametrize_engines = pytest.mark.parametrize("engine", ENGINES)
PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}
NO_WAIT_DEFAULTS = {"max_wait_seconds": 0, "min_output_tokens": 1_000}


@parametrize_engines
def test_member_spends_own_allocation_and_sees_no_other_members_usage(team_fixture, provider):
    dev, ops = team_fixture.open_member_gateway("dev"), team_fixture.open_member_gateway("ops", 3_000)
    assert "response.completed" in post_request(dev).text
    assert provider.generations[0].headers["authorization"] == f"Bearer {KEY}"
    assert "x-codex-api-launch" not in provider.generations[0].headers
    assert [
        (usage.ceiling, usage.remaining, usage.limited_by)
        for usage in (get_pool_usage(dev.budget), get_pool_usage(ops.budget))
    ] == [
        (5_000, 3_950, "member"),
        (3_000, 3_000, "member"),
    ]
    assert (
        get_pool_usage(team_fixture.owner).settled
        == team_fixture.get_allocation_usage("web").used
        == provider.billed_tokens()
        == 1_050
    )

    assert [run.folder for run in team_fixture.owner.report().runs] == ["member dev"]
    assert [record.member for record in dev.budget.report().recent] == ["dev"]
    ops_report = ops.budget.report()
    assert (ops_report.recent, ops_report.runs, ops_report.models) == ((), (), ())
    assert ops.budget.installation.accounts.runs() == []
    with pytest.raises(BudgetError, match="There is no run"):
        ops.budget.installation.accounts.run(dev.run_id)
    assert dev.budget.installation.accounts.run(dev.run_id).used.tokens == 1_050


@parametrize_engines
def test_first_concurrent_requests_stay_within_default_allocation(make_team_fixture, provider):
    team_fixture = make_team_fixture(defaults=NO_WAIT_DEFAULTS)
    team_fixture.team.set_defaults(Limits(daily={"daily": 2_500}))
    gateway, finish_event = team_fixture.open_member_gateway("dev", None), threading.Event()
    provider.play(lambda request: Step(until=finish_event))
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(post_request, gateway) for _ in range(8)]
        wait_until(lambda: sum(future.done() for future in futures) == 7)
        finish_event.set()
    assert sorted(str(get_refusal_code(future.result())) for future in futures) == [
        "None",
        *["allocation_exhausted"] * 7,
    ]
    assert len(provider.generations) == 1


@pytest.mark.parametrize(
    ("pool_tokens", "project_tokens", "level", "expected_message"),
    [
        (10_000, "none", "member", "Member dev's part of pool Daily has 1,950 of 3,000"),
        (10_000, 3_500, "project", "Project web's part of pool Daily has 1,400 of 3,500"),
        (3_300, 3_500, "organisation", "Pool Daily has 1,200 of 3,300"),
    ],
)
def test_refusal_names_level_with_tightest_limit(
    make_team_fixture, pool_tokens, project_tokens, level, expected_message
):
    team_fixture = make_team_fixture(daily_tokens=pool_tokens, defaults=NO_WAIT_DEFAULTS)
    team_fixture.team.set_project("web", Limits(daily={"Daily": project_tokens}))
    dev, ops = team_fixture.open_member_gateway("dev", 3_000), team_fixture.open_member_gateway("ops", 3_000)
    assert (post_request(ops).status_code, post_request(dev).status_code) == (200, 200)
    response = post_request(dev, headers=CODEX_HEADERS)
    assert (response.status_code, get_pool_usage(dev.budget).limited_by) == (400, level)
    assert expected_message in response.text
    assert "ops" not in response.text and ops.run_id not in response.text


def test_project_limit_on_one_pool_ignores_usage_of_another_pool(make_team_fixture):
    pools = {name: {"daily_tokens": 10_000} for name in ("Daily", "Small")}
    team_fixture = make_team_fixture(
        pools=pools, models={MODEL: {"pool": "Daily"}, "small": {"pool": "Small"}}
    )
    team_fixture.team.set_project("web", Limits(daily={"Daily": 2_000}))
    assert (
        get_refusal_code(post_request(team_fixture.open_member_gateway("ops"), model="small"))
        == "allocation_exhausted"
    )
    assert (
        post_request(
            team_fixture.open_member_gateway("dev", daily={"Small": 5_000}), model="small"
        ).status_code
        == 200
    )
    assert (
        team_fixture.get_allocation_usage("web").remaining,
        team_fixture.get_allocation_usage("web", "Small").remaining,
    ) == (2_000, None)


@parametrize_engines
def test_member_monthly_dollar_limit_and_run_limits_are_enforced(make_team_fixture, clock):
    team_fixture = make_team_fixture(model=PRICES, defaults=NO_WAIT_DEFAULTS, controls={"max_requests": 2})
    dev = team_fixture.open_member_gateway("dev", monthly_usd="0.014")
    assert post_request(dev).status_code == 200
    clock.advance(86_400)
    assert "Member dev's part of the monthly budget has $0.011 of $0.014" in post_request(dev).text

    team_fixture.invite("qa", monthly_usd=1)
    team_fixture.team.transfer(source="qa", to="dev", usd="0.25")
    assert post_request(dev).status_code == 200
    assert [team_fixture.get_allocation_usage(name, "monthly_usd").allowance for name in ("dev", "qa")] == [
        264_000,
        750_000,
    ]
    clock.advance(86_400)
    assert [team_fixture.get_allocation_usage(name, "monthly_usd").allowance for name in ("dev", "qa")] == [
        14_000,
        1_000_000,
    ]

    ops = team_fixture.add_member("ops", 10_000)
    for requested_limit, effective_limit in ((1, 1), (9, 2)):
        with ops.gateway(limits=RunLimits(requests=requested_limit)) as gateway:
            assert [get_refusal_code(post_request(gateway)) for _ in range(effective_limit + 1)] == [
                None
            ] * effective_limit + ["run_limit"]
            assert gateway.usage().run[0].remaining == 0


def test_resumed_run_keeps_its_limit_on_another_coordinator(team_fixture):
    dev, session_headers = team_fixture.add_member("dev", 10_000), {**CODEX_HEADERS, "session-id": "s-1"}
    with dev.gateway(limits=RunLimits(requests=2)) as first_gateway:
        assert post_request(first_gateway, headers=session_headers).status_code == 200
    with dev.gateway() as resumed_gateway:
        assert post_request(resumed_gateway, headers=session_headers).status_code == 200
        # Simulate a coordinator that has not seen this launch.
        team_fixture.coordinator._gates.clear()
        assert (
            get_refusal_code(post_request(resumed_gateway, headers={**CODEX_HEADERS, "session-id": "forged"}))
            == "run_limit"
        )
        assert dev.installation.accounts.run(resumed_gateway.run_id).run.id == first_gateway.run_id


@parametrize_engines
def test_transfer_moves_only_free_tokens_once_and_expires_at_midnight(team_fixture, clock):
    dev, team = team_fixture.open_member_gateway("dev"), team_fixture.team
    team_fixture.invite("ops", 1_000)
    post_request(dev)
    with pytest.raises(Refused, match="dev has only 3,950 free tokens"):
        team.transfer(source="dev", to="ops", tokens={"Daily": 3_951})
    with pytest.raises(BudgetError, match="no pool Other"):
        team.transfer(source="dev", to="ops", tokens={"Daily": 1, "Other": 1})
    revision = team.report().revision
    for _ in range(2):
        assert (
            team.transfer(source="dev", to="OPS", tokens={"Daily": 3_000}, edit=Edit(revision, "t1"))
            == revision + 1
        )
    with pytest.raises(Refused, match="stale_edit"):
        team.transfer(source="dev", to="ops", tokens={"Daily": 1}, edit=Edit(revision))
    with pytest.raises(BudgetError, match="another change"):
        team.transfer(source="dev", to="ops", tokens={"Daily": 1}, edit=Edit(operation="t1"))
    assert (
        team_fixture.get_allocation_usage("dev").remaining,
        team_fixture.get_allocation_usage("ops").remaining,
    ) == (950, 4_000)
    clock.advance(86_400)
    assert (
        team_fixture.get_allocation_usage("dev").remaining,
        team_fixture.get_allocation_usage("ops").remaining,
    ) == (5_000, 1_000)


@parametrize_engines
def test_allocation_request_is_reported_to_owner_and_approved_once(team_fixture, notices):
    dev = team_fixture.open_member_gateway("dev", 1_000)
    membership = dev.budget.installation.membership
    assert "codex-api team request" in post_request(dev).text
    allocation_request = membership.request_allocation(tokens=2_000, reason="a big refactor\x1b[2J")
    assert membership.request_allocation(tokens=9_000) == allocation_request
    assert (
        team_fixture.team.report().petitions == (allocation_request,)
        and "\x1b" not in allocation_request.reason
    )
    assert any("dev asks for more" in notice for notice in notices)
    assert team_fixture.add_member("ops").installation.membership.list_allocation_requests() == []
    assert get_refusal_code(post_request(dev)) == "allocation_exhausted"

    for _ in range(2):
        team_fixture.team.approve(allocation_request.id)
    assert (get_pool_usage(dev.budget).remaining, membership.list_allocation_requests()[0].state) == (
        3_000,
        "approved",
    )
    oversized_request = membership.request_allocation(tokens=10_001)
    with pytest.raises(Refused, match="organisation has only 10,000"):
        team_fixture.team.approve(oversized_request.id)
    team_fixture.team.decline(oversized_request.id)
    with pytest.raises(BudgetError, match="was declined"):
        team_fixture.team.approve(oversized_request.id)


@parametrize_engines
def test_policy_change_preserves_usage_allocations_and_transfers_and_reaches_members(
    team_fixture, make_budget
):
    dev = team_fixture.open_member_gateway("dev")
    team_fixture.invite("ops")
    team_fixture.team.set_project("web", Limits(daily={"Daily": 9_000}))
    team_fixture.team.transfer(source="dev", to="ops", tokens={"Daily": 500})
    post_request(dev)
    make_budget(
        pools={"Main": {"daily_tokens": 20_000}}, models={name: {"pool": "Main"} for name in (MODEL, "new")}
    )
    assert post_request(dev, model="new").status_code == 200
    assert [team_fixture.get_allocation_usage(name, "Main").remaining for name in ("dev", "ops", "web")] == [
        2_400,
        5_500,
        6_900,
    ]
    dev.budget.check_ready()
    assert list(dev.budget.policy.models) == [MODEL, "new"]


def test_member_policy_omits_owner_machine_settings_and_keeps_local_ones(
    make_team_fixture, make_budget, provider
):
    machine_settings = {"sandbox": {"env": {"OWNERS": "canary-9d"}}, "tools": {"search_provider": "tavily"}}
    team_fixture = make_team_fixture(**machine_settings, controls={"min_free_disk_mb": 1, "max_requests": 7})
    dev = team_fixture.add_member("dev")
    policy_store = dev.installation.policy
    stored_text = "".join(path.read_text() for path in dev.installation.path.iterdir() if path.is_file())
    assert not any(text in stored_text for text in ("canary-9d", provider.url, "tavily", KEY))
    assert (dev.policy.controls.min_free_disk_mb, dev.policy.controls.max_requests) == (128, 7)

    policy_store.apply(policy_store.review(policy_store.path.read_text() + "\n[sandbox]\ndev_port = 3000\n"))
    for edit in ('\n[tools]\nsearch_provider = "exa"\n', "\n[pools.More]\ndaily_tokens = 99999\n"):
        with pytest.raises(BudgetError, match=r"owner_only|policy_invalid"):
            policy_store.apply(policy_store.review(policy_store.path.read_text() + edit))
    make_budget(daily_tokens=50_000, **machine_settings)
    dev.check_ready()
    assert (dev.policy.sandbox.dev_port, dev.policy.pools["Daily"].daily_tokens) == (3000, 50_000)


@parametrize_engines
@pytest.mark.parametrize("operation", ["revoke", "rotate"])
def test_revoked_or_rotated_token_is_refused_before_next_dispatch(team_fixture, provider, home, operation):
    dev, count_event = team_fixture.open_member_gateway("dev"), threading.Event()
    provider.count_until = count_event.is_set
    with ThreadPoolExecutor() as executor:
        response_future = executor.submit(post_request, dev)
        wait_until(lambda: provider.received)
        if operation == "revoke":
            team_fixture.team.revoke("dev")
        else:
            team_fixture.team.rotate("dev", url=team_fixture.coordinator.url, invite=home / "rotated.invite")
        count_event.set()
    assert (get_refusal_code(response_future.result()), get_refusal_code(post_request(dev))) == (
        "not_a_member",
        "not_a_member",
    )
    assert len(provider.received) == 1
    with pytest.raises(Refused, match="not_a_member"):
        dev.budget.usage()

    team_fixture.team.rotate("dev", url=team_fixture.coordinator.url, invite=home / "rotated.invite")
    join(dev.budget.installation, Invitation.read(home / "rotated.invite"))
    with dev.budget.gateway() as rejoined:
        assert post_request(rejoined).status_code == 200


def test_invitation_is_owner_only_single_use_and_expires_after_seven_days(team_fixture, home, clock):
    replaced = Invitation.read(team_fixture.invite("dev"))
    invitation, expired_invitation = (
        Invitation.read(path := team_fixture.invite("dev")),
        Invitation.read(team_fixture.invite("ops")),
    )
    assert path.stat().st_mode & 0o777 == 0o600
    token = join(Installation(home / "dev"), invitation).client.token
    clock.advance(8 * 86_400)
    for invalid_invitation, expected_message in (
        (replaced, "replaced"),
        (invitation, "been used"),
        (expired_invitation, "over 7 days"),
    ):
        with pytest.raises(Refused, match=f"{expected_message}.*invitation_invalid"):
            join(Installation(home / "other-member"), invalid_invitation)
    assert Installation(home / "other-member").membership is None
    ledger = (team_fixture.owner.installation.path / "ledger.sqlite3").read_bytes()
    assert token.encode() not in ledger and expired_invitation.secret.encode() not in ledger
    with pytest.raises(BudgetError, match="dev is active already"):
        team_fixture.invite("DEV")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "codexbudget invitation 1"}', "[" * 60_000])
def test_invalid_invitation_file_is_rejected_and_not_overwritten(team_fixture, home, text):
    (home / "dev.invite").write_text(text + " ")
    with pytest.raises(Refused, match="not an invitation"):
        Invitation.read(home / "dev.invite")
    with pytest.raises(BudgetError, match="exists already"):
        team_fixture.invite("dev")
    assert team_fixture.team.report().members == ()


def test_invitation_read_accepts_bom_and_crlf(team_fixture):
    expected = Invitation.read(path := team_fixture.invite("dev"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Invitation.read(path) == expected


def test_member_sends_nothing_to_coordinator_with_wrong_certificate(team_fixture, home, provider):
    dev, invitation = team_fixture.add_member("dev"), Invitation.read(team_fixture.invite("ops"))
    port = team_fixture.coordinator.port
    team_fixture.coordinator.__exit__()
    with dev.gateway() as gateway:
        unreachable_response = post_request(gateway)
        assert get_refusal_code(unreachable_response) == "coordinator_unreachable"
        assert f"127.0.0.1:{port} cannot be reached" in unreachable_response.text

        team_fixture.team.replace_certificate()
        with Coordinator(team_fixture.owner.installation, port=port):
            assert get_refusal_code(post_request(gateway)) == "wrong_certificate"
            for call in (dev.usage, lambda: join(Installation(home / "ops"), invitation)):
                with pytest.raises(Refused, match="wrong_certificate"):
                    call()
    assert (provider.received, team_fixture.team.report().members[1].state) == ([], "invited")


@pytest.mark.subprocess
def test_supplied_certificate_is_pinned_and_its_key_is_not_in_ledger(budget, home):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")

    def issue_certificate(name, *signer):
        file_options = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}", *signer]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        subprocess.run(
            ["openssl", "req", "-x509", *key, *file_options], cwd=home, check=True, capture_output=True
        )

    issue_certificate("ca")
    for name in ("supplied", "sibling"):
        issue_certificate(name, "-CA", "ca.pem", "-CAkey", "ca.key")
    with pytest.raises(BudgetError, match="its matching key"):
        start_team(budget.installation, certificate=home / "supplied.pem", key=home / "sibling.key")
    team = start_team(budget.installation, certificate=home / "supplied.pem", key=home / "supplied.key")
    assert b"PRIVATE KEY" not in (budget.installation.path / "ledger.sqlite3").read_bytes()
    with Coordinator(budget.installation) as coordinator:
        team.add_member("dev", project="web", url=coordinator.url, invite=home / "invite")
        invitation = Invitation.read(home / "invite")
        with pytest.raises(Refused, match="wrong_certificate"):
            join(
                Installation(home / "dev"),
                attrs.evolve(invitation, certificate=(home / "sibling.pem").read_text()),
            )
        assert "dev of project web" in join(Installation(home / "dev"), invitation).describe_connection()


def test_member_is_refused_owner_only_operations(team_fixture, home):
    dev = team_fixture.add_member("dev")
    installation = dev.installation
    for call in (
        lambda: installation.accounts.grant(tokens=1),
        lambda: installation.accounts.reconcile(None, "unused", "why"),
        lambda: installation.accounts.set_baselines({"Daily": 0}),
        installation.accounts.acknowledge_overruns,
        lambda: installation.replace_lost_ledger({}),
        lambda: dev.hold(MODEL, input_tokens=1),
        lambda: start_team(installation),
        lambda: Team(installation),
    ):
        with pytest.raises(Refused, match="owner_only"):
            call()
    with create_direct_client(installation.membership.client) as client:
        assert {
            client.post(f"/team/v1/{rpc_method}").status_code
            for rpc_method in ("grant", "reconcile", "approve")
        } == {404}
        assert client.get("/metrics").status_code == 401
        assert client.post("/team/v1/usage", content=b'{"run": "\\u0000"}').status_code == 400
        assert get_refusal_code(client.post("/v1/responses", json=build_request_body())) == "bad_request"
    with pytest.raises(BudgetError, match="CODEX_API_HOME"):
        join(team_fixture.owner.installation, Invitation.read(team_fixture.invite("ops")))


def test_launch_token_reaches_only_provider_routes(team_fixture):
    dev = team_fixture.open_member_gateway("dev")
    with create_client(dev.url, dev.token) as client:
        for path in ("/team/v1/request", "/v1/%2e%2e/team/v1/request", "/metrics", "/v1/files"):
            assert get_refusal_code(client.post(path, json={"amount": 1})) == "route_not_allowed"
        assert client.get("/v1/models").json()["data"][0]["id"] == MODEL
    assert team_fixture.team.report().petitions == ()


def test_member_cannot_use_run_id_of_another_member(team_fixture):
    dev, ops = team_fixture.open_member_gateway("dev"), team_fixture.add_member("ops")
    post_request(dev)
    launch_header = json.dumps({"id": dev.run_id, "started_at": 0, "member": "dev"}).encode().hex()
    with create_direct_client(
        ops.installation.membership.client, **{"x-codex-api-launch": launch_header}
    ) as client:
        assert "launch id is already in use" in client.post("/v1/responses", json=build_request_body()).text


@pytest.mark.slow
def test_owner_only_error_details_reach_owner_and_not_members(team_fixture, notices, provider):
    dev, ops = team_fixture.open_member_gateway("dev"), team_fixture.open_member_gateway("ops")
    installation = team_fixture.owner.installation
    provider.play([Step(output_tokens=2_000, fault="ignore_cap")])
    post_request(ops)
    paused_response = post_request(dev)
    assert get_refusal_code(paused_response) == "usage_above_hold" and "req_" not in paused_response.text
    installation.accounts.acknowledge_overruns()

    installation.policy.path.write_text(build_policy_text(daily_tokens=99_000))
    edited_response = post_request(dev)
    assert (
        get_refusal_code(edited_response) == "policy_edited"
        and str(installation.path) not in edited_response.text
    )
    assert any(str(installation.path) in notice for notice in notices)
    with create_direct_client(dev.budget.installation.membership.client) as client:
        wait_until(lambda: client.get("/health").status_code == 503)


def test_members_inherit_free_only_billing(make_team_fixture):
    team_fixture = make_team_fixture(billing="free-only")
    dev = team_fixture.open_member_gateway("dev")
    assert (dev.budget.policy.billing, get_refusal_code(post_request(dev))) == (
        "free-only",
        "free_use_unverified",
    )
    team_fixture.owner.installation.billing.record_attestation(
        team_fixture.owner.policy, evidence="the dashboard"
    )
    assert post_request(dev).status_code == 200


def test_member_records_history_locally_and_receives_low_limit_warning(team_fixture, home, notices):
    team_fixture.add_member("dev", 2_250)
    dev = Budget.open(home / "dev", history=home / "devs-history", on_notice=notices.append)
    with dev.gateway(record=True) as gateway:
        codes = [get_refusal_code(post_request(gateway, input="canary-prompt")) for _ in range(3)]
        wait_until(lambda: "Daily is running low: the member's limit leaves 150 tokens." in notices)
    assert codes == [None, None, "allocation_exhausted"]
    with History.open(home / "devs-history") as history:
        assert [turn["launch_id"] for turn in history.turns()] == [gateway.run_id] * 2
    token = dev.installation.membership.client.token.encode()
    assert not any(
        token in path.read_bytes() for path in (home / "devs-history").rglob("*") if path.is_file()
    )
    assert not (home / "ccxray").exists()
    with closing(sqlite3.connect(team_fixture.owner.installation.path / "ledger.sqlite3")) as ledger:
        assert "canary-prompt" not in "".join(ledger.iterdump())


def test_health_needs_no_token_and_metrics_need_metrics_token(team_fixture):
    dev = team_fixture.open_member_gateway("dev")
    post_request(dev)
    coordinator_client, token = (
        dev.budget.installation.membership.client,
        team_fixture.team.new_metrics_token(),
    )
    with create_direct_client(attrs.evolve(coordinator_client, token="none")) as client:
        assert (client.get("/health").json(), client.get("/metrics").status_code) == ({"ok": True}, 401)
    with create_direct_client(attrs.evolve(coordinator_client, token=token)) as client:
        lines = client.get("/metrics").text.splitlines()
        assert client.post("/team/v1/usage").status_code == 401
    assert 'codexbudget_remaining_tokens{level="member",name="dev",project="web",limit="Daily"} 3950' in lines
    assert 'codexbudget_requests_total{outcome="admitted"} 1' in lines
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{team_fixture.coordinator.port}/health", trust_env=False)


def test_team_docs_example_runs_and_ledger_docs_name_every_table(budget, home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/team.md").read_text(), re.DOTALL)[1], namespace)
    with (
        closing(namespace["team"].installation) as installation,
        installation.ledger.open_transaction() as transaction,
    ):
        tables = transaction.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    assert "'name': 'web-1'" in capsys.readouterr().out
    assert [name for (name,) in tables if f"`{name}`" not in (ROOT / "docs/ledger.md").read_text()] == []
