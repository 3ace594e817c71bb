"""A budget that a team shares: the owner's controls, the coordinator server, and joining as a member."""

lazy from ..ledger import AllocationRequest, Member
lazy from ..team_client import Invitation, compute_certificate_fingerprint
lazy from ._allocations import Limits
lazy from ._coordinator import Coordinator
lazy from ._report import AllocationUsage, TeamReport
lazy from ._setup import join, move_ledger, start_team
lazy from ._team import Edit, Team

__all__ = [
    "AllocationRequest",
    "AllocationUsage",
    "Coordinator",
    "Edit",
    "Invitation",
    "Limits",
    "Member",
    "Team",
    "TeamReport",
    "compute_certificate_fingerprint",
    "join",
    "move_ledger",
    "start_team",
]
