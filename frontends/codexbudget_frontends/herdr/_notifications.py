"""Sends Herdr notifications for pane statuses and low limits.

Each notification is sent once on entering a state, and not again until that state has been left.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from ccxray_core import escape_for_display

from ._client import HerdrClient, HerdrError, Pane
from ._state_file import StateFile
lazy from ._agent_status import AgentStatus

MODES: Final = ("all", "blocked", "off")
MODE_VARIABLE: Final = "CCXRAY_HERDR_NOTIFICATIONS"

_TITLES_BY_STATUS: Final = {"blocked": "needs you", "done": "is done"}
_MAX_TITLE_LENGTH: Final = 80
_MAX_BODY_LENGTH: Final = 240
_RETRYABLE_REASONS: Final = ("rate_limited", "busy")


class Notification(NamedTuple):
    """A notification to show in Herdr.

    Attributes:
        kind: "done" or "blocked" for a pane, or "low" for a budget or quota.
        title: The title text.
        body: The body text.
        is_pane_focused: Whether the pane has focus, in which case the notification is suppressed.
    """

    kind: str
    title: str
    body: str
    is_pane_focused: bool = False


def read_notification_mode(history_directory: Path) -> str:
    """Return the mode from `CCXRAY_HERDR_NOTIFICATIONS`, or else the settings file, or else "all"."""
    configured_modes = (
        os.environ.get(MODE_VARIABLE, "").strip().lower(),
        _get_settings_file(history_directory).read().get("notifications"),
    )
    return next((str(mode) for mode in configured_modes if mode in MODES), "all")


def set_notification_mode(history_directory: Path, mode: str) -> None:
    """Save `mode` in the settings file. `CCXRAY_HERDR_NOTIFICATIONS` still takes precedence."""
    with _get_settings_file(history_directory).edit() as settings:
        settings["notifications"] = mode


def notify_pane_transitions(
    client: HerdrClient, history_directory: Path, panes: Iterable[Pane], agent_statuses: Sequence[AgentStatus]
) -> None:
    """Send a notification for each of `panes` that has become done or blocked.

    `agent_statuses` may cover only some of `panes`. The other panes are left for a later call.
    """
    with StateFile.from_server(history_directory, client, "panes").edit() as handled_keys:
        panes_by_key = _index_notifiable_panes(panes)
        if handled_keys.keys() <= panes_by_key.keys() and all(
            key in handled_keys for key in _build_pane_notifications(panes_by_key, agent_statuses)
        ):
            return
        # Another process may have handled a newer snapshot than `panes`, so fetch one while holding the lock.
        panes_by_key = _index_notifiable_panes(client.fetch_snapshot().panes)
        _send_new_notifications(
            client,
            history_directory,
            handled_keys,
            panes_by_key.keys(),
            _build_pane_notifications(panes_by_key, agent_statuses),
        )


def notify_low_limits(
    client: HerdrClient, history_directory: Path, notifications: Mapping[str, Notification]
) -> None:
    """Send those `notifications` whose keys have not been handled since their limit became low.

    `notifications` must cover every low limit, because the stored keys of all others are deleted.
    """
    with StateFile.from_server(history_directory, client, "limits").edit() as handled_keys:
        _send_new_notifications(client, history_directory, handled_keys, notifications.keys(), notifications)


def _index_notifiable_panes(panes: Iterable[Pane]) -> dict[str, Pane]:
    """Return the done and blocked `panes`, keyed by terminal id and status."""
    return {f"{pane.terminal_id} {pane.status}": pane for pane in panes if pane.status in _TITLES_BY_STATUS}


def _build_pane_notifications(
    panes_by_key: Mapping[str, Pane], agent_statuses: Iterable[AgentStatus]
) -> dict[str, Notification]:
    """Build a notification for each of `panes_by_key` that has a status in `agent_statuses`."""
    statuses_by_terminal = {agent_status.key: agent_status for agent_status in agent_statuses}
    notifications = {}
    for key, pane in panes_by_key.items():
        if agent_status := statuses_by_terminal.get(pane.terminal_id):
            body_parts = [pane.name]
            if summary := agent_status.summary:
                body_parts += [str(summary.totals.cost), f"context {summary.context}", summary.title or ""]
            title = f"{(agent_status.agent or 'The agent').capitalize()} {_TITLES_BY_STATUS[pane.status]}"
            notifications[key] = Notification(
                pane.status, title, " · ".join(filter(None, body_parts)), pane.is_focused
            )
    return notifications


def _send_new_notifications(
    client: HerdrClient,
    history_directory: Path,
    handled_keys: dict[str, bool],
    active_keys: Iterable[str],
    notifications: Mapping[str, Notification],
) -> None:
    """Send each of `notifications` that is not in `handled_keys`, and add its key there.

    Keys that are not in `active_keys` are removed first, so that re-entering a state notifies again. A
    notification that the mode or the focus suppresses also counts as handled.
    """
    for key in handled_keys.keys() - active_keys:
        del handled_keys[key]
    for key, notification in notifications.items():
        if key in handled_keys:
            continue
        is_kind_enabled = read_notification_mode(history_directory) in ("all", notification.kind)
        should_send = is_kind_enabled and not notification.is_pane_focused
        sound = "done" if notification.kind == "done" else "request"
        # Herdr shows one notification per second. The next refresh retries those that it rate-limited.
        if (
            not should_send
            or show_notification(client, notification.title, notification.body, sound)
            not in _RETRYABLE_REASONS
        ):
            handled_keys[key] = True


def show_notification(client: HerdrClient, title: str, body: str, sound: str = "none") -> str:
    """Send a notification. Return "shown", Herdr's reason for not showing it, or "refused" on error."""
    title = escape_for_display(title)[:_MAX_TITLE_LENGTH]
    body = escape_for_display(body, _MAX_BODY_LENGTH)[:_MAX_BODY_LENGTH]
    try:
        return str(client.call("notification.show", title=title, body=body, sound=sound).get("reason"))
    except HerdrError:
        return "refused"


def _get_settings_file(history_directory: Path) -> StateFile:
    return StateFile(history_directory, "settings")
