"""The launcher, which runs an agent with its provider traffic routed through a hub."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final

import attrs

from ..agents import LAUNCHABLE_AGENTS, LaunchableAgent, LaunchPlan, LaunchRequest
from ..errors import RecordError
from ..filesystem import write_atomically
from ..history import get_default_history_directory
from ..launch_registry import register_launch
from ..process import run_child
from ..text import escape_for_display
from ..transcripts import get_account_name
from ._network_config import (
    build_no_proxy_variables,
    compute_fingerprint,
    select_network_variables,
    validate_routes,
)
from ._state_directory import (
    TRAFFIC_MARKER_FILE,
    HubDirectory,
    LaunchRegistration,
    derive_launch_id,
    generate_launch_token,
    resolve_nested_routes,
)
from ._status_client import fetch_hub_status
from ._supervisor import HubSupervisor

_log: Final = logging.getLogger("ccxray_core.hub")
_DEFAULT_HUB_COMMAND: Final = (sys.executable, "-m", "ccxray_core.hub")
_IMPORT_HINT: Final = "`ccxray import` still reads its transcripts."
_MAX_SETTINGS_BYTES: Final = 16 * 1024 * 1024


def launch(
    agent: str,
    arguments: Sequence[str] = (),
    *,
    port: int | None = None,
    keep_bodies: bool = True,
    home: Path | None = None,
    tell: Callable[[str], None] = _log.warning,
    on_new_hub: Callable[[Path], None] | None = None,
    hub_command: Sequence[str] = _DEFAULT_HUB_COMMAND,
) -> int:
    """Run an agent in the current directory with its traffic recorded, and wait for it to exit.

    If recording cannot be set up, the agent runs unrecorded after a warning.

    Args:
        agent: `claude`, `codex` or `grok`.
        arguments: The agent's command-line arguments.
        port: The port of a private hub for this launch (0 selects a free one), or None for the shared hub.
        keep_bodies: Whether to record text and bodies, in addition to counters, names and sizes.
        home: The history directory. The default is the user's.
        tell: The warning callback. It is called only while the agent is not running.
        on_new_hub: Called if this launch starts the hub, with the path of an owner-only HTML page that
            redirects to the dashboard.
        hub_command: The argv that starts a hub. A front end mounts its dashboard by passing a command that
            calls `run_in_background`.

    Returns:
        The agent's exit status, or 128 plus the number of the signal that terminated it. Its turns have been
            recorded by then.

    Raises:
        RecordError: `agent` is unknown or cannot be run, `port` cannot be bound, or a provider's base URL
            is invalid.
    """
    if agent not in LAUNCHABLE_AGENTS:
        raise RecordError(
            f"Unknown agent {escape_for_display(agent)!r}. Choose one of {', '.join(LAUNCHABLE_AGENTS)}."
        )
    if (executable := shutil.which(agent)) is None:
        raise RecordError(f"`{agent}` is not on PATH. Install it, or add its directory to PATH.")
    launchable_agent, launch_request = LAUNCHABLE_AGENTS[agent], build_launch_request(arguments)
    network_variables = select_network_variables(launchable_agent.resolve_environment(launch_request))
    supervisor = create_hub_supervisor(
        home or get_default_history_directory(), hub_command, network_variables, is_shared=port is None
    )
    hub_directory = supervisor.hub_directory
    token = generate_launch_token()
    launch_id = derive_launch_id(token)

    with ExitStack() as stack:
        if port is not None:
            stack.callback(supervisor.stop_hub)
        try:
            with hub_directory.lock_hubs():
                address = supervisor.ensure_running(port)
                plan = launchable_agent.plan_launch(
                    launch_request,
                    f"{address.url}/{token}",
                    str(hub_directory.get_launch_directory(launch_id)),
                )
                plan = attrs.evolve(
                    plan, routes=resolve_nested_routes(hub_directory.history_directory, plan.routes)
                )
                validate_routes(plan.routes, address.port)
                stack.callback(
                    os.close,
                    _register_launch(
                        hub_directory, launch_id, launchable_agent, launch_request, plan, keep_bodies
                    ),
                )
        except OSError as error:
            display_path = escape_for_display(hub_directory.history_directory, 1000)
            plan = LaunchPlan(
                arguments=arguments,
                failure_reason=f"the directory {display_path} cannot be used ({error.strerror})",
            )
        if plan.failure_reason:
            tell(f"This launch is not recorded live, because {plan.failure_reason}. {_IMPORT_HINT}")
            if not keep_bodies:
                tell(
                    "So --no-bodies does not apply: importing will keep its title and the start of each tool "
                    "call. To prevent that, run `ccxray config --exclude .` first."
                )
            return _run_agent(executable, plan, launch_request.environment, launch_request.cwd)
        if on_new_hub and supervisor.has_started_hub:
            with suppress(OSError):
                on_new_hub(hub_directory.write_redirect_page(address.dashboard_url))
        with (
            supervisor.supervise_hub(address.port),
            register_launch(hub_directory.history_directory, launch_id, agent=agent),
        ):
            exit_status = _run_agent(
                executable,
                plan,
                {**launch_request.environment, **build_no_proxy_variables(network_variables)},
                launch_request.cwd,
            )
            _warn_if_unrecorded(supervisor, launch_id, agent, tell)
        return exit_status


def create_hub_supervisor(
    history_directory: Path, command: Sequence[str], network_variables: Mapping[str, str], *, is_shared: bool
) -> HubSupervisor:
    """Create the supervisor of the shared hub for this command and network, or of a new private hub.

    No process is started.
    """
    # A hub keeps the network variables and code that it started with, so both are part of its name.
    code_version = (command, Path(__file__).stat().st_mtime_ns)
    name = (
        f"shared-{compute_fingerprint(code_version, network_variables)}"
        if is_shared
        else f"private-{os.urandom(6).hex()}"
    )
    return HubSupervisor(
        HubDirectory.from_name(history_directory, name), command, {**os.environ, **network_variables}
    )


def build_launch_request(arguments: Sequence[str] = ()) -> LaunchRequest:
    """Describe a launch in this process's working directory and environment.

    Args:
        arguments: The agent's command-line arguments.

    Returns:
        The inputs from which an agent's launch is planned.
    """
    environment = {"HOME": str(Path.home()), **os.environ}
    return LaunchRequest(
        arguments=list(arguments), environment=environment, cwd=os.getcwd(), read_file=_read_settings_file
    )


def _register_launch(
    hub_directory: HubDirectory,
    launch_id: str,
    agent: LaunchableAgent,
    launch_request: LaunchRequest,
    plan: LaunchPlan,
    keep_bodies: bool,
) -> int:
    """Register the launch, write `plan.files`, and return the launch's inheritable lock descriptor."""
    registration = LaunchRegistration(
        routes=dict(plan.routes),
        keep_bodies=keep_bodies,
        started_at=time.time(),
        agent=agent.name,
        account=get_account_name(agent.resolve_agent_home(launch_request)),
        cwd=os.fsencode(launch_request.cwd).decode(errors="replace"),
    )
    descriptor = hub_directory.register_launch(launch_id, registration)
    try:
        for path, text in plan.files.items():
            write_atomically(Path(path), text.encode())
    except BaseException:
        os.close(descriptor)
        raise
    # The agent inherits the lock, so its hub keeps running if the launcher is killed.
    os.set_inheritable(descriptor, True)
    return descriptor


