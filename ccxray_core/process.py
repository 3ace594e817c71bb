"""Runs a child process transparently: it shares the terminal, and receives each signal exactly once."""

import os
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Final
lazy import subprocess
lazy import threading

_FORWARDED_SIGNALS: Final = (
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_PROBE_TIMEOUT_SECONDS: Final = 0.2


class _SignalProbe:
    """An idle process in this process group, which detects signals that were sent to the whole group.

    Ctrl+C signals the whole group, so the child has already received it, and an agent treats a second SIGINT
    as a request to quit. `kill PID` signals only this process, so that signal must be forwarded.
    """

    def __init__(self) -> None:
        self._start_process()

    def was_terminated_by(self, signal_number: int) -> bool:
        """Return whether `signal_number` terminated the probe process, and restart it if it has exited."""
        try:
            exit_code = self._process.wait(_PROBE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._start_process()
        return exit_code == -signal_number

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _start_process(self) -> None:
        devnull = subprocess.DEVNULL
        argv = ["/bin/sh", "-c", "ulimit -c 0; exec /bin/cat"]
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, cwd="/")


def get_exit_status(returncode: int) -> int:
    """Convert a process's return code to the exit status that a shell would report.

    Args:
        returncode: The exit code, or the negated number of the signal that terminated the process.

    Returns:
        The exit code, or 128 plus the signal's number.
    """
    return returncode if returncode >= 0 else 128 - returncode


def run_child(
    argv: Sequence[str],
    environment: Mapping[str, str],
    cwd: str,
    on_start: Callable[[subprocess.Popen[bytes]], None] = lambda _child: None,
) -> int:
    """Run a command on this process's streams and terminal, and wait for it to exit.

    Signals are forwarded to the child only if this is called on the main thread.

    Args:
        argv: The program and its arguments.
        environment: The child's complete environment.
        cwd: The child's working directory.
        on_start: Called with the child process as soon as it has started.

    Returns:
        The exit status, or 128 plus the number of the signal that terminated the child.

    Raises:
        OSError: The program cannot be started.
    """
    child: subprocess.Popen[bytes] | None = None
    pending_signals: deque[int] = deque()
    forwarding_lock = threading.Lock()

    def forward_signal(signal_number: int, _frame: object) -> None:
        pending_signals.append(signal_number)
        # A signal handler can be re-entered, and `signal_probe` detects only one signal at a time.
        while pending_signals and child is not None and forwarding_lock.acquire(blocking=False):
            try:
                if not signal_probe.was_terminated_by(signal_number := pending_signals.popleft()):
                    signal_child(child, signal_number)
            finally:
                forwarding_lock.release()

    with ExitStack() as stack:
        signal_probe = stack.enter_context(closing(_SignalProbe()))
        for signal_number in (
            _FORWARDED_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        ):
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, forward_signal))
        # File descriptors are inherited, so that arguments such as `<(command)` work.
        child = subprocess.Popen(argv, env=environment, cwd=cwd, close_fds=False)
        on_start(child)
        with forwarding_lock:
            while pending_signals:
                os.kill(child.pid, pending_signals.popleft())
        while os.WIFSTOPPED(wait_status := os.waitpid(child.pid, os.WUNTRACED)[1]):
            # The child stopped only itself, but the shell waits on this process, so stop it too.
            if _is_foreground_process_group():
                os.kill(os.getpid(), signal.SIGTSTP)
                os.kill(child.pid, signal.SIGCONT)
        child.returncode = os.waitstatus_to_exitcode(wait_status)
    return get_exit_status(child.returncode)


def signal_child(child: subprocess.Popen[bytes], signal_number: int) -> None:
    """Send a signal to a child of `run_child`, unless it has already exited.

    Args:
        child: The process that `run_child` passed to `on_start`.
        signal_number: The signal to send.
    """
    # `Popen.send_signal` polls the child, which would reap the exit status that `run_child` waits for.
    if child.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(child.pid, signal_number)


def _is_foreground_process_group() -> bool:
    """Return whether this process group is its terminal's foreground job. With no terminal it is not."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
