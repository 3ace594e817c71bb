"""Allocations: the persistent limits of members and projects, and one-day transfers between members."""

from collections.abc import Mapping
from typing import Final

import attrs

from ..budget import (
    Balance,
    Limit,
    Unit,
    format_holder,
    format_usd,
    get_utc_day,
    parse_micro_usd,
    policy_limits,
)
from ..errors import BudgetError, Code, Refused
from ..gate import OptionalUsd, read_balances, require_count, resolve_pool_name
from ..ledger import Allocation, LedgerTransaction, Member
from ..policy import Policy
from ._snapshot import PERIODS, TeamSnapshot

UNSET_LIMIT: Final = "none"


@attrs.frozen(kw_only=True)
class Limits:
    """Changes to the limits of a member, a project or the team's defaults.

    An omitted limit is unchanged. The value `"none"` removes a limit, after which a member gets the team's
    default.

    Attributes:
        daily: The tokens allowed per UTC day, by pool name.
        daily_usd: The dollars allowed per UTC day, or None to leave that limit unchanged.
        monthly_usd: The dollars allowed per UTC month, or None to leave that limit unchanged.
    """

    daily: Mapping[str, int | str] = attrs.field(factory=dict)
    daily_usd: OptionalUsd = None
    monthly_usd: OptionalUsd = None


def apply_limits(transaction: LedgerTransaction, policy: Policy, holder_id: str, limits: Limits) -> None:
    """Save or remove the allocation of `holder_id` for each limit that `limits` specifies."""

    def save_or_drop_allocation(allocation: Allocation, value: object) -> None:
        if str(value).strip().lower() == UNSET_LIMIT:
            transaction.team.delete_allocation(allocation)
        elif allocation.unit == "micro_usd":
            transaction.team.save_allocation(attrs.evolve(allocation, ceiling=parse_micro_usd(value)))
        else:
            require_count(value)
            transaction.team.save_allocation(attrs.evolve(allocation, ceiling=int(str(value))))

    for pool, tokens in limits.daily.items():
        save_or_drop_allocation(
            Allocation(holder_id, resolve_pool_name(policy, pool), "tokens", "day", 0), tokens
        )
    for period, usd in zip(PERIODS, (limits.daily_usd, limits.monthly_usd), strict=True):
        if usd is not None:
            save_or_drop_allocation(Allocation(holder_id, "", "micro_usd", period, 0), usd)


def transfer_allowance(
    transaction: LedgerTransaction,
    team_snapshot: TeamSnapshot,
    policy: Policy,
    now: float,
    *,
    source_member: Member | None,
    target_member: Member,
    pool: str | None,
    unit: Unit,
    amount: int,
    reason: str,
) -> None:
    """Move `amount` of today's allowance to `target_member`, by writing grants to the ledger.

    Only allowance that is neither used nor held can move. If `source_member` is None, no one is debited, and
    `amount` may be at most the organisation's remaining balance.

    Raises:
        BudgetError: `amount` or either member is invalid for the transfer.
        Refused: The source has less than `amount` available.
    """
    require_count(amount)
    if target_member.state == "revoked":
        next_step = "Transfer to another member, or invite them again with `codex-api team member rotate`."
        raise BudgetError(Code.BAD_ARGUMENT, f"{target_member.name} is revoked.", next_step)
    if not amount:
        raise BudgetError(Code.BAD_ARGUMENT, "The amount to transfer is 0.", "Pass an amount greater than 0.")
    if source_member == target_member:
        message = f"{target_member.name} is both the source and the target of the transfer."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Pass two different members.")

    def read_matching_balances(limits: list[Limit]) -> list[Balance]:
        all_balances = read_balances(transaction, limits, [get_utc_day(now)])
        return [
            balance for balance in all_balances if (balance.limit.scope, balance.limit.unit) == (pool, unit)
        ]

    source_balances = read_matching_balances(
        team_snapshot.build_member_limits(source_member.name, policy)
        if source_member
        else policy_limits(policy)
    )
    for member in filter(None, (target_member, source_member)):
        if not read_matching_balances(team_snapshot.build_member_limits(member.name, policy)):
            raise BudgetError(
                Code.BAD_ARGUMENT, f"{member.name} has no limit in dollars.", "Transfer tokens instead."
            )
    if (available_amount := min((balance.remaining for balance in source_balances), default=amount)) < amount:
        formatted_available = (
            f"{available_amount:,} free tokens in pool {pool}"
            if pool
            else f"{format_usd(available_amount)} free"
        )
        code = (
            Code.ALLOCATION_EXHAUSTED
            if source_member
            else Code.POOL_EXHAUSTED
            if pool
            else Code.SPENDING_LIMIT
        )
        next_step = (
            "Transfer less."
            if source_member
            else "Transfer less, or first raise today's limit with `codex-api grant`."
        )
        raise Refused(
            code,
            f"{source_member.name if source_member else 'The organisation'} has only {formatted_available}.",
            next_step,
        )
    if source_member:
        transaction.add_grant(now, format_holder("member", source_member.name), pool, unit, -amount, reason)
    transaction.add_grant(now, format_holder("member", target_member.name), pool, unit, amount, reason)
