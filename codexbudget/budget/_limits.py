"""Limits, the charges against them, and the computation of balances."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Final, Literal

import attrs

from ccxray_core.frozen_value import FrozenValue

from ..policy import Policy
from ._money import format_usd, parse_micro_usd

Unit = Literal["tokens", "micro_usd", "requests"]
"""The unit of a limit's amounts. A `micro_usd` is a millionth of a dollar."""
Period = Literal["day", "month", "run"]
"""The span over which a limit accumulates usage."""
Bucket = Literal["granted", "baseline", "settled", "reserved", "uncertain", "carried"]
"""The component of a `Balance` to which a `Charge` is added."""

GLOBAL_HOLDER: Final = ""
"""The holder of the policy's limits. Other holders are `run:ID`, `project:NAME` and `member:NAME`."""
DEFAULTS_HOLDER: Final = "defaults"
"""The holder of the default allocations, which apply to a team member with no allocation of that kind."""


def format_holder(kind: Literal["run", "project", "member"], name: str) -> str:
    """Return the holder id `KIND:NAME`, which identifies the account of a run, project or member."""
    return f"{kind}:{name}"


def format_amount(amount: int, unit: Unit, *, round_up: bool = False) -> str:
    """Format an amount for display.

    Args:
        amount: An integer in `unit`.
        unit: The unit of `amount`.
        round_up: Whether to round dollars up. The default is to truncate them.

    Returns:
        Dollars such as `$2.50` if `unit` is `micro_usd`, or else a count with thousands separators.
    """
    return format_usd(amount, round_up=round_up) if unit == "micro_usd" else f"{amount:,}"


def compute_allowance(ceiling: int, granted: int) -> int:
    """Return `ceiling` plus `granted`, which can be negative, and at least 0."""
    return max(0, ceiling + granted)


@attrs.frozen(kw_only=True, cache_hash=True)
class Limit:
    """A ceiling on tokens, dollars or requests for one account and period.

    Attributes:
        scope: The name of the limited pool, or None for all pools together.
        unit: The unit of `ceiling`: `tokens`, `micro_usd` (millionths of a dollar) or `requests`.
        period: The period over which usage accumulates: a UTC `day`, a UTC `month` or a whole `run`.
        holder: The account that the limit applies to: empty for the whole budget, or `run:ID`, `project:NAME`
            or `member:NAME`.
        ceiling: The allowed amount before grants.
        most: The hard maximum of the ceiling plus grants, or None if grants are unbounded.
        models: The models whose usage counts against this limit even if it was recorded under another pool.
        takes_strays: Whether this is the fallback pool, which is charged for usage that matches no pool.
    """

    scope: str | None = None
    unit: Unit = "tokens"
    period: Period = "day"
    holder: str = GLOBAL_HOLDER
    ceiling: int
    most: int | None = None
    models: frozenset[str] = frozenset()
    takes_strays: bool = False


@attrs.frozen
class Charge:
    """An amount that is recorded for one account, period and balance category.

    Attributes:
        day: The UTC day, or the first day of the month. None for a run's total and for a hold in flight,
            which count on whichever day is queried.
        scope: The name of the pool, or empty if the amount belongs to no pool.
        model: The name of the model, or empty for a grant or a baseline.
        bucket: The balance category, which names the `Balance` field that the amount is added to.
        tokens: The number of tokens.
        micro_usd: The cost in millionths of a dollar.
        requests: The number of requests.
        unpriced_tokens: The part of `tokens` that has no price and is therefore missing from `micro_usd`.
        period: The period whose total includes the amount.
        holder: The account, in the format of `Limit.holder`.
    """

    day: date | None
    scope: str
    model: str
    bucket: Bucket
    tokens: int
    micro_usd: int = 0
    requests: int = 0
    unpriced_tokens: int = 0
    period: Period = "day"
    holder: str = GLOBAL_HOLDER


