"""Usage grouped by model and by run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

import attrs

from ..budget import (
    GLOBAL_HOLDER,
    Balance,
    BurnRate,
    Charge,
    Record,
    compute_burn_rate,
    format_holder,
    get_period_start,
)
from ..ledger import LedgerTransaction
from ._balances import BURN_RATE_SAMPLE_SIZE

_MAX_LISTED_RUNS: Final = 10
_MAX_SEARCHED_MEMBER_RUNS: Final = 1000


@attrs.frozen
class UsageGroup:
    """The total usage of one model or one run.

    Attributes:
        name: The model name, or an identifier of the run.
        tokens: The number of tokens.
        micro_usd: The cost in millionths of a dollar.
        requests: The number of requests.
        unpriced_tokens: The part of `tokens` that has no price and is therefore missing from `micro_usd`.
        agent: The run's agent, or None for a model or if unknown.
        folder: The run's project directory, or None for a model or if unknown. The team owner sees `member
            NAME` for a member's run.
    """

    name: str
    tokens: int
    micro_usd: int
    requests: int
    unpriced_tokens: int
    agent: str | None = None
    folder: str | None = None


@attrs.frozen
class UsageBreakdown:
    """The usage of one limit by model and by run, each largest first, and its burn rate."""

    models: list[UsageGroup]
    runs: list[UsageGroup]
    burn_rate: BurnRate


def build_usage_breakdown(
    transaction: LedgerTransaction, balance: Balance, now: float, member: str | None
) -> UsageBreakdown:
    """Break down the usage that counts against `balance`, restricted to `member` unless None."""
    limit, day = balance.limit, balance.day
    run_id = limit.holder.removeprefix("run:") if limit.period == "run" else None
    holder_id = limit.holder if run_id else format_holder("member", member) if member else GLOBAL_HOLDER

    def matches_limit(charge: Charge) -> bool:
        return limit.scope in (None, charge.scope) or charge.model in limit.models

    holder_charges = [
        charge
        for charge in transaction.read_charges([day], [holder_id])
        if isinstance(charge, Charge)
        and (charge.period, charge.day) == (limit.period, get_period_start(limit.period, day))
    ]
    run_charges = transaction.read_charges_by_holder_kind("run", day) if limit.period == "day" else []
    recent_records: list[Record] = transaction.list_recent_records(
        BURN_RATE_SAMPLE_SIZE, member=member, run_id=run_id
    )
    run_groups = add_run_details(
        transaction, group_usage(filter(matches_limit, run_charges), "holder", limit.unit), member
    )
    return UsageBreakdown(
        group_usage(filter(matches_limit, holder_charges), "model", limit.unit),
        # Omit a member's directory digest: a refusal goes directly to the agent, so the member's host cannot
        # map the digest back to a path.
        [attrs.evolve(run, folder=None) for run in run_groups] if member else run_groups,
        compute_burn_rate(balance, recent_records, now),
    )


def group_usage(charges: Iterable[Charge], group_field: str, unit: str = "tokens") -> list[UsageGroup]:
    """Sum `charges` by `group_field` (`model` or `holder`), largest in `unit` first.

    Grants, baselines and holds in flight are excluded.
    """
    charges_by_name: defaultdict[str, list[Charge]] = defaultdict(list)
    for charge in charges:
        is_usage = charge.bucket not in ("granted", "baseline", "reserved")
        # The ledger keeps a row of zeros for usage that moved to another bucket.
        if is_usage and (charge.tokens or charge.micro_usd or charge.requests):
            charges_by_name[getattr(charge, group_field)].append(charge)
    usage_groups = [
        UsageGroup(
            name,
            tokens=sum(charge.tokens for charge in group_charges),
            micro_usd=sum(charge.micro_usd for charge in group_charges),
            requests=sum(charge.requests for charge in group_charges),
            unpriced_tokens=sum(charge.unpriced_tokens for charge in group_charges),
        )
        for name, group_charges in charges_by_name.items()
    ]
    return sorted(usage_groups, key=lambda usage_group: -getattr(usage_group, unit))


def add_run_details(
    transaction: LedgerTransaction, usage_groups: Iterable[UsageGroup], member: str | None
) -> list[UsageGroup]:
    """Return the first `_MAX_LISTED_RUNS` of `usage_groups` with their run id, agent and directory.

    A group whose run is not in the ledger is omitted. If `member` is set, so is any run that is not among
    that member's latest `_MAX_SEARCHED_MEMBER_RUNS`.
    """
    member_runs = (
        {run.id: run for run in transaction.runs.list_latest(_MAX_SEARCHED_MEMBER_RUNS, member=member)}
        if member
        else None
    )
    run_groups = []
    for usage_group in usage_groups:
        run_id = usage_group.name.removeprefix("run:")
        if run := transaction.runs.get(run_id) if member_runs is None else member_runs.get(run_id):
            # The team owner has only a digest of a member's directory, so show the member's name.
            location = f"member {run.member}" if run.member and not member else run.folder
            run_groups.append(attrs.evolve(usage_group, name=run_id, agent=run.agent, folder=location))
        if len(run_groups) == _MAX_LISTED_RUNS:
            break
    return run_groups
