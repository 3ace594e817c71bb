"""The team report: the usage and limits of the organisation, each project and each member on one day."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, Final

import attrs

lazy from ccxray_core.serialization import unstructure_value

from ..budget import (
    GLOBAL_HOLDER,
    Charge,
    Limit,
    Period,
    Unit,
    balances,
    build_pool_limits,
    format_holder,
    get_period_start,
    policy_limits,
)
from ..gate import LimitLevel
from ..ledger import AllocationRequest, LedgerTransaction, Member
from ..policy import Policy
from ._snapshot import NO_CEILING, PERIODS, TeamSnapshot, is_same_name

# The JSON report nests each line under its account, so it omits the fields that identify the account.
_ACCOUNT_FIELDS: Final = ("level", "name", "project")


@attrs.frozen
class AllocationUsage:
    """The usage of one pool or dollar limit by the organisation, a project or a member.

    The amounts are integers in `unit`.

    Attributes:
        level: `organisation`, `project` or `member`.
        name: The project's or member's name. It is empty for the organisation.
        project: The name of the project or of the member's project, or None for the organisation.
        limit: The pool's name, `daily_usd` or `monthly_usd`.
        unit: `tokens`, or `micro_usd` (millionths of a dollar).
        allowance: The limit, including the day's transfers, or None if this level sets no limit.
        remaining: The available part of `allowance`, or None if this level sets no limit.
        granted: The net amount of grants and transfers.
        used: The amount that is settled, stated as a baseline or carried from the previous day.
        reserved: The amount that is held for in-flight requests.
        uncertain: The amount that is held for requests whose usage is unknown.
        requests: The number of settled and uncertain requests.
        unpriced_tokens: The tokens that a dollar amount omits because they have no price. It is 0 for a pool.
    """

    level: LimitLevel
    name: str
    project: str | None
    limit: str
    unit: Unit
    allowance: int | None
    remaining: int | None
    granted: int
    used: int
    reserved: int
    uncertain: int
    requests: int
    unpriced_tokens: int


@attrs.frozen
class TeamReport:
    """A team's usage, members and allocation requests on one UTC day.

    Attributes:
        date: The UTC day.
        revision: The team's current revision, for `Edit.revision`.
        lines: The usage of each limit: the organisation's, and then each project's followed by its members'.
        members: All members, including invited and revoked ones.
        petitions: The day's allocation requests, oldest first.
    """

    date: date
    revision: int
    lines: tuple[AllocationUsage, ...]
    members: tuple[Member, ...]
    petitions: tuple[AllocationRequest, ...]

    @property
    def overbooked(self) -> list[str]:
        """The pools whose allowance is less than the sum of the unrevoked members' allowances."""
        unrevoked_names = {member.name for member in self.members if member.state != "revoked"}
        unallocated_tokens = {
            line.limit: line.allowance or 0
            for line in self._select_lines("organisation", "")
            if line.unit == "tokens"
        }
        for line in self.lines:
            if line.level == "member" and line.name in unrevoked_names and line.unit == "tokens":
                unallocated_tokens[line.limit] -= line.allowance or 0
        return [pool for pool, tokens in unallocated_tokens.items() if tokens < 0]

    def has_token_allowance(self, member_name: str) -> bool:
        """Return whether a member may use tokens from any pool.

        Args:
            member_name: The member's name, ignoring case and surrounding whitespace.
        """
        return any(
            line.allowance
            for line in self.lines
            if (line.level, line.unit) == ("member", "tokens") and is_same_name(line.name, member_name)
        )

    def has_members_in(self, project_name: str) -> bool:
        """Return whether any member, including an invited or revoked one, belongs to a project.

        Args:
            project_name: The project's name, ignoring case and surrounding whitespace.
        """
        return any(is_same_name(member.project, project_name) for member in self.members)

    def to_json(self) -> dict[str, Any]:
        """Convert the report to JSON types, as `codex-api team report --json` prints it.

        Returns:
            An object with the keys `date`, `revision`, `organisation`, `projects`, `members` and `requests`.
        """

        def serialize_limits(level: LimitLevel, name: str) -> list[dict[str, Any]]:
            return [
                {key: value for key, value in unstructure_value(line).items() if key not in _ACCOUNT_FIELDS}
                for line in self._select_lines(level, name)
            ]

        projects = dict.fromkeys(line.name for line in self.lines if line.level == "project")
        return {
            "date": self.date.isoformat(),
            "revision": self.revision,
            "organisation": {"limits": serialize_limits("organisation", "")},
            "projects": [{"name": name, "limits": serialize_limits("project", name)} for name in projects],
            "members": [
                {
                    "name": member.name,
                    "project": member.project,
                    "state": member.state,
                    "limits": serialize_limits("member", member.name),
                }
                for member in self.members
            ],
            "requests": [unstructure_value(allocation_request) for allocation_request in self.petitions],
        }

    def _select_lines(self, level: LimitLevel, name: str) -> list[AllocationUsage]:
        return [line for line in self.lines if (line.level, line.name) == (level, name)]


