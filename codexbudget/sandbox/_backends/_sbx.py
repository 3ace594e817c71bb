"""The Docker Sandboxes back end. It is tested only against a fake of the `sbx` command.

The virtual machine shares directories only at their host paths, and gives its user root access. The guest
therefore runs under bubblewrap inside it, with the same mounts as on every other back end.
"""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

import anyio
import attrs

from ccxray_core.text import escape_for_display

from ...errors import Code, SandboxError
from ...policy import SandboxSettings
from .. import layout
from .._backend import MISSING_EXTRA_MESSAGE, GuestPipes, SandboxSpec, StderrTail
from ._bubblewrap import ETC_MOUNT_ARGUMENTS, ISOLATION_ARGUMENTS, build_guest_arguments, open_guest_process
from ._image import BUILD_DIRECTORY, IMAGE_TAG_PATTERN, ImageSpec, build_image_spec

_SANDBOX_NAME_PREFIX: Final = "codexbudget-"
_SSH_FORWARDING_SETTING: Final = "ssh.agentForwardingEnabled"
_COMMAND_TIMEOUT_SECONDS: Final = 300
_BUILD_TIMEOUT_SECONDS: Final = 1800
# Runs a command as the owner of `$0`, because the virtual machine assigns its own uid to shared directories.
_RUN_AS_OWNER_SCRIPT: Final = 'exec setpriv $(stat -c "--reuid=%u --regid=%g" "$0") --clear-groups "$@"'


@attrs.frozen
class UnsafeSbxSetting:
    """A machine-wide `sbx` setting that would give every sandbox access to the host.

    Attributes:
        description: The access that the setting grants, as a sentence.
        next_step: How the user can turn the setting off, and the side effects.
        fix_commands: The arguments of each `sbx` command that `apply_fix` runs. It is empty if the fix would
            destroy the user's data.
    """

    description: str
    next_step: str
    fix_commands: tuple[tuple[str, ...], ...] = ()

    def apply_fix(self) -> None:
        """Run `fix_commands`. Call this only after the user has read both messages and has confirmed.

        Raises:
            SandboxError: An `sbx` command failed.
        """
        for arguments in self.fix_commands:
            _run_sbx(*arguments)


def find_unsafe_sbx_settings() -> list[UnsafeSbxSetting]:
    """Check whether `sbx` forwards the SSH agent or has MCP servers registered.

    Returns:
        The unsafe settings that are in effect.

    Raises:
        SandboxError: An `sbx` command failed or returned unexpected output.
    """
    unsafe_settings = []
    if _run_sbx("settings", "get", _SSH_FORWARDING_SETTING).strip().lower() != "false":
        unsafe_settings.append(
            UnsafeSbxSetting(
                "It lets every sandbox use your SSH keys.",
                f"Run `sbx settings set {_SSH_FORWARDING_SETTING} false` and `sbx daemon restart`. "
                "That applies to all of this machine's sandboxes, and stops those that are running.",
                (("settings", "set", _SSH_FORWARDING_SETTING, "false"), ("daemon", "restart")),
            )
        )
    if servers := _run_list_command("servers", "mcp", "ls"):
        server_names = escape_for_display(", ".join(str(server.get("name")) for server in servers))
        unsafe_settings.append(
            UnsafeSbxSetting(
                f"Every sandbox can reach its MCP servers ({server_names}), even with no network.",
                "Remove them with `sbx mcp rm`, or use another back end.",
            )
        )
    return unsafe_settings


def remove_sbx_resources(launch_ids: Collection[str]) -> list[str]:
    """Remove the sandboxes of `launch_ids` and, if no codexbudget sandbox remains, the templates.

    A missing or failing `sbx` command is ignored.

    Returns:
        A description of each removed resource, for display.
    """
    name_suffixes = tuple(f"-{_compute_short_hash(launch_id)}" for launch_id in launch_ids)
    removed_resources = []
    with suppress(SandboxError):
        codexbudget_sandboxes = [name for name in _list_sandboxes() if name.startswith(_SANDBOX_NAME_PREFIX)]
        removed_resources = [
            f"the Docker sandbox {name}"
            for name in codexbudget_sandboxes
            if name.endswith(name_suffixes) and _remove_sandbox(name)
        ]
        for tag in _list_templates() if len(removed_resources) == len(codexbudget_sandboxes) else ():
            _run_sbx("template", "rm", "--force", tag)
            removed_resources.append(f"the template {tag}")
    return removed_resources


