"""Opens project files from the host without following symbolic links.

An agent can create a symbolic link or a FIFO anywhere in the project. Each path component is therefore opened
with `O_NOFOLLOW`, and only regular files are read.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

_DIRECTORY_OPEN_FLAGS: Final = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def open_parent_directory(root: Path, path: Path, *, create: bool = False) -> Iterator[int]:
    """Open the parent directory of `path` without following any symbolic link from `root` down.

    Args:
        root: The directory in which the traversal starts.
        path: A path below `root`. It need not exist.
        create: Whether to create the missing directories between `root` and `path`.

    Yields:
        A file descriptor of the parent directory, which is closed when the block exits.

    Raises:
        OSError: A component is missing, is a symbolic link, is not a directory, or is `..`.
        ValueError: `path` is not below `root`.
    """
    descriptor = os.open(root, _DIRECTORY_OPEN_FLAGS)
    try:
        for name in path.relative_to(root).parts[:-1]:
            if name == "..":
                raise OSError(errno.EINVAL, "the path contains a '..' component")
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            descriptor, parent_descriptor = (
                os.open(name, _DIRECTORY_OPEN_FLAGS, dir_fd=descriptor),
                descriptor,
            )
            os.close(parent_descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def read_regular_file(
    root: Path, path: Path, max_bytes: int, *, truncate: bool = False
) -> tuple[bytes, os.stat_result]:
    """Read the regular file at `path` without following any symbolic link from `root` down.

    Args:
        root: The directory in which the traversal starts.
        path: The file to read, below `root`.
        max_bytes: The maximum number of bytes to return.
        truncate: Whether to return the first `max_bytes` of a larger file instead of raising an error.

    Returns:
        The file's content and its `fstat` result.

    Raises:
        OSError: The path contains a symbolic link, the file is unreadable or is not a regular file, or it
            exceeds `max_bytes` and `truncate` is false.
    """
    with open_parent_directory(root, path) as directory_fd:
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
    try:
        file_stat = os.fstat(descriptor)
        if not stat.S_ISREG(file_stat.st_mode):
            raise OSError(errno.EINVAL, "the path is not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            if truncate:
                return file.read(max_bytes), file_stat
            if file_stat.st_size > max_bytes or len(content := file.read(max_bytes + 1)) > max_bytes:
                raise OSError(errno.EFBIG, f"the file is larger than {max_bytes:,} bytes")
        return content, file_stat
    finally:
        os.close(descriptor)


def describe_os_error(error: OSError) -> str:
    """Describe an error from `open_parent_directory` or `read_regular_file`.

    Args:
        error: The error that was raised.

    Returns:
        A lowercase clause without the path, for use after a colon in a message.
    """
    if error.errno in (errno.ELOOP, errno.ENOTDIR):
        return "the path contains a symbolic link, or one of its parents is not a directory"
    return (error.strerror or str(error)).lower()
