"""A snapshot of the team from one transaction: its configuration, its members and their limits."""

import hashlib
import re
from collections.abc import Iterable
from typing import Final

import attrs

from ccxray_core.text import escape_for_display

from ..budget import DEFAULTS_HOLDER, Limit, Period, build_pool_limits, format_holder
from ..errors import BudgetError, Code, Refused
from ..gate import MemberLimits, StalePolicyError
from ..ledger import LedgerTransaction, Member
from ..policy import Policy, digest

NO_CEILING: Final = 2**62
PERIODS: Final[tuple[Period, ...]] = ("day", "month")

_NAME_PATTERN: Final = re.compile(r"[^\W_]([\w .@+-]{0,62}\w)?")


class TeamSnapshot:
    """The team's state as one transaction read it. Construction raises `Refused` if there is no team.

    Attributes:
        version: A value that changes with every change to the configuration, a member or an allocation.
        team_config: The team's revision, policy and certificate.
        members: All members, including invited and revoked ones.
    """

    def __init__(self, transaction: LedgerTransaction) -> None:
        if (team_config := transaction.team.get_config()) is None:
            raise Refused(
                Code.NOT_SET_UP, "This installation has no team.", "Start one with `codex-api team init`."
            )
        self.version = transaction.team.get_version()
        self.team_config = team_config
        self.members = transaction.team.list_members()
        self._ceilings: dict[tuple[str, ...], int] = {
            (allocation.holder, allocation.pool, allocation.unit, allocation.period): allocation.ceiling
            for allocation in transaction.team.list_allocations()
        }
        self._members_by_token_hash = {
            member.token_hash: member for member in self.members if member.state == "active"
        }
        self._limits_cache: tuple[Policy | None, dict[str, MemberLimits]] = None, {}

    @property
    def project_names(self) -> list[str]:
        """The sorted names of the projects that have a member or an allocation."""
        limited_projects = [
            holder_id.removeprefix("project:")
            for holder_id, *_ in self._ceilings
            if holder_id.startswith("project:")
        ]
        return sorted({*limited_projects, *(member.project for member in self.members)})

    def find_member(self, name: str) -> Member | None:
        """Return the member called `name`, ignoring case, or None if there is none."""
        return next((member for member in self.members if is_same_name(member.name, name)), None)

    def require_member(self, name: str) -> Member:
        """Return the member called `name`, ignoring case, or raise `BudgetError`."""
        if member := self.find_member(name):
            return member
        next_step = "`codex-api team member list` shows them."
        raise BudgetError(Code.BAD_ARGUMENT, f"There is no member {escape_for_display(name, 80)}.", next_step)

    def resolve_project_name(self, name: str) -> str:
        """Return the existing spelling of project `name`, or validate `name` if the project is new."""
        return next(
            (existing_name for existing_name in self.project_names if is_same_name(existing_name, name)),
            None,
        ) or validate_name(name)

    def authenticate_member(self, token_hash: str) -> Member:
        """Return the active member whose token has `token_hash`, or raise `Refused`."""
        if (member := self._members_by_token_hash.get(token_hash)) is None:
            raise Refused(
                Code.NOT_A_MEMBER, "The token belongs to no active member: it was revoked or rotated."
            )
        return member

    def get_effective_limits(self, member: Member, policy: Policy) -> MemberLimits:
        """Return the limits of `member` and of their project, which are cached for `policy`.

        Raises:
            StalePolicyError: `policy` is not the team's policy in this snapshot.
        """
        cached_policy, limits_by_member = self._limits_cache
        if policy is not cached_policy:
            if digest(policy) != self.team_config.policy_digest:
                raise StalePolicyError.create()
            self._limits_cache = _, limits_by_member = policy, {}
        if member.name not in limits_by_member:
            limits = [
                *self.build_project_limits(member.project, policy),
                *self.build_member_limits(member.name, policy),
            ]
            limits_by_member[member.name] = MemberLimits(member.name, member.project, limits)
        return limits_by_member[member.name]

    def build_member_limits(self, name: str, policy: Policy) -> list[Limit]:
        """Return the limits of member `name`, or the defaults. A pool with neither has a ceiling of 0."""
        return self._build_limits(policy, [format_holder("member", name), DEFAULTS_HOLDER], 0)

    def build_project_limits(self, name: str, policy: Policy) -> list[Limit]:
        """Return the limits of project `name`, or an empty list if it has no allocation."""
        # If any limit is set, every pool needs one. Otherwise usage of an omitted pool would count as
        # unmatched, and be charged to the limit that has `takes_strays`.
        limits = self._build_limits(policy, [format_holder("project", name)], NO_CEILING)
        return limits if any(limit.ceiling < NO_CEILING for limit in limits) else []

    def _build_limits(self, policy: Policy, holder_ids: list[str], default_ceiling: int) -> list[Limit]:
        """Build the limits of `holder_ids[0]`, each from the first of `holder_ids` that has that allocation.

        A pool with no allocation gets `default_ceiling`. A dollar period with no allocation gets no limit.
        """

        def find_ceiling(*key: str) -> int | None:
            ceilings: Iterable[int | None] = (
                self._ceilings.get((holder_id, *key)) for holder_id in holder_ids
            )
            return next((value for value in ceilings if value is not None), None)

        limits = []
        for pool, pool_limit in build_pool_limits(policy).items():
            ceiling_tokens = find_ceiling(pool, "tokens", "day")
            limits.append(
                attrs.evolve(
                    pool_limit,
                    holder=holder_ids[0],
                    ceiling=default_ceiling if ceiling_tokens is None else ceiling_tokens,
                    most=None,
                )
            )
        for period in PERIODS:
            if (ceiling_micro_usd := find_ceiling("", "micro_usd", period)) is not None:
                limits.append(
                    Limit(unit="micro_usd", period=period, holder=holder_ids[0], ceiling=ceiling_micro_usd)
                )
        return limits


def validate_name(name: str) -> str:
    """Return the member or project `name` stripped of whitespace, or raise `BudgetError` if invalid."""
    if not _NAME_PATTERN.fullmatch(name := name.strip()):
        next_step = "Use up to 64 letters, digits, spaces and . @ + - _, and begin with a letter or digit."
        raise BudgetError(
            Code.BAD_ARGUMENT, f"{escape_for_display(name, 80)!r} is not a valid name.", next_step
        )
    return name


def hash_token(token: str) -> str:
    """Return the SHA-256 of `token`. Tokens are long and random, so they need no key stretching."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def is_same_name(existing_name: str, requested_name: str) -> bool:
    """Return whether the names are equal, ignoring case and whitespace around `requested_name`."""
    return existing_name.casefold() == requested_name.strip().casefold()
