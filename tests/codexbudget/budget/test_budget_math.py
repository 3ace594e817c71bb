"""Balances, admission decisions, state transitions, charges and dollar amounts."""

from datetime import date, datetime

import attrs
import pytest

from ccxray_core import Usage
from codexbudget import BudgetError
from codexbudget.budget import (
    Admit,
    Ask,
    Balance,
    Charge,
    Deny,
    Limit,
    Record,
    RequestState,
    Wait,
    advance,
    balances,
    charges,
    decide,
    format_usd,
    parse_micro_usd,
)

DAY = date(2027, 3, 10)
ASK = Ask(input_tokens=100, max_output_tokens=500, min_output_tokens=200)
USAGE = Usage(input_tokens=10, cache_read_tokens=90, output_tokens=20)


def build_balance(ceiling=1_000, **buckets):
    return Balance(limit=Limit(scope="P", ceiling=ceiling), day=DAY, **buckets)


def parse_time(time):
    return datetime.fromisoformat(f"2027-03-10T{time}Z").timestamp()


def build_reserved_record(time):
    times = {"started_at": parse_time(time), "deadline_at": parse_time(time) + 600}
    return Record(
        id="r",
        phase=RequestState.RESERVED,
        pool="P",
        model="m",
        input_tokens=100,
        max_output_tokens=500,
        **times,
    )


def list_daily_charges(record):
    return [
        (charge.day and charge.day.day, charge.bucket, charge.tokens)
        for charge in charges(record)
        if charge.period == "day"
    ]


def test_remaining_is_ceiling_plus_grants_minus_all_usage_and_at_least_zero():
    assert (
        build_balance(granted=64, baseline=1, settled=2, reserved=4, uncertain=8, carried=16).remaining
        == 1_033
    )
    assert build_balance(settled=2_000).remaining == 0


@pytest.mark.parametrize(
    ("buckets", "expected_with_wait", "expected_without_wait"),
    [
        ({"settled": 400}, Admit(500), Admit(500)),
        ({"settled": 401}, Admit(499), Admit(499)),
        ({"settled": 700}, Admit(200), Admit(200)),
        ({"settled": 701}, Deny, Deny),
        ({"reserved": 400}, Admit(500), Admit(500)),
        ({"reserved": 600}, Wait(), Admit(300)),
        ({"reserved": 900}, Wait(), Deny),
        ({"settled": 701, "reserved": 100}, Deny, Deny),
        ({"uncertain": 900}, Deny, Deny),
    ],
)
def test_decide_admits_waits_lowers_cap_or_denies_by_balance(
    buckets, expected_with_wait, expected_without_wait
):
    for may_wait, expected in ((True, expected_with_wait), (False, expected_without_wait)):
        decision = decide(ASK, [build_balance(**buckets)], may_wait=may_wait)
        assert decision == (Deny(build_balance(**buckets), 300) if expected is Deny else expected)


def test_decide_lowers_cap_to_tightest_limit():
    assert decide(ASK, [build_balance(), build_balance(350)], may_wait=True) == Admit(250)


def test_decide_keeps_requested_cap_below_minimum():
    assert decide(attrs.evolve(ASK, max_output_tokens=30), [build_balance(130)], may_wait=True) == Admit(30)


@pytest.mark.parametrize(
    ("end_time", "expected"),
    [("23:58:59", [(10, "settled", 120)]), ("23:59:00", [(10, "settled", 120), (11, "carried", 120)])],
)
def test_charges_include_every_day_until_one_minute_after_request_ends(end_time, expected):
    assert (
        list_daily_charges(
            advance(
                build_reserved_record("23:58:00"),
                RequestState.SETTLED,
                usage=USAGE,
                ended_at=parse_time(end_time),
            )
        )
        == expected
    )


def test_charges_cover_two_days_when_uncertain_and_billable_days_when_reconciled():
    uncertain = advance(build_reserved_record("12:00:00"), RequestState.UNCERTAIN)
    assert list_daily_charges(uncertain) == [(10, "uncertain", 600), (11, "carried", 600)]
    assert list_daily_charges(advance(uncertain, RequestState.RECONCILED, reconciled_tokens=50)) == [
        (10, "settled", 50)
    ]
    near_midnight = advance(
        advance(build_reserved_record("23:55:00"), RequestState.UNCERTAIN),
        RequestState.RECONCILED,
        reconciled_tokens=50,
    )
    assert list_daily_charges(near_midnight) == [(10, "settled", 50), (11, "carried", 50)]


def test_advance_lets_late_usage_override_reconciliation_and_ignores_later_transitions():
    reconciled = advance(
        advance(build_reserved_record("12:00:00"), RequestState.UNCERTAIN),
        RequestState.RECONCILED,
        reconciled_tokens=0,
    )
    settled = advance(reconciled, RequestState.SETTLED, usage=USAGE)
    assert list_daily_charges(settled) == [(10, "settled", 120)]
    assert advance(settled, RequestState.SETTLED, usage=USAGE) is None
    assert advance(settled, RequestState.RELEASED) is None
    assert advance(settled, RequestState.UNCERTAIN) is None


@pytest.mark.parametrize(
    ("micro_usd", "truncated", "rounded_up"),
    [
        (0, "$0.00", "$0.00"),
        (5_000_000, "$5.00", "$5.00"),
        (4_996_001, "$4.99", "$5.00"),
        (2_501, "$0.0025", "$0.0026"),
        (7, "$0.000007", "$0.000007"),
        (1_234_500_000, "$1,234.50", "$1,234.50"),
    ],
)
def test_format_usd_truncates_or_rounds_up(micro_usd, truncated, rounded_up):
    assert (format_usd(micro_usd), format_usd(micro_usd, round_up=True)) == (truncated, rounded_up)


@pytest.mark.parametrize("text", ["nan", "inf", "-1", "1e30", "five", "", "1,5"])
def test_parse_micro_usd_rejects_invalid_amount(text):
    with pytest.raises(BudgetError, match="not a valid dollar amount"):
        parse_micro_usd(text)


def test_daily_transfer_also_changes_member_monthly_balance():
    day, monthly_limit = (
        date(2027, 3, 10),
        Limit(unit="micro_usd", period="month", holder="member:web-1", ceiling=50),
    )
    for transferred in (20, -20):
        charge = Charge(day, "", "", "granted", 0, transferred, holder=monthly_limit.holder)
        assert balances([monthly_limit], [charge], day)[0].remaining == 50 + transferred
