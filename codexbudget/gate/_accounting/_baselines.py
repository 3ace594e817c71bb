"""Baselines: usage outside the ledger, as reported by the owner."""

from collections.abc import Mapping
from decimal import Decimal

from ccxray_core.clock import Clock
from ccxray_core.text import escape_for_display
from ccxray_core.turn import MAX_TOKEN_COUNT

from ...budget import Charge, Limit, Period, build_pool_limits, get_period_start, get_utc_day, parse_micro_usd
from ...errors import BudgetError, Code
from ...ledger import LedgerTransaction
from ...policy import Policy
from .._balances import read_balances
from .._provider_clock import estimate_provider_time

OptionalUsd = Decimal | float | str | None
"""An amount in dollars, or None if it is not given."""


def record_baselines(
    transaction: LedgerTransaction,
    policy: Policy,
    baselines: Mapping[str, int],
    clock: Clock,
    usd_today: OptionalUsd = None,
    usd_month: OptionalUsd = None,
) -> None:
    """Record today's token usage and spending outside the ledger.

    Args:
        transaction: The transaction to write in.
        policy: The policy that defines the pools.
        baselines: The external token usage, by pool name.
        clock: The local clock.
        usd_today: Today's external spending in dollars, or None to keep the current value.
        usd_month: This month's external spending, or None to adjust it by the change in `usd_today`.

    Raises:
        BudgetError: A pool is unknown or an amount is invalid.
    """
    now = estimate_provider_time(transaction, clock).timestamp
    for pool, tokens in validate_baselines(policy, baselines).items():
        transaction.append_event("baseline", now, pool, tokens, build_pool_limits(policy)[pool].models)
    if usd_today is not None or usd_month is not None:
        _record_usd_baselines(transaction, now, usd_today, usd_month)


def _record_usd_baselines(
    transaction: LedgerTransaction, now: float, usd_today: OptionalUsd, usd_month: OptionalUsd
) -> None:
    """Replace the daily and monthly dollar baselines. The monthly one is at least the daily one."""
    periods: tuple[Period, ...] = ("day", "month")
    limits = [Limit(unit="micro_usd", period=period, ceiling=0) for period in periods]
    today = get_utc_day(now)
    day_balance, month_balance = read_balances(transaction, limits, [today])
    day_amount = day_balance.baseline if usd_today is None else parse_micro_usd(usd_today)
    month_amount = (
        month_balance.baseline + day_amount - day_balance.baseline
        if usd_month is None
        else parse_micro_usd(usd_month)
    )
    for balance, amount in ((day_balance, day_amount), (month_balance, max(day_amount, month_amount))):
        period = balance.limit.period
        transaction.append_event("baseline", now, period, amount, unit="micro_usd")
        adjustment = Charge(
            get_period_start(period, today),
            scope="",
            model="",
            bucket="baseline",
            tokens=0,
            micro_usd=amount - balance.baseline,
            period=period,
        )
        transaction.update_totals([adjustment])


def validate_baselines(policy: Policy, baselines: Mapping[str, int]) -> dict[str, int]:
    """Validate token baselines against the pools of a policy.

    Args:
        policy: The policy that defines the pools.
        baselines: The tokens used outside the ledger, by pool name in any letter case.

    Returns:
        The baselines, keyed by the policy's spelling of each pool name.

    Raises:
        BudgetError: `baselines` has an unknown pool or an invalid token count.
    """
    for tokens in baselines.values():
        require_count(tokens)
    return {resolve_pool_name(policy, name): tokens for name, tokens in baselines.items()}


def resolve_pool_name(policy: Policy, name: str) -> str:
    """Return the name of the pool in `policy` that equals `name`, ignoring letter case.

    Raises:
        BudgetError: There is no such pool.
    """
    for pool in policy.pools:
        if pool.lower() == name.lower():
            return pool
    next_step = f"Use one of: {', '.join(policy.pools)}."
    raise BudgetError(Code.BAD_ARGUMENT, f"There is no pool {escape_for_display(name)}.", next_step)


def require_count(value: object, subject: str = "A token count", *, minimum: int = 0) -> None:
    """Raise a `BudgetError` about `subject` unless `value` is an integer from `minimum` to 10^15."""
    if type(value) is not int or not minimum <= value <= MAX_TOKEN_COUNT:
        message = (
            f"{subject} must be an integer from {minimum} to 10^15, got {escape_for_display(repr(value))}."
        )
        raise BudgetError(Code.BAD_ARGUMENT, message, "Pass an integer in that range.")
