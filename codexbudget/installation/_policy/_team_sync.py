"""Synchronization of a team's policy.

The policy in the team's ledger is authoritative, and each coordinator and member stores a local copy.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Final

import attrs
import tomlkit

from ccxray_core.clock import Clock

from ...budget import DEFAULTS_HOLDER, get_utc_day
from ...errors import Code, PolicyError, Refused
from ...gate import StalePolicyError, estimate_provider_time
from ...ledger import Ledger, LedgerTransaction
from ...policy import Change, Policy, digest as compute_digest
from ...state_directory import StateDirectory
from ._review import PolicyReview
from ._store import MAX_LISTED_KEYS, PolicyFiles

_MEMBER_EDITABLE_KEYS: Final = ("sandbox", "downloads", "tools.fetch_hosts", "controls.min_free_disk_mb")
_MACHINE_LOCAL_KEYS: Final = ("providers", "tools", *_MEMBER_EDITABLE_KEYS)
"""These control where keys are sent and what a sandbox can access, so a change needs a local review."""


class CoordinatorPolicyStore(PolicyFiles):
    """A coordinator's policy store, which mirrors the team policy in the ledger.

    The lock on `lock_directory` serializes updates, so that the ledger and the local copy change together.
    """

    def __init__(
        self, state_directory: StateDirectory, lock_directory: StateDirectory, ledger: Ledger, clock: Clock
    ) -> None:
        super().__init__(state_directory, lambda: None)
        self._ledger, self._clock, self._lock_directory = ledger, clock, lock_directory
        self._last_verified: tuple[str, Policy] | None = None
        self._is_stale = False

    def get_effective(self) -> Policy:
        """Return the policy to enforce, syncing it from the ledger first if it is stale."""
        if self._is_stale:
            self.sync_from_ledger()
            self._is_stale = False
        return super().get_effective()

    def check_matches_team_policy(self, transaction: LedgerTransaction, policy: Policy) -> None:
        """Check that `policy` is still the team policy, in the transaction of one of the owner's holds.

        Raises:
            StalePolicyError: The ledger has a different policy. The next `get_effective` call syncs it.
        """
        if (version_and_policy := (transaction.team.get_version(), policy)) != self._last_verified:
            if (team_config := transaction.team.get_config()) and team_config.policy_digest != compute_digest(
                policy
            ):
                self._is_stale = True
                raise StalePolicyError.create()
            self._last_verified = version_and_policy

    def apply(self, review: PolicyReview, *, digest: str | None = None) -> None:
        """Approve `review` for the whole team. Usage is preserved, and allocations follow renamed pools.

        Raises:
            PolicyError: `digest` differs from `review.digest`, or another coordinator has changed the policy.
        """
        review.check_digest(digest)
        with self._lock_directory.hold_lock():
            previous_policy = self.approved() if self.exists() else review.policy
            with self._ledger.open_transaction() as transaction:
                if (
                    team_config := transaction.team.get_config()
                ) and team_config.policy_digest != review.digest:
                    if team_config.policy_digest != compute_digest(previous_policy):
                        next_step = "Sync it with `codex-api team init`, then apply your policy again."
                        raise PolicyError(
                            Code.STALE_EDIT, "Another machine has changed the policy.", next_step
                        )
                    transaction.team.save_config(
                        attrs.evolve(
                            team_config,
                            policy=review.text,
                            policy_digest=review.digest,
                            revision=team_config.revision + 1,
                        )
                    )
                    _migrate_allocations(
                        transaction,
                        _find_successor_pools(previous_policy, review.policy),
                        estimate_provider_time(transaction, self._clock).timestamp,
                    )
            super().apply(review)

    def sync_from_ledger(self) -> None:
        """Apply the policy that another coordinator stored in the ledger, if it differs from the local one.

        Raises:
            Refused: The change affects `_MACHINE_LOCAL_KEYS`, or the active file has unapproved edits.
        """
        with self._lock_directory.hold_lock():
            with self._ledger.open_transaction() as transaction:
                team_config = transaction.team.get_config()
            if team_config is None or team_config.policy_digest == compute_digest(self.approved()):
                return
            if edit_error := self.find_unapproved_edit():
                raise edit_error
            review = self.review(team_config.policy)
            if machine_local_keys := _filter_changed_keys(review.changes, _MACHINE_LOCAL_KEYS):
                raise Refused(
                    Code.REVIEW_REQUIRED,
                    f"Another machine has changed {', '.join(machine_local_keys[:MAX_LISTED_KEYS])} "
                    "in the team's policy.",
                    "Review it on this machine with `codex-api team init`.",
                )
            super().apply(review)


class MemberPolicyStore(PolicyFiles):
    """A member's policy store, which combines the team policy with the member's local settings."""

    def __init__(self, state_directory: StateDirectory) -> None:
        super().__init__(state_directory, lambda: None)

    def apply(self, review: PolicyReview, *, digest: str | None = None) -> None:
        """Approve `review`. Raise `PolicyError` if it changes a key outside `_MEMBER_EDITABLE_KEYS`."""
        editable_keys = _filter_changed_keys(review.changes, _MEMBER_EDITABLE_KEYS)
        if forbidden_keys := [change.key for change in review.changes if change.key not in editable_keys]:
            raise PolicyError(
                Code.OWNER_ONLY,
                f"Only the team's owner can change {', '.join(forbidden_keys[:MAX_LISTED_KEYS])}.",
                f"A member can change only: {', '.join(_MEMBER_EDITABLE_KEYS)}.",
            )
        super().apply(review, digest=digest)

    def sync_from_coordinator(self, team_policy_source: str) -> None:
        """Apply the team settings in `team_policy_source`, and preserve the member's local settings.

        Nothing changes while the active file has an unapproved edit, so that the edit is not overwritten.
        """
        if self.exists() and self.find_unapproved_edit():
            return
        tables = _parse_tables(team_policy_source)
        _pop_settings(tables, _MACHINE_LOCAL_KEYS)
        member_tables = (
            _pop_settings(_parse_tables(self._read_approved_text()), _MEMBER_EDITABLE_KEYS)
            if self.exists()
            else {}
        )
        for name, table in member_tables.items():
            tables[name] = tables.get(name, {}) | table
        if (review := self.review(tomlkit.dumps(tables))).changes:
            super().apply(review)


def build_member_policy(source: str) -> str:
    """Derive the policy that a coordinator sends to its members.

    Args:
        source: The team policy, as TOML.

    Returns:
        The TOML without its comments, and without the settings that are local to the owner's machine.
    """
    _pop_settings(tables := _parse_tables(source), _MACHINE_LOCAL_KEYS)
    return tomlkit.dumps(tables)


def _parse_tables(source: str) -> dict[str, Any]:
    return tomlkit.parse(source).unwrap()


def _pop_settings(tables: dict[str, Any], dotted_keys: Iterable[str]) -> dict[str, Any]:
    """Remove the tables and keys that `dotted_keys` names from `tables`, and return them by table."""
    removed_tables: dict[str, Any] = {}
    for table, _, key in (dotted_key.partition(".") for dotted_key in dotted_keys):
        if not key and table in tables:
            removed_tables[table] = tables.pop(table)
        elif key in tables.get(table, ()):
            removed_tables.setdefault(table, {})[key] = tables[table].pop(key)
    return removed_tables


def _filter_changed_keys(changes: Iterable[Change], dotted_keys: Iterable[str]) -> list[str]:
    """Return the keys in `changes` that equal, or are nested under, one of `dotted_keys`."""
    prefixes = tuple(f"{key}." for key in dotted_keys)
    return [change.key for change in changes if f"{change.key}.".startswith(prefixes)]


def _find_successor_pools(old_policy: Policy, new_policy: Policy) -> dict[str, str | None]:
    """Map each removed pool to the pool that received most of its models.

    If none of its models remain, it maps to the added pool if there is exactly one, and otherwise to `None`.
    """
    added_pools = [pool for pool in new_policy.pools if pool not in old_policy.pools]
    successors: dict[str, str | None] = {}
    for pool in old_policy.pools.keys() - new_policy.pools.keys():
        model_counts = Counter(
            new_policy.models[name].pool
            for name, model in old_policy.models.items()
            if model.pool == pool and name in new_policy.models
        )
        fallback_pool = added_pools[0] if len(added_pools) == 1 else None
        successors[pool] = model_counts.most_common(1)[0][0] if model_counts else fallback_pool
    return successors


def _migrate_allocations(
    transaction: LedgerTransaction, successors: dict[str, str | None], now: float
) -> None:
    """Move the token allocations and today's transfers of each removed pool to its successor.

    When pools merge, their allocations and transfers are summed, as their usage is.
    """
    token_allocations = {
        (allocation.holder, allocation.pool): allocation
        for allocation in transaction.team.list_allocations()
        if allocation.unit == "tokens"
    }
    for obsolete_allocation in [
        allocation for allocation in token_allocations.values() if allocation.pool in successors
    ]:
        transaction.team.delete_allocation(obsolete_allocation)
    for successor_pool in set(filter(None, successors.values())):
        merged_pools = [
            successor_pool,
            *(old_pool for old_pool, pool in successors.items() if pool == successor_pool),
        ]
        allocation_by_holder = {
            holder: allocation
            for (holder, pool), allocation in token_allocations.items()
            if pool in merged_pools
        }
        for holder, allocation in allocation_by_holder.items():
            # A member with no explicit allocation in one of `merged_pools` had that pool's default.
            fallback_holder = DEFAULTS_HOLDER if holder.startswith("member:") else holder
            merged_allocations = (
                token_allocations.get((holder, pool)) or token_allocations.get((fallback_holder, pool))
                for pool in merged_pools
            )
            transaction.team.save_allocation(
                attrs.evolve(
                    allocation,
                    pool=successor_pool,
                    ceiling=sum(part.ceiling for part in merged_allocations if part),
                )
            )
    for charge in transaction.read_charges_by_holder_kind("member", get_utc_day(now)):
        if charge.bucket == "granted" and charge.tokens and (pool := successors.get(charge.scope)):
            for name, sign in ((charge.scope, -1), (pool, 1)):
                transaction.add_grant(
                    now, charge.holder, name, "tokens", sign * charge.tokens, "the pool was renamed"
                )