class SbxBackend:
    """A `Backend` that runs the guest under bubblewrap in a Docker Sandboxes virtual machine."""

    name = "sbx"

    def __init__(self, settings: SandboxSettings, agents: tuple[str, ...]) -> None:
        self._settings, self._agents = settings, agents
        self._template_tag = ""

    def get_unavailable_reason(self) -> str | None:
        """Return why `sbx` is missing, failing or unsafely configured, or `None` if it is usable."""
        if find_spec("cryptography") is None:
            return MISSING_EXTRA_MESSAGE
        if shutil.which("sbx") is None:
            return "it is not on PATH. Install Docker Sandboxes 0.49 or later, and run `sbx login`."
        try:
            return (
                " ".join(
                    f"{setting.description} {setting.next_step}" for setting in find_unsafe_sbx_settings()
                )
                or None
            )
        except SandboxError as error:
            return f"{error.message} Is it 0.49 or later, and has `sbx login` been run?"

    def get_notes(self) -> list[str]:
        return ["The sbx back end is unverified: it was tested against a fake, never the real sbx."]

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Build the sandbox template, unless a template with its tag exists."""
        image_spec = build_image_spec(self._settings, self._agents)
        self._template_tag = image_spec.tag
        if image_spec.tag not in _list_templates():
            progress(f"Building the sandbox template from {self._settings.base_image}. This is needed once.")
            self._build_template(image_spec, progress)

    def _build_template(self, image_spec: ImageSpec, progress: Callable[[str], None]) -> None:
        """Run the steps of `image_spec` in a temporary sandbox, and save the result as a template.

        That sandbox has network access but no project. No Docker engine is needed.
        """
        name, steps = f"{_SANDBOX_NAME_PREFIX}build-{os.urandom(4).hex()}", image_spec.list_run_commands()
        with tempfile.TemporaryDirectory() as scratch_directory:
            for file_name, content in image_spec.files.items():
                Path(scratch_directory, file_name).write_bytes(content)
            try:
                self._create_sandbox(
                    name,
                    ["--template", self._settings.base_image],
                    [shared_directory := os.path.realpath(scratch_directory)],
                )
                _run_sbx("policy", "allow", "network", "--sandbox", name, "**")
                _run_sbx("exec", "-u", "root", name, "cp", "-rT", shared_directory, BUILD_DIRECTORY)
                for step_number, step in enumerate(steps, 1):
                    progress(f"Step {step_number}/{len(steps)}")
                    _run_sbx(
                        "exec", "-u", "root", name, "sh", "-c", step, timeout_seconds=_BUILD_TIMEOUT_SECONDS
                    )
                _run_sbx("stop", name)
                _run_sbx("template", "save", name, image_spec.tag, timeout_seconds=_BUILD_TIMEOUT_SECONDS)
            finally:
                _remove_sandbox(name)

    @asynccontextmanager
    async def start(self, spec: SandboxSpec, stderr_tail: StderrTail) -> AsyncIterator[GuestPipes]:
        """Remove this installation's orphaned virtual machines, and run the guest in a new one."""
        # An sbx sandbox has no metadata except its name, so the name encodes the installation and the launch.
        installation_prefix = f"{_SANDBOX_NAME_PREFIX}{_compute_short_hash(spec.scratch_directory.parent)}-"
        name = installation_prefix + _compute_short_hash(spec.name)
        run_as_owner_argv = ["sh", "-c", _RUN_AS_OWNER_SCRIPT, str(spec.scratch_directory)]
        bwrap_argv = [
            f"{layout.CODEX}/codex-resources/bwrap",
            *ISOLATION_ARGUMENTS,
            *_build_system_arguments(),
            *build_guest_arguments(spec),
        ]
        argv = ["sbx", "exec", "-i", "-u", "root", name, *run_as_owner_argv, *bwrap_argv]

        def create_sandbox() -> None:
            # A killed launch leaves its virtual machine running. The launch registry has already removed its
            # scratch directory, so a sandbox without one is an orphan.
            existing_names = _list_sandboxes()
            live_names = {
                installation_prefix + _compute_short_hash(launch_directory.name)
                for launch_directory in spec.scratch_directory.parent.iterdir()
            }
            for existing_name in existing_names:
                if existing_name.startswith(installation_prefix) and existing_name not in live_names:
                    _remove_sandbox(existing_name)
            self._create_sandbox(
                name,
                ["--deny-network", "**", "--pull", "never", "--template", self._template_tag],
                _list_shared_directories(spec),
            )

        try:
            await anyio.to_thread.run_sync(create_sandbox)
            async with open_guest_process(argv, _build_sbx_environment(), stderr_tail) as pipes:
                yield pipes
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(_remove_sandbox, name)

    def _create_sandbox(self, name: str, options: list[str], shared_directories: list[str]) -> None:
        memory = f"{self._settings.memory_mb}m"
        _run_sbx(
            "create",
            "--name",
            name,
            "--skills",
            "off",
            "--memory",
            memory,
            *options,
            "shell",
            *shared_directories,
        )


