"""The agent launchers and the `serve`, `open`, `status` and `doctor` commands."""

import os
import sys

import attrs
import click

from ccxray_core import escape_for_display
from ccxray_core.agents import AGENTS
lazy from ccxray_core.hub import Hub, diagnose, launch, running_hubs

from .. import dashboard
from .._cli._app import run_click_command
from .._cli._history_import import open_updated_history
from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_table, print_warning
lazy from .._cli._diagnostics import has_problem, print_diagnostics, serialize_diagnostics
lazy from .._cli._signals import catch_shutdown_signals

_port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="Use a dedicated hub on this port of 127.0.0.1. 0 selects any free port.",
)
_no_browser_option = click.option("--no-browser", is_flag=True, help="Do not open the dashboard.")
_no_bodies_option = click.option(
    "--no-bodies", is_flag=True, help="Record counters, names and sizes, and no text."
)


@click.command(
    "ccxray", context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]}
)
@_port_option
@_no_browser_option
@_no_bodies_option
@click.argument("argv", nargs=-1, metavar=f"{'|'.join(AGENTS)} [ARGS]", type=click.UNPROCESSED)
def launch_agent(port: int | None, no_browser: bool, no_bodies: bool, argv: tuple[str, ...]) -> int:
    """Run an agent and record it. Everything after the agent's name is passed to the agent."""
    if argv[:1] == ("serve",):
        serve_defaults = {"port": port, "no_browser": no_browser, "no_bodies": no_bodies}
        return run_click_command(serve, argv[1:], "ccxray serve", default_map=serve_defaults)
    if not argv or argv[0] not in AGENTS:
        raise click.UsageError(
            f"--port, --no-browser and --no-bodies must be followed by {', '.join(AGENTS)} or serve."
        )
    on_new_hub = dashboard.launch_browser if _should_open_browser(no_browser) else None
    return launch(
        argv[0],
        argv[1:],
        port=port,
        keep_bodies=not no_bodies,
        tell=print_warning,
        on_new_hub=on_new_hub,
        hub_command=dashboard.HUB_COMMAND,
    )


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="The port on 127.0.0.1. Default: 5577, if it is free."
)
@_no_browser_option
@_no_bodies_option
@json_option
def serve(port: int | None, no_browser: bool, no_bodies: bool, as_json: bool) -> None:
    """Run a hub that records any client configured with its base URL."""
    with (
        catch_shutdown_signals() as shutdown_signals,
        Hub(
            port=port, keep_bodies=not no_bodies, on_problem=print_warning, dashboard=dashboard.Dashboard()
        ) as running_hub,
    ):
        if as_json:
            print_json({"dashboard": running_hub.dashboard, "base_urls": running_hub.base_urls})
        else:
            print_table([("dashboard", running_hub.dashboard), *running_hub.base_urls.items()])
            sys.stdout.flush()
            print_warning("Recording. Set each client's base URL to its URL above. Press Ctrl+C to stop.")
            if _should_open_browser(no_browser):
                dashboard.launch_browser(running_hub.write_redirect_page())
        shutdown_signals.wait()


@click.command("open")
@click.option("--session", help="latest, costliest, a session id prefix, or words from a title.")
@click.option("--no-browser", is_flag=True, help="Print the URL without opening it.")
@json_option
def open_dashboard(session: str | None, no_browser: bool, as_json: bool) -> None:
    """Open the dashboard, starting a hub if none is running."""
    with open_updated_history(no_import=False) as history:
        session_id = history.session(session=session).id if session else None
    url = dashboard.open_dashboard(session_id, use_browser=not (no_browser or as_json))
    print_result({"dashboard": url}, url, as_json=as_json)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the running hubs, their launches and the dashboard URL."""
    hubs = running_hubs()
    if as_json:
        print_json({"running": bool(hubs), "hubs": [attrs.asdict(hub_status) for hub_status in hubs]})
        return
    if not hubs:
        print("No hub is running. `ccxray claude`, `ccxray codex` or `ccxray grok` starts one.")
    for hub_status in hubs:
        print(f"Hub on port {hub_status.port} ({hub_status.kind}, process {hub_status.pid})")
        print(f"  {hub_status.dashboard}")
        if hub_status.launches:
            rows = [(entry.agent or "any", entry.requests, entry.cwd or "") for entry in hub_status.launches]
            print_table([("Agent", "Requests", "Directory"), *rows], indent="  ")
        for error_message in filter(None, (entry.problem for entry in hub_status.launches)):
            print(f"  {escape_for_display(error_message, 2000)}")


@click.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check that recording can work on this machine, without calling a provider."""
    diagnostics = diagnose()
    print_result(serialize_diagnostics(diagnostics), lambda: print_diagnostics(diagnostics), as_json=as_json)
    return 1 if has_problem(diagnostics) else 0


def _should_open_browser(no_browser: bool) -> bool:
    # Inside Herdr the plugin already shows each pane's status and has an action that opens the dashboard.
    return (
        not no_browser and sys.stdout.isatty() and "HERDR_ENV" not in os.environ and dashboard.has_browser()
    )
