"""The `ccxray herdr` commands and `ccxray top`. The manifest's actions and panes run them too."""

import os
import shutil
import sys
import time
from contextlib import suppress
from typing import Any

import click

from ccxray_core import History, RecordError, escape_for_display
from ccxray_core.history import get_default_history_directory

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result
from . import _actions
from ._client import HerdrClient, HerdrError
from ._notifications import MODE_VARIABLE, MODES, read_notification_mode, set_notification_mode
lazy from .. import dashboard
lazy from .._cli._diagnostics import has_problem, print_diagnostics, serialize_diagnostics
lazy from .._cli._history_import import open_updated_history
lazy from .._cli._tables import print_quotas, print_usage_groups, serialize_quotas
lazy from ._agent_monitor import AgentMonitor, Scope
lazy from ._config import ConfigSection, HerdrConfigFile
lazy from ._doctor import run_diagnostics
lazy from ._footprint import print_capability_report
lazy from ._install import build_environment_script, link_plugin, unlink_plugin
lazy from ._mission_control import MissionControl
lazy from ._quick_start import QuickStart
lazy from ._refresh import refresh_badges
lazy from ._table import StatusTable
lazy from ._watcher import BadgeUpdater


class _PluginGroup(click.Group):
    """A click group that keeps errors visible when Herdr runs a command as an action or in a pane.

    An action's error opens a message pane. A pane's error is printed, and the pane waits for a key.
    """

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RecordError as error:
            if "HERDR_PLUGIN_ACTION_ID" in os.environ:
                _actions.show_message(HerdrClient(), str(error), in_new_pane=True)
            if "HERDR_PLUGIN_ENTRYPOINT_ID" not in os.environ:
                raise
            print(escape_for_display(error, 4000))
            _pause_if_plugin_pane()
            return 1


@click.group(cls=_PluginGroup)
def herdr() -> None:
    """Install the Herdr plugin, or run one of its actions."""


@herdr.command("install")
@click.option("--sidebar", is_flag=True, help="Also add the badge rows to Herdr's config.")
@click.option("--keys", is_flag=True, help="Also add prefix+m and prefix+shift+m.")
def install_plugin(sidebar: bool, keys: bool) -> None:
    """Link the plugin into Herdr. Run it again after an upgrade."""
    _print_and_notify(f"Linked the plugin at {link_plugin(HerdrClient(), get_default_history_directory())}.")
    is_requested: dict[ConfigSection, bool] = {"sidebar": sidebar, "keys": keys}
    for section in filter(is_requested.get, is_requested):
        _print_and_notify(_open_config_file().install_section(section))
    # Linking triggers no hook, so running agents would have no badge until their next event.
    with suppress(HerdrError):
        refresh_badges()
    if not sidebar:
        _print_and_notify("To see the badges, run `ccxray herdr sidebar install`.")
    _print_and_notify("In Herdr, `ccxray herdr quick-start` checks the rest and launches an agent.")


@herdr.command("uninstall")
def uninstall_plugin() -> None:
    """Remove the badge rows, the key bindings and the plugin link. The history is not deleted."""
    _print_and_notify(_open_config_file().remove_section("keys"))
    _print_and_notify(_open_config_file().remove_section("sidebar"))
    unlink_plugin(HerdrClient())
    _print_and_notify("Unlinked the plugin.")


def _add_config_command(section: ConfigSection, help_text: str) -> None:
    """Register the `herdr` subcommand that installs or removes `section` of Herdr's config."""

    @herdr.command(section, help=help_text)
    @click.argument("change", type=click.Choice(["install", "remove"]))
    def edit_config(change: str) -> None:
        _print_and_notify(
            _open_config_file().install_section(section)
            if change == "install"
            else _open_config_file().remove_section(section)
        )


_add_config_command("sidebar", "Add the badge rows to Herdr's config, or remove them.")
_add_config_command("keys", "Add two key bindings to Herdr's config, or remove them.")


