"""The background process that keeps badges current between events, because Herdr has no timer hook.

At most one runs for each Herdr server. It exits when the server stops, when no agent remains or when the
plugin is disabled. The next event starts another.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from ccxray_core import History, RecordError
from ccxray_core.filesystem import acquire_lock_file, is_locked

from .._cli._formatting import format_duration
from ._agent_monitor import AgentMonitor
from ._agent_status import AgentStatus, read_remaining_budget
from ._client import HerdrClient, HerdrError, HerdrUnavailableError
from ._notifications import Notification, notify_low_limits
from ._pane_matching import match_panes
from ._refresh import clear_badges, get_updater_lock_path, update_badges
from ._state_file import PluginDirectory, StateFile

_POLL_INTERVAL_SECONDS: Final = 2
_RENEWAL_INTERVAL_SECONDS: Final = 20
_MAX_CONSECUTIVE_FAILURES: Final = 30


class BadgeUpdater:
    """Periodically updates the badges of one Herdr server and sends its notifications.

    Args:
        client: The client for that server.
        history: The history to read and import transcripts into.
    """

    def __init__(self, client: HerdrClient, history: History) -> None:
        self._client, self._history, self._monitor = client, history, AgentMonitor(history, client)
        self._renewed_at: float | None = None
        self._was_installed = False

    def update_once(self, now: float) -> bool:
        """Update the badges, follow transcripts, cache the budgets and send notifications, once.

        Args:
            now: The current Unix timestamp.

        Returns:
            True while at least one agent remains.

        Raises:
            HerdrUnavailableError: The server is unreachable, or the plugin was disabled or removed, in which
                case the badges are cleared first.
            RecordError: Herdr rejected a request, or the history cannot be read.
        """
        client, history = self._client, self._history
        should_renew = self._renewed_at is None or not 0 <= now - self._renewed_at < _RENEWAL_INTERVAL_SECONDS
        if self._is_plugin_disabled():
            clear_badges(client)
            raise HerdrUnavailableError("The plugin has been disabled.")
        agent_statuses = update_badges(client, history, read_remaining_budget, renew=should_renew)
        if should_renew:
            self._renewed_at = now
        if self._monitor.follow_transcripts(agent_statuses, now):
            agent_statuses = update_badges(client, history, read_remaining_budget, renew=False)
        budgets_by_launch = {
            agent_status.launch.id: agent_status.budget
            for agent_status in agent_statuses
            if agent_status.launch and agent_status.budget
        }
        StateFile.from_server(history.path, client, "budgets").replace(budgets_by_launch)
        notify_low_limits(client, history.path, _build_low_limit_notifications(agent_statuses, now))
        return bool(agent_statuses)

    def run(self) -> None:
        """Update the badges every 2 seconds until no agent remains or the server or plugin stops.

        This returns immediately if another process holds the updater lock.

        Raises:
            RecordError: The initial pane lookup failed, or 30 consecutive updates failed.
        """
        client, history_directory = self._client, self._history.path
        with suppress(HerdrUnavailableError):
            # An event just before the lock is released starts no new updater, so check for agents again.
            while match_panes(client, history_directory, client.fetch_snapshot().panes):
                if (lock_descriptor := self._try_acquire_lock()) is None:
                    return
                try:
                    self._poll_until_no_agents()
                finally:
                    os.close(lock_descriptor)

    def _try_acquire_lock(self) -> int | None:
        """Return a descriptor that holds the updater lock, or None if another updater holds it."""
        directory = PluginDirectory(self._history.path)
        lock_path = get_updater_lock_path(self._client, directory)
        # The directory lock keeps another updater from taking the lock between the test and the acquisition.
        with directory.hold_lock(), directory.translate_errors():
            return None if is_locked(lock_path) else acquire_lock_file(lock_path)

    def _poll_until_no_agents(self) -> None:
        """Update until no agent remains. Raise on a disconnect or after `_MAX_CONSECUTIVE_FAILURES`."""
        failure_count = 0
        while True:
            try:
                if not self.update_once(time.time()):
                    return
                failure_count = 0
            except RecordError as error:
                failure_count += 1
                is_disconnected = isinstance(error, HerdrUnavailableError) and not isinstance(
                    error.__cause__, TimeoutError
                )
                if is_disconnected or failure_count == _MAX_CONSECUTIVE_FAILURES:
                    raise
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _is_plugin_disabled(self) -> bool:
        """Return whether the plugin is disabled, or was removed after this updater saw it installed.

        An updater that was started manually, with no plugin installed, keeps running.
        """
        with suppress(HerdrError):
            plugin = self._client.fetch_plugin_info()
            self._was_installed |= plugin is not None
            return self._was_installed and not (plugin and plugin.get("enabled"))
        return False


def _build_low_limit_notifications(
    agent_statuses: Iterable[AgentStatus], now: float
) -> dict[str, Notification]:
    """Build a notification for each low budget or quota, keyed so that a shared limit has one."""
    notifications = {}
    for agent_status in agent_statuses:
        if agent_status.launch and (budget := agent_status.budget) and budget.is_low:
            body = f"{budget.label}: {budget.amount} left. `codex-api usage` has the figures."
            limit_scope = agent_status.launch.id if budget.is_the_runs else agent_status.launch.budget
            notifications[f"{limit_scope} {budget.label}"] = Notification(
                "low", "A budget is nearly spent", body
            )
        for quota in agent_status.summary.quotas if agent_status.summary else ():
            if quota.is_low(now):
                body = f"{quota.used_percent:.0f}% of the {quota.window_name} window is used."
                if quota.resets_at is not None:
                    body += f" It resets in {format_duration(quota.resets_at - now)}."
                key = f"{quota.agent} {quota.account} {quota.window_minutes} {quota.limit}"
                notifications[key] = Notification(
                    "low", f"{quota.agent.capitalize()}'s quota is nearly used", body
                )
    return notifications
