"""Runs: their limits, grants, pauses and resumption."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from ccxray_core import Usage
from codexbudget import BudgetError, Code, Refused, RunLimits
from codexbudget.budget import Ask, Run
from gateway_requests import get_refusal_code, post_request
from policies import MODEL, get_pool_usage
from processes import run_codex_api

PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}
ASK = Ask(input_tokens=100, max_output_tokens=100, min_output_tokens=100)


def start_launch(budget, launch_id, directory, **ceilings):
    return budget.create_reservation_manager(
        Run(id=launch_id, started_at=0, folder=str(directory), agent="codex", ceilings=ceilings)
    )


def settle_request(reservations, session_id=None):
    reservation = reservations.create_reservation(MODEL, ASK, session_id=session_id)
    assert reservation.try_reserve()
    reservation.settle(Usage(input_tokens=100, output_tokens=0))
    return reservation.record.run_id


@pytest.mark.parametrize("is_policy_limit", [False, True])
@pytest.mark.parametrize(("unit", "ceiling"), [("tokens", 3_000), ("usd", 0.008), ("requests", 2)])
@pytest.mark.subprocess
def test_run_is_refused_at_its_limit_until_grant(make_budget, unit, ceiling, is_policy_limit):
    budget = make_budget(model=PRICES, controls={f"max_{unit}": ceiling * (1 if is_policy_limit else 9)})
    with budget.gateway(limits=RunLimits(**{unit: ceiling * (9 if is_policy_limit else 1)})) as gateway:
        responses = [post_request(gateway) for _ in range(3)]
        assert [get_refusal_code(response) for response in responses] == [None, None, "run_limit"]
        assert f"codex-api grant --run {gateway.run_id} --{unit}" in responses[-1].text
        run_codex_api("grant", "--run", gateway.run_id, f"--{unit}", ceiling)
        assert post_request(gateway).status_code == 200
        assert gateway.usage().run[0].id == f"run_{unit}"
    with budget.gateway() as other_gateway:
        assert post_request(other_gateway).status_code == 200


def test_concurrent_requests_cannot_exceed_run_request_limit(make_budget, provider):
    with (
        make_budget(daily_tokens=10**6).gateway(limits=RunLimits(requests=5)) as gateway,
        ThreadPoolExecutor(20) as executor,
    ):
        codes = list(executor.map(lambda _: get_refusal_code(post_request(gateway)), range(20)))
    assert (codes.count(None), codes.count("run_limit"), len(provider.generations)) == (5, 15, 5)


def test_run_limit_does_not_reset_at_midnight(budget, clock, project):
    settle_request(reservations := start_launch(budget, "run_a", project, requests=1))
    clock.advance(40 * 86_400)
    with pytest.raises(Refused, match="run_limit"):
        settle_request(reservations)


def test_resumed_session_continues_its_run_and_new_limit_replaces_old(budget, project):
    assert settle_request(start_launch(budget, "run_a", project, requests=1), "s1") == "run_a"
    with pytest.raises(Refused, match="grant --run run_a"):
        settle_request(start_launch(budget, "run_b", project), "s1")
    assert settle_request(start_launch(budget, "run_c", project, requests=2), "s1") == "run_a"
    assert [(limit.ceiling, limit.remaining) for limit in budget.usage(run="run_c").run] == [(2, 0)]
    assert [(report.run.id, report.used.requests) for report in budget.installation.accounts.runs()] == [
        ("run_a", 2)
    ]


def test_session_id_does_not_switch_run_after_first_request_or_across_directories(budget, project):
    settle_request(start_launch(budget, "run_a", project), "s1")
    assert settle_request(start_launch(budget, "run_b", project.parent), "s1") == "run_b"
    settle_request(limited := start_launch(budget, "run_c", project, requests=1), "s2")
    with pytest.raises(Refused, match="run_limit"):
        settle_request(limited, "s1")


@pytest.mark.subprocess
def test_pause_persists_across_launches_until_session_continue(budget, project):
    run_codex_api("project", "add", project)
    settle_request(reservations := start_launch(budget, "run_a", project), "s1")
    reservations.pause_run(Code.REPEATED_ERROR, "It failed ten times.")
    settle_request(start_launch(budget, "run_elsewhere", project.parent))
    for paused in (reservations, resumed := start_launch(budget, "run_b", project)):
        with pytest.raises(Refused, match=r"It failed ten times.*session continue"):
            settle_request(paused, "s1")
    assert "paused" in run_codex_api("session", "list").stdout
    handoff = run_codex_api("session", "handoff", cwd=project).stdout
    assert "Stopped: It failed ten times." in handoff
    assert f"Resume with: cd '{project}' && codex-api resume s1" in handoff
    assert (
        json.loads(run_codex_api("session", "native", "--json", cwd=project).stdout)["sessions"][0]["id"]
        == "s1"
    )
    assert "run_a may send again" in run_codex_api("session", "continue", cwd=project).stdout
    assert settle_request(resumed, "s1") == "run_a"


def test_grant_applies_only_to_today_and_its_pool(make_budget, clock):
    pools = {"A": {"daily_tokens": 1_000}, "B": {"daily_tokens": 1_000}}
    budget = make_budget(pools=pools, models={MODEL: {"pool": "A"}, "small": {"pool": "B"}})
    budget.installation.accounts.grant(tokens=5)
    budget.installation.accounts.grant(tokens=70, pool="b")
    assert [(pool.granted, pool.remaining) for pool in budget.usage().pools] == [(5, 1_005), (70, 1_070)]
    merged_budget = make_budget(
        pools={"A": pools["A"]}, models={MODEL: {"pool": "A"}, "small": {"pool": "A"}}
    )
    assert get_pool_usage(merged_budget).granted == 5
    clock.advance(86_400)
    assert get_pool_usage(budget).granted == 0


def test_grant_cannot_exceed_free_allowance(make_budget):
    budget = make_budget(billing="free-only", safety_margin_percent=5)
    budget.installation.accounts.grant(tokens=400)
    with pytest.raises(BudgetError, match=r"leaves 100 to grant.*free_allowance_exceeded"):
        budget.installation.accounts.grant(tokens=101)
    make_budget(safety_margin_percent=5).installation.accounts.grant(tokens=50_000)
    assert get_pool_usage(make_budget(billing="free-only", safety_margin_percent=5)).remaining == 10_000


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--tokens", "0"],
        ["--usd", "1"],
        ["--requests", "1"],
        ["--tokens", "1", "--usd", "1"],
        ["--tokens", "1", "--run", "last"],
        ["--tokens", "1", "--pool", "x"],
    ],
)
@pytest.mark.subprocess
def test_grant_command_with_invalid_arguments_changes_nothing(budget, arguments):
    run_codex_api("grant", *arguments, status=2)
    assert json.loads(run_codex_api("usage", "--json").stdout)["pools"][0]["granted"] == 0


def test_refusal_and_report_show_usage_breakdown_and_burn_rate(make_budget, clock, project):
    budget = make_budget(daily_tokens=1_000)
    reservations = start_launch(budget, "run_a", project)
    for _ in range(6):
        settle_request(reservations)
        clock.advance(100)
    pool_usage = budget.report().usage.pools[0]
    assert (pool_usage.per_hour, round(pool_usage.seconds_left)) == (3_600, 400)
    with pytest.raises(Refused) as error_info:
        budget.hold(MODEL, input_tokens=500).__enter__()
    expected_text = (
        f"Used: by model, {MODEL} 600; by run, codex in {project.name} 600; recently 3,600 an hour."
    )
    assert expected_text in str(error_info.value)
    clock.advance(7_200)
    assert budget.report().usage.pools[0].per_hour == 0


def test_request_is_refused_while_disk_is_below_minimum(make_budget):
    with make_budget(controls={"min_free_disk_mb": 10**12}).gateway() as gateway:
        assert get_refusal_code(post_request(gateway)) == "disk_low"
        make_budget()
        assert post_request(gateway).status_code == 200
