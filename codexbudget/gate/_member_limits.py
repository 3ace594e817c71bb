"""The interface through which a team adds a member's limits to those of the policy."""

from collections.abc import Callable, Sequence

import attrs

from ..budget import Limit
from ..errors import Code, Refused
from ..ledger import LedgerTransaction
from ..policy import Policy


@attrs.frozen
class MemberLimits:
    """The limits that a team sets for one member.

    Attributes:
        member: The member's name.
        project: The name of the member's project.
        limits: The member's limits and the project's limits.
    """

    member: str
    project: str
    limits: Sequence[Limit]


class StalePolicyError(Refused):
    """Raised when the team's policy was replaced after it was read. A retry reads the new policy."""

    @classmethod
    def create(cls) -> StalePolicyError:
        """Create the error with its standard code and message."""
        return cls(Code.STALE_EDIT, "The team's policy has just changed.", "Try again.")


MemberLimitsProvider = Callable[[LedgerTransaction, Policy], MemberLimits | None]
"""Returns a team member's limits, or None for the owner. It is called inside the admission transaction, and
raises `Refused` if the member may not send requests.
"""
