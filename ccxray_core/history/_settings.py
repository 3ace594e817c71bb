"""The history's settings, and the matching of paths against excluded directories."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path

from ..errors import InvalidArgumentError
from ..frozen_value import FrozenValue
from ..prices import Rates


class Settings(FrozenValue):
    """The contents of `ccxray.toml`.

    Attributes:
        bodies: Whether text is stored. If False, only counters, names and sizes are stored.
        exclude: The directories, with their aliases, at or below which projects store no text.
        retention_days: The age in days at which turns are deleted, or None to retain them indefinitely.
        prices: The user's rates by `(model, tier)`. They override the price catalog.
    """

    bodies: bool = True
    exclude: tuple[str, ...] = ()
    retention_days: int | None = None
    prices: Mapping[tuple[str, str], Rates] = frozendict()

    def allows_text(self, cwd: str | None) -> bool:
        """Return whether text may be stored for a turn in a directory.

        Args:
            cwd: The turn's working directory or project. None, for an unknown one, is never excluded.
        """
        return self.bodies and not (
            cwd and any(_is_within_directory(cwd, directory) for directory in self.exclude)
        )


def _is_within_directory(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or a descendant of it, comparing the paths as text."""
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def get_path_aliases(directory: str | Path) -> tuple[str, ...]:
    """List the forms in which an agent may have recorded the path of a directory.

    Args:
        directory: An absolute or relative path, which may start with `~`.

    Returns:
        The absolute path, the path with symlinks resolved, and the resolved path in the letter case that it
            has on disk, without duplicates.

    Raises:
        InvalidArgumentError: `directory` is empty.
    """
    if not str(directory).strip():
        raise InvalidArgumentError(
            "The directory path is empty. Pass a path, or . for the current directory."
        )
    absolute_path = os.path.abspath(os.path.expanduser(directory))
    resolved_path = Path(os.path.realpath(absolute_path))
    case_corrected_path = (
        reduce(_join_with_disk_case, resolved_path.parts[1:], Path(resolved_path.anchor))
        if os.path.exists(resolved_path)
        else resolved_path
    )
    return tuple(dict.fromkeys((absolute_path, str(resolved_path), str(case_corrected_path))))


def _join_with_disk_case(parent: Path, name: str) -> Path:
    """Return `parent / name`, with `name` in the letter case of the matching directory entry."""
    with suppress(OSError):
        if name not in (names := os.listdir(parent)):
            return parent / next((entry for entry in names if entry.casefold() == name.casefold()), name)
    return parent / name
