"""`Installation`: access to the policy, ledger, keys, projects and launches in one state directory."""

import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Final
lazy from decimal import Decimal

from ccxray_core.clock import SYSTEM_CLOCK, Clock
lazy from ccxray_core.prices import library_card

from ..errors import BudgetError, Code, Refused
from ..ledger import Connection, Ledger, LedgerTransaction, Store
from ..policy import Policy
from ..state_directory import StateDirectory
from ._paths import get_default_state_directory, resolve_path
from ._policy._store import PolicyFiles
from ._roles import create_role
lazy from ..budget import ModelPricing, PriceCatalog
lazy from ..gate import AccountService, OptionalUsd, record_baselines
lazy from ..ledger import PostgresStore
lazy from ..skills import Skills
lazy from ..tools import SearchQuota
lazy from ._billing._evidence import FreeUseEvidenceStore
lazy from ._credentials import CredentialStore
lazy from ._disk_space import check_free_disk_space
lazy from ._launch_registry import Runs
lazy from ._membership import Membership
lazy from ._price_cache import PriceCache
lazy from ._projects import Projects
lazy from ._roles import Role

_SETTINGS_FILE: Final = "settings.json"
MISSING_TEAM_EXTRA: Final = "Its Python packages are missing. In the checkout, run: pip install '.[team]'"


