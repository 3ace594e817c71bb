"""The usage report: balances in the form in which they are displayed and serialized.

`codex-api usage` loads this module, so it converts to and from JSON without cattrs, which is slow to import.
"""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any, Literal

import attrs

from ccxray_core.frozen_value import FrozenValue

from ...budget import GLOBAL_HOLDER, Balance, Period, Unit, compute_allowance, format_amount, get_reset_time
from ...policy import Policy
lazy from ...budget import Record, compute_burn_rate

LimitLevel = Literal["organisation", "project", "member"]
"""The level of a team at which a limit applies."""


@attrs.frozen(slots=False)
class LimitUsage:
    """The balance of a pool, a dollar budget or a run limit. Amounts are integers in `unit`.

    Attributes:
        id: The pool name, or one of `daily_usd`, `monthly_usd`, `run_tokens`, `run_usd` and `run_requests`.
        label: The pool's label, which may be None, or else `today`, `this month` or `this run`.
        ceiling: The allowed amount before grants, with the safety margin already subtracted.
        remaining: The amount that is still available, and at least 0.
        granted: The amount that grants and transfers add to the ceiling. It can be negative.
        baseline: The usage outside the ledger, as reported by the owner.
        settled: The usage that the provider confirmed or the owner reconciled.
        reserved: The amount held for requests in flight.
        uncertain: The amount held for requests whose usage was never received.
        carried: The amount carried over from requests that started in an earlier period.
        margin: The pool's safety margin in tokens, or 0 for any other limit.
        unit: `tokens`, `micro_usd` (millionths of a dollar) or `requests`.
        period: `day`, `month` or `run`.
        is_low: Whether usage has reached the policy's `warning_percent`.
        limited_by: For a team member, the level whose limit determines `remaining`; the other amounts are
            those of the member's most specific limit. None for the owner and for a run limit.
        per_hour: The burn rate, or None if it was not requested.
        exhausted_at: The Unix time at which the limit is exhausted at that rate. None if the rate is 0 or was
            not requested, or if the limit resets first.
        seconds_left: The seconds until `exhausted_at`, or None if that is None.
    """

    id: str
    label: str | None
    ceiling: int
    remaining: int
    granted: int
    baseline: int
    settled: int
    reserved: int
    uncertain: int
    carried: int
    margin: int
    unit: Unit = "tokens"
    period: Period = "day"
    is_low: bool = False
    limited_by: LimitLevel | None = None
    per_hour: int | None = None
    exhausted_at: float | None = None
    seconds_left: float | None = None

    @property
    def allowance(self) -> int:
        """The ceiling plus grants, and at least 0."""
        return compute_allowance(self.ceiling, self.granted)

    @property
    def remaining_percent(self) -> float:
        """The remaining amount as a percentage of the allowance, or 0 if the allowance is 0."""
        return 100 * self.remaining / max(1, self.allowance)

    @property
    def over(self) -> int:
        """The usage above the allowance, which a baseline, an overrun or a lowered limit can cause."""
        return max(0, self.baseline + self.settled + self.uncertain + self.carried - self.allowance)

    def shown(self, amount: int) -> str:
        """Format an amount in this limit's unit for display.

        Args:
            amount: An integer in `unit`.

        Returns:
            Dollars such as `$2.50`, or a count with thousands separators.
        """
        return format_amount(amount, self.unit)

    def to_json(self) -> dict[str, Any]:
        """Convert the balance to JSON-compatible values.

        Returns:
            The fields by name. The burn rate fields and `limited_by` are omitted if they do not apply.
        """
        omitted_keys = ["per_hour", "exhausted_at", "seconds_left"] if self.per_hour is None else []
        omitted_keys += ["limited_by"] if self.limited_by is None else []
        return {name: value for name, value in attrs.asdict(self).items() if name not in omitted_keys}