class ExternalUsage(FrozenValue):
    """A baseline: tokens that the owner reports as used outside the ledger.

    Attributes:
        day: The UTC day of the usage.
        scope: The name of the pool.
        models: The models that the pool had when the baseline was set.
        tokens: The number of tokens used.
    """

    day: date
    scope: str
    models: frozenset[str]
    tokens: int


@attrs.frozen(kw_only=True)
class Balance:
    """The state of one limit on one day. All amounts are in `limit.unit`.

    Attributes:
        limit: The limit.
        day: The UTC day.
        granted: The amount that grants and transfers add to the ceiling. It can be negative.
        baseline: The usage outside the ledger, as reported by the owner.
        settled: The usage that the provider confirmed or the owner reconciled.
        reserved: The amount held for requests in flight.
        uncertain: The amount held for requests whose usage was never received.
        carried: The amount carried over from requests that started in an earlier period, and either are
            uncertain or ended near or after midnight.
    """

    limit: Limit
    day: date
    granted: int = 0
    baseline: int = 0
    settled: int = 0
    reserved: int = 0
    uncertain: int = 0
    carried: int = 0

    @property
    def allowance(self) -> int:
        """The ceiling plus grants, and at least 0."""
        return compute_allowance(self.limit.ceiling, self.granted)

    @property
    def spent(self) -> int:
        """The amount that counts against the limit, excluding holds in flight."""
        return self.baseline + self.settled + self.uncertain + self.carried

    @property
    def remaining(self) -> int:
        """The allowance minus the spent and reserved amounts, and at least 0."""
        return max(0, self.allowance - self.spent - self.reserved)

    def is_past(self, percent: int, more: int = 0) -> bool:
        """Check whether usage has reached a percentage of the allowance.

        Args:
            percent: The threshold, as a percentage of `allowance`.
            more: An additional amount to count as spent.

        Returns:
            Whether `spent + more` is at or above the threshold.
        """
        return (self.spent + more) * 100 >= self.allowance * percent


def build_pool_limits(policy: Policy) -> dict[str, Limit]:
    """Build the daily token limit of each pool, so that no policy change loses the day's usage.

    Usage follows its model into a renamed or different pool. If both its pool and its model were removed, it
    counts against the default model's pool.

    Args:
        policy: The policy that defines the pools.

    Returns:
        The limits by pool name.
    """
    return {
        name: Limit(
            scope=name,
            ceiling=policy.get_pool_ceiling(name),
            most=pool.daily_tokens if policy.billing == "free-only" else None,
            models=frozenset(model_name for model_name, model in policy.models.items() if model.pool == name),
            takes_strays=name == policy.models[policy.defaults.model].pool,
        )
        for name, pool in policy.pools.items()
    }


def policy_limits(policy: Policy) -> list[Limit]:
    """Build the limits that a policy sets on the whole budget.

    Args:
        policy: The policy that defines the pools and dollar budgets.

    Returns:
        The token limit of each pool, followed by the daily and monthly dollar limits that are set.
    """
    usd_by_period: dict[Period, object] = {
        "day": policy.spending.daily_usd,
        "month": policy.spending.monthly_usd,
    }
    return [
        *build_pool_limits(policy).values(),
        *(
            Limit(unit="micro_usd", period=period, ceiling=parse_micro_usd(usd))
            for period, usd in usd_by_period.items()
            if usd is not None
        ),
    ]


def balances(limits: Sequence[Limit], charges: Sequence[Charge | ExternalUsage], day: date) -> list[Balance]:
    """Compute each limit's balance on one day. Every enforced or displayed figure comes from here.

    Args:
        limits: The limits. Pass all pools of a holder together, because usage that matches none of them is
            charged to the fallback pool.
        charges: The charges and baselines. Baselines must be in the order in which they were set.
        day: The UTC day.

    Returns:
        One balance for each limit, in the order of `limits`.
    """
    return [_compute_balance(limit, limits, charges, day) for limit in limits]


