"""Uninstallation: removal of sandbox resources and regenerable files, and archival of the remaining state."""

import itertools
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Final

import attrs

from ..budget import get_utc_day
from ..errors import BudgetError, Code, Refused
from ..sandbox import remove_sandbox_resources
from ..state_directory import StateDirectory
from ._credentials import list_temporary_files
from ._installation import Installation

_REGENERABLE_DIRECTORIES: Final = ("shadows", "runs")
_INSTALLATION_MARKER_FILES: Final = ("approved-policy.toml", "ledger.sqlite3", "openai.key", "member.key")


@attrs.frozen
class UninstallResult:
    """The result of `uninstall`.

    Attributes:
        archive_directory: The new path of the state directory.
        removed_resources: A description of each removed container, image, directory or key file.
        archived_key_names: The names of the key files that remain in the archive, without `.key`.
    """

    archive_directory: Path
    removed_resources: tuple[str, ...]
    archived_key_names: tuple[str, ...]


def choose_archive_path(installation: Installation) -> Path:
    """Check that an installation can be archived, and choose an unused path for the archive.

    Args:
        installation: The installation to archive.

    Returns:
        The sibling path `NAME-retired-DATE`, with a numeric suffix if that exists. Nothing is created.

    Raises:
        Refused: The state directory is unreadable or contains no installation.
        BudgetError: The state directory may contain the user's own files.
    """
    state_directory = installation.path
    entry_names = []
    # List the directory: with `Path.exists`, an unreadable directory would appear to be empty.
    with StateDirectory(state_directory).translate_errors(), suppress(FileNotFoundError):
        entry_names = os.listdir(state_directory)
    if not any(name in entry_names for name in _INSTALLATION_MARKER_FILES):
        raise Refused(
            Code.NOT_SET_UP,
            f"There is no installation in {state_directory}.",
            "There is nothing to uninstall.",
        )
    # codexbudget makes its own directory owner-only, but keeps the mode of one that had other files.
    if state_directory.stat().st_mode & 0o077 or Path.home().resolve().is_relative_to(state_directory):
        raise BudgetError(
            Code.STATE_UNAVAILABLE,
            f"{state_directory} may contain more than codexbudget's state, so nothing was moved or removed.",
            "Move your own files out of it, make it owner-only (chmod 700), and try again.",
        )
    name = f"{state_directory.name}-retired-{get_utc_day(installation.clock.now())}"
    candidate_names = itertools.chain(
        [name], (f"{name}-{suffix_number}" for suffix_number in itertools.count(2))
    )
    return next(path for path in map(state_directory.with_name, candidate_names) if not os.path.lexists(path))


def uninstall(installation: Installation, *, delete_keys: bool = False) -> UninstallResult:
    """Stop every launch, remove sandboxes, images and shadow directories, and archive the state.

    The state directory is renamed to the path that `choose_archive_path` returns.

    Args:
        installation: The installation to uninstall.
        delete_keys: Whether to delete the key files from the archive.

    Returns:
        The archive's path, with what was removed and which keys remain.

    Raises:
        BudgetError: A launch did not stop, or `choose_archive_path` rejects the state directory.
    """
    archive_directory, state_directory = choose_archive_path(installation), StateDirectory(installation.path)
    launch_ids = installation.runs.list_registered()
    installation.runs.stop_all()
    # No launch can start while the state directory is locked.
    with state_directory.hold_lock(), state_directory.translate_errors():
        if running_ids := installation.runs.list_running():
            message = f"{len(running_ids)} launch(es) did not stop, so nothing was removed."
            raise BudgetError(Code.STATE_UNAVAILABLE, message, "End them, and try again.")
        removed_resources = remove_sandbox_resources(launch_ids)
        installation.close()
        state_directory.path.rename(archive_directory)
    if (archive_directory / "shadows").is_dir():
        removed_resources.append("the sandbox's own .venv and node_modules directories")
    with StateDirectory(archive_directory).translate_errors():
        for name in _REGENERABLE_DIRECTORIES:
            if (archive_directory / name).is_dir():
                _remove_tree(archive_directory / name)
        # This pattern also matches a team's member token and database URL.
        for path in (
            (*archive_directory.glob("*.key"), *list_temporary_files(archive_directory))
            if delete_keys
            else ()
        ):
            path.unlink()
            removed_resources.append(path.name)
    return UninstallResult(
        archive_directory,
        tuple(removed_resources),
        tuple(sorted(path.stem for path in archive_directory.glob("*.key"))),
    )


def _remove_tree(root_directory: Path) -> None:
    """Delete an agent-written tree, including its read-only directories, without following symlinks."""
    for parent, directory_names, _files in os.walk(root_directory):
        for path in (Path(parent, name) for name in directory_names):
            if not path.is_symlink():
                path.chmod(stat.S_IRWXU)
    shutil.rmtree(root_directory)
