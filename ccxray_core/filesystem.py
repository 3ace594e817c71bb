"""State directory locations, atomic file replacement and inter-process file locks.

The locks use `flock`. The kernel releases one when its descriptor closes, so it never outlives its process.
"""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from .errors import RecordError

__all__ = ["acquire_lock_file", "is_locked", "lock_descriptor", "replace_user_file", "write_atomically"]

# A temporary name starts with this much of its target's name, which keeps it within 255 bytes.
_MAX_NAME_PREFIX_LENGTH: Final = 50


def get_state_directory(application_name: str) -> Path:
    """Return the per-user state directory of `application_name`, without creating it.

    The result equals that of platformdirs, whose import would take a fifth of a short command's run time.
    """
    xdg_state_home = os.environ.get("XDG_STATE_HOME", "").strip()
    default_parent = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    parent = xdg_state_home if os.path.isabs(xdg_state_home) else os.path.expanduser(default_parent)
    return Path(parent, application_name)


@contextmanager
def replace_atomically(
    path: Path, *, directory_fd: int | None = None, temporary_name: str | None = None
) -> Iterator[tuple[int, Path]]:
    """Create an owner-only temporary file, and rename it to `path` if the block raises nothing.

    A symlink at `path` is replaced, not followed. The temporary file is removed on failure.

    Args:
        path: The file to replace. Its directory must exist.
        directory_fd: An open directory that `path` is relative to.
        temporary_name: A fixed name for the temporary file, so that the caller can find one that a killed
            process left. The caller must remove such a file first. The default is `.NAME.RANDOM`.

    Yields:
        The temporary file's descriptor, which is closed before the rename, and its path.
    """
    temporary_path = path.with_name(
        temporary_name or f".{path.name[:_MAX_NAME_PREFIX_LENGTH]}.{os.urandom(4).hex()}"
    )
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory_fd)
    try:
        try:
            yield descriptor, temporary_path
        finally:
            os.close(descriptor)
        os.replace(temporary_path, path, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary_path, dir_fd=directory_fd)
        raise


def write_atomically(
    path: Path,
    content: bytes,
    *,
    durable: bool = False,
    mode: int | None = None,
    directory_fd: int | None = None,
    temporary_name: str | None = None,
) -> None:
    """Replace the file at `path` with `content`, so that a reader never sees a partial file.

    Args:
        path: The file to replace. Its directory must exist. A symlink is replaced, not followed.
        content: The new content.
        durable: Whether to sync the content to disk before the rename.
        mode: The new file's permissions. By default only its owner has access.
        directory_fd: An open directory that `path` is relative to.
        temporary_name: A fixed name for the temporary file, so that the caller can find one that a killed
            process left. The caller must remove such a file first. The default is `.NAME.RANDOM`.

    Raises:
        OSError: The file cannot be written. The previous file is then unchanged.
    """
    with replace_atomically(path, directory_fd=directory_fd, temporary_name=temporary_name) as (
        descriptor,
        _,
    ):
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
        if mode is not None:
            os.fchmod(descriptor, mode)
        if durable:
            os.fsync(descriptor)


def replace_user_file(path: Path, content: bytes) -> None:
    """Atomically replace another program's configuration file, preserving its permissions.

    Args:
        path: The file to replace. A symlink is followed, because such files often link into a dotfiles
            repository. A missing file or parent directory is created with access for its owner only.
        content: The new content.

    Raises:
        RecordError: `path` cannot be written.
    """
    target = path.resolve()
    try:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = target.stat().st_mode & 0o777 if target.exists() else None
        write_atomically(target, content, durable=True, mode=mode)
    except OSError as error:
        raise RecordError(f"{path} cannot be written: {error.strerror}. Check its permissions.") from error


@contextmanager
def lock_descriptor(descriptor: int) -> Iterator[None]:
    """Wait for an exclusive lock on `descriptor`, a file or directory, and close it on exit.

    The lock is not reentrant: locking the same file through another descriptor in the block deadlocks.

    Args:
        descriptor: An open file descriptor, which this takes ownership of.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def acquire_lock_file(path: Path) -> int:
    """Wait for an exclusive lock on the file at `path`, creating the file if it is missing.

    Args:
        path: The lock file. Its directory must exist.

    Returns:
        A file descriptor. Closing it releases the lock.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def acquire_shared_lock(descriptor: int, *, wait: bool = True) -> None:
    """Take a shared lock on `descriptor`.

    Raises:
        BlockingIOError: `wait` is false and the file is locked exclusively.
    """
    fcntl.flock(descriptor, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))


def upgrade_to_exclusive_lock(descriptor: int) -> None:
    """Lock `descriptor` exclusively without waiting, in place of its shared lock if it has one.

    Raises:
        BlockingIOError: Another descriptor holds a lock on the file. The shared lock may then have been
            released, because `flock` does not convert a lock atomically.
    """
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(path: Path) -> bool:
    """Return whether the file at `path` is exclusively locked. A missing file is not locked.

    Args:
        path: The lock file.

    Raises:
        OSError: The file cannot be opened or tested, so its lock state is unknown.
    """
    try:
        with open(path, "rb") as file:
            acquire_shared_lock(file.fileno(), wait=False)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
