"""The `usage` and `report` commands, and the formatting of request records."""

from collections.abc import Sequence
from datetime import UTC, datetime

import click

from codexbudget import Budget, LimitUsage
from codexbudget.budget import Record, format_usd
from codexbudget.gate import UsageGroup

from .._cli._formatting import format_duration
from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_table, print_warning
from ._usage import format_pool_line, format_remaining, get_reconcile_hint, print_usage

# Each row is a label, an attribute name of `LimitUsage` and a description.
_BALANCE_ROWS = (
    ("confirmed", "settled", "reported by the provider, or reconciled"),
    ("reserved", "reserved", "held for requests in flight"),
    ("uncertain", "uncertain", "held for requests whose usage was lost"),
    ("carried", "carried", "from before: uncertain, or close to midnight"),
    ("baseline", "baseline", "used outside this ledger"),
    ("granted", "granted", "added for today"),
    ("margin", "margin", "withheld from daily_tokens"),
)


@click.command()
@json_option
def usage(as_json: bool) -> None:
    """Show each pool's remaining tokens for today."""
    print_usage(as_json=as_json)


@click.command()
@click.option(
    "--last",
    type=click.IntRange(0, 100_000),
    default=20,
    show_default=True,
    help="The number of requests to list.",
)
@json_option
def report(last: int, as_json: bool) -> None:
    """Show today's usage by model and run, the burn rate and recent requests."""
    budget = Budget.open()
    budget_report = budget.report(last)
    if as_json:
        print_json(budget_report.to_json())
        return
    print(f"{budget_report.usage.date} (UTC); resets at {budget_report.usage.resets_at:%Y-%m-%d %H:%M} UTC")
    for limit in budget_report.usage.limits:
        _print_limit_balance(limit)
    for heading, usage_groups in (("model", budget_report.models), ("run", budget_report.runs)):
        if usage_groups:
            print(f"\nToday by {heading}")
            rows = [
                (
                    group.name,
                    group.requests,
                    group.tokens,
                    format_group_cost(group),
                    group.agent or "",
                    group.folder or "",
                )
                for group in usage_groups
            ]
            print_table([(heading, "requests", "tokens", "cost", "", ""), *rows], indent="  ")
    if budget_report.recent:
        print("\nRecent requests, newest first (times in UTC)")
        _print_requests(budget_report.recent)
    if budget_report.uncertain or budget_report.overruns:
        print_warning(f"Some requests need reconciling: {get_reconcile_hint(budget.installation)}.")
    if unapproved_edit := budget.installation.policy.find_unapproved_edit():
        print_warning(str(unapproved_edit))


def _print_limit_balance(limit: LimitUsage) -> None:
    """Print the remaining amount of `limit`, the components of its balance and its burn rate."""
    print(
        f"\n{format_pool_line(limit)}"
        if limit.unit == "tokens"
        else f"\nDollars {limit.label}: {format_remaining(limit)}"
    )
    amounts = {field: limit.shown(getattr(limit, field)) for _, field, _ in _BALANCE_ROWS}
    width = max(map(len, amounts.values()))
    rows = [
        (label, amounts[field].rjust(width), description)
        for label, field, description in _BALANCE_ROWS
        if getattr(limit, field) or field not in ("granted", "margin")
    ]
    print_table(rows, indent="  ")
    if limit.per_hour:
        projection = "it lasts until the reset"
        if limit.seconds_left is not None:
            projection = (
                f"it runs out in {format_duration(max(60, limit.seconds_left))}"
                if limit.seconds_left
                else "it is used up"
            )
        print(f"  Burn rate: {limit.shown(limit.per_hour)} an hour; {projection}.")


def format_group_cost(usage_group: UsageGroup) -> str:
    """Format the cost of `usage_group`, as a lower bound if some of its tokens are unpriced."""
    if usage_group.unpriced_tokens and not usage_group.micro_usd:
        return "unpriced"
    cost_text = format_usd(usage_group.micro_usd, round_up=True)
    return f"at least {cost_text}" if usage_group.unpriced_tokens else cost_text


def _print_requests(records: Sequence[Record]) -> None:
    rows: list[Sequence[str | int | None]] = [
        ("started", "model", "phase", "input", "cache", "output", "charged", "cost", "")
    ]
    for record in records:
        token_usage = record.usage
        counters = (
            (token_usage.context_tokens, token_usage.cache_read_tokens, token_usage.output_tokens)
            if token_usage
            else (None,) * 3
        )
        rows.append(
            (
                format_utc_time(record.started_at),
                record.model,
                record.phase,
                *counters,
                record.charged_tokens,
                format_charged_cost(record),
                record.note or "",
            )
        )
    print_table(rows, indent="  ")


def format_charged_cost(record: Record) -> str:
    """Format the dollars charged for `record`, rounded up, or return "unpriced"."""
    return (
        "unpriced"
        if (cost_micro_usd := record.charged_micro_usd) is None
        else format_usd(cost_micro_usd, round_up=True)
    )


def format_utc_time(timestamp: float) -> str:
    """Format the Unix `timestamp` as `MM-DD HH:MM:SS` in UTC."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%m-%d %H:%M:%S}"