def build_team_report(
    transaction: LedgerTransaction, team_snapshot: TeamSnapshot, policy: Policy, day: date
) -> TeamReport:
    """Build the report for `day`, including every project that has charges in that month."""
    charged_projects = {
        charge.holder.removeprefix("project:")
        for charge in transaction.read_charges_by_holder_kind("project", day, "month")
    }
    lines = [*_build_usage_lines(transaction, policy, day, "organisation", "", None, policy_limits(policy))]
    for project in sorted({*team_snapshot.project_names, *charged_projects}):
        lines += _build_usage_lines(
            transaction,
            policy,
            day,
            "project",
            project,
            project,
            team_snapshot.build_project_limits(project, policy),
        )
        for name in (member.name for member in team_snapshot.members if member.project == project):
            lines += _build_usage_lines(
                transaction,
                policy,
                day,
                "member",
                name,
                project,
                team_snapshot.build_member_limits(name, policy),
            )
    allocation_requests = transaction.team.list_allocation_requests(day.isoformat())
    return TeamReport(
        day,
        team_snapshot.team_config.revision,
        tuple(lines),
        tuple(team_snapshot.members),
        tuple(allocation_requests),
    )


def _build_usage_lines(
    transaction: LedgerTransaction,
    policy: Policy,
    day: date,
    level: LimitLevel,
    name: str,
    project: str | None,
    configured_limits: Sequence[Limit],
) -> Iterator[AllocationUsage]:
    """Yield one account's usage of every pool and dollar period, whether or not it has a limit there."""
    holder_id = GLOBAL_HOLDER if level == "organisation" else format_holder(level, name)
    template_limits = [
        *build_pool_limits(policy).values(),
        *(Limit(unit="micro_usd", period=period, ceiling=0) for period in PERIODS),
    ]
    configured_by_key = {(limit.scope, limit.period): limit for limit in configured_limits}
    limits = [
        configured_by_key.get((limit.scope, limit.period))
        or attrs.evolve(limit, holder=holder_id, ceiling=NO_CEILING, most=None)
        for limit in template_limits
    ]
    charges = transaction.read_charges([day], [holder_id])
    request_balances = balances([attrs.evolve(limit, unit="requests") for limit in limits], charges, day)

    def count_unpriced_tokens(period: Period) -> int:
        period_key = period, get_period_start(period, day)
        return sum(
            charge.unpriced_tokens
            for charge in charges
            if isinstance(charge, Charge) and (charge.period, charge.day) == period_key
        )

    for balance, request_balance in zip(balances(limits, charges, day), request_balances, strict=True):
        limit, is_unlimited = balance.limit, balance.limit.ceiling == NO_CEILING
        yield AllocationUsage(
            level=level,
            name=name,
            project=project,
            limit=limit.scope or ("daily_usd" if limit.period == "day" else "monthly_usd"),
            unit=limit.unit,
            allowance=None if is_unlimited else balance.allowance,
            remaining=None if is_unlimited else balance.remaining,
            granted=balance.granted,
            used=balance.spent - balance.uncertain,
            reserved=balance.reserved,
            uncertain=balance.uncertain,
            requests=request_balance.settled + request_balance.uncertain,
            unpriced_tokens=0 if limit.scope else count_unpriced_tokens(limit.period),
        )
