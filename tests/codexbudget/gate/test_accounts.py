"""Argument errors of the owner's operations, and the values that reports consist of."""

import copy
import json
from datetime import date

import pytest

from ccxray_core import Usage
from codexbudget import BudgetError, Code, LimitUsage, Report, UsageReport, explain
from codexbudget.budget import NO_SANDBOX_SUFFIX, Ask, Run
from codexbudget.gate import RunReport, UsageGroup
from policies import MODEL

PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}


@pytest.fixture
def accounts(make_budget, project):
    """The accounts of a budget whose run `run_a` has one settled and one uncertain request."""
    budget = make_budget(model=PRICES, spending={"daily_usd": 5})
    run = Run(id="run_a", started_at=0, folder=str(project), agent="codex", ceilings={"requests": 9})
    reservations = budget.create_reservation_manager(run)
    ask = Ask(input_tokens=100, max_output_tokens=100, min_output_tokens=100)
    settled, uncertain = (reservations.create_reservation(MODEL, ask, session_id="s1") for _ in range(2))
    assert settled.try_reserve() and uncertain.try_reserve()
    settled.settle(Usage(input_tokens=100, output_tokens=5))
    uncertain.mark_uncertain("its response was interrupted")
    reservations.pause_run(Code.REPEATED_ERROR, "It failed.")
    return budget.installation.accounts


def build_limit_usage(limit_id, *, remaining, ceiling=100, granted=0):
    zero_amounts = dict.fromkeys(("baseline", "settled", "reserved", "uncertain", "carried", "margin"), 0)
    return LimitUsage(limit_id, None, ceiling, remaining, granted, **zero_amounts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "The grant has no amount."),
        ({"tokens": 0}, "`tokens` must be an integer from 1 to 10^15, got 0."),
        ({"tokens": -5}, "`tokens` must be an integer from 1 to 10^15, got -5."),
        ({"tokens": "5"}, "`tokens` must be an integer from 1 to 10^15, got '5'."),
        ({"requests": 0, "run": "last"}, "`requests` must be an integer from 1 to 10^15, got 0."),
        ({"usd": "0.0000001"}, "`usd` must be at least 0.000001, got 0.0000001."),
        ({"usd": "five"}, "'five' is not a valid dollar amount."),
        ({"usd": 1, "pool": "Daily"}, "`pool='Daily'` requires `tokens`, because a pool limits only tokens."),
        ({"tokens": 1, "pool": "Daily", "run": "last"}, "`pool` and `run` cannot be combined."),
        ({"requests": 3}, "`requests=3` requires `run`, because only a run limits requests."),
        ({"tokens": 1, "pool": "Other"}, "There is no pool Other."),
        ({"tokens": 1, "run": "run_b"}, "There is no run run_b."),
        ({"usd": 1, "run": "last"}, "Run run_a has no limit in dollars, so a grant has nothing to raise."),
    ],
)
def test_grant_error_names_invalid_argument_and_grants_nothing(accounts, arguments, message):
    with pytest.raises(BudgetError) as error_info:
        accounts.grant(**arguments)
    assert (error_info.value.code, error_info.value.message) == (Code.BAD_ARGUMENT, message)
    assert [limit.granted for limit in accounts.get_usage(run="run_a").limits] == [0, 0, 0]


@pytest.mark.parametrize(
    ("verdict", "message"),
    [
        ("billed", "`verdict='billed'` is not a known outcome."),
        (-1, "The token count in `verdict` must be an integer from 0 to 10^15, got -1."),
        (1.5, "The token count in `verdict` must be an integer from 0 to 10^15, got 1.5."),
        (True, "The token count in `verdict` must be an integer from 0 to 10^15, got True."),
    ],
)
def test_reconcile_error_names_invalid_argument_and_changes_nothing(accounts, verdict, message):
    with pytest.raises(BudgetError) as error_info:
        accounts.reconcile(None, verdict, "the bill")
    assert (error_info.value.code, error_info.value.message) == (Code.BAD_ARGUMENT, message)
    assert len(accounts.get_report(0).uncertain) == 1


@pytest.mark.parametrize(("verdict", "charged_tokens"), [("Used", 200), ("UNUSED", 0)])
def test_reconcile_ignores_letter_case_of_verdict(accounts, verdict, charged_tokens):
    (record,) = accounts.reconcile(None, verdict, "the bill")
    assert record.charged_tokens == charged_tokens


def test_public_values_are_immutable_and_are_not_tuples(accounts):
    report, run_report = accounts.get_report(1), accounts.run()
    values = [
        report,
        report.usage,
        report.usage.pools[0],
        run_report,
        run_report.used,
        report.recent[0].rates,
    ]
    for value in (*values, explain(Code.BAD_ARGUMENT)):
        with pytest.raises(TypeError):
            value + value
        with pytest.raises(TypeError):
            json.dumps(value)
        with pytest.raises(AttributeError):
            setattr(value, next(iter(type(value).__annotations__)), None)


def test_report_round_trips_through_json_with_rates_as_array(accounts):
    report = accounts.get_report(5)
    fields = json.loads(json.dumps(report.to_json()))
    assert [request["rates"] for request in fields["requests"]] == [[2_000_000, 10_000_000]] * 2
    assert Report.from_json(fields) == report


def test_run_report_round_trips_through_rpc_arrays(accounts):
    report = accounts.run()
    _, used, limits, sessions, _, _ = fields = json.loads(json.dumps(report.to_rpc()))
    assert (used, sessions) == (["run:run_a", 305, 1_450, 2, 0, None, None], ["s1"])
    assert limits[0][:4] == ["run_requests", "this run", 9, 7]
    assert RunReport.from_rpc(fields) == report
    assert RunReport.from_rpc(fields).run.pause_code is Code.REPEATED_ERROR


@pytest.mark.parametrize(
    ("agent", "directory", "sessions", "expected"),
    [
        ("codex", "/my shop", ("s1", "s2"), "cd '/my shop' && codex-api resume s2"),
        ("claude", "/shop", ("a; b",), "cd /shop && codex-api run -- claude --resume 'a; b'"),
        (
            f"codex{NO_SANDBOX_SUFFIX}",
            "/shop",
            ("s1",),
            "cd /shop && codex-api run --no-sandbox -- codex resume s1",
        ),
        pytest.param("codex", "/shop", (), None, id="no session"),
        pytest.param("codex", "0123456789abcdef", ("s1",), None, id="directory digest"),
        pytest.param("codex", None, ("s1",), None, id="no directory"),
        pytest.param("python", "/shop", ("s1",), None, id="unknown agent"),
    ],
)
def test_resume_command_depends_on_agent_directory_and_last_session(agent, directory, sessions, expected):
    run = Run(id="run_a", started_at=0, folder=directory, agent=agent)
    assert RunReport(run, UsageGroup("run_a", 0, 0, 0, 0), (), sessions, None, ()).resume_command == expected


def test_find_tightest_limit_compares_percentages_and_ignores_other_pools():
    pools = build_limit_usage("A", remaining=50), build_limit_usage("B", remaining=1)
    daily_usd = build_limit_usage("daily_usd", remaining=80, granted=100)
    run_tokens = build_limit_usage("run_tokens", remaining=0, ceiling=0)
    report = UsageReport(date(2027, 3, 10), pools, (daily_usd,))
    assert (report.find_tightest_limit("A"), daily_usd.remaining_percent) == (daily_usd, 40)
    assert report.find_tightest_limit("B").id == "B"
    assert copy.replace(report, run=(run_tokens,)).find_tightest_limit("B") == run_tokens
    assert copy.replace(report, dollars=()).find_tightest_limit("Other") is None
