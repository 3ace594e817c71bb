"""The role of a team owner's installation, whose ledger also stores the team's policy."""

from contextlib import suppress
from typing import TYPE_CHECKING

from ...errors import BudgetError
from ...ledger import SQLiteStore
from ...state_directory import StateDirectory
from .._paths import COORDINATOR_DIRECTORY
from .._policy._team_sync import CoordinatorPolicyStore
from ._personal import PersonalRole

if TYPE_CHECKING:
    from .._installation import Installation


class CoordinatorRole(PersonalRole):
    """A `PersonalRole` whose policy mirrors the team's policy in the ledger."""

    policy: CoordinatorPolicyStore

    def __init__(self, installation: Installation) -> None:
        super().__init__(installation)
        lock_directory = StateDirectory(installation.path / COORDINATOR_DIRECTORY)
        self.policy = CoordinatorPolicyStore(
            self._state_directory, lock_directory, self.ledger, installation.clock
        )
        if not isinstance(self.store, SQLiteStore):
            # Another machine can replace the policy in a shared database, so each hold checks it.
            self._member_limits_provider = self.policy.check_matches_team_policy
            # Ignore a failed sync: the next operation that needs the ledger reports the error.
            with suppress(BudgetError):
                self.sync_team_policy()

    def sync_team_policy(self) -> None:
        self.policy.sync_from_ledger()
