"""The `baseline` and `reconcile` commands, which correct the ledger with usage that it did not observe."""

import click

from ccxray_core import pluralize
from codexbudget import Installation
from codexbudget.budget import Record
from codexbudget.gate import ReconciliationOutcome

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_lines, print_table
from ._options import parse_pool_tokens, parse_token_count, usd_month_option, usd_today_option
from ._reports import format_charged_cost, format_utc_time
from ._usage import format_usage_lines


@click.command()
@click.argument("tokens_by_pool", nargs=-1, callback=parse_pool_tokens, metavar="[POOL=TOKENS]...")
@usd_today_option
@usd_month_option
def baseline(tokens_by_pool: dict[str, int], usd_today: str | None, usd_month: str | None) -> None:
    """Record usage outside codex-api: a pool's tokens today, or dollars."""
    if not tokens_by_pool and usd_today is None and usd_month is None:
        raise click.UsageError("Pass POOL=TOKENS, --usd-today or --usd-month.")
    accounts = Installation().accounts
    accounts.set_baselines(tokens_by_pool, usd_today=usd_today, usd_month=usd_month)
    print(*format_usage_lines(accounts.get_usage()), sep="\n")


@click.command()
@click.argument("request_ids", nargs=-1)
@click.option("--all", "resolve_all", is_flag=True, help="Resolve every uncertain hold.")
@click.option("--used", is_flag=True, help="Charge the whole hold, on the day that it ran.")
@click.option("--unused", is_flag=True, help="Charge nothing: the provider did not bill it.")
@click.option("--actual", type=parse_token_count, metavar="TOKENS", help="Charge what the provider billed.")
@click.option("--usd", metavar="AMOUNT", help="With --actual: the cost. Default: the maximum possible.")
@click.option("--reason", help="How you determined the usage. It is stored in the ledger.")
@click.option("--acknowledge", is_flag=True, help="Resume requests after usage exceeded a hold.")
@click.option("--new-ledger", is_flag=True, help="Create a new ledger to replace a lost one.")
@click.option(
    "--baseline",
    multiple=True,
    callback=parse_pool_tokens,
    metavar="POOL=TOKENS",
    help="With --new-ledger: today's usage so far. An omitted pool counts as exhausted.",
)
@click.option("--usd-today", metavar="AMOUNT", help="With --new-ledger: today's dollars so far.")
@click.option("--usd-month", metavar="AMOUNT", help="With --new-ledger: this month's dollars so far.")
@json_option
def reconcile(
    request_ids: tuple[str, ...],
    resolve_all: bool,
    used: bool,
    unused: bool,
    actual: int | None,
    usd: str | None,
    reason: str | None,
    acknowledge: bool,
    new_ledger: bool,
    baseline: dict[str, int],
    usd_today: str | None,
    usd_month: str | None,
    as_json: bool,
) -> None:
    """List or resolve uncertain holds, overruns and a lost ledger."""
    resolution_options: list[ReconciliationOutcome | None] = [
        "used" if used else None,
        "unused" if unused else None,
        actual,
    ]
    resolutions = [resolution for resolution in resolution_options if resolution is not None]
    is_resolving = bool(request_ids or resolve_all or resolutions or reason)
    if is_resolving:
        if request_ids and resolve_all:
            raise click.UsageError("Pass request ids or --all, not both.")
        if not (request_ids or resolve_all):
            raise click.UsageError("Pass request ids or --all to select the holds to resolve.")
        if len(resolutions) != 1:
            raise click.UsageError("Pass exactly one of --used, --unused and --actual.")
        if not reason:
            raise click.UsageError("Pass --reason to record how you determined the usage.")
    if usd and actual is None:
        raise click.UsageError("--usd requires --actual.")
    if (baseline or usd_today or usd_month) and not new_ledger:
        raise click.UsageError(
            "--baseline, --usd-today and --usd-month require --new-ledger. "
            "For an existing ledger, use `codex-api baseline`."
        )
    installation, messages = Installation(), []
    if new_ledger:
        installation.replace_lost_ledger(baseline, usd_today=usd_today, usd_month=usd_month)
        messages.append("Started a new ledger. `codex-api baseline` corrects the usage so far.")
    if is_resolving:
        resolved_records = installation.accounts.reconcile(
            request_ids or None, resolutions[0], reason or "", usd=usd
        )
        messages.append(f"Reconciled {pluralize(len(resolved_records), 'request')}.")
    if acknowledge:
        messages.append(
            f"Acknowledged {pluralize(len(installation.accounts.acknowledge_overruns()), 'overrun')}."
        )
    report = installation.accounts.get_report(0)
    if as_json:
        print_json({key: report.to_json()[key] for key in ("uncertain", "overruns")})
        return
    for line in messages:
        print(line)
    if report.uncertain:
        print("Uncertain: compare with the provider's usage page, then resolve as in `reconcile --help`.")
        print_lines(line for record in report.uncertain for line in _format_uncertain_hold(record))
    if report.overruns:
        print("Usage exceeded the hold. Requests are paused until `codex-api reconcile --acknowledge`.")
        rows = [
            (
                overrun.id,
                format_utc_time(overrun.started_at),
                overrun.model,
                overrun.charged_tokens,
                "used",
                overrun.held_tokens,
                "held",
                format_charged_cost(overrun),
            )
            for overrun in report.overruns
        ]
        print_table(rows, "  ")
    if not (report.uncertain or report.overruns):
        print("Nothing is waiting to be reconciled.")


def _format_uncertain_hold(record: Record) -> list[str]:
    """Return two lines that identify `record`, the size of its hold and why it is uncertain."""
    owner_text = "".join(
        f", {kind} {name}" for kind, name in (("member", record.member), ("run", record.run_id)) if name
    )
    response_id_text = f" The provider's response id is {record.response_id}." if record.response_id else ""
    return [
        f"  {record.id}  {format_utc_time(record.started_at)} UTC, {record.model}{owner_text}",
        f"    {record.held_tokens:,} held "
        f"({record.input_tokens:,} input + {record.max_output_tokens:,} output; "
        f"{format_charged_cost(record)}), as {record.note}.{response_id_text}",
    ]
