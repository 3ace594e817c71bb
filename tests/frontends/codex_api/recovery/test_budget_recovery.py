"""Recovery from the codes of limits, circuit breakers and holds."""

import os
from datetime import date

import pytest

from ccxray_core import Usage
from ccxray_core.testing import Step
from codexbudget import Code, RunLimits
from gateway_requests import post_request
from policies import MODEL
from recovery import (
    apply_policy,
    assert_refused,
    assert_succeeded,
    run_next_step,
)
from tool_rounds import FAILING_MAKE_ROUND, PROMPT, post_tool_rounds

PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}


@pytest.mark.subprocess
def test_pool_exhausted_is_resolved_by_token_grant(make_budget, gateway):
    make_budget(daily_tokens=500)
    assert_refused(post_request(gateway), Code.POOL_EXHAUSTED)
    run_next_step(Code.POOL_EXHAUSTED, "grant --tokens", 5_000)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_spending_limit_is_resolved_by_dollar_grant(make_budget, gateway):
    make_budget(model=PRICES, spending={"monthly_usd": 0.001})
    assert_refused(post_request(gateway), Code.SPENDING_LIMIT)
    run_next_step(Code.SPENDING_LIMIT, "grant --usd", "0.50")
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_run_limit_is_resolved_by_grant_to_run(budget):
    with budget.gateway(limits=RunLimits(tokens=500)) as gateway:
        assert_refused(post_request(gateway), Code.RUN_LIMIT)
        run_next_step(Code.RUN_LIMIT, "grant --run last", "--tokens", 5_000)
        assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_model_unpriced_is_resolved_by_adding_prices(make_budget, gateway, provider):
    make_budget(spending={"daily_usd": 1}, model=dict.fromkeys(PRICES, 0))
    assert_refused(post_request(gateway), Code.MODEL_UNPRICED)
    apply_policy(Code.MODEL_UNPRICED, provider, spending={"daily_usd": 1}, model=PRICES)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_prices_expired_is_resolved_by_later_expiry_date(make_budget, gateway, provider):
    make_budget(model=PRICES, spending={"daily_usd": 1, "prices_valid_until": date(2020, 1, 1)})
    assert_refused(post_request(gateway), Code.PRICES_EXPIRED)
    run_next_step(Code.PRICES_EXPIRED, "policy prices")
    spending = {"daily_usd": 1, "prices_valid_until": date(2999, 1, 1)}
    apply_policy(Code.PRICES_EXPIRED, provider, model=PRICES, spending=spending)
    assert_succeeded(post_request(gateway))


def test_repeated_call_is_resolved_by_new_prompt(gateway):
    rounds = [FAILING_MAKE_ROUND] * 8
    assert_refused(post_tool_rounds(gateway, rounds), Code.REPEATED_CALL)
    assert_succeeded(post_tool_rounds(gateway, rounds, then=[PROMPT]))


@pytest.mark.subprocess
def test_repeated_error_is_resolved_by_session_continue(make_budget, gateway, provider):
    make_budget(controls={"repeated_errors": 2})
    provider.play([Step(status=429)] * 2)
    assert [post_request(gateway).status_code for _ in range(2)] == [429, 429]
    assert_refused(post_request(gateway), Code.REPEATED_ERROR)
    run_next_step(Code.REPEATED_ERROR, "session continue")
    assert_succeeded(post_request(gateway))


def test_disk_low_is_resolved_by_freeing_space(gateway, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.statvfs", lambda _: os.statvfs_result((1, 1, 9, 1, 1, 0, 0, 0, 0, 255)))
        assert_refused(post_request(gateway), Code.DISK_LOW)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_usage_above_hold_is_resolved_by_acknowledgement(budget, gateway):
    with budget.hold(MODEL, input_tokens=1) as hold:
        hold.settle(Usage(input_tokens=2_000, output_tokens=0))
    assert_refused(post_request(gateway), Code.USAGE_ABOVE_HOLD)
    assert hold.id in run_next_step(Code.USAGE_ABOVE_HOLD, "reconcile").stdout
    run_next_step(Code.USAGE_ABOVE_HOLD, "reconcile --acknowledge")
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_outcome_uncertain_is_resolved_by_reconciling(make_budget, gateway, provider):
    make_budget(daily_tokens=2_500)
    provider.play([Step(status=500)])
    assert_refused(post_request(gateway), Code.OUTCOME_UNCERTAIN)
    assert "2,000 held" in run_next_step(Code.OUTCOME_UNCERTAIN, "reconcile").stdout
    run_next_step(Code.OUTCOME_UNCERTAIN, "reconcile", "--all", "--unused", "--reason", "not on the bill")
    assert_succeeded(post_request(gateway))
