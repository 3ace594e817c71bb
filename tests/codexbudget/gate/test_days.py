"""Day boundaries under midnight, time zones, system sleep and a wrong local clock."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from ccxray_core import Usage
from ccxray_core.testing import FakeClock, Step
from codexbudget import Refused
from gateway_requests import get_refusal_code, post_request
from policies import MODEL, NOON, get_pool_usage
from polling import wait_until

TODAY, TOMORROW, HOUR, DAY = date(2027, 3, 10), date(2027, 3, 11), 3_600, 86_400


def spend_tokens(budget, tokens):
    with budget.hold(MODEL, input_tokens=tokens, max_output_tokens=0) as hold:
        hold.settle(Usage(input_tokens=tokens, output_tokens=0))


@pytest.fixture
def tokyo_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_pool_resets_at_utc_midnight_in_any_time_zone_without_rollover(tokyo_time_zone, budget, clock):
    spend_tokens(budget, 9_000)
    clock.advance(12 * HOUR - 1)
    assert (budget.usage().date, get_pool_usage(budget).remaining) == (TODAY, 1_000)
    with pytest.raises(Refused):
        spend_tokens(budget, 1_001)
    clock.advance(1)
    assert (budget.usage().date, get_pool_usage(budget).remaining) == (TOMORROW, 10_000)
    spend_tokens(budget, 10_000)


def test_request_near_midnight_must_fit_and_counts_on_both_days(budget, clock):
    clock.advance(12 * HOUR + 1_000)
    spend_tokens(budget, 9_000)
    clock.step(-1_000 - 661)
    spend_tokens(budget, 1_500)
    clock.advance(2)
    with pytest.raises(Refused, match="1,000 of 10,000"):
        spend_tokens(budget, 1_500)
    clock.advance(600)
    spend_tokens(budget, 400)
    assert (get_pool_usage(budget, TODAY).settled, get_pool_usage(budget, TOMORROW).carried) == (1_900, 400)


def test_uncertain_hold_counts_on_two_days_until_reconciled(budget, clock):
    with budget.hold(MODEL, input_tokens=500):
        pass
    remaining = []
    for _ in range(3):
        remaining.append(get_pool_usage(budget).remaining)
        clock.advance(DAY)
    assert remaining == [8_500, 8_500, 10_000]
    budget.installation.accounts.reconcile(None, 700, "seen on the usage page")
    assert [get_pool_usage(budget, day).remaining for day in (TODAY, TOMORROW, None)] == [
        9_300,
        10_000,
        10_000,
    ]
    assert budget.report().uncertain == ()


@pytest.mark.parametrize("step", [DAY, -DAY, 400 * DAY])
def test_clock_step_neither_refills_pool_nor_blocks_next_day(make_budget, provider, clock, step):
    budget = make_budget(daily_tokens=2_000)
    provider.clock = FakeClock(NOON)
    with budget.gateway() as gateway:
        post_request(gateway)
        clock.step(step)
        assert get_refusal_code(post_request(gateway)) == "pool_exhausted"
        assert (budget.usage().date, get_pool_usage(budget).settled) == (TODAY, 1_050)
        provider.clock.advance(DAY)
        assert post_request(gateway).status_code == 200
    assert (budget.usage().date, get_pool_usage(budget).settled) == (TOMORROW, 1_050)


def test_request_suspended_across_midnight_counts_on_both_days(gateway, provider, budget, clock):
    resume_response = threading.Event()
    provider.play([Step(until=resume_response)])
    with ThreadPoolExecutor() as executor:
        executor.submit(post_request, gateway)
        wait_until(lambda: provider.generations)
        clock.advance(20 * HOUR)
        assert get_pool_usage(budget).reserved == 2_000
        resume_response.set()
    assert (get_pool_usage(budget, TODAY).settled, get_pool_usage(budget, TOMORROW).carried) == (1_050, 1_050)
