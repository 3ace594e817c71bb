"""The supervisor that starts a background hub process, and restarts it if it exits.

The launcher binds the listening socket and passes it to the hub. The agent therefore does not wait for the
hub to load, and after a crash its retries reach the same port.
"""

import os
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

from ..errors import RecordError
from ._state_directory import HubAddress, HubDirectory

_POLL_INTERVAL_SECONDS: Final = 0.2
_RESTART_BACKOFF_SECONDS: Final = 1
_STOP_TIMEOUT_SECONDS: Final = 45


class HubSupervisor:
    """Starts, restarts and stops the hub process of one hub directory.

    Attributes:
        hub_directory: The hub's state directory.
        restart_error: The message of the last failed restart, or None if none has failed.
    """

    def __init__(
        self, hub_directory: HubDirectory, command: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self.hub_directory = hub_directory
        self.restart_error: str | None = None
        self._command, self._environment = command, environment
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def has_started_hub(self) -> bool:
        """Whether this supervisor has started a hub process, as opposed to finding one running."""
        return self._process is not None

    def ensure_running(self, port: int | None) -> HubAddress:
        """Return the hub's address, after starting the hub if it is not running.

        The caller must hold `hub_directory.lock_hubs()`. If `port` is None, a new hub uses the previous port
        if it is free, and otherwise any free port.
        """
        previous_address = self.hub_directory.read_address()
        if self.hub_directory.is_alive():
            if previous_address is None:
                raise OSError(0, "the running hub's address file is damaged")
            return previous_address
        requested_port = port if port is not None else previous_address.port if previous_address else 0
        lock_fd, listener, address = self.hub_directory.acquire_hub_lock(
            requested_port, fall_back_to_any_port=port is None
        )
        with ExitStack() as stack:
            stack.callback(os.close, lock_fd)
            stack.enter_context(listener)
            log_fd = subprocess.DEVNULL
            with suppress(OSError):
                log_fd = os.open(
                    self.hub_directory.path / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600
                )
                stack.callback(os.close, log_fd)
            self._process = subprocess.Popen(
                [*self._command, str(self.hub_directory.path), str(listener.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log_fd,
                stderr=log_fd,
                cwd="/",
                env=self._environment,
                pass_fds=(lock_fd, listener.fileno()),
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, daemon=True).start()
        return address

    @contextmanager
    def supervise_hub(self, port: int) -> Iterator[None]:
        """Restart the hub on `port`, from a background thread, whenever it exits during the context."""
        stop_event = threading.Event()
        thread = threading.Thread(target=self._restart_on_exit, args=(port, stop_event), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def stop_hub(self) -> None:
        """Terminate the hub that this supervisor started, if any, and delete the hub's files.

        It waits up to `_STOP_TIMEOUT_SECONDS` for the process to exit, so that its port is free.
        """
        if self._process is not None:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT_SECONDS)
        self.hub_directory.remove_state()

    def _restart_on_exit(self, port: int, stop_event: threading.Event) -> None:
        """Restart the hub after each exit until `stop_event` is set. A failure sets `restart_error`."""
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            if self.hub_directory.is_alive():
                continue
            try:
                with self.hub_directory.lock_hubs():
                    self.ensure_running(port)
            except (OSError, RecordError) as error:
                self.restart_error = f"The hub stopped, and could not be restarted on port {port}. {error}"
            # Back off, so that a hub that crashes on start-up does not occupy a core.
            stop_event.wait(_RESTART_BACKOFF_SECONDS)
