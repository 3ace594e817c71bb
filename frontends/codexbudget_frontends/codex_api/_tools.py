"""The `tools` commands, which manage the agent's reviewed tools without calling a provider."""

import click

from ccxray_core import pluralize
from codexbudget import Installation

from .._cli._lazy_group import json_option
from .._cli._output import print_json


@click.group()
def tools() -> None:
    """Show and enable the agent's fetch and search tools."""


@tools.command()
@json_option
def status(as_json: bool) -> None:
    """Show which tools are ready, and what the others need."""
    tool_status = Installation().get_tools_status()
    if as_json:
        print_json(tool_status)
        return
    fetch_hosts = ", ".join(tool_status["fetch_hosts"])
    print(f"fetch:  {fetch_hosts or 'off. Add hosts to tools.fetch_hosts in the policy.'}")
    print(
        "search:",
        tool_status["search_problem"] or f"{tool_status['search_calls_left']:,} calls left this month",
    )


@tools.command()
@click.option("--evidence", required=True, help="Where you saw that the plan is free and cannot be charged.")
@click.option(
    "--calls", type=int, required=True, help="How many calls codex-api may make this month, in total."
)
def verify(evidence: str, calls: int) -> None:
    """Record that the search key is free, with paid use and top-ups off."""
    Installation().get_search_quota().record_evidence(evidence=evidence, calls=calls)
    print("Recorded, for this key until the month ends (UTC).")


@tools.command()
def resolve() -> None:
    """Resume searching after a call whose cost is unknown. The call stays debited."""
    print(f"Resolved {pluralize(Installation().get_search_quota().confirm_debits(), 'call')}.")
