"""A registry of the running launches and their process groups.

Each launch holds a lock on its own file in the `running` subdirectory of the history directory. The kernel
releases the lock however the launcher exits, so a process group id is read only from a live launch.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .frozen_value import FrozenValue
from .liveness import LivenessRegistry

__all__ = ["LaunchInfo", "build_herdr_pane_key", "list_running_launches"]


class LaunchInfo(FrozenValue):
    """A running launch. The field names are the JSON keys of its registry file.

    Attributes:
        id: The `launch_id` of the launch's turns.
        agent: The agent's name, or None if it is unknown.
        budget: The state directory of the budget that the launch runs under, or None if it has no budget.
        cwd: The launcher's working directory.
        started_at: When the launch was registered, in Unix seconds.
        process_group: The launcher's process group id, which identifies its terminal job.
        has_terminal: Whether any standard stream is a terminal. It is False when a script or an agent's tool
            redirects all three.
        pane: The key of the Herdr pane in which the launcher's shell started, or None outside Herdr. A pane
            that has since moved has a different key.
    """

    id: str
    agent: str | None
    budget: str | None
    cwd: str
    started_at: float
    process_group: int
    has_terminal: bool
    pane: str | None


def build_herdr_pane_key(socket_path: str | None, pane_id: str | None) -> str | None:
    """Build the value of `LaunchInfo.pane`, which is unique across Herdr servers.

    Args:
        socket_path: The path of the Herdr server's socket.
        pane_id: The pane's id on that server.

    Returns:
        The key, or None if either argument is None or empty.
    """
    return f"{socket_path} {pane_id}" if socket_path and pane_id else None


@contextmanager
def register_launch(
    history_directory: Path, launch_id: str, *, agent: str | None = None, state_directory: Path | None = None
) -> Iterator[None]:
    """Register this process as the launch `launch_id` for the duration of the context.

    An `OSError` during registration is ignored, so that it never stops the launch.

    Args:
        history_directory: The directory that contains the registry.
        launch_id: The launch's id, which is also the name of its registry file.
        agent: The agent's name, if it is known.
        state_directory: The state directory of the launch's budget, if it has one.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            launch = LaunchInfo(
                id=launch_id,
                agent=agent,
                budget=str(state_directory) if state_directory else None,
                cwd=os.getcwd(),
                started_at=time.time(),
                process_group=os.getpgrp(),
                has_terminal=any(map(os.isatty, range(3))),
                pane=build_herdr_pane_key(
                    os.environ.get("HERDR_SOCKET_PATH"), os.environ.get("HERDR_PANE_ID")
                ),
            )
            history_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            registry = _get_registry(history_directory)
            registry.remove_dead()
            stack.callback(os.close, registry.register(launch_id, json.dumps(launch.to_dict()).encode()))
            stack.callback(registry.remove, launch_id)
        yield


def list_running_launches(history_directory: Path) -> list[LaunchInfo]:
    """List the running launches.

    Args:
        history_directory: The directory that contains the registry.

    Returns:
        The live launches whose registry file is valid, oldest first.
    """
    registry, launches = _get_registry(history_directory), []
    for launch_id in registry.list_alive():
        with suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads(registry.get_lock_path(launch_id).read_bytes())
            launches.append(LaunchInfo(**{name: fields[name] for name in LaunchInfo.field_names}))
    return sorted(launches, key=lambda launch: launch.started_at)


def _get_registry(history_directory: Path) -> LivenessRegistry:
    return LivenessRegistry(history_directory / "running")
