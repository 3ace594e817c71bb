"""The roles of an installation: personal, coordinator and team member.

The files in the state directory select the role. A personal installation imports no module of a team.
"""

import os
from typing import TYPE_CHECKING

from .._paths import COORDINATOR_DIRECTORY, MEMBER_FILE
from ._personal import PersonalRole
lazy from ._coordinator import CoordinatorRole
lazy from ._member import MemberRole
lazy from ._role import Role as Role

if TYPE_CHECKING:
    from .._installation import Installation


def create_role(installation: Installation) -> Role:
    """Create the role that the files in the state directory of `installation` select."""
    if os.path.exists(installation.path / MEMBER_FILE):
        return MemberRole(installation)
    if os.path.exists(installation.path / COORDINATOR_DIRECTORY):
        return CoordinatorRole(installation)
    return PersonalRole(installation)
