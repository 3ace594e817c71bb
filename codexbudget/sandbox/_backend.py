"""The protocol that a sandbox back end implements, and the selection of a back end."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Final, Protocol

import attrs
lazy from anyio.abc import ByteReceiveStream, ByteSendStream

from ..errors import Code, SandboxError
from ..policy import SandboxSettings
from ._backends._agent_binaries import normalize_agent_names
lazy from ._backends._bubblewrap import BubblewrapBackend
lazy from ._backends._docker import DockerBackend
lazy from ._backends._sbx import SbxBackend

AUTO_BACKENDS: Final = ("bubblewrap", "docker")
"""The back ends that `auto` may select, in order of preference."""
BACKEND_CHOICES: Final = ("auto", *AUTO_BACKENDS, "sbx")
"""The values that `Sandbox` accepts for `backend`."""
MISSING_EXTRA_MESSAGE: Final = (
    "its Python packages are missing. In the checkout, run: pip install '.[sandbox]'"
)

_STDERR_TAIL_BYTES: Final = 2000


@attrs.frozen
class Mount:
    """A bind mount of a host path into the sandbox.

    Attributes:
        source: The path on the host.
        target: The absolute path inside the sandbox.
        writable: Whether the sandbox may write to the mount.
    """

    source: Path
    target: str
    writable: bool = False


@attrs.frozen(kw_only=True)
class SandboxSpec:
    """The name and file system layout of one sandbox.

    Attributes:
        name: The launch id, from which a back end derives the name of its container or virtual machine.
        mounts: The bind mounts, with each parent before the mounts below it.
        private_directories: Host directories that must not be visible through the back end's own mounts.
        scratch_directory: A host directory for the back end's files. It is removed after the launch.
    """

    name: str
    mounts: tuple[Mount, ...]
    private_directories: tuple[Path, ...]
    scratch_directory: Path


class StderrTail:
    """A bounded buffer of the guest's stderr. `str()` returns the last line, for error messages."""

    def __init__(self) -> None:
        self._tail = b""

    def append(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_STDERR_TAIL_BYTES:]

    def __str__(self) -> str:
        return self._tail.decode(errors="replace").strip().rpartition("\n")[2]


@attrs.frozen
class GuestPipes:
    """The host's ends of the guest's stdout (`from_guest`) and stdin (`to_guest`)."""

    from_guest: "ByteReceiveStream"  # noqa: UP037
    to_guest: "ByteSendStream"  # noqa: UP037


class Backend(Protocol):
    """An isolation mechanism that starts the guest process and exposes its standard streams.

    Call `get_unavailable_reason`, `prepare` and `start` in that order.

    Attributes:
        name: The name that selects this back end, such as `"docker"`.
    """

    name: str

    def get_unavailable_reason(self) -> str | None:
        """Check whether the back end can start on this machine.

        Returns:
            The reason that it cannot start, with what to install, or `None` if it can.
        """

    def get_notes(self) -> list[str]:
        """Return the back end's limitations on this machine, such as missing programs."""

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Run the slow one-time setup, such as an image build.

        Args:
            progress: Called with each progress message.

        Raises:
            SandboxError: The setup failed.
        """

    def start(self, spec: SandboxSpec, stderr_tail: StderrTail) -> AbstractAsyncContextManager[GuestPipes]:
        """Run `layout.GUEST_COMMAND` as process 1, as this user, with no network and no capabilities.

        Every process in the sandbox terminates when the context exits, and also if this process dies.

        Args:
            spec: The sandbox's name and mounts.
            stderr_tail: Receives the guest's stderr.

        Returns:
            An async context manager that yields the pipes to and from the guest.
        """


def _create_backend(name: str, settings: SandboxSettings, agents: tuple[str, ...]) -> Backend:
    if name == "bubblewrap":
        return BubblewrapBackend(agents)
    if name == "docker":
        return DockerBackend(settings, agents)
    if name == "sbx":
        return SbxBackend(settings, agents)
    choices = ", ".join(BACKEND_CHOICES)
    raise SandboxError(Code.BAD_ARGUMENT, f"Unknown sandbox back end {name!r}.", f"Use one of {choices}.")


def probe_backends(
    backend_name: str, settings: SandboxSettings, agents: Iterable[str] = ()
) -> Iterator[tuple[Backend, str | None]]:
    """Check each candidate back end in order, and stop after the first one that can start.

    Args:
        backend_name: One of `BACKEND_CHOICES`.
        settings: The policy's `[sandbox]` table.
        agents: The agents that the sandbox must provide in addition to Codex.

    Yields:
        Each back end with the reason that it cannot start, or with `None` if it can.

    Raises:
        SandboxError: `backend_name` or a name in `agents` is unknown.
    """
    agents = normalize_agent_names(agents)
    auto_backends = AUTO_BACKENDS if sys.platform == "linux" else ("docker",)
    for name in auto_backends if backend_name == "auto" else (backend_name,):
        backend = _create_backend(name, settings, agents)
        yield backend, (unavailable_reason := backend.get_unavailable_reason())
        if unavailable_reason is None:
            return


def choose_backend(backend_name: str, settings: SandboxSettings, agents: Iterable[str] = ()) -> Backend:
    """Select a back end that can start. There is no fallback to running without a sandbox.

    Args:
        backend_name: One of `BACKEND_CHOICES`.
        settings: The policy's `[sandbox]` table.
        agents: The agents that the sandbox must provide in addition to Codex.

    Returns:
        The named back end or, for `"auto"`, the first one that can start.

    Raises:
        SandboxError: No candidate can start, or `backend_name` or a name in `agents` is unknown.
    """
    failure_details = ""
    for backend, unavailable_reason in probe_backends(backend_name, settings, agents):
        if unavailable_reason is None:
            return backend
        failure_details += f"\n- {backend.name}: {unavailable_reason}"
    raise SandboxError(
        Code.SANDBOX_UNAVAILABLE,
        f"No sandbox can start.{failure_details}",
        "\nFix one of these back ends and try again.",
    )