def _list_shared_directories(spec: SandboxSpec) -> list[str]:
    """Return the fewest host directories that contain every mount source, writable ones first."""
    writable_sources = {mount.source for mount in spec.mounts if mount.writable}
    sources = {spec.scratch_directory, *(mount.source for mount in spec.mounts)}
    outermost = sorted(path for path in sources if sources.isdisjoint(path.parents))
    return [str(path) for path in outermost if path in writable_sources] + [
        f"{path}:ro" for path in outermost if path not in writable_sources
    ]


def _build_system_arguments() -> Iterator[str]:
    """Yield the `bwrap` arguments that set the user and mount the template's programs read-only."""
    yield from ("--uid", str(os.getuid()), "--gid", str(os.getgid()), *ETC_MOUNT_ARGUMENTS)
    for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64", layout.VIRTUALENV, layout.CODEX, layout.AGENTS):
        yield from ("--ro-bind-try", path, path)


def _compute_short_hash(value: str | Path) -> str:
    return hashlib.sha256(os.fsencode(value)).hexdigest()[:10]


def _list_sandboxes() -> list[str]:
    return [str(row.get("name")) for row in _run_list_command("sandboxes", "ls")]


def _list_templates() -> list[str]:
    """Return the tags of the templates that codexbudget built."""
    rows = _run_list_command("images", "template", "ls")
    names = (f"{row.get('repository')}:{row.get('tag')}".rpartition("/")[2] for row in rows)
    return [name for name in names if IMAGE_TAG_PATTERN.fullmatch(name)]


def _remove_sandbox(name: str) -> bool:
    """Force-remove the sandbox `name`, and return whether that succeeded."""
    with suppress(SandboxError):
        _run_sbx("rm", "--force", name)
        return True
    return False


def _run_list_command(key: str, *arguments: str) -> list[dict[str, Any]]:
    """Run `sbx` with `arguments` and `--json`, and return the rows.

    Some versions print a bare list, and others print an object with the list under `key`.
    """
    try:
        response = json.loads(_run_sbx(*arguments, "--json"))
        return [dict(row) for row in (response if isinstance(response, list) else response[key] or ())]
    except (ValueError, LookupError, TypeError) as error:
        message = f"`sbx {' '.join(arguments)}` returned output in an unexpected format."
        raise SandboxError(Code.SANDBOX_FAILED, message) from error


def _build_sbx_environment() -> dict[str, str]:
    """Return this process's environment without `SSH_AUTH_SOCK`."""
    return {name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"}


def _run_sbx(*arguments: str, timeout_seconds: int = _COMMAND_TIMEOUT_SECONDS) -> str:
    """Run `sbx` with `arguments` and return its stdout. Raise `SandboxError` if it fails or times out."""
    try:
        completed_process = subprocess.run(
            ["sbx", *arguments],
            env=_build_sbx_environment(),
            cwd="/",
            input=b"",
            capture_output=True,
            timeout=timeout_seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(
            Code.SANDBOX_FAILED, f"`sbx {arguments[0]}` did not run: {escape_for_display(error)}."
        ) from error
    if completed_process.returncode:
        output_tail = " ".join(
            (completed_process.stderr or completed_process.stdout).decode(errors="replace").split()
        )[-400:]
        raise SandboxError(
            Code.SANDBOX_FAILED, f"`sbx {arguments[0]}` failed: {escape_for_display(output_tail, 400)}."
        )
    return completed_process.stdout.decode(errors="replace")
