"""The guest side of running a command.

The host opens two STDIO channels and then a RUN channel, on which it sends JSON lines: first the command,
then signals and terminal sizes. The guest responds with the exit status after it has sent all the output.
"""

import fcntl
import json
import os
import signal
import subprocess
import termios
from contextlib import AsyncExitStack, suppress
from typing import Any, Final

import anyio
from anyio.abc import TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

from ccxray_core.process import get_exit_status

from .._exit_status import get_spawn_error_status
from .._fd_stream import FileDescriptorStream
from .._tunnel import DISCONNECT_ERRORS, Channel, Tunnel

_MAX_MESSAGE_BYTES: Final = 16 * 1024 * 1024


class ProcessSupervisor:
    """Spawns the commands that the host requests over `tunnel`, and reaps child processes."""

    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._children_by_pid: dict[int, tuple[subprocess.Popen[bytes], anyio.Event]] = {}

    async def reap_children(self, *, task_status: TaskStatus[None]) -> None:
        """Reap spawned commands, and orphans reparented to process 1, on every SIGCHLD."""
        with anyio.open_signal_receiver(signal.SIGCHLD) as signals:
            task_status.started()
            async for _ in signals:
                with suppress(ChildProcessError):
                    while self._reap_child():
                        pass

    def _reap_child(self) -> bool:
        """Reap one child that has exited, and return whether there was one."""
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if pid in self._children_by_pid:
            process, exit_event = self._children_by_pid.pop(pid)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
            exit_event.set()
        return pid != 0

    async def handle_run_request(self, control_channel: Channel) -> None:
        """Read a command from `control_channel`, run it, and respond with its exit status."""
        control_stream = BufferedByteReceiveStream(control_channel)
        with suppress(anyio.IncompleteRead):
            command = await _receive_message(control_stream)
            stdio_channel, stderr_channel = (
                self._tunnel.channels.get(channel_id) for channel_id in command["channels"]
            )
            if stdio_channel and stderr_channel:
                exit_status = await self._run_command(command, control_stream, stdio_channel, stderr_channel)
                await stdio_channel.send_eof()
                await stderr_channel.send_eof()
                await control_channel.send(b"%d" % exit_status)

    async def _run_command(
        self,
        command: dict[str, Any],
        control_stream: BufferedByteReceiveStream,
        stdio_channel: Channel,
        stderr_channel: Channel,
    ) -> int:
        """Spawn `command`, relay its stdio until it exits, and return a shell-style exit status."""
        parent_streams, child_fds = _create_stdio(command)
        stdin, stdout, stderr = parent_streams
        async with AsyncExitStack() as stack:
            for stream in parent_streams:
                await stack.enter_async_context(stream)
            try:
                process = _spawn_process(command, child_fds)
            except (OSError, TypeError, ValueError) as error:
                reason = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) else error
                await stderr_channel.send(f"sandbox: {reason}\n".encode(errors="replace"))
                return get_spawn_error_status(error)
            exit_event = anyio.Event()
            self._children_by_pid[process.pid] = process, exit_event
            async with anyio.create_task_group() as input_tasks:
                input_tasks.start_soon(_copy_input, stdio_channel, stdin)
                input_tasks.start_soon(_apply_control_messages, control_stream, process, stdout)
                async with anyio.create_task_group() as output_tasks:
                    output_tasks.start_soon(_copy_output, stdout, stdio_channel)
                    output_tasks.start_soon(_copy_output, stderr, stderr_channel)
                    await exit_event.wait()
                    stdout.start_draining()
                    stderr.start_draining()
                input_tasks.cancel_scope.cancel()
        return get_exit_status(process.returncode)


def _create_stdio(command: dict[str, Any]) -> tuple[list[FileDescriptorStream], list[int]]:
    """Create pipes for `command`, and a pseudo-terminal if it specifies a terminal size.

    Returns:
        The parent's streams and the child's file descriptors, each in the order stdin, stdout, stderr.
    """
    parent_stderr, child_stderr = os.pipe()
    if command["size"] is None:
        (child_stdin, parent_stdin), (parent_stdout, child_stdout) = os.pipe(), os.pipe()
    else:
        parent_stdout, child_stdout = os.openpty()
        termios.tcsetwinsize(parent_stdout, command["size"])
        parent_stdin, child_stdin = os.dup(parent_stdout), os.dup(child_stdout)
        if command["errors_on_terminal"]:
            os.dup2(child_stdout, child_stderr, inheritable=False)
    parent_streams = [FileDescriptorStream(fd) for fd in (parent_stdin, parent_stdout, parent_stderr)]
    return parent_streams, [child_stdin, child_stdout, child_stderr]


def _spawn_process(command: dict[str, Any], child_fds: list[int]) -> subprocess.Popen[bytes]:
    """Start `command` in a new session with `child_fds` as its stdio, then close `child_fds`."""
    stdin_fd, stdout_fd, stderr_fd = child_fds
    try:
        return subprocess.Popen(
            command["argv"],
            env=command["env"],
            cwd=command["cwd"],
            stdin=stdin_fd,
            stdout=stdout_fd,
            stderr=stderr_fd,
            start_new_session=True,
            preexec_fn=None if command["size"] is None else lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
    finally:
        for fd in child_fds:
            os.close(fd)


async def _receive_message(control_stream: BufferedByteReceiveStream) -> Any:
    return json.loads(await control_stream.receive_until(b"\n", _MAX_MESSAGE_BYTES))


async def _apply_control_messages(
    control_stream: BufferedByteReceiveStream,
    process: subprocess.Popen[bytes],
    terminal: FileDescriptorStream,
) -> None:
    """Apply the host's resize and signal messages, and kill the process group when the stream ends."""
    with suppress(ProcessLookupError):
        with suppress(anyio.IncompleteRead):
            while True:
                message = await _receive_message(control_stream)
                if "size" in message:
                    termios.tcsetwinsize(terminal.descriptor, message["size"])
                else:
                    # Signals are sent by name, because the host's signal numbers can differ from Linux's.
                    os.killpg(process.pid, signal.Signals[message["signal"]])
        # The host closed the control channel, which cancels the command.
        os.killpg(process.pid, signal.SIGKILL)


async def _copy_input(source: Channel, sink: FileDescriptorStream) -> None:
    """Copy `source` to `sink` until EOF or a disconnect, then close `sink`."""
    with suppress(*DISCONNECT_ERRORS):
        async for data in source:
            await sink.send(data)
    await sink.aclose()


async def _copy_output(source: FileDescriptorStream, sink: Channel) -> None:
    with suppress(*DISCONNECT_ERRORS):
        async for data in source:
            await sink.send(data)
