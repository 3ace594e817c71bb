"""The `team report` and `team requests` commands."""

import csv
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime

import attrs
import click

from codexbudget import Installation
from codexbudget.budget import format_usd
from codexbudget.team import AllocationRequest, AllocationUsage, Team

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_table


@click.command()
@click.option(
    "--day", type=click.DateTime(["%Y-%m-%d"]), help="Report this UTC day's usage, against today's limits."
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with dollars in millionths.")
def report(day: datetime | None, as_json: bool, as_csv: bool) -> None:
    """Show usage and limits by project and member."""
    if as_json and as_csv:
        raise click.UsageError("Pass --json or --csv, not both.")
    team_report = Team().report(day.date() if day else None)
    if as_json:
        print_json(team_report.to_json())
    elif as_csv:
        # Every name begins with a letter or a digit, so a spreadsheet cannot read a cell as a formula.
        rows = [
            ("date", *attrs.fields_dict(AllocationUsage)),
            *((team_report.date, *attrs.astuple(allocation)) for allocation in team_report.lines),
        ]
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
    else:
        print(f"{team_report.date} (UTC), revision {team_report.revision}\n")
        member_states = {member.name: member.state for member in team_report.members}
        visible_allocations = [
            allocation
            for allocation in team_report.lines
            if allocation.unit == "tokens" or allocation.allowance is not None or allocation.used
        ]
        heading = ("", "limit", "allowance", "used", "held", "remaining", "requests")
        table = [
            heading,
            *(_format_allocation_row(allocation, member_states) for allocation in visible_allocations),
        ]
        widths = [max(len(row[column]) for row in table) for column in range(len(heading))]
        print_table(
            [
                (*row[:2], *(cell.rjust(width) for cell, width in zip(row[2:], widths[2:], strict=True)))
                for row in table
            ]
        )
        if pending_requests := [
            allocation_request
            for allocation_request in team_report.petitions
            if allocation_request.state == "pending"
        ]:
            print("\nRequests for more. Answer with `codex-api team approve ID` or `decline ID`.")
            _print_allocation_requests(pending_requests)


@click.command()
@json_option
def requests(as_json: bool) -> None:
    """List today's requests for more budget: the whole team's, or a member's own."""
    installation = Installation()
    allocation_requests = (
        installation.membership.list_allocation_requests()
        if installation.membership
        else Team(installation).report().petitions
    )
    if as_json:
        print_json(
            {"requests": [attrs.asdict(allocation_request) for allocation_request in allocation_requests]}
        )
    elif allocation_requests:
        _print_allocation_requests(allocation_requests)
    else:
        print("There is no request for more today.")


def format_requested_amount(allocation_request: AllocationRequest) -> str:
    """Format the amount of `allocation_request` as tokens of a pool, or as dollars."""
    return (
        f"{allocation_request.amount:,} tokens of {allocation_request.pool}"
        if allocation_request.pool
        else format_usd(allocation_request.amount)
    )


def _print_allocation_requests(allocation_requests: Sequence[AllocationRequest]) -> None:
    print_table(
        [
            (request.id, request.member, format_requested_amount(request), request.state, request.reason)
            for request in allocation_requests
        ],
        indent="  ",
    )


def _format_allocation_row(allocation: AllocationUsage, member_states: Mapping[str, str]) -> tuple[str, ...]:
    """Format `allocation` as a table row, indented by level. A `+` marks a lower bound."""

    def format_amount(value: int | None) -> str:
        return "-" if value is None else f"{value:,}" if allocation.unit == "tokens" else format_usd(value)

    label = {
        "organisation": "Organisation",
        "project": f"  {allocation.name}",
        "member": f"    {allocation.name}",
    }[allocation.level]
    if allocation.level == "member" and member_states[allocation.name] != "active":
        label += f" ({member_states[allocation.name]})"
    used_text = format_amount(allocation.used) + "+" * bool(allocation.unpriced_tokens)
    held_text = format_amount(allocation.reserved + allocation.uncertain)
    return (
        label,
        allocation.limit,
        format_amount(allocation.allowance),
        used_text,
        held_text,
        format_amount(allocation.remaining),
        f"{allocation.requests:,}",
    )


COMMANDS = [report, requests]
