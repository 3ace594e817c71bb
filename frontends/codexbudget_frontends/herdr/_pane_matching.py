"""Matches Herdr panes to launches and sessions, never by working directory or time."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple

from ccxray_core.agents import AGENTS
from ccxray_core.launch_registry import LaunchInfo, build_herdr_pane_key, list_running_launches

from ._client import HerdrClient, Pane
from ._state_file import StateFile

_UUID_PATTERN: Final = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class PaneMatch(NamedTuple):
    """A pane with its launch and the session id that Herdr reports. Each is None if unknown."""

    pane: Pane
    launch: LaunchInfo | None
    native_session_id: str | None


def match_panes(client: HerdrClient, history_directory: Path, panes: Iterable[Pane]) -> list[PaneMatch]:
    """Return a match for each of `panes` that runs a supported agent or an agent's launch."""
    # A launch with no terminal was started by an agent's tool call, so no pane displays it.
    launches = [candidate for candidate in list_running_launches(history_directory) if candidate.has_terminal]
    pane_matches = []
    for pane in panes:
        compatible_launches = [
            candidate
            for candidate in launches
            if None in (candidate.agent, pane.agent) or candidate.agent == pane.agent
        ]
        launch = (
            _find_pane_launch(pane, compatible_launches, client, history_directory)
            if compatible_launches
            else None
        )
        # If neither the pane nor the launch has an agent, the launch is a gateway, such as `codex-api serve`.
        if pane.agent in AGENTS or (launch and (launch.agent or pane.agent)):
            pane_matches.append(PaneMatch(pane, launch, _get_native_session_id(pane)))
    return pane_matches


def _find_pane_launch(
    pane: Pane, launches: list[LaunchInfo], client: HerdrClient, history_directory: Path
) -> LaunchInfo | None:
    """Return the launch among `launches` that runs in `pane`, or None.

    The oldest match is used, because a later launch in the same process group was started by its agent. If
    Herdr reports no process group, the match is saved in a state file.
    """
    if (process_group := client.fetch_foreground_process_group(pane)) is not None:
        return next((launch for launch in launches if launch.process_group == process_group), None)
    # Herdr may not report a process group. Fall back to the pane key that the launch recorded, and store
    # that pane's terminal id on the first match, because the key changes when the pane moves.
    pane_key = build_herdr_pane_key(client.socket_path, pane.id)
    with StateFile.from_server(history_directory, client, "terminals").edit() as terminal_ids_by_launch:
        running_launch_ids = {launch.id for launch in list_running_launches(history_directory)}
        for ended_launch_id in terminal_ids_by_launch.keys() - running_launch_ids:
            del terminal_ids_by_launch[ended_launch_id]
        for launch in launches:
            if launch.pane == pane_key:
                terminal_ids_by_launch.setdefault(launch.id, pane.terminal_id)
        return next(
            (launch for launch in launches if terminal_ids_by_launch.get(launch.id) == pane.terminal_id), None
        )


def _get_native_session_id(pane: Pane) -> str | None:
    """Return the session id that Herdr reports for the agent in `pane`, as an id or a path, or None."""
    session = pane.native_session
    if not session or session.get("agent") != pane.agent or not (value := session.get("value")):
        return None
    if session.get("kind") != "path":
        return value
    uuids: list[str] = re.findall(_UUID_PATTERN, value)
    return uuids[-1] if uuids else Path(value).stem
