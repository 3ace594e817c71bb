"""The bubblewrap back end: Linux namespaces over the host's programs and Python, with no daemon."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Final

import anyio
from anyio.abc import ByteReceiveStream

from ccxray_core.text import escape_for_display

from .. import layout
from .._backend import MISSING_EXTRA_MESSAGE, GuestPipes, SandboxSpec, StderrTail
from ._agent_binaries import find_agent_executable, find_node_program
from ._image import PLAYWRIGHT_CLI

ISOLATION_ARGUMENTS: Final = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--hostname", "sandbox"),
    *("--die-with-parent", "--new-session", "--as-pid-1", "--clearenv"),
    *("--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"),
)
_SYSTEM_DIRECTORIES: Final = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Only the entries that programs need in order to run. The rest of /etc can contain credentials.
_ETC_ALLOWLIST: Final = (
    "alternatives ld.so.cache localtime os-release ssl/certs terminfo protocols fonts chromium chromium.d"
)
ETC_MOUNT_ARGUMENTS: Final = tuple(
    argument
    for name in _ETC_ALLOWLIST.split()
    for argument in ("--ro-bind-try", f"/etc/{name}", f"/etc/{name}")
)
_NODE_PROGRAMS: Final = ("node", "npm", "npx", "playwright-cli")
_PROBE_TIMEOUT_SECONDS: Final = 20
_EXIT_TIMEOUT_SECONDS: Final = 2


class BubblewrapBackend:
    """A `Backend` that runs the guest under `bwrap`, with `agents` mounted from the host."""

    name = "bubblewrap"

    def __init__(self, agents: tuple[str, ...]) -> None:
        self._agents = agents
        self._bwrap_path = ""
        self._agent_executables: dict[str, Path] = {}

    def get_unavailable_reason(self) -> str | None:
        """Try each `bwrap` executable and store the first that works, or return why none does."""
        if sys.platform != "linux":
            return "it runs only on Linux."
        if _find_codex_package() is None:
            return MISSING_EXTRA_MESSAGE
        error_messages = []
        for bwrap_path in _list_bwrap_candidates():
            probe_argv = [
                bwrap_path,
                *ISOLATION_ARGUMENTS,
                *_build_system_arguments(),
                "--ro-bind",
                bwrap_path,
                "/probe",
                "/probe",
                "--version",
            ]
            try:
                completed_process = subprocess.run(
                    probe_argv,
                    env={},
                    capture_output=True,
                    stdin=subprocess.DEVNULL,
                    timeout=_PROBE_TIMEOUT_SECONDS,
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                error_messages.append(str(error))
                continue
            if completed_process.returncode == 0:
                self._bwrap_path = bwrap_path
                return None
            error_messages.append(completed_process.stderr.decode(errors="replace").strip())
        return (
            f"it cannot create namespaces ({escape_for_display(error_messages[0])}). "
            "Allow unprivileged user namespaces (on Ubuntu 24.04, install bubblewrap and an AppArmor "
            "profile for it), or install Docker."
        )

    def get_notes(self) -> list[str]:
        """Return a note that lists the expected programs that the host lacks, if any."""
        missing_programs = [*_find_missing_system_programs(("bash", "git", "chromium"))]
        missing_programs += (
            name for name in _find_missing_system_programs(_NODE_PROGRAMS) if not find_node_program(name)
        )
        next_step = f"Install them (playwright-cli is {PLAYWRIGHT_CLI} on npm), or use Docker."
        return [f"The agent will lack {', '.join(missing_programs)}. {next_step}"] if missing_programs else []

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Locate the agents' executables, and precompile the MCP SDK if it has no bytecode."""
        self._agent_executables = {name: find_agent_executable(name) for name in self._agents}
        # uv installs no bytecode and the guest's mounts are read-only, so compile the MCP SDK once on the
        # host. Otherwise the guest recompiles it at every start.
        mcp_spec = find_spec("mcp")
        if (
            mcp_spec
            and mcp_spec.origin
            and mcp_spec.cached
            and not os.path.exists(mcp_spec.cached)
            and os.access(mcp_spec.origin, os.W_OK)
        ):
            subprocess.run([sys.executable, "-I", "-c", "import mcp.server.mcpserver"], capture_output=True)

    def start(self, spec: SandboxSpec, stderr_tail: StderrTail) -> AbstractAsyncContextManager[GuestPipes]:
        argv = [
            self._bwrap_path,
            *ISOLATION_ARGUMENTS,
            *_build_system_arguments(),
            *_build_private_mask_arguments(spec),
            *_create_virtualenv_mounts(spec.scratch_directory),
            *_build_node_arguments(),
        ]
        argv += ["--ro-bind", str(_find_codex_package()), layout.CODEX]
        for name, executable in self._agent_executables.items():
            argv += ["--ro-bind", str(executable), f"{layout.AGENTS}/{name}"]
        return open_guest_process([*argv, *build_guest_arguments(spec)], {}, stderr_tail)


def build_guest_arguments(spec: SandboxSpec) -> Iterator[str]:
    """Yield the final `bwrap` arguments: the mounts of `spec`, then the guest's command."""
    for mount in spec.mounts:
        yield from ("--bind" if mount.writable else "--ro-bind", str(mount.source), mount.target)
    yield from ("--remount-ro", "/", "--chdir", "/", *layout.GUEST_COMMAND)


