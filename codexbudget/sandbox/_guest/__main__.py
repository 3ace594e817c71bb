"""The guest: process 1 inside the sandbox, which serves the tunnel on its stdin and stdout.

Process 1 cannot be killed from inside the sandbox, even by an agent's `pkill -9 python`. It exits when the
host closes the tunnel, and the kernel then kills every other process in the sandbox.
"""

import json
import os
import signal
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import SocketStream

from .. import layout
from .._fd_stream import FileDescriptorStream
from .._tunnel import Channel, ChannelHandler, Tunnel, TunnelService, splice
from ._processes import ProcessSupervisor

_MAX_CHECK_REQUEST_BYTES = 16 * 1024 * 1024
_HOST_SERVICE_PORTS = {
    TunnelService.GATEWAY: layout.GATEWAY_PORT,
    TunnelService.USAGE: layout.USAGE_PORT,
    TunnelService.DOWNLOADS: layout.DOWNLOADS_PORT,
    TunnelService.TOOLS: layout.TOOLS_PORT,
}


def _find_isolation_violations(
    masked: list[str], read_only: list[str], case_variants: list[str]
) -> list[str]:
    """Return a message for each way in which the sandbox fails to enforce its protection.

    The check runs inside the sandbox because engines differ in what a mount hides, and because the project
    may have changed since it was scanned. The parameter names are the keys of the host's JSON request.

    Args:
        masked: Paths that must be empty and read-only.
        read_only: Paths that must be read-only.
        case_variants: Case variants of protected paths, which must be absent or read-only.
    """
    with open("/proc/self/status") as status_file:
        violations = (
            [] if "CapEff:\t0000000000000000\n" in status_file else ["the guest process has capabilities"]
        )
    for path in masked + read_only:
        if os.path.realpath(path) != path or not os.path.exists(path):
            violations.append(f"{path} has moved")
        elif not os.statvfs(path).f_flag & os.ST_RDONLY:
            violations.append(f"{path} is writable")
    violations += (
        f"the file system is case-insensitive, so {path} is unprotected. Move it into a protected directory, "
        "or keep the project on a case-sensitive file system"
        for path in case_variants
        if os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY
    )
    if violations:
        return violations
    return [
        f"{path} is readable"
        for path in masked
        if (os.listdir(path) if os.path.isdir(path) else os.path.getsize(path))
    ]


async def _handle_isolation_check(channel: Channel) -> None:
    """Read the expected protection from `channel`, and respond with `ok` or the first violation."""
    violations = _find_isolation_violations(**json.loads(await channel.read_all(_MAX_CHECK_REQUEST_BYTES)))
    await channel.send((violations[0] if violations else "ok").encode(errors="replace"))


async def _forward_to_dev_server(channel: Channel) -> None:
    """Read a two-byte port number from `channel`, then proxy `channel` to that port on localhost."""
    with suppress(OSError, anyio.EndOfStream):
        port = int.from_bytes(await channel.receive(2))
        await splice(channel, await anyio.connect_tcp("localhost", port))


async def _run_guest() -> None:
    """Serve the tunnel and the loopback listeners of the host services until the host disconnects."""
    source, sink = FileDescriptorStream(os.dup(0)), FileDescriptorStream(os.dup(1))
    os.dup2(2, 1)
    services: dict[TunnelService, ChannelHandler] = {
        TunnelService.CHECK: _handle_isolation_check,
        TunnelService.STDIO: Channel.wait_closed,
        TunnelService.DEV_SERVER: _forward_to_dev_server,
    }
    tunnel = Tunnel(services, is_host=False)
    supervisor = ProcessSupervisor(tunnel)
    services[TunnelService.RUN] = supervisor.handle_run_request

    async def forward_connection(service: TunnelService, connection: SocketStream) -> None:
        await splice(tunnel.open_channel(service), connection)

    async with anyio.create_task_group() as tasks:
        await tasks.start(supervisor.reap_children)
        for service, tcp_port in _HOST_SERVICE_PORTS.items():
            listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=tcp_port)
            tasks.start_soon(listener.serve, partial(forward_connection, service))
        await tunnel.run(source, sink)
        os._exit(0)


if __name__ == "__main__":
    # The kernel drops a signal to process 1 only if it has no handler, and Python installs one for SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(_run_guest)
