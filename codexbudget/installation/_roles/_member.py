"""The role of a team member's installation, which has no provider keys and no ledger."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

import attrs
lazy import httpx

from ...budget import Run
from ...errors import Refused
from ...ledger import Ledger, Store
from ...policy import Policy
from ...state_directory import StateDirectory
from ...team_client import RemoteAccounts, build_owner_only_error
from .._membership import Membership
lazy from ...gate import ReservationManager
lazy from ...team_client import ForwardingGate
lazy from ._gate_context import GateOptions, RunningGate

if TYPE_CHECKING:
    from .._installation import Installation


class MemberRole:
    """The `Role` that delegates the budget to the team's coordinator. `Role` documents its methods."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self.membership = Membership(StateDirectory(installation.path))
        self.policy = self.membership.policy

    @property
    def store(self) -> Store:
        self.require_owner()

    @property
    def ledger(self) -> Ledger:
        self.require_owner()

    def get_accounts(self) -> RemoteAccounts:
        return RemoteAccounts(self.membership.client, self.membership.path_pseudonymizer)

    def require_owner(self) -> NoReturn:
        raise build_owner_only_error()

    def sync_team_policy(self) -> None:
        self.membership.refresh_policy()

    def check_billing(self, policy: Policy, model: str | None) -> None:
        pass

    def check_ready(self, model: str | None, get_api_key: Callable[[str], str]) -> None:
        self._installation.get_policy_for_sending(model)
        self.membership.check_ready(model)

    def create_reservation_manager(
        self, get_policy: Callable[..., Policy], run: Run | None, on_warning: Callable[[str], None] | None
    ) -> ReservationManager:
        self.require_owner()

    def validate_client(self, client: httpx.AsyncClient | None) -> None:
        if client is not None:
            raise ValueError(
                "omit client= for a team member: the gateway's own client pins the coordinator's certificate"
            )

    @asynccontextmanager
    async def open_gate(self, options: GateOptions) -> AsyncIterator[RunningGate]:
        """Yield a gate that forwards requests to the coordinator, which maps the launch id to its run."""
        # Ignore a failed sync: the coordinator enforces its policy, and each request reports the error.
        with suppress(Refused):
            self.sync_team_policy()
        run = options.run
        gate = ForwardingGate(
            self.membership.client,
            attrs.evolve(run, folder=self.membership.path_pseudonymizer.hash_path(run.folder)),
            options.get_policy,
            options.redact_secrets,
            options.on_warning,
        )
        async with gate.open_http_client() as client:
            yield RunningGate(gate=gate, client=client, get_run_id=lambda: run.id)

    def close(self) -> None:
        pass
