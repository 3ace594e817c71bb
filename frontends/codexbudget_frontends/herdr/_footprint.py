"""Prints the Capability Footprint report: the schema overhead and usage of MCP servers and skills."""

from collections.abc import Sequence
from typing import Final

import click

from ccxray_core.analysis import Footprint
from ccxray_core.history import ToolUse

from .._cli._formatting import fit_to_width
from .._cli._output import print_table
from .._cli._tables import print_mcp_overhead

_RECOMMENDATION_DESCRIPTIONS: Final = {
    "deferred": "Its schemas are loaded only when asked for.",
    "observe": "Fewer than five sessions offered it, so nothing is suggested.",
    "keep": "At least half of its sessions used it.",
    "defer candidate": "Large and seldom used: consider turning it on only where it is needed.",
    "filter candidate": "Large, and few of its tools are used: consider offering only those.",
    "review": "Some use, and no clear saving.",
}


def print_capability_report(servers: Sequence[Footprint], skills: Sequence[ToolUse]) -> None:
    """Print the overhead of `servers`, a legend of recommendations and the calls of `skills`."""
    click.secho("Capability Footprint, over the last 7 days\n", bold=True)
    if servers:
        print_mcp_overhead(servers)
        print()
        for recommendation in dict.fromkeys(server.verdict for server in servers):
            print(f"{recommendation}: {_RECOMMENDATION_DESCRIPTIONS[recommendation]}")
    else:
        print("No MCP server was seen. Only a launch through ccxray shows which were offered.")
    if skills:
        print()
        print_table(
            [("skill", "calls"), *((fit_to_width(skill.name, 48).rstrip(), skill.calls) for skill in skills)]
        )
    print("\nThis shows use alone. Whether any of it helps the agent is unknown.")