@herdr.command("notifications")
@click.argument("mode", type=click.Choice(MODES, case_sensitive=False), required=False)
def configure_notifications(mode: str | None) -> None:
    """Show or choose which notifications are sent."""
    if mode:
        set_notification_mode(get_default_history_directory(), mode)
    effective_mode = read_notification_mode(get_default_history_directory())
    _print_and_notify(
        effective_mode
        if mode in (None, effective_mode)
        else f"{effective_mode}, as long as {MODE_VARIABLE} is set"
    )


@herdr.command("quick-start")
def run_quick_start() -> None:
    """Check the installation, and launch with one key."""
    if not _has_terminal():
        raise RecordError("Quick Start needs a terminal. `ccxray herdr doctor` prints its checks.")
    QuickStart(HerdrClient(), History.open()).run()


@herdr.command("launch")
@click.argument("launcher", type=click.Choice(_actions.LAUNCHERS))
def launch_agent(launcher: str) -> None:
    """Start an agent in a new tab."""
    _actions.launch_agent(HerdrClient(), launcher)


@herdr.command("open")
@click.argument("pane", type=click.Choice(_actions.PANE_ENTRYPOINTS))
def open_pane(pane: str) -> None:
    """Open one of the plugin's screens in a new tab."""
    _actions.open_pane(HerdrClient(), pane)


@herdr.command("mission-control")
@json_option
def run_mission_control(as_json: bool) -> None:
    """Rank this workspace's agents by which needs you first."""
    _show_agents(_create_monitor(HerdrClient()), None, as_json)


@click.command()
@json_option
def top(as_json: bool) -> None:
    """Rank the running agents by which needs you first."""
    _show_agents(_create_monitor(HerdrClient() if os.environ.get("HERDR_ENV") else None), "sessions", as_json)


@herdr.command("focus-attention")
def focus_attention() -> None:
    """Go to the agent that needs you most, in any workspace."""
    client = HerdrClient()
    panes = [
        agent_status.pane
        for agent_status in _create_monitor(client).collect_statuses("herdr")
        if agent_status.pane and agent_status.attention.level != "green"
    ]
    # Prefer an unfocused pane, so that repeating the action moves on from the most urgent one.
    if pane := min(panes, key=lambda candidate: candidate.is_focused, default=None):
        client.focus_pane(pane)
    else:
        _print_and_notify("No agent needs you.")


@herdr.command("open-dashboard")
def open_dashboard() -> None:
    """Open the dashboard, at the focused pane's session."""
    client, pane_id = HerdrClient(), _actions.read_plugin_context().get("focused_pane_id")
    focused_session_ids = (
        agent_status.session_id
        for agent_status in _create_monitor(client).collect_statuses("herdr")
        if agent_status.summary
        and (pane := agent_status.pane)
        and (pane.id == pane_id if pane_id else pane.is_focused)
    )
    url = dashboard.open_dashboard(next(focused_session_ids, None))
    if "HERDR_PLUGIN_ACTION_ID" not in os.environ:
        print(url)
    elif not dashboard.has_browser():
        # The URL contains a login credential, so it must not go to stdout, which Herdr logs.
        _actions.show_message(client, f"There is no browser here. Open {url}", in_new_pane=True)


@herdr.command("refresh-badges")
def refresh() -> None:
    """Update every badge, and start the process that keeps them current."""
    refresh_badges()


@herdr.command("usage-summary")
@json_option
def show_usage_summary(as_json: bool) -> None:
    """Show the last week by day and by project, and the quotas."""
    history = open_updated_history(no_import=False)
    with history.snapshot():
        totals = history.totals(since="7d")
        groups = {grouping: history.groups(grouping, since="7d") for grouping in ("day", "project")}
    if as_json:
        rows = {
            f"{grouping}s": [
                {grouping: key, **group_totals.to_json()} for key, group_totals in groups[grouping].items()
            ]
            for grouping in groups
        }
        quotas = serialize_quotas(history.quotas(), time.time())
        print_json({"totals": totals.to_json(), **rows, "quotas": quotas})
        return
    click.secho("The last 7 days", bold=True)
    for grouping in groups if totals.turns else ():
        print_usage_groups(grouping, groups[grouping], totals)
        print()
    if not totals.turns:
        print("No turns.\n")
    print_quotas(history.quotas(), time.time())
    _pause_if_plugin_pane()


