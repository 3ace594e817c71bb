"""The owner ids of a SQLite ledger: each process that owns holds has an entry in a liveness registry."""

import os
from functools import cached_property
from pathlib import Path

lazy from ccxray_core.liveness import LivenessRegistry


class ProcessLocks:
    """A directory with one lock file, named by owner id, for each process that owns holds."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._owner_id: str | None = None
        self._lock_descriptor = -1

    @cached_property
    def _registry(self) -> LivenessRegistry:
        """The registry, which a report does not load unless a hold is in flight."""
        return LivenessRegistry(self._directory)

    def acquire_owner_id(self) -> str:
        """Return this process's owner id. The first call deletes stale lock files and locks a new one."""
        if self._owner_id is None:
            self._registry.remove_dead()
            owner_id = os.urandom(8).hex()
            self._owner_id, self._lock_descriptor = owner_id, self._registry.register(owner_id)
        return self._owner_id

    def is_alive(self, owner_id: str) -> bool:
        """Return whether a process still holds the lock file of `owner_id`."""
        return owner_id == self._owner_id or self._registry.is_alive(owner_id)

    def release(self) -> None:
        """Close this process's lock file, if it has one."""
        if self._owner_id is not None:
            self._owner_id = None
            os.close(self._lock_descriptor)