def _run_agent(executable: str, plan: LaunchPlan, environment: Mapping[str, str], cwd: str) -> int:
    """Run the agent with `plan.environment` overlaid on `environment`, and return its exit status."""
    try:
        return run_child([executable, *plan.arguments], {**environment, **plan.environment}, cwd)
    except OSError as error:
        raise RecordError(
            f"{escape_for_display(executable, 1000)} cannot be run: {error.strerror}. Install it again."
        ) from error


def _warn_if_unrecorded(
    supervisor: HubSupervisor, launch_id: str, agent: str, on_warning: Callable[[str], None]
) -> None:
    """Wait for the launch to be recorded, and warn of a hub failure, recording failure or no traffic."""
    hub_status = fetch_hub_status(supervisor.hub_directory, wait_for_launch_id=launch_id)
    launch_status = (
        next((launch for launch in hub_status.launches if launch.id == launch_id), None)
        if hub_status
        else None
    )
    if launch_status is None:
        log_path = escape_for_display(supervisor.hub_directory.path / "log", 1000)
        cause = supervisor.restart_error or f"The hub does not respond; see {log_path}."
        on_warning(f"{cause} Turns may be missing: {_IMPORT_HINT}")
    elif launch_status.problem:
        on_warning(launch_status.problem)
    elif not (
        launch_status.requests
        or (supervisor.hub_directory.get_launch_directory(launch_id) / TRAFFIC_MARKER_FILE).exists()
    ):
        on_warning(
            f"No traffic from {agent} came through ccxray, so nothing was recorded. If it did call a model, "
            f"one of its settings bypassed the proxy: `ccxray doctor` checks the routes, and {_IMPORT_HINT}"
        )


def _read_settings_file(path: str) -> str:
    """Return the text of an agent's settings file, or an empty string if it cannot be read."""
    # Read only regular files: reading a pipe would consume the content that the agent needs.
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(_MAX_SETTINGS_BYTES)
    return ""
