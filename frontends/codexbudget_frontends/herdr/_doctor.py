"""Diagnostics for the Herdr plugin, shown by `ccxray herdr doctor` and Quick Start."""

import shutil
from collections.abc import Iterator
from typing import Final

from ccxray_core import Check, History, RecordError, pluralize
from ccxray_core.hub import diagnose

from ._actions import MISSING_EXTRA_MESSAGE, find_own_executable, is_textual_installed
from ._badge import TOKEN_NAMES
from ._client import PLUGIN_ID, HerdrClient, HerdrError, parse_version
from ._config import HerdrConfigFile
from ._notifications import read_notification_mode
from ._pane_matching import match_panes
from ._refresh import is_updater_running

_MIN_HERDR_VERSION: Final = (0, 8)


def check_installation(client: HerdrClient) -> Iterator[Check]:
    """Check Herdr, the plugin, the `ccxray` executable and the `herdr` extra, in that order."""
    yield from _check_herdr(client)
    try:
        executable = find_own_executable("ccxray")
    except RecordError as error:
        yield Check("command", "problem", str(error))
    else:
        yield Check("command", "ok", executable + ("" if shutil.which("ccxray") else " (not on PATH)"))
    if not is_textual_installed():
        yield Check("screens", "note", MISSING_EXTRA_MESSAGE)


def run_diagnostics(client: HerdrClient, history: History) -> list[Check]:
    """Check the installation, hub, recent usage, config and, if Herdr is usable, each pane."""
    # The diagnostics that are excluded here are left to `ccxray doctor`.
    hub_diagnostics = (
        diagnostic
        for diagnostic in diagnose(history.path)
        if diagnostic.name not in ("import", "wire", "cleanup")
    )
    diagnostics = [*check_installation(client), *hub_diagnostics]
    for name, pending_diagnostics in (
        ("usage", _check_recent_usage(history)),
        ("config", _check_config(client, history)),
    ):
        diagnostics += _collect_diagnostics(name, pending_diagnostics)
    if diagnostics[0].status == "ok":
        diagnostics += _collect_diagnostics("pane", _check_panes(client, history))
    return diagnostics


def _collect_diagnostics(name: str, diagnostics: Iterator[Check]) -> list[Check]:
    """Return `diagnostics` as a list or, on `RecordError`, one failed diagnostic called `name`."""
    try:
        return list(diagnostics)
    except RecordError as error:
        return [Check(name, "problem", str(error))]


def _check_herdr(client: HerdrClient) -> Iterator[Check]:
    """Check that a supported Herdr version is running and has the plugin enabled."""
    try:
        version = client.fetch_version()
    except HerdrError as error:
        yield Check("herdr", "problem", str(error))
        return
    if parse_version(version) < _MIN_HERDR_VERSION:
        yield Check("herdr", "problem", f"Herdr {version} is too old. Upgrade it to 0.8 or newer.")
        return
    yield Check("herdr", "ok", f"{version}, at {client.socket_path}")
    try:
        plugin = client.fetch_plugin_info()
    except HerdrError as error:
        yield Check("plugin", "note", str(error))
        return
    if plugin is None:
        yield Check("plugin", "problem", "The plugin is not installed. Run `ccxray herdr install`.")
    elif not plugin.get("enabled"):
        yield Check("plugin", "problem", f"The plugin is disabled. Run `herdr plugin enable {PLUGIN_ID}`.")
    elif plugin.get("warnings"):
        yield Check("plugin", "note", " ".join(plugin["warnings"]))
    else:
        yield Check("plugin", "ok", str(plugin.get("plugin_root")))


def _check_recent_usage(history: History) -> Iterator[Check]:
    totals = history.totals(since="24h")
    if totals.turns:
        yield Check("usage", "ok", f"{pluralize(totals.turns, 'turn')} in the last 24 hours, {totals.cost}")
    else:
        yield Check("usage", "note", "No turns in the last 24 hours.")


def _check_config(client: HerdrClient, history: History) -> Iterator[Check]:
    """Check the sidebar rows, key bindings and notification delivery in Herdr's config."""
    config_file = HerdrConfigFile(client, history.path)
    if config_file.has_section("sidebar"):
        yield Check("sidebar", "ok", str(config_file.path))
    else:
        yield Check("sidebar", "note", "Badges are hidden until you run `ccxray herdr sidebar install`.")
    if keys_by_action := config_file.read_bound_keys():
        yield Check("keys", "ok", ", ".join(f"{key} {action}" for action, key in keys_by_action.items()))
    else:
        yield Check("keys", "note", "No keys are bound. `ccxray herdr keys install` adds two.")
    mode = read_notification_mode(history.path)
    if mode != "off" and not config_file.has_toasts_enabled():
        yield Check(
            "notify", "note", 'Herdr shows no notifications until its config has ui.toast.delivery = "herdr".'
        )
    else:
        yield Check("notify", "ok", mode)


def _check_panes(client: HerdrClient, history: History) -> Iterator[Check]:
    """Check that each agent's pane is matched and has a badge, and that the badge updater runs."""
    pane_matches = match_panes(client, history.path, client.fetch_snapshot().panes)
    for pane_match in pane_matches:
        pane, launch = pane_match.pane, pane_match.launch
        pane_label = f"{pane.name} ({pane.id})"
        if not (launch or pane_match.native_session_id):
            next_step = f"Launch it from Quick Start, or run `herdr integration install {pane.agent}`."
            yield Check("pane", "note", f"{pane_label} is not linked. {next_step}")
        elif pane.tokens.keys().isdisjoint(TOKEN_NAMES):
            yield Check("pane", "problem", f"{pane_label} has no badge. Run `ccxray herdr refresh-badges`.")
        else:
            yield Check("pane", "ok", f"{pane_label} is linked by its {'launch' if launch else 'session id'}")
    if not pane_matches:
        yield Check("pane", "ok", "no agent is running")
    elif not is_updater_running(client, history.path):
        yield Check(
            "watcher", "note", "The badge updater is not running. `ccxray herdr refresh-badges` starts it."
        )