@asynccontextmanager
async def open_guest_process(
    argv: list[str], env: dict[str, str], stderr_tail: StderrTail
) -> AsyncIterator[GuestPipes]:
    """Spawn `argv` and yield its pipes. On exit, close its stdin, and kill it after a timeout."""
    # With a new session, Ctrl+C signals only this process, which forwards it, and does not kill the sandbox.
    process = await anyio.open_process(argv, env=env, cwd="/", start_new_session=True)
    assert process.stdin and process.stdout and process.stderr
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_collect_stderr, process.stderr, stderr_tail)
        try:
            yield GuestPipes(process.stdout, process.stdin)
        finally:
            with anyio.CancelScope(shield=True):
                # The guest exits at EOF on stdin, and the kernel then kills the rest of its PID namespace.
                with anyio.move_on_after(_EXIT_TIMEOUT_SECONDS), suppress(OSError):
                    await process.stdin.aclose()
                    await process.wait()
                with suppress(ProcessLookupError):
                    process.kill()
                await process.aclose()


async def _collect_stderr(stderr: ByteReceiveStream, stderr_tail: StderrTail) -> None:
    with anyio.CancelScope(shield=True), suppress(anyio.ClosedResourceError):
        async for data in stderr:
            stderr_tail.append(data)


def _find_codex_package() -> Path | None:
    """Return the directory of the `codex_cli_bin` package, or `None` if it is not installed."""
    spec = find_spec("codex_cli_bin")
    return Path(spec.origin).resolve().parent if spec and spec.origin else None


def _list_bwrap_candidates() -> list[str]:
    """Return the path of the `bwrap` bundled with Codex, then the system's if it exists.

    AppArmor may allow only the system's executable to create user namespaces.
    """
    system_paths = ["/usr/bin/bwrap"] if os.path.exists("/usr/bin/bwrap") else []
    return [f"{_find_codex_package()}/codex-resources/bwrap", *system_paths]


def _build_system_arguments() -> Iterator[str]:
    """Yield the `bwrap` arguments that mount the system directories and `_ETC_ALLOWLIST` read-only."""
    for path in _SYSTEM_DIRECTORIES:
        yield from (
            ("--symlink", os.readlink(path), path) if os.path.islink(path) else ("--ro-bind-try", path, path)
        )
    yield from ETC_MOUNT_ARGUMENTS


def _find_missing_system_programs(names: Iterable[str]) -> Iterator[str]:
    return (name for name in names if shutil.which(name, path=layout.SYSTEM_PATH) is None)


def _build_node_arguments() -> Iterator[str]:
    """Yield the `bwrap` arguments that expose Node programs installed outside `layout.SYSTEM_PATH`."""
    for name in _find_missing_system_programs(_NODE_PROGRAMS):
        if location := find_node_program(name):
            source, executable = location
            target = Path(layout.HOST_PROGRAMS, f"{name}.files", source.name)
            yield from ("--ro-bind", str(source), str(target))
            yield from (
                "--symlink",
                str(target / executable.relative_to(source)),
                f"{layout.HOST_PROGRAMS}/{name}",
            )


def _build_private_mask_arguments(spec: SandboxSpec) -> Iterator[str]:
    """Yield `--tmpfs` arguments that mask each private directory below a system directory."""
    for path in sorted(spec.private_directories):
        if path.is_dir() and any(
            Path(system_directory) in path.parents for system_directory in _SYSTEM_DIRECTORIES
        ):
            yield from ("--tmpfs", str(path))


def _create_virtualenv_mounts(scratch_directory: Path) -> Iterator[str]:
    """Create a virtualenv in `scratch_directory`, and yield the `bwrap` arguments that mount it.

    Only this interpreter, its libraries and its site directories are mounted, not their parent directories.
    """
    interpreter = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    prefix = Path(sys.base_prefix).resolve()
    for path in (interpreter, prefix / "lib", prefix / "lib64"):
        if not path.is_relative_to("/usr"):
            yield from ("--ro-bind-try", str(path), str(path))
    site_directories = [
        path for path in sys.path if path.endswith(("site-packages", "dist-packages")) and os.path.isdir(path)
    ]
    targets = [f"{layout.ROOT}/site/{index}" for index in range(len(site_directories))]
    for site_directory, target in zip(site_directories, targets, strict=True):
        yield from ("--ro-bind", site_directory, target)

    virtualenv = scratch_directory / "python"
    purelib_directory = Path(sysconfig.get_path("purelib", "posix_venv", {"base": str(virtualenv)}))
    purelib_directory.mkdir(parents=True)
    (purelib_directory / "codexbudget.pth").write_text("\n".join([layout.PACKAGES, *targets]))
    (virtualenv / "pyvenv.cfg").write_text(
        f"home = {interpreter.parent}\ninclude-system-site-packages = false\n"
    )
    (virtualenv / "bin").mkdir()
    for name in ("python", "python3"):
        (virtualenv / "bin" / name).symlink_to(interpreter)
    yield from ("--ro-bind", str(virtualenv), layout.VIRTUALENV)