def _compute_balance(
    limit: Limit, limits: Sequence[Limit], charges: Sequence[Charge | ExternalUsage], day: date
) -> Balance:
    """Sum the `charges` that count against `limit` on `day`. `limits` supplies the sibling pools."""
    holder_pools = [other for other in limits if other.holder == limit.holder and other.scope is not None]
    bucket_totals: dict[str, int] = {"granted": 0, "baseline": 0}
    baselines: list[ExternalUsage] = []
    for charge in charges:
        if isinstance(charge, ExternalUsage):
            is_applicable = limit.holder == GLOBAL_HOLDER and limit.scope is not None and charge.day == day
            if is_applicable and _is_attributed_to(limit, holder_pools, charge.scope, charge.models):
                baselines = [*_filter_superseded_baselines(baselines, charge, limit), charge]
        elif charge.holder == limit.holder and _is_in_period(charge, limit, day):
            if charge.bucket == "granted":
                # A grant names one pool, and no longer applies once that pool is removed.
                is_counted = limit.scope in (None, charge.scope)
            else:
                is_counted = _is_attributed_to(limit, holder_pools, charge.scope, {charge.model})
            if is_counted:
                bucket_totals[charge.bucket] = bucket_totals.get(charge.bucket, 0) + getattr(
                    charge, limit.unit
                )
    bucket_totals["baseline"] += sum(baseline.tokens for baseline in baselines)
    if limit.most is not None:
        bucket_totals["granted"] = min(bucket_totals["granted"], limit.most - limit.ceiling)
    balance = Balance(limit=limit, day=day, **bucket_totals)
    if limit.period == "month":
        return _expire_unspent_grants(
            balance, _compute_balance(attrs.evolve(limit, period="day"), limits, charges, day)
        )
    return balance


def _expire_unspent_grants(month_balance: Balance, day_balance: Balance) -> Balance:
    """Return `month_balance` without the unspent part of earlier days' grants.

    Today's grants raise the monthly limit in full. Earlier grants count only up to the amount that was spent
    above the monthly ceiling before today.
    """
    spent_before_today = month_balance.spent - (day_balance.spent - day_balance.carried)
    consumed_grants = min(
        month_balance.granted - max(0, day_balance.granted), spent_before_today - month_balance.limit.ceiling
    )
    return attrs.evolve(month_balance, granted=day_balance.granted + max(0, consumed_grants))


def _is_in_period(charge: Charge, limit: Limit, day: date) -> bool:
    """Return whether `charge` is in the period of `limit` that contains `day`. Holds always are."""
    if charge.bucket == "reserved":
        return True
    return charge.period == limit.period and charge.day == get_period_start(limit.period, day)


def get_period_start(period: Period, day: date) -> date | None:
    """Return the first day of the `period` that contains `day`, or None for the period `run`."""
    return day if period == "day" else day.replace(day=1) if period == "month" else None


def _is_attributed_to(limit: Limit, pools: Sequence[Limit], scope: str, models: Iterable[str]) -> bool:
    """Return whether usage of `models`, recorded under the pool `scope`, counts against `limit`.

    It counts if `limit` covers all pools, matches by pool name or model, or is the fallback pool and none of
    `pools` matches.
    """

    def matches_pool(pool: Limit) -> bool:
        return pool.scope == scope or not pool.models.isdisjoint(models)

    return (
        limit.scope is None
        or matches_pool(limit)
        or (limit.takes_strays and not any(map(matches_pool, pools)))
    )


def _filter_superseded_baselines(
    earlier: Iterable[ExternalUsage], later: ExternalUsage, limit: Limit
) -> list[ExternalUsage]:
    """Return the baselines in `earlier` that `later` does not supersede.

    `later` supersedes those with the same `scope` and, if its scope is `limit.scope`, those whose models
    within `limit.models` are all in `later.models`.
    """
    return [
        baseline
        for baseline in earlier
        if baseline.scope != later.scope
        and not (later.scope == limit.scope and baseline.models & limit.models <= later.models)
    ]
