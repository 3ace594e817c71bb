"""Temporary mount points for protected paths that do not exist.

A mount needs an existing path. Each launch holds a shared `flock` on every placeholder that it uses, and the
last launch to exit removes the placeholder.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from ccxray_core.filesystem import acquire_shared_lock, upgrade_to_exclusive_lock
from ccxray_core.text import escape_for_display

from ..errors import Code, SandboxError
from ._safe_open import describe_os_error, open_parent_directory, read_regular_file
from ._scan import Protection


@contextmanager
def create_placeholders(project_directory: Path, protection: Protection) -> Iterator[None]:
    """Create and lock the mount points that `protection` needs for the duration of the block.

    Args:
        project_directory: The resolved path of the project.
        protection: The scan result, whose shadowed paths and placeholders need mount points.

    Raises:
        SandboxError: A mount point cannot be created or locked (`project_unsafe`).
    """
    with ExitStack() as stack:
        try:
            for path in protection.shadowed:
                stack.enter_context(_acquire_placeholder(project_directory, path, None))
            for path, content in protection.placeholders.items():
                stack.enter_context(_acquire_placeholder(project_directory, path, content))
        except OSError as error:
            message = f"{escape_for_display(path, 400)} cannot be protected: {describe_os_error(error)}."
            next_step = (
                "Make the project writable, and replace any symbolic link in that path with a directory."
            )
            raise SandboxError(Code.PROJECT_UNSAFE, message, next_step) from error
        yield


@contextmanager
def _acquire_placeholder(project_directory: Path, path: Path, content: bytes | None) -> Iterator[None]:
    """Create `path` if it is missing, and hold a shared lock on it during the block.

    `content` is the content of the file, or None for a directory. The last holder removes an unmodified
    placeholder, together with the parent directories that exist only to contain it.
    """
    sole_children = list(takewhile(lambda child: _is_only_entry(child.parent, child), (path, *path.parents)))
    with open_parent_directory(project_directory, path, create=True) as directory_fd:
        with suppress(FileExistsError):
            if content is None:
                os.mkdir(path.name, dir_fd=directory_fd)
            else:
                file_fd = os.open(path.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=directory_fd)
                with open(file_fd, "wb") as file:
                    file.write(content)
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
    try:
        acquire_shared_lock(descriptor, wait=False)
        yield
    finally:
        # Removal would detach another launch's mount. The exclusive lock succeeds only for the last holder.
        with suppress(OSError), open_parent_directory(project_directory, path) as directory_fd:
            upgrade_to_exclusive_lock(descriptor)
            if content is None:
                os.rmdir(path.name, dir_fd=directory_fd)
            else:
                current_content, _ = read_regular_file(project_directory, path, len(content))
                if current_content == content:
                    os.unlink(path.name, dir_fd=directory_fd)
            for parent in (
                child.parent for child in sole_children if project_directory in child.parent.parents
            ):
                with open_parent_directory(project_directory, parent) as grandparent_fd:
                    os.rmdir(parent.name, dir_fd=grandparent_fd)
        os.close(descriptor)


def _is_only_entry(directory: Path, path: Path) -> bool:
    """Return whether `directory` is missing or contains only `path`, so only a placeholder needs it."""
    try:
        return os.listdir(directory) == [path.name]
    except FileNotFoundError:
        return True
