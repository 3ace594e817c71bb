"""The role of an installation that has its own provider keys and ledger."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

lazy import httpx

from ...gate import Accounts
from ...ledger import Ledger, SQLiteStore, Store
from ...policy import Policy
from ...state_directory import StateDirectory
from .._paths import DATABASE_FILE
from .._policy._store import PolicyFiles
lazy from ...budget import Run
lazy from ...gate import BudgetGate, MemberLimitsProvider, ReservationManager
lazy from .._billing._usage_audit import Audit
lazy from ._gate_context import GateOptions, RunningGate

if TYPE_CHECKING:
    from .._installation import Installation


class PersonalRole:
    """The `Role` that enforces the budget with a local ledger. `Role` documents its methods."""

    membership: None = None

    def __init__(self, installation: Installation) -> None:
        self._installation, self._state_directory = installation, StateDirectory(installation.path)
        database_url = self._state_directory.read(DATABASE_FILE)
        self.store: Store = (
            SQLiteStore(installation.path / "ledger.sqlite3")
            if database_url is None
            else installation.create_postgres_store(database_url.decode("utf-8-sig", errors="replace"))
        )
        self.ledger = Ledger(self.store)
        self.policy = PolicyFiles(self._state_directory, self._create_first_ledger)
        self._member_limits_provider: MemberLimitsProvider | None = None

    def get_accounts(self) -> Accounts:
        return Accounts(self.ledger, self.policy.approved(), self._installation.clock)

    def require_owner(self) -> None:
        pass

    def sync_team_policy(self) -> None:
        pass

    def check_billing(self, policy: Policy, model: str | None) -> None:
        self._installation.billing.check_sending_allowed(policy, model)

    def check_ready(self, model: str | None, get_api_key: Callable[[str], str]) -> None:
        policy = self._installation.get_policy_for_sending(model)
        get_api_key(policy.get_model(model or policy.defaults.model).provider)
        self.create_reservation_manager(self._installation.get_policy_for_sending, None, None).check_ready(
            model
        )

    def create_reservation_manager(
        self, get_policy: Callable[..., Policy], run: Run | None, on_warning: Callable[[str], None] | None
    ) -> ReservationManager:
        installation = self._installation
        return ReservationManager(
            self.ledger,
            get_policy,
            installation.clock,
            installation.price_catalog,
            on_warning=on_warning,
            run=run,
            member_limits_provider=self._member_limits_provider,
        )

    def validate_client(self, client: httpx.AsyncClient | None) -> None:
        pass

    @asynccontextmanager
    async def open_gate(self, options: GateOptions) -> AsyncIterator[RunningGate]:
        """Yield a gate on the local ledger, and audit the provider's usage in the background."""
        reservations = self.create_reservation_manager(options.get_policy, options.run, options.on_warning)
        run_tracker = reservations.run_tracker
        assert run_tracker is not None
        async with Audit(self._installation).run_in_background(reservations.emit_warning):
            yield RunningGate(
                gate=BudgetGate(reservations, options.get_api_key, options.redact_secrets),
                client=options.client,
                get_run_id=lambda: run_tracker.run_id,
            )

    def close(self) -> None:
        self.ledger.close()

    def _create_first_ledger(self) -> None:
        """Create the ledger, unless there is evidence that one existed before."""
        if not self.store.has_ledger():
            self.store.create()
