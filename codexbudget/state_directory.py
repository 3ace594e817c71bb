"""File access in the state directory, with owner-only permissions and atomic writes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ccxray_core.filesystem import lock_descriptor, write_atomically

from .errors import Code, Refused


class StateDirectory:
    """The directory that stores an installation's state.

    Every method raises `Refused` with `Code.STATE_UNAVAILABLE` in place of an `OSError`.

    Args:
        path: The path of the directory, which is created on the first write.

    Attributes:
        path: The path of the directory.
    """

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if the file does not exist."""
        # Avoid pathlib and buffering, because several files are read for each request.
        try:
            with open(f"{self.path}/{name}", "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._build_unavailable_error(error) from error

    def write(self, name: str, content: bytes) -> None:
        """Atomically replace the file `name` with `content`, synced to disk and with mode 0600."""
        with self.translate_errors():
            write_atomically(self.ensure_directory() / name, content, durable=True)

    def read_json(self, name: str) -> dict[str, Any]:
        """Read the JSON object in the file `name`.

        Returns:
            The decoded object, which is empty if the file is missing or empty.

        Raises:
            Refused: The file is unreadable or is not a JSON object.
        """
        try:
            fields = json.loads(self.read(name) or b"{}")
        except (ValueError, RecursionError) as error:
            raise self._build_corrupt_error(name, "it is not valid JSON") from error
        if not isinstance(fields, dict):
            raise self._build_corrupt_error(name, "it is not a JSON object")
        return fields

    @contextmanager
    def edit_json(self, name: str) -> Iterator[dict[str, Any]]:
        """Read, modify and write the JSON file `name` while holding the directory lock.

        Yields:
            The decoded object, which is empty for a missing file. It is written back unless the block raises.
        """
        with self.hold_lock():
            fields = self.read_json(name)
            yield fields
            self.write(name, json.dumps(fields, indent=2).encode())

    def ensure_directory(self, *names: str) -> Path:
        """Create the state directory and a nested subdirectory with mode 0700, if they are missing.

        Args:
            *names: The path components of the subdirectory. Omit them for the state directory itself.

        Returns:
            The path of the innermost directory.
        """
        with self.translate_errors():
            path = self.path
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Restrict only an empty directory: one that already has files keeps the user's permissions.
            if path.stat().st_mode & 0o077 and not any(path.iterdir()):
                path.chmod(0o700)
            for name in names:
                path /= name
                path.mkdir(mode=0o700, exist_ok=True)
            return path

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the directory, which serializes settings changes across processes.

        It creates a missing directory, and waits with no timeout. It is not reentrant, so a nested call
        deadlocks.
        """
        with self.translate_errors():
            descriptor = os.open(self.ensure_directory(), os.O_RDONLY)
        with lock_descriptor(descriptor):
            yield

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert an `OSError` raised in the block to `Refused` with `Code.STATE_UNAVAILABLE`."""
        try:
            yield
        except OSError as error:
            raise self._build_unavailable_error(error) from error

    def _build_corrupt_error(self, name: str, reason: str) -> Refused:
        next_step = "Delete that file, then run `codex-api setup` again."
        return Refused(Code.STATE_UNAVAILABLE, f"{self.path / name} is corrupt: {reason}.", next_step)

    def _build_unavailable_error(self, error: OSError) -> Refused:
        return Refused(Code.STATE_UNAVAILABLE, f"The state directory {self.path} cannot be used: {error}.")
