"""The location of the state directory, and the names of the files in it that select the role."""

import os
from pathlib import Path
from typing import Final

from ccxray_core.filesystem import get_state_directory

from ..errors import Code, SandboxError

MEMBER_FILE: Final = "member.json"
"""The file that stores the coordinator's address. It exists only in a team member's installation."""
COORDINATOR_DIRECTORY: Final = "team"
"""The subdirectory that exists only in a coordinator's installation."""
DATABASE_FILE: Final = "database.key"
"""The file that stores a PostgreSQL ledger's URL. It is a key file because the URL may contain a password."""


def resolve_path(path: Path | str) -> Path:
    """Return the real path of `path`, with `~` expanded.

    Raises:
        SandboxError: `path` is relative, and the current directory has been deleted.
    """
    try:
        return Path(os.path.realpath(os.path.expanduser(path)))
    except FileNotFoundError as error:
        raise SandboxError(Code.PROJECT_UNSAFE, "The current directory has been deleted.") from error


def get_default_state_directory() -> Path:
    """Return the real path of `$CODEX_API_HOME`, or else of `codexbudget` in the user's state directory."""
    # The directory is not called "codex-api", because another tool of that name stores its state there.
    return resolve_path(os.environ.get("CODEX_API_HOME") or get_state_directory("codexbudget"))
