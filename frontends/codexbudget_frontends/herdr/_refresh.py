"""Updates the sidebar badges. Herdr runs this for every event, so it keeps its imports minimal."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final
lazy import subprocess
lazy import warnings

from ccxray_core import History, RecordError
from ccxray_core.filesystem import is_locked
from ccxray_core.launch_registry import LaunchInfo
lazy from ccxray_core.analysis import Summary

from ._agent_status import (
    AgentStatus,
    BudgetReader,
    RemainingBudget,
    build_pane_statuses,
    read_remaining_budget,
)
from ._badge import TOKEN_NAMES, compute_badge_width, render_badge
from ._client import (
    PLUGIN_ID,
    HerdrClient,
    HerdrError,
    HerdrUnavailableError,
    Pane,
    ServerSnapshot,
    parse_version,
)
from ._notifications import notify_pane_transitions
from ._pane_matching import match_panes
from ._state_file import PluginDirectory, StateFile, compute_server_key

_WORKING_TTL_MS: Final = 60_000
_IDLE_TTL_MS: Final = 600_000
_BADGE_WIDTH_RANGE: Final = range(10, 81)
_MAX_DETACHING_HERDR_VERSION: Final = (0, 9, 1)


def refresh_badges() -> None:
    """Update the badges once, and start the background updater if an agent is running.

    In a pane event hook, only that pane's badge is updated. In a plugin command of a Herdr newer than 0.9.1,
    the updater replaces this process, so a call that starts it does not return.

    Raises:
        RecordError: Herdr is unreachable or rejects every badge, the history cannot be opened, or
            `CCXRAY_HERDR_SIDEBAR_COLS` is invalid.
    """
    client, is_pane_event = HerdrClient(), os.environ.get("HERDR_PLUGIN_EVENT", "").startswith("pane.")
    with History.open() as history:
        is_cache_current = is_updater_running(client, history.path)

        def read_budget(
            launch: LaunchInfo, agent: str | None, summary: Summary | None
        ) -> RemainingBudget | None:
            if not is_cache_current:
                return read_remaining_budget(launch, agent, summary)
            # Opening a budget takes longer than the rest of this command, so use the updater's cached value.
            cached_fields = StateFile.from_server(history.path, client, "budgets").read().get(launch.id)
            return RemainingBudget(*cached_fields) if cached_fields else None

        agent_statuses = update_badges(
            client, history, read_budget, pane_id=os.environ.get("HERDR_PANE_ID") if is_pane_event else None
        )
    if agent_statuses and not is_updater_running(client, history.path):
        _start_badge_updater(client, history.path)


def update_badges(
    client: HerdrClient,
    history: History,
    read_budget: BudgetReader,
    *,
    renew: bool = True,
    pane_id: str | None = None,
) -> list[AgentStatus]:
    """Send badges and pane notifications to Herdr, and return the agents' statuses.

    With `renew`, unchanged badges are sent too, which extends their TTL. `pane_id` limits the update to that
    pane, if it exists.
    """
    snapshot = client.fetch_snapshot()
    panes = [pane for pane in snapshot.panes if pane.id == pane_id] or snapshot.panes
    agent_statuses = build_pane_statuses(history, match_panes(client, history.path, panes), read_budget)
    width, now = _resolve_badge_width(snapshot), time.time()
    badges = {agent_status.key: render_badge(agent_status, width, now) for agent_status in agent_statuses}
    errors = []
    for pane in panes:
        tokens = badges.get(pane.terminal_id)
        try:
            _send_badge(client, pane, tokens, renew=renew and tokens is not None)
        except HerdrUnavailableError:
            raise
        except HerdrError as error:
            errors.append(error)
    notify_pane_transitions(client, history.path, snapshot.panes, agent_statuses)
    # One failure may only mean that its pane has closed, so raise only if every badge failed.
    if errors and len(errors) >= len(agent_statuses):
        raise errors[0]
    return agent_statuses


def clear_badges(client: HerdrClient) -> None:
    """Remove the plugin's tokens from every pane."""
    for pane in client.fetch_snapshot().panes:
        _send_badge(client, pane, None)


def _send_badge(
    client: HerdrClient, pane: Pane, tokens: Mapping[str, str | None] | None, *, renew: bool = False
) -> None:
    """Set `tokens` on `pane` if they changed or `renew` is true. None clears the badge."""
    tokens = tokens or dict.fromkeys(TOKEN_NAMES)
    if renew or any(pane.tokens.get(name) != text for name, text in tokens.items()):
        ttl_ms = _WORKING_TTL_MS if pane.status == "working" else _IDLE_TTL_MS
        client.call(
            "pane.report_metadata",
            pane_id=pane.id,
            source=f"plugin:{PLUGIN_ID}",
            tokens=tokens,
            ttl_ms=ttl_ms,
        )


def is_updater_running(client: HerdrClient, history_directory: Path) -> bool:
    """Return whether a badge updater holds the lock for the server of `client`."""
    directory = PluginDirectory(history_directory)
    with directory.translate_errors():
        return is_locked(get_updater_lock_path(client, directory))


def get_updater_lock_path(client: HerdrClient, directory: PluginDirectory) -> Path:
    """Return the path of the file that the badge updater for the server of `client` keeps locked."""
    return directory.path / f"{compute_server_key(client)}-watcher"


def _resolve_badge_width(snapshot: ServerSnapshot) -> int:
    """Return the badge width from `CCXRAY_HERDR_SIDEBAR_COLS`, or else from the sidebar's width."""
    if not (configured_width := os.environ.get("CCXRAY_HERDR_SIDEBAR_COLS", "").strip()):
        return compute_badge_width(snapshot.sidebar_width)
    if configured_width not in map(str, _BADGE_WIDTH_RANGE):
        raise RecordError(
            f"CCXRAY_HERDR_SIDEBAR_COLS must be a number from 10 to 80, got {configured_width!r}. "
            "Correct it, or unset it."
        )
    return int(configured_width)


def _start_badge_updater(client: HerdrClient, history_directory: Path) -> None:
    """Start `ccxray herdr watch` detached or, where Herdr forbids that, exec it and never return."""
    argv = [sys.executable, "-P", "-m", "codexbudget_frontends.ccxray", "herdr", "watch"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HERDR_PLUGIN_")}
    environment |= {
        "HERDR_SOCKET_PATH": os.path.abspath(client.socket_path),
        "CCXRAY_HOME": str(history_directory),
    }
    with suppress(HerdrError):
        if (
            "HERDR_PLUGIN_ID" in os.environ
            and parse_version(client.fetch_version()) > _MAX_DETACHING_HERDR_VERSION
        ):
            # In these versions no child may outlive a hook, so the hook process becomes the updater.
            os.chdir("/")
            os.execve(sys.executable, argv, environment)
    # Herdr waits for every process that holds a hook's output open, and may delete the hook's working
    # directory, so the child inherits neither.
    devnull = subprocess.DEVNULL
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        subprocess.Popen(
            argv,
            stdin=devnull,
            stdout=devnull,
            stderr=devnull,
            cwd="/",
            env=environment,
            start_new_session=True,
        )
