"""Shadow directories: the `.venv` and `node_modules` that a sandbox mounts in place of the host's."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from ccxray_core.filesystem import acquire_shared_lock, upgrade_to_exclusive_lock
from ccxray_core.text import escape_for_display

from ..state_directory import StateDirectory
from ._dependency_directories import is_sandbox_install
from ._scan import Protection, find_new_installs

_ADOPTED_FILE: Final = "adopted.json"
# A file's timestamp can lag behind `time.time_ns()` by one kernel tick.
_TICK_NANOSECONDS: Final = 20_000_000


class ShadowDirectoryStore:
    """Stores the shadow directories of one project.

    Args:
        storage_directory: The directory that contains the shadow directories.
        project_directory: The project's real path.
    """

    def __init__(self, storage_directory: StateDirectory, project_directory: Path) -> None:
        self._storage_directory, self._project_directory = storage_directory, project_directory

    def get_shadow_directory(self, path: Path) -> Path:
        """Return the host directory that the sandbox mounts over `path`, creating it if necessary."""
        relative_path = os.fsencode(os.path.relpath(path, self._project_directory))
        return self._storage_directory.ensure_directory(hashlib.sha256(relative_path).hexdigest()[:16])

    def list_adopted_paths(self) -> list[Path]:
        """Return the project paths whose contents an earlier launch moved into a shadow directory."""
        return [
            self._project_directory / relative_path
            for relative_path in self._storage_directory.read_json(_ADOPTED_FILE).get("paths", ())
        ]

    @contextmanager
    def adopt_installs_on_exit(
        self, protection: Protection, on_warning: Callable[[str], None]
    ) -> Iterator[None]:
        """On exit, move or copy the dependency directories that a launch created into shadow directories.

        A running sandbox cannot gain mounts, so an install at an unshadowed path is written to the project.
        Only the project's last running launch adopts them, and only if the block raises no exception.

        Args:
            protection: The launch's protection, which lists the paths that are already shadowed.
            on_warning: Called with a message about each new directory.
        """
        started_ns = time.time_ns() - _TICK_NANOSECONDS
        lock_descriptor = os.open(self._storage_directory.ensure_directory("launches"), os.O_RDONLY)
        try:
            acquire_shared_lock(lock_descriptor)
            yield
            # Require the exclusive lock: another launch could be using `path`, or replace it with a symlink.
            with suppress(BlockingIOError):
                upgrade_to_exclusive_lock(lock_descriptor)
                for path in find_new_installs(self._project_directory, protection, started_ns):
                    on_warning(
                        self._move_to_shadow(path, protection)
                        if is_sandbox_install(path)
                        else self._copy_to_shadow(path)
                    )
        finally:
            os.close(lock_descriptor)

    def _copy_to_shadow(self, path: Path) -> str:
        """Replace the shadow directory of `path` with a copy of `path`, and return a message for the user."""
        relative_path = escape_for_display(path.relative_to(self._project_directory), 400)
        try:
            shutil.rmtree(shadow_directory := self.get_shadow_directory(path))
            shutil.copytree(path, shadow_directory, symlinks=True)
        except OSError:
            return (
                f"{relative_path} is new, and could not be copied. The agent will have to install it again."
            )
        return f"{relative_path} is new, and the sandbox now has a copy. Delete it if you did not create it."

    def _move_to_shadow(self, path: Path, protection: Protection) -> str:
        """Move `path` into its shadow directory, restore a symlink that it replaced, and return a message."""
        relative_path = str(path.relative_to(self._project_directory))
        symlink = protection.dependency_symlinks.get(path)
        shadow_directory = self.get_shadow_directory(symlink.target if symlink else path)
        try:
            shutil.rmtree(shadow_directory)
            shutil.move(path, shadow_directory)
            if symlink:
                path.symlink_to(symlink.raw_target)
        except OSError:
            return (
                f"{escape_for_display(relative_path, 400)} was installed for the sandbox. "
                "Delete it before you install there."
            )
        if not symlink:
            with self._storage_directory.edit_json(_ADOPTED_FILE) as fields:
                fields["paths"] = sorted({*fields.get("paths", ()), relative_path})
        return (
            f"{escape_for_display(relative_path, 400)} is new, so the sandbox keeps it. "
            "Install again to use it outside."
        )
