"""The registry of running launches.

Each launch has a directory with a lock file, which shows that the launch is alive, and a named pipe, to which
a byte is written to request a stop. No process id is stored or signalled, so a reused id cannot affect
another process.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Final

import attrs

from ccxray_core.liveness import LivenessRegistry

from ..state_directory import StateDirectory

_LAUNCHES_DIRECTORY: Final = "runs"
_LOCK_FILE: Final = "launch.lock"
_STOP_PIPE: Final = "stop"
_STOP_MESSAGE: Final = b"x"
_POLL_INTERVAL_SECONDS: Final = 0.05


@attrs.frozen
class LaunchHandle:
    """The resources of one registered launch.

    Attributes:
        id: The launch id.
        scratch_directory: A private directory that is removed when the launch ends.
        stop_descriptor: A file descriptor that becomes readable when a stop is requested.
    """

    id: str
    scratch_directory: Path
    stop_descriptor: int

    def request_stop(self) -> None:
        """Make `stop_descriptor` readable, as `codex-api stop` does. The launch must still be registered."""
        os.write(self.stop_descriptor, _STOP_MESSAGE)


@attrs.frozen
class StopResult:
    """The result of `Runs.stop_all`.

    Attributes:
        stopped_ids: The sorted ids of the launches that stopped.
        running_ids: The sorted ids of the launches that were still running at the timeout.
    """

    stopped_ids: tuple[str, ...]
    running_ids: tuple[str, ...]


class Runs:
    """The launch registry, which lists and stops running launches. It is `Installation.runs`.

    Args:
        state_directory: The directory under which each launch has a scratch directory.
    """

    def __init__(self, state_directory: StateDirectory) -> None:
        self._state_directory = state_directory
        self._liveness = LivenessRegistry(state_directory.path / _LAUNCHES_DIRECTORY, _LOCK_FILE)

    @contextmanager
    def register_launch(self) -> Iterator[LaunchHandle]:
        """Register a launch while the context is open, and remove the directories of dead launches.

        Yields:
            The new launch's handle.

        Raises:
            Refused: The state directory is unusable.
        """
        launch_id = f"run_{os.urandom(6).hex()}"
        with ExitStack() as stack:
            with self._state_directory.hold_lock(), self._state_directory.translate_errors():
                for ended_id in filterfalse(self._may_be_running, self.list_registered()):
                    self._liveness.remove(ended_id)
                scratch_directory = self._state_directory.ensure_directory(_LAUNCHES_DIRECTORY, launch_id)
                # Open the pipe before taking the lock, so that every live launch can be stopped.
                os.mkfifo(scratch_directory / _STOP_PIPE, 0o600)
                stop_descriptor = os.open(scratch_directory / _STOP_PIPE, os.O_RDWR | os.O_NONBLOCK)
                stack.callback(os.close, stop_descriptor)
                stack.callback(os.close, self._liveness.register(launch_id))
            try:
                yield LaunchHandle(launch_id, scratch_directory, stop_descriptor)
            finally:
                # Remove the directory while the lock is held, so that a stopped launch has no files left.
                self._liveness.remove(launch_id)

    def list_registered(self) -> list[str]:
        """Return the sorted ids of the running launches, and of dead ones whose directories still exist."""
        with self._state_directory.translate_errors():
            return self._liveness.list_names(strict=True)

    def list_running(self) -> list[str]:
        """Return the sorted ids of the running launches."""
        return list(filter(self._may_be_running, self.list_registered()))

    def stop_all(self, *, timeout_seconds: float = 20) -> StopResult:
        """Request every running launch to stop, and wait for them.

        Args:
            timeout_seconds: The maximum time to wait.

        Returns:
            The ids of the launches that stopped, and of those that are still running.
        """
        launch_ids = set(self.list_running())
        for launch_id in launch_ids:
            _send_stop_request(self._liveness.directory / launch_id / _STOP_PIPE)
        deadline = time.monotonic() + timeout_seconds
        while (running_ids := launch_ids.intersection(self.list_running())) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        return StopResult(tuple(sorted(launch_ids - running_ids)), tuple(sorted(running_ids)))

    def _may_be_running(self, launch_id: str) -> bool:
        """Return False only if the launch has certainly ended, because callers then move or delete state."""
        try:
            if self._liveness.get_lock_path(launch_id).exists():
                return self._liveness.is_alive(launch_id)
            # Without a lock file, the only evidence is whether the stop pipe has a reader.
            os.close(os.open(self._liveness.directory / launch_id / _STOP_PIPE, os.O_WRONLY | os.O_NONBLOCK))
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENXIO)
        return True


def _send_stop_request(pipe_path: Path) -> None:
    """Write a stop request to the pipe at `pipe_path`. Errors are ignored: the launch may have just ended."""
    with suppress(OSError), open(os.open(pipe_path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        pipe.write(_STOP_MESSAGE)
