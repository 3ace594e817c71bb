"""JSON state that the plugin's processes share, stored under the history directory."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ccxray_core import RecordError
from ccxray_core.filesystem import lock_descriptor, write_atomically

from ._client import HerdrClient


class PluginDirectory:
    """The `herdr` subdirectory of a history directory. Every `OSError` is raised as a `RecordError`."""

    def __init__(self, history_directory: Path) -> None:
        self.path = history_directory / "herdr"

    def read_file(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it does not exist."""
        with self.translate_errors(), suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def write_file(self, name: str, content: bytes) -> None:
        """Atomically replace the file at the relative path `name`, creating its directory if needed."""
        with self.translate_errors():
            (path := self.create() / name).parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, content, durable=True)

    def create(self) -> Path:
        """Create the directory and the history directory for their owner only, and return `path`."""
        with self.translate_errors():
            for directory in (self.path.parent, self.path):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.path

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Create the directory and hold its exclusive inter-process lock. A nested call deadlocks."""
        with self.translate_errors():
            descriptor = os.open(self.create(), os.O_RDONLY)
        with lock_descriptor(descriptor):
            yield

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert an `OSError` raised in the block to a `RecordError` that names the directory."""
        try:
            yield
        except OSError as error:
            raise RecordError(
                f"The Herdr plugin's directory {self.path} cannot be used: {error}. "
                "Check its permissions and the free disk space."
            ) from error


class StateFile:
    """A file that holds one JSON object. The state is disposable, so a corrupt file reads as empty."""

    def __init__(self, history_directory: Path, name: str) -> None:
        self._directory, self._filename = PluginDirectory(history_directory), f"{name}.json"

    @classmethod
    def from_server(cls, history_directory: Path, client: HerdrClient, topic: str) -> StateFile:
        """Return the state file for `topic` that is specific to the server of `client`."""
        return cls(history_directory, f"{compute_server_key(client)}-{topic}")

    def read(self) -> dict[str, Any]:
        """Return the stored fields, or an empty dict if the file is missing or corrupt."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._directory.read_file(self._filename) or b"{}"))
        return {}

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        """Lock the directory, yield the fields for mutation, and write them on exit if they changed.

        They are written even if the block raises. All state files share the lock, so a nested call deadlocks.
        """
        with self._directory.hold_lock():
            fields = self.read()
            original_json = json.dumps(fields)
            try:
                yield fields
            finally:
                if (updated_json := json.dumps(fields)) != original_json:
                    self._directory.write_file(self._filename, updated_json.encode())

    def replace(self, fields: dict[str, Any]) -> None:
        with self.edit() as stored_fields:
            stored_fields.clear()
            stored_fields.update(fields)


def compute_server_key(client: HerdrClient) -> str:
    """Return a checksum of the socket path of `client`, for use in file names.

    Each named Herdr session has its own socket and pane ids, so it needs its own state.
    """
    return f"{zlib.crc32(client.socket_path.encode(errors='replace')):08x}"
