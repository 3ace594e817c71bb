"""The shared test of whether a launch, or any other registered process, is alive.

A process is alive exactly while it holds the lock on its file. The kernel releases the lock however the
process ends, so no process id is ever trusted. A lock file is already locked when it appears under its name,
so removing dead entries cannot race with a registration, provided that no entry name is used twice.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
lazy import shutil

from .filesystem import acquire_lock_file, is_locked, replace_atomically


class LivenessRegistry:
    """A directory with one entry for each registered process.

    Args:
        directory: The directory of the entries. `register` creates it, but not its parents.
        lock_name: If given, each entry is a directory that contains a lock file with this name. By default
            each entry is the lock file itself.
    """

    def __init__(self, directory: Path, lock_name: str | None = None) -> None:
        self.directory, self._lock_name = directory, lock_name

    def get_lock_path(self, name: str) -> Path:
        """Return the path of the lock file of the entry `name`."""
        return self.directory / name / (self._lock_name or "")

    def register(self, name: str, content: bytes = b"") -> int:
        """Create the entry `name`, with `content` in its lock file.

        Returns:
            A file descriptor. The entry is alive until it is closed, also in any child that inherited it.

        Raises:
            OSError: The entry cannot be created. No part of it is left behind.
        """
        path = self.get_lock_path(name)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as rollback:
            if self._lock_name:
                path.parent.mkdir(mode=0o700, exist_ok=True)
                # `remove_dead` never removes a directory without a lock file.
                rollback.callback(_remove_if_empty, path.parent)
            with replace_atomically(path) as (descriptor, temporary_path):
                with open(descriptor, "wb", closefd=False) as file:
                    file.write(content)
                # `descriptor` is writable, so it is not the one to lock: an agent may inherit `lock_fd`.
                lock_fd = acquire_lock_file(temporary_path)
                rollback.callback(os.close, lock_fd)
            rollback.pop_all()
        return lock_fd

    def is_alive(self, name: str) -> bool:
        """Return whether the entry `name` exists and its process is alive.

        Raises:
            OSError: The lock file cannot be tested, so the result is unknown.
        """
        return is_locked(self.get_lock_path(name))

    def list_names(self, *, strict: bool = False) -> list[str]:
        """Return the sorted names of all entries, alive or not. A missing directory has none.

        Raises:
            OSError: `strict` is true and the directory cannot be read. Otherwise it then has no entries.
        """
        try:
            return sorted(name for name in os.listdir(self.directory) if not name.startswith("."))
        except OSError as error:
            if strict and not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise
            return []

    def list_alive(self) -> list[str]:
        """Return the sorted names of the entries that are known to be alive."""
        alive_names = []
        for name in self.list_names():
            with suppress(OSError):
                if self.is_alive(name):
                    alive_names.append(name)
        return alive_names

    def remove(self, name: str) -> None:
        """Remove the entry `name`, ignoring errors. Its lock descriptor stays open."""
        if self._lock_name:
            shutil.rmtree(self.directory / name, ignore_errors=True)
        else:
            with suppress(OSError):
                os.unlink(self.directory / name)

    def remove_dead(self) -> None:
        """Remove the entries whose process has ended.

        An entry is kept if its lock cannot be tested, or if it has no lock file yet.
        """
        for name in self.list_names():
            with suppress(OSError):
                if self.get_lock_path(name).exists() and not self.is_alive(name):
                    self.remove(name)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
