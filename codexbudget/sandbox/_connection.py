"""The host side of a running sandbox.

The guest is untrusted: everything that it sends is treated as data and has a size limit.
"""

import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Final

import anyio
import attrs
from anyio.abc import ByteStream

from ccxray_core.text import escape_for_display

from ..errors import Code, SandboxError
from ..protection import Protection
from ._backend import Backend, GuestPipes, SandboxSpec, StderrTail
from ._exit_status import SIGKILL_EXIT_STATUS
from ._tunnel import DISCONNECT_ERRORS, Channel, ChannelHandler, Tunnel, TunnelError, TunnelService, splice

_START_TIMEOUT_SECONDS: Final = 60
_STOP_TIMEOUT_SECONDS: Final = 2
_MAX_CHECK_RESPONSE_BYTES: Final = 8192
# The guest sends an exit status as decimal digits.
_MAX_EXIT_STATUS_BYTES: Final = 3

OutputSink = Callable[[bytes], Awaitable[None]]


@attrs.frozen(kw_only=True)
class CommandStreams:
    """The input source and output sinks of one command.

    Attributes:
        stdout: Awaited with each chunk of standard output.
        stderr: Awaited with each chunk of standard error.
        stdin: The standard input, as bytes or as an async iterable of chunks.
        terminal_size: The rows and columns of a pseudo-terminal for the command, or `None` to use pipes.
        is_stderr_terminal: Whether standard error also goes to the pseudo-terminal, if there is one.
        control_messages: Messages to send while the command runs, such as `{"signal": "SIGINT"}` and
            `{"size": [rows, columns]}`, or `None` if there are none.
    """

    stdout: OutputSink
    stderr: OutputSink
    stdin: AsyncIterable[bytes] | bytes = b""
    terminal_size: tuple[int, int] | None = None
    is_stderr_terminal: bool = False
    control_messages: AsyncIterable[Mapping[str, object]] | None = None


class SandboxConnection:
    """Runs commands in a started sandbox over its tunnel. `open_sandbox` creates it.

    Args:
        tunnel: The host's end of the tunnel.
        stderr_tail: The guest's stderr, which is quoted if the sandbox exits unexpectedly.
    """

    def __init__(self, tunnel: Tunnel, stderr_tail: StderrTail) -> None:
        self._tunnel, self._stderr_tail = tunnel, stderr_tail
        self._control_channels: set[Channel] = set()
        self._is_stopped = False

    async def run_command(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: str, streams: CommandStreams
    ) -> int:
        """Run a command in the sandbox and wait for it to exit. Cancellation kills the command.

        Args:
            argv: The program and its arguments.
            env: The command's complete environment.
            cwd: The working directory inside the sandbox.
            streams: The command's input source and output sinks.

        Returns:
            The exit status as a shell reports it: 128 plus the signal number if a signal killed the command.
                It is 137 if the sandbox was stopped before the command reported a status.

        Raises:
            SandboxError: The sandbox is already stopped, or it exited unexpectedly while the command ran.
        """
        if self._is_stopped:
            raise SandboxError(Code.SANDBOX_FAILED, "The sandbox has been stopped.", "Start a new one.")
        stdio_channel = self._tunnel.open_channel(TunnelService.STDIO)
        stderr_channel = self._tunnel.open_channel(TunnelService.STDIO)
        command = {
            "argv": list(argv),
            "env": dict(env),
            "cwd": cwd,
            "channels": [stdio_channel.id, stderr_channel.id],
            "size": streams.terminal_size,
            "errors_on_terminal": streams.is_stderr_terminal,
        }
        exit_status = b""
        async with (
            stdio_channel,
            stderr_channel,
            self._tunnel.open_channel(TunnelService.RUN) as control_channel,
        ):
            await _send_message(control_channel, command)
            self._control_channels.add(control_channel)
            try:
                async with anyio.create_task_group() as input_tasks:
                    input_tasks.start_soon(_copy_input, streams.stdin, stdio_channel)
                    if streams.control_messages is not None:
                        input_tasks.start_soon(
                            _forward_control_messages, streams.control_messages, control_channel
                        )
                    async with anyio.create_task_group() as output_tasks:
                        output_tasks.start_soon(_copy_output, stdio_channel, streams.stdout)
                        output_tasks.start_soon(_copy_output, stderr_channel, streams.stderr)
                    with suppress(TunnelError):
                        exit_status = await control_channel.read_all(_MAX_EXIT_STATUS_BYTES)
                    input_tasks.cancel_scope.cancel()
            finally:
                self._control_channels.discard(control_channel)
        if exit_status.isdigit():
            return int(exit_status)
        if self._is_stopped:
            return SIGKILL_EXIT_STATUS
        raise _build_sandbox_error("ended while a command was running", self._stderr_tail)

    async def forward_connection(self, port: int, connection: ByteStream) -> None:
        """Proxy a host connection to a TCP port on the sandbox's loopback interface.

        Args:
            port: The port inside the sandbox.
            connection: The accepted host connection. It is closed on return.
        """
        channel = self._tunnel.open_channel(TunnelService.DEV_SERVER)
        with suppress(*DISCONNECT_ERRORS):
            await channel.send(port.to_bytes(2))
        await splice(channel, connection)

    async def check_isolation(self, protection: Protection) -> str:
        """Have the guest verify that the mounts enforce `protection`.

        Returns:
            `"ok"`, a description of the first violation, or `""` if the tunnel fails or the check times out.
        """
        expected_protection = {
            "masked": [str(path) for path in protection.masked_files + protection.masked_folders],
            "read_only": [str(path) for path in protection.read_only],
            "case_variants": [
                str(case_variant)
                for case_variant, path in protection.case_variants.items()
                if path in protection.critical_paths
            ],
        }
        async with self._tunnel.open_channel(TunnelService.CHECK) as channel:
            with anyio.move_on_after(_START_TIMEOUT_SECONDS), suppress(TunnelError):
                await _send_message(channel, expected_protection)
                await channel.send_eof()
                return (await channel.read_all(_MAX_CHECK_RESPONSE_BYTES)).decode(errors="replace")
        return ""

    async def terminate_commands(self) -> None:
        """Refuse new commands, send SIGTERM to the running ones, and wait up to `_STOP_TIMEOUT_SECONDS`."""
        self._is_stopped = True
        with anyio.move_on_after(_STOP_TIMEOUT_SECONDS):
            for control_channel in list(self._control_channels):
                await _send_message(control_channel, {"signal": "SIGTERM"})
            while self._control_channels:
                await anyio.sleep(0.01)