class Installation:
    """The owner's controls for one state directory.

    The constructor creates nothing on disk, so an installation can be opened before setup.

    Args:
        path: The state directory. By default, it is `$CODEX_API_HOME`, or else `codexbudget` in the user's
            state directory.
        clock: The time source.

    Attributes:
        path: The real path of the state directory.
        clock: The time source.
    """

    path: Path

    def __init__(self, path: Path | str | None = None, *, clock: Clock = SYSTEM_CLOCK) -> None:
        self.path = get_default_state_directory() if path is None else resolve_path(path)
        self.clock = clock
        self._state_directory = StateDirectory(self.path)
        self._role: Role | None = None
        self._role_lock = threading.RLock()

    @property
    def role(self) -> Role:
        """The operations that differ between a personal installation, a coordinator and a team member.

        The role is selected once, on first use, from the files in the state directory.
        """
        if self._role is None:
            with self._role_lock:
                self._role = self._role or create_role(self)
        return self._role

    @cached_property
    def keys(self) -> CredentialStore:
        """The store of provider API keys."""
        return CredentialStore(self._state_directory)

    @cached_property
    def billing(self) -> FreeUseEvidenceStore:
        """The store of the evidence that free-only billing requires."""
        return FreeUseEvidenceStore(self._state_directory, self.clock)

    @property
    def store(self) -> Store:
        """The ledger's database. For a team member, access raises `Refused`."""
        return self.role.store

    @property
    def ledger(self) -> Ledger:
        """The ledger. A team member has no local ledger, so access raises `Refused`."""
        return self.role.ledger

    @property
    def policy(self) -> PolicyFiles:
        """The store of the active and approved policy files."""
        return self.role.policy

    @property
    def membership(self) -> Membership | None:
        """The team membership, or `None` if this is not a team member's installation."""
        return self.role.membership

    def require_owner(self) -> None:
        """Check that this installation is not a team member's.

        Raises:
            Refused: The installation belongs to a team member.
        """
        self.role.require_owner()

    def sync_team_policy(self) -> None:
        """Update the local policy from the team's. A personal installation has none, so nothing changes.

        A coordinator reads the team's policy from the ledger, and a member fetches it from the coordinator.
        A member's copy is not updated while its active file has unapproved edits.

        Raises:
            Refused: The team's policy is unavailable. On a coordinator, also if the change needs a review on
                this machine or the active file has unapproved edits.
        """
        self.role.sync_team_policy()

    def create_postgres_store(self, url: str, rollback_guard_path: Path | None = None) -> PostgresStore:
        """Create a ledger store for a PostgreSQL database.

        Args:
            url: The database URL.
            rollback_guard_path: The file that detects a replaced or rolled-back database. By default, it is
                `database.witness` in the state directory.

        Returns:
            The store.

        Raises:
            Refused: The `team` extra is not installed.
        """
        try:
            from ..ledger import PostgresStore
        except ImportError as error:
            raise Refused(Code.STATE_UNAVAILABLE, "PostgreSQL cannot be used.", MISSING_TEAM_EXTRA) from error
        return PostgresStore(url.strip(), rollback_guard_path or self.path / "database.witness")

    def reopen(self) -> None:
        """Close the ledger and reselect the role on next use. Call it after the role or database changes."""
        self.close()
        self._role = None

    @cached_property
    def projects(self) -> Projects:
        """The registry of approved projects and their masked paths."""
        return Projects(self._state_directory, get_default_state_directory())

    @cached_property
    def runs(self) -> Runs:
        """The registry of running launches. The ledger's runs are in `accounts`."""
        return Runs(self._state_directory)

    @cached_property
    def skills(self) -> Skills:
        """The store of staged and approved skills. Access creates its directory."""
        return Skills(StateDirectory(self._state_directory.ensure_directory("skills")))

    def get_search_quota(self) -> SearchQuota:
        """Get the quota of the policy's search provider.

        Returns:
            The provider's monthly quota of search calls.

        Raises:
            Refused: The policy has no search provider, or the provider has no stored key.
        """
        if (provider := self.policy.get_effective().tools.search_provider) is None:
            raise Refused(
                Code.SEARCH_UNVERIFIED, "Search is off.", "Set tools.search_provider in the policy."
            )
        return SearchQuota(self._state_directory, self.ledger, self.clock, provider, self.keys.get(provider))

    def get_tools_status(self) -> dict[str, Any]:
        """Report which reviewed tools are available, without calling a provider.

        Returns:
            A dict with `fetch_hosts`, `search_calls_left` (`None` if search is unavailable) and
                `search_problem` (the error message, or `None` if search is available).
        """
        remaining_calls, error_message = None, None
        try:
            remaining_calls = self.get_search_quota().get_remaining_calls()
        except Refused as refusal:
            error_message = str(refusal)
        fetch_hosts = self.policy.approved().tools.fetch_hosts
        return {
            "fetch_hosts": fetch_hosts,
            "search_calls_left": remaining_calls,
            "search_problem": error_message,
        }

    @property
    def accounts(self) -> AccountService:
        """The interface for usage reports, grants, baselines, runs and reconciliation."""
        return self.role.get_accounts()

    @property
    def sandbox_backend(self) -> str:
        """The name of the sandbox back end that setup selected, or `"auto"`. Assigning to it saves it."""
        return str(self._state_directory.read_json(_SETTINGS_FILE).get("sandbox", "auto"))

    @sandbox_backend.setter
    def sandbox_backend(self, name: str) -> None:
        with self._state_directory.edit_json(_SETTINGS_FILE) as settings:
            settings["sandbox"] = name

    @cached_property
    def price_catalog(self) -> PriceCatalog:
        """The price catalog, cached in the state directory."""
        return PriceCache(self._state_directory)

    def get_suggested_prices(self, policy: Policy, model: str) -> dict[str, Decimal] | None:
        """Look up the price catalog's highest prices for a model.

        Args:
            policy: The policy that defines the model.
            model: The model's name.

        Returns:
            The prices in dollars per million tokens, by policy key, or `None` if the catalog has none.
        """
        return ModelPricing(policy, model, library_card).suggest_policy_prices(self.clock.now())

    def get_policy_for_sending(self, model: str | None = None, *, project: Path | None = None) -> Policy:
        """Get the policy in force, after checking billing and free disk space.

        Args:
            model: The model whose free-use evidence is required, or `None` to accept any model's.
            project: A project directory whose disk is checked in addition to the state directory's.

        Returns:
            The approved policy.

        Raises:
            Refused: The policy is missing or has unapproved edits, free-only billing has no valid evidence,
                or a disk is below `controls.min_free_disk_mb`.
        """
        policy = self.policy.get_effective()
        self.role.check_billing(policy, model)
        self.check_disk_space(policy, project)
        return policy

    def check_disk_space(self, policy: Policy, project: Path | None = None) -> None:
        """Check the free space on the state directory's disk.

        Args:
            policy: The policy that sets `controls.min_free_disk_mb`.
            project: A project directory whose disk is also checked.

        Raises:
            Refused: A disk has less free space than the policy requires, or a directory is inaccessible.
        """
        with self._state_directory.translate_errors():
            check_free_disk_space(self.path, policy.controls.min_free_disk_mb)
        if project is None:
            return
        try:
            check_free_disk_space(project, policy.controls.min_free_disk_mb)
        except OSError as error:
            message = f"The project directory {project} cannot be used: {error.strerror}."
            next_step = "Restore it, or start again in another directory."
            raise Refused(Code.STATE_UNAVAILABLE, message, next_step) from error

    def check_ledger(self) -> None:
        """Run an integrity check on the whole ledger.

        Raises:
            Refused: The ledger is lost or unavailable.
        """
        self.store.check_integrity()

    def replace_lost_ledger(
        self,
        tokens_used_today: Mapping[str, int],
        *,
        usd_today: OptionalUsd = None,
        usd_month: OptionalUsd = None,
    ) -> None:
        """Create a new ledger in place of a lost one, with the usage so far as its baselines.

        A limit whose usage is not provided counts as exhausted until its next reset.

        Args:
            tokens_used_today: The tokens used today, by pool.
            usd_today: The dollars spent today.
            usd_month: The dollars spent this month, including today.

        Raises:
            BudgetError: The ledger is intact.
            Refused: The ledger is unavailable for a reason other than loss.
        """
        policy = self.policy.approved()
        provided_pools = {name.lower() for name in tokens_used_today}
        baselines = {
            pool: policy.get_pool_ceiling(pool) for pool in policy.pools if pool.lower() not in provided_pools
        }
        usd_baselines = (
            policy.spending.daily_usd if usd_today is None else usd_today,
            policy.spending.monthly_usd if usd_month is None else usd_month,
        )

        def initialize_ledger(connection: Connection) -> None:
            transaction = LedgerTransaction(connection, self.store)
            record_baselines(
                transaction, policy, {**baselines, **tokens_used_today}, self.clock, *usd_baselines
            )
            transaction.flush()

        with self._state_directory.hold_lock():
            try:
                self.check_ledger()
            except Refused as error:
                if error.code is not Code.LEDGER_LOST:
                    raise
            else:
                raise BudgetError(
                    Code.BAD_ARGUMENT, "The ledger is intact.", "It does not need to be replaced."
                )
            self.store.create(initialize_ledger)

    def close(self) -> None:
        """Close the ledger, which makes open holds uncertain. A later call that needs it reopens it."""
        if self._role is not None:
            self._role.close()
