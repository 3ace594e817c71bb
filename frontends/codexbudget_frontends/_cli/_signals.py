"""Shutdown signals for the `serve` commands.

The handlers raise nothing. Python discards an exception that a handler raises while a finalizer or a weak
reference callback is running, as happens during an import, and the signal would be lost with it. Instead, the
interpreter writes a byte to a socket for each signal, where it stays until the main thread waits for it.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

from ._app import FAILURE_STATUS

_SHUTDOWN_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# One stop often arrives twice, as from `timeout` or a closing terminal, which also signal the process group.
_DUPLICATE_SIGNAL_SECONDS: Final = 1
# The interpreter writes the signal's number to the socket, and no signal has the number 0.
_SERVICE_STOPPED_BYTE: Final = b"\0"


class ShutdownSignals:
    """Records the first SIGTERM, SIGINT or SIGHUP. `catch_shutdown_signals` creates one."""

    def __init__(self, reader: socket.socket, writer: socket.socket) -> None:
        self._reader, self._writer = reader, writer

    def wait(self, wait_for_service: Callable[[], object] | None = None) -> bool:
        """Block until a signal has arrived or `wait_for_service` returns. Return whether it was a signal."""
        if wait_for_service is not None:
            threading.Thread(target=self._watch_service, args=[wait_for_service], daemon=True).start()
        return self._reader.recv(1) != _SERVICE_STOPPED_BYTE

    def _watch_service(self, wait_for_service: Callable[[], object]) -> None:
        wait_for_service()
        # After a signal, the socket may already be closed.
        with suppress(OSError):
            self._writer.send(_SERVICE_STOPPED_BYTE)


@contextmanager
def catch_shutdown_signals() -> Iterator[ShutdownSignals]:
    """Handle the shutdown signals inside the block. Enter it before starting or announcing a service.

    The first signal ends `ShutdownSignals.wait`, even if it arrives before that call. Another one, more than
    a second later, exits the process immediately with status 1. A signal that is ignored, as under `nohup`,
    stays ignored.
    """
    first_signal_at: float | None = None

    def handle_signal(_signal_number: int, _frame: object) -> None:
        nonlocal first_signal_at
        if first_signal_at is None:
            first_signal_at = time.monotonic()
        elif time.monotonic() - first_signal_at > _DUPLICATE_SIGNAL_SECONDS:
            os._exit(FAILURE_STATUS)

    reader, writer = socket.socketpair()
    with reader, writer, ExitStack() as stack:
        writer.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for signal_number in _SHUTDOWN_SIGNALS:
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        yield ShutdownSignals(reader, writer)
