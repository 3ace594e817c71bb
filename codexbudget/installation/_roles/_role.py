"""`Role`: the operations that differ between a personal installation, a coordinator and a team member."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

lazy import httpx

from ...ledger import Ledger, Store
from ...policy import Policy
from .._policy._store import PolicyFiles
lazy from ...budget import Run
lazy from ...gate import AccountService, ReservationManager
lazy from .._membership import Membership
lazy from ._gate_context import GateOptions, RunningGate


class Role(Protocol):
    """The operations of an installation that depend on its role. It is `Installation.role`."""

    @property
    def policy(self) -> PolicyFiles:
        """The store of the active and approved policy files."""

    @property
    def membership(self) -> Membership | None:
        """The team membership, or `None` unless this is a team member's role."""

    @property
    def store(self) -> Store:
        """The ledger's database. For a team member, access raises `Refused`."""

    @property
    def ledger(self) -> Ledger:
        """The ledger. For a team member, access raises `Refused`."""

    def get_accounts(self) -> AccountService:
        """Return the interface for reports and grants, on the local ledger or through the coordinator."""

    def require_owner(self) -> None:
        """Raise `Refused` if this is a team member's role."""

    def sync_team_policy(self) -> None:
        """Update the local policy from the team's. A personal installation has none, so nothing changes.

        Raises:
            Refused: The team's policy is unavailable, or cannot be applied on this machine.
        """

    def check_billing(self, policy: Policy, model: str | None) -> None:
        """Check that the billing mode allows requests. For a team member, the coordinator checks that.

        Args:
            policy: The policy in force.
            model: The model whose free-use evidence is required, or `None` to accept any model's.

        Raises:
            Refused: Billing is free-only, and there is no valid evidence.
        """

    def check_ready(self, model: str | None, get_api_key: Callable[[str], str]) -> None:
        """Check that a request could be sent, regardless of the remaining balance.

        Args:
            model: The model to check, or `None` for the policy's default model.
            get_api_key: Returns the API key for a provider name.

        Raises:
            Refused: Something blocks every request to `model`.
        """

    def create_reservation_manager(
        self, get_policy: Callable[..., Policy], run: Run | None, on_warning: Callable[[str], None] | None
    ) -> ReservationManager:
        """Create a manager that writes reservations to the local ledger.

        Args:
            get_policy: Returns the policy in force for an optional model name, or raises `Refused`.
            run: The run that the reservations belong to, or `None` for no run.
            on_warning: Called with each warning, or `None` to log the warnings.

        Returns:
            The reservation manager.

        Raises:
            Refused: This is a team member's role, which has no local ledger.
        """

    def validate_client(self, client: httpx.AsyncClient | None) -> None:
        """Check that a gateway may send its requests with the caller's HTTP client.

        Args:
            client: The caller's client, or `None` for the gateway's own.

        Raises:
            ValueError: A team member passed a client.
        """

    def open_gate(self, options: GateOptions) -> AbstractAsyncContextManager[RunningGate]:
        """Open the gate of one launch, which reserves in the local ledger or forwards to the coordinator.

        Args:
            options: The launch's run, keys and callbacks.

        Returns:
            A context manager that yields the gate, and runs its background tasks until it exits.
        """

    def close(self) -> None:
        """Close the ledger, if there is one."""
