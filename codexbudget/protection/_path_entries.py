"""Finds the project directories that are on the user's `PATH`, and the executables in them.

If an agent writes an executable named `git` to such a directory, the user's shell runs it on the host.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from ._file_signatures import FileSignature, get_file_signature

# `PATH` often has malformed entries, such as an unexpanded variable, which must not become directories.
_VALID_DIRECTORY_NAME: Final = re.compile(r"[\w.-]+")


def resolve_path_directories(project_directory: Path, path_entries: Iterable[str]) -> set[Path]:
    """Return the directories in the project that `path_entries` resolve to, even if they are missing.

    A relative entry is resolved against `project_directory`.
    """
    directories = (
        Path(os.path.realpath(project_directory / os.path.expanduser(entry))) for entry in path_entries
    )
    return {directory for directory in directories if directory.is_relative_to(project_directory)}


def should_create_placeholder(project_directory: Path, directory: Path) -> bool:
    """Return whether the missing `PATH` entry `directory` should get a read-only placeholder.

    Only a direct child of the project does. A deeper one would require creating its parents, such as a
    virtual environment that the agent needs to create itself.
    """
    return directory.parent == project_directory and bool(_VALID_DIRECTORY_NAME.fullmatch(directory.name))


def iter_path_executables(
    project_directory: Path, path_entries: Iterable[str]
) -> Iterator[tuple[Path, FileSignature]]:
    """Yield the path and signature of each executable in the project's `PATH` directories.

    Symbolic links are included, because their mode has the execute bits set.
    """
    for directory in resolve_path_directories(project_directory, path_entries):
        with suppress(OSError), os.scandir(directory) as directory_entries:
            for entry in directory_entries:
                file_stat = entry.stat(follow_symlinks=False)
                if file_stat.st_mode & 0o111 and not entry.is_dir(follow_symlinks=False):
                    yield Path(entry.path), get_file_signature(file_stat)
