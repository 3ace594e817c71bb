"""The Docker back end, for macOS and for Linux hosts with a Docker engine."""

import os
import re
import socket
import struct
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from importlib.util import find_spec
from typing import Any, Final

import anyio
from anyio.abc import ByteReceiveStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
lazy import docker
lazy from docker import DockerClient
lazy from docker.types import LogConfig, Mount

from ccxray_core.text import escape_for_display

from ...errors import Code, SandboxError
from ...policy import SandboxSettings
from .. import layout
from .._backend import MISSING_EXTRA_MESSAGE, GuestPipes, SandboxSpec, StderrTail
from ._image import build_image_spec

_FRAME_HEADER: Final = struct.Struct(">BxxxI")
_STDOUT_STREAM_TYPE: Final = 1


class DockerBackend:
    """A `Backend` that runs the guest in a container on a local Docker engine."""

    name = "docker"

    def __init__(self, settings: SandboxSettings, agents: tuple[str, ...]) -> None:
        self._settings, self._agents = settings, agents
        self._image_tag = ""

    def get_unavailable_reason(self) -> str | None:
        """Return why no local Docker engine is usable, or `None` if one is."""
        if find_spec("docker") is None:
            return MISSING_EXTRA_MESSAGE
        try:
            with open_docker_client() as client:
                is_local = client.api.base_url == "http+docker://localhost"
        except SandboxError:
            return "no engine responds. Install and start Docker Desktop, Colima, OrbStack or Docker Engine."
        return None if is_local else "the engine is on another machine, which cannot mount the project."

    def get_notes(self) -> list[str]:
        return []

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Build the sandbox image, unless an image with its tag exists."""
        image_spec = build_image_spec(self._settings, self._agents)
        self._image_tag = image_spec.tag
        with open_docker_client() as client:
            if client.api.images(image_spec.tag, quiet=True):
                return
            progress(f"Building the sandbox image from {self._settings.base_image}. This is needed once.")
            last_lines: deque[str] = deque(maxlen=3)
            for build_event in client.api.build(
                fileobj=image_spec.create_build_context(),
                custom_context=True,
                tag=image_spec.tag,
                network_mode=self._settings.build_network,
                rm=True,
                forcerm=True,
                decode=True,
            ):
                if "error" in build_event:
                    raise SandboxError(
                        Code.SANDBOX_UNAVAILABLE,
                        f"The sandbox image did not build: {escape_for_display(build_event['error'])} "
                        f"({' | '.join(last_lines)}).",
                        "Check the network, or set base_image, build_network and ca_bundle under [sandbox].",
                    )
                # Docker wraps a build step's stderr in ANSI colour codes.
                for line in re.sub(r"\x1b\[\d*m", "", build_event.get("stream", "")).splitlines():
                    if line.strip():
                        last_lines.append(escape_for_display(line.strip()))
                    if line.startswith(("Step ", "Collecting openai-codex", "Successfully built")):
                        progress(escape_for_display(" ".join(line.split()), 76))

    @asynccontextmanager
    async def start(self, spec: SandboxSpec, stderr_tail: StderrTail) -> AsyncIterator[GuestPipes]:
        container_id, attached_socket = await anyio.to_thread.run_sync(self._start_container, spec)
        try:
            async with await UNIXSocketStream.from_socket(attached_socket) as stream:
                yield GuestPipes(_StdoutDemultiplexer(stream, stderr_tail), stream)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(_remove_container, container_id)

    def _start_container(self, spec: SandboxSpec) -> tuple[str, socket.socket]:
        """Create and start the container. Return its id and a socket attached to its stdio."""
        with open_docker_client() as client:
            # A rootless engine maps uid 0 to this user, and every other uid to a subordinate uid.
            is_rootless = "name=rootless" in (client.info().get("SecurityOptions") or ())
            container = client.containers.create(
                self._image_tag,
                entrypoint=list(layout.GUEST_COMMAND),
                name=f"codexbudget-{spec.name}",
                hostname="sandbox",
                user="0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}",
                network_mode="none",
                cap_drop=["ALL"],
                security_opt=["no-new-privileges"],
                read_only=True,
                mem_limit=f"{self._settings.memory_mb}m",
                memswap_limit=f"{self._settings.memory_mb}m",
                pids_limit=self._settings.max_processes,
                tmpfs={"/tmp": "exec,mode=1777"},
                mounts=[
                    Mount(mount.target, str(mount.source), "bind", read_only=not mount.writable)
                    for mount in spec.mounts
                ],
                # The guest exits at EOF on stdin, so the container cannot outlive this process.
                stdin_open=True,
                auto_remove=True,
                # A log of stdout would contain prompts, and the client's proxy URLs can contain passwords.
                log_config=LogConfig(type="none"),
                use_config_proxy=False,
            )
            try:
                attachment: Any = container.attach_socket(
                    params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
                )
                with closing(attachment._response):
                    container.start()
                    return str(container.id), socket.socket(fileno=os.dup(attachment.fileno()))
            except BaseException:
                _remove_container(str(container.id))
                raise


class _StdoutDemultiplexer(ByteReceiveStream):
    """Reads stdout from a Docker attach socket, and appends stderr to `stderr_tail`.

    Docker multiplexes both streams on one socket, as frames that each start with `_FRAME_HEADER`.
    """

    def __init__(self, stream: ByteReceiveStream, stderr_tail: StderrTail) -> None:
        self._stream, self._stderr_tail = BufferedByteReceiveStream(stream), stderr_tail
        self._stream_type = self._remaining_frame_bytes = 0

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while True:
            while not self._remaining_frame_bytes:
                try:
                    header = await self._stream.receive_exactly(_FRAME_HEADER.size)
                except anyio.IncompleteRead:
                    raise anyio.EndOfStream from None
                self._stream_type, self._remaining_frame_bytes = _FRAME_HEADER.unpack(header)
            data = await self._stream.receive(min(max_bytes, self._remaining_frame_bytes))
            self._remaining_frame_bytes -= len(data)
            if self._stream_type == _STDOUT_STREAM_TYPE:
                return data
            self._stderr_tail.append(data)

    async def aclose(self) -> None:
        await self._stream.aclose()


@contextmanager
def open_docker_client() -> Iterator[DockerClient]:
    """Yield a Docker client, and translate Docker and OS errors in the block to `SandboxError`."""
    try:
        with closing(docker.from_env()) as client:
            yield client
    except (docker.errors.DockerException, OSError) as error:
        detail = getattr(error, "explanation", None) or error
        raise SandboxError(
            Code.SANDBOX_FAILED, f"Docker reported an error: {escape_for_display(detail, 400)}."
        ) from error


def _remove_container(container_id: str) -> None:
    # `auto_remove` has usually started or finished the removal, which Docker reports as an error.
    with suppress(SandboxError), open_docker_client() as client:
        client.api.remove_container(container_id, force=True)
