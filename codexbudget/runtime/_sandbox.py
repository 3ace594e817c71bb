"""`Sandbox`: runs commands on one project, with network access only through the host's services."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Final, Self

import anyio
import httpx

from ccxray_core.agents import AGENTS
from ccxray_core.service import unwrap_exception_group

from ..agent_config import SandboxAgentContext, build_gateway_variables, find_configurator
from ..budget import RunLimits
from ..errors import BudgetError, Code, SandboxError
from ..installation import LaunchHandle
from ..protection import Hazard, Protection
from ..sandbox import Channel, CommandStreams, TunnelService, attach_terminal, layout, splice
from ..skills import Skill
from ._budget import Budget
from ._gateway import Gateway
from ._guest_output import OutputBuffer, create_print_sink
from ._launch_options import LaunchOptions
from ._sandbox_environment import SandboxEnvironment
from ._sandbox_shell import SandboxShell
lazy from ..tools import Resolver

_log: Final = logging.getLogger("codexbudget")

Command = Sequence[str | os.PathLike[str]]
"""A program and its arguments."""


class Sandbox(Gateway):
    """A gateway with a sandbox that runs commands on one project.

    Enter it with `with` or `async with`; entering raises `SandboxError` if the sandbox cannot start. Commands
    have no network access except to the gateway, the download proxy and the reviewed tools. They start with
    each provider's base URL and key set for the gateway, and inherit none of the host's environment.

    The values in the project's secret files are redacted from every request to a provider.

    Args:
        project: The project directory, which is mounted writable. It needs no prior approval.
        budget: The budget to enforce.
        backend: `"bubblewrap"`, `"docker"`, `"sbx"` or `"auto"`. By default, it is the back end that setup
            selected.
        agents: The agents to provide in addition to `codex`: `"claude"`, `"grok"` or both. Each is configured
            for the policy.
        progress: Called with each progress message of an image build.
        record: Whether the budget's history also stores the text of requests and responses.
        limits: Additional limits for this sandbox's run.
        download_client: The HTTP client for the package hosts. By default, the sandbox creates one.
        resolver: The DNS resolver for the `fetch` tool. The default allows only public addresses.

    Attributes:
        project: The project's real path, which is also its path inside the sandbox.

    Raises:
        SandboxError: `project` is not safe to use as a project.
        ValueError: `record` is true but the budget has no history.
    """

    project: Path

    def __init__(
        self,
        project: Path | str,
        *,
        budget: Budget,
        backend: str | None = None,
        agents: Iterable[str] = (),
        progress: Callable[[str], None] = _log.warning,
        record: bool = False,
        limits: RunLimits | None = None,
        download_client: httpx.AsyncClient | None = None,
        resolver: Resolver | None = None,
    ) -> None:
        self.project = budget.installation.projects.validate_path(project)
        self._agents = tuple(agents)
        launch_options = LaunchOptions(
            project_directory=self.project,
            agent_name=self._agents[0] if len(self._agents) == 1 else None,
            redact_secrets=lambda value: self._environment.secrets.redact(value),
            open_services=self._open_sandbox,
            resolve_cwd=self._resolve_turn_cwd,
        )
        super().__init__(budget, record=record, limits=limits, launch_options=launch_options)
        self._create_environment = partial(
            SandboxEnvironment,
            self.project,
            budget,
            backend=backend or budget.installation.sandbox_backend,
            agents=self._agents,
            progress=progress,
            download_client=download_client,
            resolver=resolver,
        )
        self._prepared_environment: SandboxEnvironment | None = None
        self._cached_script_outputs: dict[str, bytes] = {}

    @property
    def backend(self) -> str:
        """The name of the selected back end, available after the sandbox is entered."""
        return self._environment.backend.name

    @property
    def protection(self) -> Protection:
        """The masked, read-only and shadowed paths, available after the sandbox is entered."""
        return self._environment.protection

    def __enter__(self) -> Self:
        # Check before the environment is replaced, because the running sandbox redacts secrets with it.
        if self._running_portal is not None:
            raise RuntimeError("this Sandbox is already running")
        # The slow steps run in the caller's thread, where Ctrl+C can interrupt them.
        self._skills = self.budget.installation.skills.load_approved()
        self._prepared_environment = self._create_environment()
        try:
            return super().__enter__()
        except BaseException:
            self._environment.close()
            raise

    def warnings(self) -> list[str]:
        """Get the warnings to show the user at startup. The sandbox must be running.

        Returns:
            Messages about masked files, gaps in the protection, and secrets in Git's history.
        """
        return list(self._environment.iter_warnings(self.run))

    def hazards(self) -> list[Hazard]:
        """Find suspicious changes to the project since the sandbox started.

        Returns:
            The new or changed hooks, settings files, repositories, symlinks that leave the project, and
                programs on `PATH`.
        """
        return self._environment.find_suspicious_changes()

    def secrets_in_history(self) -> list[str] | None:
        """Find protected files that the agent can read from Git's history. git runs in the sandbox.

        Returns:
            The paths relative to the project, or `None` if the search timed out before it found any.
        """
        return self._environment.find_secrets_in_git_history(self.run)

    def run(
        self,
        argv: Command,
        *,
        input: bytes | str = b"",
        capture_output: bool = False,
        text: bool = False,
        timeout: float | None = None,
        cwd: Path | str = ".",
        env: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[Any]:
        """Run a command in the sandbox and wait for it to exit, like `subprocess.run`.

        Args:
            argv: The program and its arguments.
            input: The command's standard input.
            capture_output: Whether to capture stdout and stderr, up to 256 MiB each. Otherwise they are
                printed to `sys.stdout` and `sys.stderr`.
            text: Whether to decode the captured output as UTF-8.
            timeout: The maximum run time in seconds, or `None` for no limit.
            cwd: The working directory, relative to the project.
            env: Environment variables to add or override.

        Returns:
            The exit status, with the output if it was captured. The status is 128 plus the signal number if a
                signal killed the command, as one does when the sandbox stops.

        Raises:
            TypeError: `argv` is a string or is empty, or `env` has a name or value that is not a string.
            subprocess.TimeoutExpired: The timeout expired. The command is killed.
            SandboxError: The sandbox has stopped, the captured output is too large, or `argv` names an agent
                that is not in `agents`.
            Refused: `argv` names an agent whose provider has no model in the policy.
        """
        if not all(isinstance(item, str) for pair in (env or {}).items() for item in pair):
            raise TypeError("every name and value in env must be a str")
        stdout, stderr = OutputBuffer(), OutputBuffer()
        streams = CommandStreams(
            stdin=input.encode() if isinstance(input, str) else input,
            stdout=stdout.append if capture_output else create_print_sink(sys.stdout),
            stderr=stderr.append if capture_output else create_print_sink(sys.stderr),
        )
        status_future = self._portal.start_task_soon(
            self._run_command, _normalize_argv(argv), cwd, env or {}, streams
        )
        try:
            exit_status = status_future.result(timeout)
        except TimeoutError:
            raise subprocess.TimeoutExpired(argv, timeout or 0, bytes(stdout), bytes(stderr)) from None
        finally:
            status_future.cancel()
        if not capture_output:
            return subprocess.CompletedProcess(argv, exit_status)
        outputs = (
            bytes(output).decode(errors="replace") if text else bytes(output) for output in (stdout, stderr)
        )
        return subprocess.CompletedProcess(argv, exit_status, *outputs)

    async def run_async(self, argv: Command, **options: Any) -> subprocess.CompletedProcess[Any]:
        """Call `run` without blocking the caller's event loop.

        If the task is cancelled, the command continues until it exits or the sandbox stops.

        Args:
            argv: The program and its arguments.
            **options: The keyword arguments of `run`.

        Returns:
            The exit status, with the output if it was captured.

        Raises:
            subprocess.TimeoutExpired: The timeout expired. The command is killed.
            SandboxError: The command could not be completed, as for `run`.
        """
        return await anyio.to_thread.run_sync(partial(self.run, argv, **options), abandon_on_cancel=True)

    def attach(self, argv: Command, *, cwd: Path | str = ".") -> int:
        """Run a command on this process's standard streams and terminal, and forward signals to it.

        Args:
            argv: The program and its arguments.
            cwd: The working directory, relative to the project.

        Returns:
            The exit status, which is 128 plus the signal number if a signal killed the command.

        Raises:
            TypeError: `argv` is a string or is empty.
            SandboxError: The sandbox has stopped, or `argv` names an agent that is not in `agents`.
            Refused: `argv` names an agent whose provider has no model in the policy.
        """
        env = {"COLORTERM": "truecolor"} if os.environ.get("COLORTERM") in ("truecolor", "24bit") else {}
        return attach_terminal(self._portal, partial(self._run_command, _normalize_argv(argv), cwd, env))

    @property
    def _environment(self) -> SandboxEnvironment:
        return self._require_started(self._prepared_environment)

    def _resolve_turn_cwd(self, reported_cwd: str | None) -> str:
        """Return `reported_cwd` if it is inside the project, or else the project directory."""
        # `reported_cwd` is untrusted: it must not attribute a turn to another project, or bypass this
        # project's exclusion from the history.
        directory = Path(os.path.normpath(reported_cwd or self.project))
        return str(directory if directory.is_relative_to(self.project) else self.project)

    @asynccontextmanager
    async def _open_sandbox(self, launch: LaunchHandle) -> AsyncIterator[None]:
        """Start the sandbox for `launch` and write its approved skills. Stop it when the context exits."""
        services = {TunnelService.GATEWAY: self._serve_gateway, TunnelService.USAGE: self._serve_usage}
        async with self._environment.open(
            launch, services, self.budget.on_notice or _log.warning
        ) as self._connection:
            self._scratch_directory = launch.scratch_directory
            _write_skills(launch.scratch_directory / "skills", self._skills)
            yield

    async def _serve_gateway(self, channel: Channel) -> None:
        """Proxy `channel` to the gateway's port on the host."""
        try:
            connection = await anyio.connect_tcp("127.0.0.1", self.port)
        except OSError:
            # File descriptors are exhausted or the gateway is stopping. The guest's client sees a disconnect.
            return
        await splice(channel, connection)

    async def _serve_usage(self, channel: Channel) -> None:
        """Send the budget's balances, or the error from reading them, as JSON on `channel`."""
        try:
            response = (await anyio.to_thread.run_sync(self.budget.usage)).to_json()
        except BudgetError as error:
            response = {"error": error.to_json()}
        await channel.send(json.dumps(response).encode())

    async def _run_command(
        self, argv: list[str], cwd: Path | str, extra_env: Mapping[str, str], streams: CommandStreams
    ) -> int:
        """Run `argv` in the sandbox, configuring it first if it is an agent. Return its exit status."""
        gateway_url = f"http://127.0.0.1:{layout.GATEWAY_PORT}"
        context = SandboxAgentContext(
            policy=self.budget.policy,
            url=gateway_url,
            token=self.token,
            project_directory=self.project,
            skills=self._skills,
        )
        env = {
            **self._environment.build_variables(),
            "CODEX_HOME": f"{layout.HOME}/.codex",
            **build_gateway_variables(context),
        }
        try:
            program, *arguments = argv
            if configurator := find_configurator(program):
                self._require_agent(program)
                shell = SandboxShell(self._connection, env, self._cached_script_outputs)
                agent_config = await configurator.configure_in_sandbox(context, arguments, shell)
                agent_config.write_files(self._scratch_directory / AGENTS[program].system_directory_name)
                argv, env = [program, *agent_config.arguments], {**env, **agent_config.environment}
            return await self._connection.run_command(
                argv, {**env, **extra_env}, str(self.project / cwd), streams
            )
        except BaseExceptionGroup as group:
            raise unwrap_exception_group(group) from None

    def _require_agent(self, agent: str) -> None:
        """Raise `SandboxError` unless `agent` is installed in this sandbox."""
        if agent not in ("codex", *self._agents):
            message = f"This sandbox has no {agent}."
            raise SandboxError(Code.BAD_ARGUMENT, message, f'Create it with agents=["{agent}"].')


def _write_skills(output_directory: Path, skills: Sequence[Skill]) -> None:
    for skill in skills:
        for name, text in skill.files.items():
            (path := output_directory / skill.name / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())


def _normalize_argv(argv: Command) -> list[str]:
    """Return `argv` as a list of strings. Raise `TypeError` if it is empty or is itself a string."""
    if isinstance(argv, str | bytes) or not argv:
        raise TypeError("argv must be a non-empty list of arguments, such as ['sh', '-c', 'ls']")
    return [os.fspath(argument) for argument in argv]
