"""The `usage` and `quota` commands, which print totals and quota windows."""

import csv
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

import click

from ccxray_core import History, escape_for_display
from ccxray_core.analysis import plain
from ccxray_core.history import GROUPINGS, Filters, ToolUse

from .._cli._formatting import fit_to_width
from .._cli._history_import import open_updated_history
from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_table
from .._cli._tables import print_mcp_overhead, print_quotas, print_usage_groups, serialize_quotas
from ._filter_options import add_filter_options, build_filters, no_import_option
lazy from ._why import print_session_summary


@click.command()
@no_import_option
@json_option
def quota(no_import: bool, as_json: bool) -> None:
    """Show how much of each account's quota windows is used, and when they reset."""
    quotas, now = open_updated_history(no_import).quotas(), time.time()
    print_result(
        {"quotas": serialize_quotas(quotas, now)}, lambda: print_quotas(quotas, now), as_json=as_json
    )


@click.command()
@add_filter_options
@click.option(
    "--by", type=click.Choice(GROUPINGS, case_sensitive=False), help="Default: day; for a session, model."
)
@click.option("--tools", "with_tools", is_flag=True, help="Also show tool calls, skills and MCP servers.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print the groups as CSV; with --tools, the tools.")
def usage(by: str | None, with_tools: bool, as_json: bool, as_csv: bool, **options: Any) -> None:
    """Show tokens and cost, from live recordings and transcripts."""
    if as_json and as_csv:
        raise click.UsageError("Pass --json or --csv, not both.")
    filters, history = build_filters(options), open_updated_history(options["no_import"])
    by = by or ("model" if filters["session"] else "day")
    with history.snapshot():
        totals, groups = history.totals(**filters), history.groups(by, **filters)
        session_titles = (
            {session.id: session.title for session in history.sessions(**filters)} if by == "session" else {}
        )
    rows = [
        {by: key, **({"title": session_titles.get(key or "")} if by == "session" else {}), **group.to_json()}
        for key, group in groups.items()
    ]
    if as_csv and with_tools:
        _print_csv(ToolUse.field_names, (tool.to_dict() for tool in history.tools(**filters)))
    elif as_csv:
        _print_csv([by, *["title"] * (by == "session"), *totals.to_json()], rows)
    elif as_json:
        report: dict[str, object] = {"totals": totals.to_json(), "by": by, "groups": rows}
        if filters["session"]:
            report["session"] = plain(history.session(**filters))
        print_json(report | (_serialize_tool_usage(history, filters) if with_tools else {}))
    elif not totals.turns:
        is_filtered = any(value for name, value in filters.items() if name != "tz")
        print("No turns match." if is_filtered else "No turns yet. Run an agent, such as `ccxray claude`.")
    else:
        if filters["session"]:
            print_session_summary(history.session(**filters))
        print_usage_groups(by, groups, totals, session_titles)
        if with_tools:
            _print_tool_usage(history, filters)


def _serialize_tool_usage(history: History, filters: Filters) -> dict[str, object]:
    """Return the usage of tools, skills and MCP servers that matches `filters`, as JSON objects."""
    return {
        "tools": [tool.to_dict() for tool in history.tools(**filters)],
        "skills": [skill.to_dict() for skill in history.tools(skills=True, **filters)],
        "mcp_servers": [server.to_json() for server in history.footprint(**filters)],
    }


def _print_tool_usage(history: History, filters: Filters) -> None:
    """Print tables of the usage of tools, skills and MCP servers that matches `filters`."""
    for heading, tool_uses in (
        ("tool", history.tools(**filters)),
        ("skill", history.tools(skills=True, **filters)),
    ):
        if tool_uses:
            print()
            rows = [
                (
                    fit_to_width(tool.name + "+" * tool.is_lower_bound, 48).rstrip(),
                    tool.calls,
                    tool.failures,
                    tool.unknown,
                )
                for tool in tool_uses
            ]
            print_table([(heading, "calls", "failed", "unknown"), *rows])
    if servers := history.footprint(**filters):
        print()
        print_mcp_overhead(servers)


def _print_csv(columns: Iterable[str], rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.DictWriter(sys.stdout, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _format_csv_cell(value) for name, value in row.items()} for row in rows)


def _format_csv_cell(value: object) -> object:
    """Format a float in fixed-point notation and sanitize a string. Other values are unchanged.

    A spreadsheet evaluates a cell that starts like a formula, so such text gets a leading apostrophe. A
    terminal interprets escape sequences, so control characters are escaped.
    """
    if not isinstance(value, str):
        return f"{value:.9f}".rstrip("0").rstrip(".") if isinstance(value, float) else value
    text = escape_for_display(value, 4_096)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