@asynccontextmanager
async def open_sandbox(
    backend: Backend,
    spec: SandboxSpec,
    protection: Protection,
    services: Mapping[TunnelService, ChannelHandler],
) -> AsyncIterator[SandboxConnection]:
    """Start a sandbox, and yield a connection only after the guest has verified its isolation.

    Args:
        backend: A prepared back end.
        spec: The sandbox's name and mounts.
        protection: The paths that the guest must confirm are masked or read-only.
        services: The handler for each host service that the guest may open.

    Yields:
        The connection to the sandbox. The sandbox stops when the context exits.

    Raises:
        SandboxError: The sandbox did not start, or it failed the isolation check.
    """
    stderr_tail, tunnel = StderrTail(), Tunnel(services, is_host=True)
    connection = SandboxConnection(tunnel, stderr_tail)

    async def run_tunnel(pipes: GuestPipes) -> None:
        try:
            await tunnel.run(pipes.from_guest, pipes.to_guest)
        except TunnelError as error:
            stderr_tail.append(f"\nthe host closed the tunnel because {error}".encode())

    async with backend.start(spec, stderr_tail) as pipes, anyio.create_task_group() as tasks:
        tasks.start_soon(run_tunnel, pipes)
        check_result = await connection.check_isolation(protection)
        if check_result == "ok":
            yield connection
            await connection.terminate_commands()
        tasks.cancel_scope.cancel()
    if check_result != "ok":
        raise (
            _build_sandbox_error("is not safe to use", check_result)
            if check_result
            else _build_sandbox_error("did not start", stderr_tail)
        )


def _build_sandbox_error(description: str, reason: object) -> SandboxError:
    detail = f": {escape_for_display(reason, 400)}" if str(reason) else ""
    return SandboxError(Code.SANDBOX_FAILED, f"The sandbox {description}{detail}.")


async def _send_message(channel: Channel, message: Mapping[str, object]) -> None:
    """Send `message` as one JSON line, ignoring a closed `channel`."""
    with suppress(*DISCONNECT_ERRORS):
        await channel.send(json.dumps(message).encode() + b"\n")


async def _forward_control_messages(messages: AsyncIterable[Mapping[str, object]], channel: Channel) -> None:
    async for message in messages:
        await _send_message(channel, message)


async def _copy_input(source: AsyncIterable[bytes] | bytes, sink: Channel) -> None:
    """Send all of `source` and then EOF to `sink`, ignoring a disconnect."""
    with suppress(*DISCONNECT_ERRORS):
        if isinstance(source, bytes):
            await sink.send(source)
        else:
            async for data in source:
                await sink.send(data)
        await sink.send_eof()


async def _copy_output(source: Channel, sink: OutputSink) -> None:
    async for data in source:
        await sink(data)