class UsageReport(FrozenValue):
    """The balances of all applicable limits on one day.

    Attributes:
        date: The UTC day.
        pools: The token pools.
        dollars: The daily and monthly dollar budgets that are set.
        run: The limits of the requested run, or empty if none was requested, it is unknown or it has none.
    """

    date: date
    pools: tuple[LimitUsage, ...]
    dollars: tuple[LimitUsage, ...] = ()
    run: tuple[LimitUsage, ...] = ()

    @property
    def resets_at(self) -> datetime:
        """The UTC midnight at which the daily limits reset."""
        return get_reset_time(self.date)

    @property
    def limits(self) -> tuple[LimitUsage, ...]:
        """The concatenation of `pools`, `dollars` and `run`."""
        return (*self.pools, *self.dollars, *self.run)

    def pool(self, name: str) -> LimitUsage:
        """Get the balance of one pool.

        Args:
            name: The pool name, in the policy's letter case.

        Returns:
            The pool's balance.

        Raises:
            KeyError: There is no such pool.
        """
        return {pool.id: pool for pool in self.pools}[name]

    def find_tightest_limit(self, pool: str) -> LimitUsage | None:
        """Find the limit that requests to one pool are closest to exhausting.

        Args:
            pool: The pool name, in the policy's letter case.

        Returns:
            Of that pool, the dollar budgets and the run's limits, the one with the lowest
                `remaining_percent`. None if the report has none of them.
        """
        limits = [*(limit for limit in self.pools if limit.id == pool), *self.dollars, *self.run]
        return min(limits, key=lambda limit: limit.remaining_percent, default=None)

    def to_json(self) -> dict[str, Any]:
        """Convert the report to JSON-compatible values.

        Returns:
            `date` and `resets_at` in ISO format, and those of `pools`, `dollars` and `run` that are not
                empty.
        """
        groups = {"pools": self.pools, "dollars": self.dollars, "run": self.run}
        return {
            "date": self.date.isoformat(),
            "resets_at": f"{self.resets_at:%Y-%m-%dT%H:%M:%SZ}",
            **{name: [limit.to_json() for limit in group] for name, group in groups.items() if group},
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> UsageReport:
        """Rebuild a report from `fields`, the output of `to_json`."""
        groups = {
            name: tuple(LimitUsage(**limit) for limit in fields.get(name, ()))
            for name in ("pools", "dollars", "run")
        }
        return cls(date.fromisoformat(fields["date"]), **groups)


def build_usage_report(
    balances: Sequence[Balance],
    policy: Policy,
    *,
    is_member: bool = False,
    burn_rate_sample: tuple[Sequence[Record], float] | None = None,
) -> UsageReport:
    """Build a usage report, merging the organisation, project and member levels of each limit.

    Args:
        balances: The balances of one day.
        policy: The policy that supplies the labels, margins and warning threshold.
        is_member: Whether the report is for a team member.
        burn_rate_sample: The recent requests and the current Unix time, or None to omit burn rates.
    """
    balances_by_kind: dict[tuple[object, ...], list[Balance]] = {}
    for balance in balances:
        balances_by_kind.setdefault(
            (balance.limit.scope, balance.limit.unit, balance.limit.period), []
        ).append(balance)
    limit_usages = [
        _build_limit_usage(level_balances, policy, is_member, burn_rate_sample)
        for level_balances in balances_by_kind.values()
    ]
    periodic_usages = [limit for limit in limit_usages if limit.period != "run"]
    return UsageReport(
        balances[0].day,
        tuple(limit for limit in periodic_usages if limit.unit == "tokens"),
        tuple(limit for limit in periodic_usages if limit.unit != "tokens"),
        tuple(limit for limit in limit_usages if limit.period == "run"),
    )


def _build_limit_usage(
    level_balances: Sequence[Balance],
    policy: Policy,
    is_member: bool,
    burn_rate_sample: tuple[Sequence[Record], float] | None,
) -> LimitUsage:
    """Report the most specific of `level_balances`, with the lowest `remaining` of all of them."""
    primary_balance = max(
        level_balances,
        key=lambda balance: (_get_limit_level(balance) == "member", _get_limit_level(balance) == "project"),
    )
    lowest_balance = min([primary_balance, *level_balances], key=lambda balance: balance.remaining)
    limit, pool = primary_balance.limit, policy.pools.get(primary_balance.limit.scope or "")
    period_name = {"day": "daily", "month": "monthly", "run": "run"}[limit.period]
    burn_rate = compute_burn_rate(lowest_balance, *burn_rate_sample) if burn_rate_sample else None
    exhausted_at = burn_rate.exhausted_at if burn_rate else None
    return LimitUsage(
        id=limit.scope or f"{period_name}_{limit.unit.removeprefix('micro_')}",
        label=pool.label
        if pool
        else {"day": "today", "month": "this month", "run": "this run"}[limit.period],
        ceiling=limit.ceiling,
        remaining=lowest_balance.remaining,
        granted=primary_balance.granted,
        baseline=primary_balance.baseline,
        settled=primary_balance.settled,
        reserved=primary_balance.reserved,
        uncertain=primary_balance.uncertain,
        carried=primary_balance.carried,
        margin=pool.daily_tokens - limit.ceiling if pool and limit.holder == GLOBAL_HOLDER else 0,
        unit=limit.unit,
        period=limit.period,
        is_low=any(balance.is_past(policy.warning_percent) for balance in level_balances),
        limited_by=_get_limit_level(lowest_balance) if is_member and limit.period != "run" else None,
        per_hour=burn_rate.per_hour if burn_rate else None,
        exhausted_at=exhausted_at,
        seconds_left=exhausted_at - burn_rate_sample[1] if burn_rate_sample and exhausted_at else None,
    )


def _get_limit_level(balance: Balance) -> LimitLevel:
    kind = balance.limit.holder.partition(":")[0]
    return "member" if kind == "member" else "project" if kind == "project" else "organisation"
