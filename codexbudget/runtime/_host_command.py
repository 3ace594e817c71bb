"""`HostCommand`: runs a command on the host, with no sandbox, configured to use a gateway."""

import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Final

import anyio

from ccxray_core.hub import build_launch_request, build_no_proxy_variables
from ccxray_core.process import run_child, signal_child
from ccxray_core.text import escape_for_display

from ..agent_config import (
    AgentConfig,
    AgentContext,
    HostAgentContext,
    build_gateway_variables,
    find_configurator,
    remove_provider_variables,
)
from ..budget import NO_SANDBOX_SUFFIX, RunLimits
from ..errors import BudgetError, Code
from ..installation import LaunchHandle
from ._budget import Budget
from ._gateway import Gateway
from ._launch_options import LaunchOptions

_QUERY_TIMEOUT_SECONDS: Final = 60
_KILL_TIMEOUT_SECONDS: Final = 5
_POLL_INTERVAL_SECONDS: Final = 0.02


class HostCommand(Gateway):
    """A gateway that runs one command on the host under the budget, with no sandbox.

    Enter it with `with`, then call `attach`. The command inherits this process's environment without the
    providers' keys, but it can still read all of the user's files.

    Args:
        argv: The program and its arguments. `codex`, `claude` and `grok` are configured for the policy.
        budget: The budget to enforce.
        record: Whether the budget's history also stores the text of requests and responses.
        limits: Additional limits for this command's run.

    Raises:
        BudgetError: The program is not found.
        ValueError: `record` is true but the budget has no history.
    """

    def __init__(
        self, argv: Sequence[str], *, budget: Budget, record: bool = False, limits: RunLimits | None = None
    ) -> None:
        self._program_name = Path(argv[0]).name
        launch_options = LaunchOptions(
            project_directory=Path.cwd(),
            agent_name=self._program_name + NO_SANDBOX_SUFFIX,
            open_services=self._supervise_children,
        )
        super().__init__(budget, record=record, limits=limits, launch_options=launch_options)
        if (executable := shutil.which(argv[0])) is None:
            message = f"The program {escape_for_display(argv[0], 400)} was not found."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Install it, or add its directory to PATH.")
        self._executable, self._arguments = executable, argv[1:]
        self._children: list[subprocess.Popen[bytes]] = []
        self._is_attached = self._has_ended = False

    def attach(self) -> int:
        """Run the command on this process's standard streams and terminal, and forward signals to it.

        Returns:
            The exit status, which is 128 plus the signal number if a signal killed the command.

        Raises:
            BudgetError: The program cannot be executed, or the agent cannot be configured for the budget.
            RuntimeError: The gateway has not been entered.
        """
        self._is_attached = True
        try:
            return self._run_command()
        finally:
            self._is_attached = False

    def _run_command(self) -> int:
        """Configure the command if it is a supported agent, run it, and return its exit status."""
        context = AgentContext(policy=self.budget.policy, url=self.url, token=self.token)
        launch_request = build_launch_request(self._arguments)
        environment = {
            **remove_provider_variables(
                launch_request.environment, self.budget.api_keys.list_secret_values()
            ),
            **build_no_proxy_variables(launch_request.environment),
            **build_gateway_variables(context),
        }
        agent_config = AgentConfig(arguments=launch_request.arguments)
        if configurator := find_configurator(self._program_name):
            agent_config = configurator.configure_on_host(
                HostAgentContext(
                    policy=context.policy,
                    url=context.url,
                    token=context.token,
                    launch_request=launch_request,
                    config_directory=str(self._scratch_directory),
                    query_agent=partial(self._query_agent, environment),
                )
            )
        agent_config.write_files(self._scratch_directory)
        try:
            argv = [self._executable, *agent_config.arguments]
            return run_child(
                argv, {**environment, **agent_config.environment}, launch_request.cwd, self._register_child
            )
        except OSError as error:
            message = f"{escape_for_display(self._executable, 400)} cannot be run: {error.strerror}."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Check that it is a valid executable.") from error

    @asynccontextmanager
    async def _supervise_children(self, launch: LaunchHandle) -> AsyncIterator[None]:
        """When `launch` ends, send SIGTERM to its children, then SIGKILL after `_KILL_TIMEOUT_SECONDS`."""
        self._scratch_directory, self._has_ended = launch.scratch_directory, False
        yield
        signalled_children: set[subprocess.Popen[bytes]] = set()
        with anyio.move_on_after(_KILL_TIMEOUT_SECONDS):
            # Check `_is_attached` too: a child may have been spawned but not yet added to `_children`.
            while self._is_attached or any(child.returncode is None for child in self._children):
                for child in {*self._children} - signalled_children:
                    signalled_children.add(child)
                    signal_child(child, signal.SIGTERM)
                await anyio.sleep(_POLL_INTERVAL_SECONDS)
        self._has_ended = True
        for child in self._children:
            signal_child(child, signal.SIGKILL)

    def _register_child(self, child: subprocess.Popen[bytes]) -> None:
        """Track `child` for shutdown, and kill it if the launch has already ended."""
        self._children.append(child)
        if self._has_ended:
            signal_child(child, signal.SIGKILL)

    def _query_agent(
        self, environment: Mapping[str, str], arguments: Sequence[str], extra_variables: Mapping[str, str]
    ) -> bytes:
        """Run the agent with `arguments`, and return its stdout, or `b""` if it cannot run or times out."""
        with suppress(OSError, subprocess.TimeoutExpired):
            return subprocess.run(
                [self._executable, *arguments],
                env={**environment, **extra_variables},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_QUERY_TIMEOUT_SECONDS,
            ).stdout
        return b""
