"""Prevents the host process, which holds the API key, from importing modules that an agent wrote.

A script or notebook in the project has the project directory on `sys.path`, and this package and its
dependencies import lazily while the agent runs. Without the guard, a new `fractions.py` in the project would
execute on the host.
"""

import os
import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Final


class _ImportGuard:
    """A meta path finder that rejects new top-level modules in agent-writable `sys.path` entries."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active_launch_count = 0
        self.trusted_modules: dict[str, set[str]] = {}
        """For each agent-writable `sys.path` entry, the module names that existed before the launch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Resolve `name` without the `sys.path` entries in which the module is new.

        Return None, which defers to the next finder, unless such an entry contains the module. Raise
        `ModuleNotFoundError` if no other entry contains it.
        """
        blocked_entries = [
            entry for entry, module_names in self.trusted_modules.items() if name not in module_names
        ]
        untrusted_spec = (
            PathFinder.find_spec(name, blocked_entries) if blocked_entries and path is None else None
        )
        if untrusted_spec is None or untrusted_spec.origin is None:
            return None
        if trusted_spec := PathFinder.find_spec(
            name, [entry for entry in sys.path if entry not in blocked_entries]
        ):
            return trusted_spec
        raise ModuleNotFoundError(
            f"{untrusted_spec.origin} was created after a sandbox started, so importing it is blocked. "
            "If you trust the file, call importlib.invalidate_caches() after the sandbox has stopped.",
            name=name,
        )

    def invalidate_caches(self) -> None:
        """Lift the import restriction, unless a launch is active.

        `importlib.invalidate_caches()` calls this method. It is Python's standard way to request modules that
        were created after the program started.
        """
        with self.lock:
            if not self.active_launch_count:
                self.trusted_modules = {}


_IMPORT_GUARD: Final = _ImportGuard()


@contextmanager
def block_new_imports(project_directory: Path, read_only_paths: Sequence[Path]) -> Iterator[None]:
    """Block imports of top-level modules that are added to the project after this call.

    The restriction outlasts the block, because lazy imports can happen later. Calling
    `importlib.invalidate_caches()` when no such block is active lifts it.

    Args:
        project_directory: The resolved path of the directory that the agent can write to.
        read_only_paths: Paths in the project that the agent cannot modify, which need no restriction.
    """
    trusted_modules = {}
    for entry in sys.path:
        directory = Path(os.path.realpath(entry))
        if directory.is_relative_to(project_directory) and not any(
            map(directory.is_relative_to, read_only_paths)
        ):
            trusted_modules[entry] = {module.name for module in pkgutil.iter_modules([str(directory)])}
    with _IMPORT_GUARD.lock:
        _IMPORT_GUARD.active_launch_count += 1
        _IMPORT_GUARD.trusted_modules = trusted_modules | _IMPORT_GUARD.trusted_modules
        if trusted_modules and _IMPORT_GUARD not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _IMPORT_GUARD)
    try:
        yield
    finally:
        with _IMPORT_GUARD.lock:
            _IMPORT_GUARD.active_launch_count -= 1
