"""Forwarding of this process's standard streams, terminal size and signals to a sandboxed command.

The command gets a pseudo-terminal that is created inside the sandbox, and never a host file descriptor. It
therefore cannot inject keystrokes into the user's shell, or read from the terminal after the launch.
"""

import math
import os
import queue
import select
import signal
import termios
import threading
import tty
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Final

import anyio
from anyio.from_thread import BlockingPortal

from ._connection import CommandStreams

_FORWARDED_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_KILL_TIMEOUT_SECONDS: Final = 3
# Leave the alternate screen; show the cursor; end bracketed paste, focus, mouse and key reporting.
_TERMINAL_RESET_SEQUENCE: Final = (
    b"\x1b[?1047l\x1b[?25h\x1b[?2004l\x1b[?1004l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[<u\x1b[0m"
)


def attach_terminal(portal: BlockingPortal, run_command: Callable[[CommandStreams], Awaitable[int]]) -> int:
    """Run a sandboxed command on this process's standard streams, and forward signals to it.

    Signals are forwarded only if this function is called from the main thread.

    Args:
        portal: The portal of the event loop that runs `run_command`.
        run_command: Runs the command with the given streams, and returns its exit status.

    Returns:
        The command's exit status.
    """
    is_interactive = _is_foreground_terminal()
    signal_queue: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    control_sender, control_receiver = anyio.create_memory_object_stream[Mapping[str, object]](math.inf)
    streams = CommandStreams(
        stdin=_read_stdin() if is_interactive or not os.isatty(0) else b"",
        stdout=partial(_write_output, 1, signal_queue),
        stderr=partial(_write_output, 2, signal_queue),
        terminal_size=_get_terminal_size() if is_interactive else None,
        is_stderr_terminal=os.isatty(2),
        control_messages=control_receiver,
    )
    with control_sender, control_receiver, ExitStack() as stack:
        if is_interactive:
            stack.enter_context(_enable_raw_mode())
        if threading.current_thread() is threading.main_thread():
            for signal_number in (*_FORWARDED_SIGNALS, *([signal.SIGWINCH] if is_interactive else [])):
                # A signal that was ignored, as under nohup, stays ignored.
                if signal.getsignal(signal_number) is not signal.SIG_IGN:
                    stack.callback(
                        signal.signal,
                        signal_number,
                        signal.signal(
                            signal_number, lambda received_signal, _: signal_queue.put(received_signal)
                        ),
                    )
        status_future = portal.start_task_soon(run_command, streams)
        status_future.add_done_callback(lambda _: signal_queue.put(None))
        for message in _iter_control_messages(signal_queue):
            portal.call(control_sender.send_nowait, message)
        if is_interactive and (status_future.exception() or status_future.result() >= 128):
            with suppress(OSError):
                os.write(1, _TERMINAL_RESET_SEQUENCE)
    return status_future.result()


def _iter_control_messages(signal_queue: queue.SimpleQueue[int | None]) -> Iterator[Mapping[str, object]]:
    """Yield a control message for each signal in `signal_queue`, until `None` is received.

    After SIGTERM or SIGHUP, escalate to SIGKILL if nothing arrives for `_KILL_TIMEOUT_SECONDS`.
    """
    timeout_seconds = None
    while True:
        try:
            signal_number = signal_queue.get(timeout=timeout_seconds)
        except queue.Empty:
            signal_number = signal.SIGKILL
        if signal_number is None:
            return
        yield (
            {"size": _get_terminal_size()}
            if signal_number == signal.SIGWINCH
            else {"signal": signal.Signals(signal_number).name}
        )
        if signal_number in (signal.SIGTERM, signal.SIGHUP):
            timeout_seconds = _KILL_TIMEOUT_SECONDS


def _is_foreground_terminal() -> bool:
    """Return whether stdin and stdout are terminals and this process is in the foreground."""
    if not (os.isatty(0) and os.isatty(1)):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        # Job control does not apply to a terminal that is not this process's controlling terminal.
        return True


def _get_terminal_size() -> tuple[int, int]:
    """Return the rows and columns of the terminal on stdout, or 24 by 80 if they are unknown."""
    with suppress(termios.error):
        rows, columns = termios.tcgetwinsize(1)
        if rows and columns:
            return rows, columns
    return 24, 80


@contextmanager
def _enable_raw_mode() -> Iterator[None]:
    saved_attributes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved_attributes)


async def _read_stdin() -> AsyncIterator[bytes]:
    """Yield chunks of this process's standard input until EOF or a read error."""
    # Stdin must stay in blocking mode because the user's shell shares it, so read only when it is ready.
    with suppress(OSError):
        while True:
            if not select.select([0], [], [], 0)[0]:
                await anyio.wait_readable(0)
            if not (data := os.read(0, 65536)):
                return
            yield data


async def _write_output(descriptor: int, signal_queue: queue.SimpleQueue[int | None], data: bytes) -> None:
    """Write all of `data` to `descriptor`, and queue SIGHUP if the write fails."""

    def write_all() -> None:
        remaining = memoryview(data)
        while remaining:
            select.select([], [descriptor], [])
            remaining = remaining[os.write(descriptor, remaining) :]

    try:
        # Write in a thread, so that a slow reader does not block the gateway on the same event loop.
        await anyio.to_thread.run_sync(write_all)
    except OSError:
        # The output has no reader, so hang up on the command to stop it from spending more budget.
        signal_queue.put(signal.SIGHUP)