@herdr.command("capability-footprint")
@json_option
def show_capability_footprint(as_json: bool) -> None:
    """Compare each MCP server's and skill's cost with its usage."""
    history = open_updated_history(no_import=False)
    servers, skills = history.footprint(since="7d"), history.tools(skills=True, since="7d")
    if as_json:
        print_json(
            {
                "mcp_servers": [mcp_server.to_json() for mcp_server in servers],
                "skills": [skill.to_dict() for skill in skills],
            }
        )
    else:
        print_capability_report(servers, skills)
        _pause_if_plugin_pane()


@herdr.command("doctor")
@json_option
def run_doctor(as_json: bool) -> int:
    """Check Herdr, the command, the hub, recent usage and each pane."""
    diagnostics = run_diagnostics(HerdrClient(), History.open())
    print_result(serialize_diagnostics(diagnostics), lambda: print_diagnostics(diagnostics), as_json=as_json)
    if not as_json:
        _pause_if_plugin_pane()
    return 1 if has_problem(diagnostics) else 0


@herdr.command("message", hidden=True)
def print_message() -> None:
    """Print the message that an action passed to this pane in the environment."""
    print(escape_for_display(os.environ.get(_actions.MESSAGE_VARIABLE, ""), 4000))
    _pause_if_plugin_pane()


@herdr.command("watch", hidden=True)
def run_badge_updater() -> None:
    """Run the badge updater until no agent remains."""
    BadgeUpdater(HerdrClient(), History.open()).run()


@herdr.command("environment", hidden=True)
def print_environment_script() -> None:
    """Print the shell script that the plugin's `run` script sources."""
    sys.stdout.buffer.write(os.fsencode(build_environment_script(get_default_history_directory()) + "\n"))


def _open_config_file() -> HerdrConfigFile:
    return HerdrConfigFile(HerdrClient(), get_default_history_directory())


def _create_monitor(client: HerdrClient | None) -> AgentMonitor:
    return AgentMonitor(History.open(), client, _actions.get_workspace_id())


def _show_agents(monitor: AgentMonitor, scope: Scope | None, as_json: bool) -> None:
    """Show the agents in `scope`: as JSON, in Mission Control on a terminal, or else as a table.

    A `scope` of None means the narrowest scope of `monitor`.
    """
    scope = scope or monitor.scopes[0]
    if as_json:
        print_json({"agents": [agent_status.to_json() for agent_status in monitor.collect_statuses(scope)]})
    elif _has_terminal():
        if not _actions.is_textual_installed():
            raise RecordError(_actions.MISSING_EXTRA_MESSAGE)
        MissionControl(monitor, scope).run()
    else:
        table = StatusTable(
            shutil.get_terminal_size().columns, agent_statuses := monitor.collect_statuses(scope)
        )
        print(table.format_heading() if agent_statuses else "No agent is running.")
        for line in (line for agent_status in agent_statuses for line in table.render_row(agent_status)):
            print("".join(text for text, _ in line))


def _print_and_notify(text: str) -> None:
    """Print `text`, and also send it as a notification if Herdr ran this command as an action."""
    print(escape_for_display(text, 4000))
    if "HERDR_PLUGIN_ACTION_ID" in os.environ:
        _actions.show_message(HerdrClient(), text, in_new_pane=False)


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _pause_if_plugin_pane() -> None:
    """Wait for a key press in a plugin pane, which Herdr closes when its command exits."""
    if "HERDR_PLUGIN_ENTRYPOINT_ID" in os.environ:
        click.pause(click.style("\nPress any key to close.", dim=True))
