"""The `session` and `grant` commands, which inspect runs and let a stopped run continue."""

from collections.abc import Iterator

import click

from ccxray_core import pluralize
from codexbudget import Installation, SandboxError
from codexbudget.gate import RunReport

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_lines, print_table
from ._options import parse_token_count
from ._reports import format_charged_cost, format_group_cost, format_utc_time
from ._usage import format_remaining, format_usage_lines, get_reconcile_hint

_MAX_RUNS_WITH_LISTED_SESSIONS = 100
_run_argument = click.argument("run", default="last")


@click.command()
@click.option("--tokens", "token_count", type=parse_token_count, metavar="N", help="Tokens to add.")
@click.option("--usd", metavar="AMOUNT", help="Dollars to add.")
@click.option("--requests", type=click.IntRange(1), metavar="N", help="Requests to add to a run.")
@click.option("--pool", help="The pool that receives the tokens. Default: the default model's pool.")
@click.option(
    "--run", metavar="RUN", help="Add to this run's limits instead of today's. RUN is an id or `last`."
)
@click.option("--reason", default="", help="A note to store in the ledger.")
@json_option
def grant(
    token_count: int | None,
    usd: str | None,
    requests: int | None,
    pool: str | None,
    run: str | None,
    reason: str,
    as_json: bool,
) -> None:
    """Add tokens or dollars to today, or to one run."""
    installation = Installation()
    usage = installation.accounts.grant(
        tokens=token_count,
        usd=usd,
        requests=requests,
        pool=pool,
        run=run,
        folder=_find_current_project(installation),
        reason=reason,
    )
    if as_json:
        print_json(usage.to_json())
        return
    deficit_messages = [
        f"{limit.id} is still {limit.shown(limit.over)} over." for limit in usage.limits if limit.over
    ]
    status_message = " ".join(deficit_messages) or "A waiting agent continues with its next prompt."
    print(f"Granted. {status_message}", *format_usage_lines(usage), sep="\n")


@click.group()
def session() -> None:
    """List runs, or continue one. No model is called."""


@session.command("list")
@click.option(
    "--last",
    type=click.IntRange(1, 10_000),
    default=20,
    show_default=True,
    help="The number of runs to list.",
)
@json_option
def list_runs(last: int, as_json: bool) -> None:
    """List the latest runs, with their usage and remaining limits."""
    reports = Installation().accounts.runs(last)
    if as_json:
        print_json({"runs": [report.to_json() for report in reports]})
    elif not reports:
        print("No run has made a request yet.")
    else:
        rows = [
            (
                report.run.id,
                format_utc_time(report.run.started_at),
                report.run.agent or "-",
                report.used.requests,
                report.used.tokens,
                format_group_cost(report.used),
                _format_run_state(report),
                report.run.folder or "-",
            )
            for report in reports
        ]
        print_table(
            [("run", "started (UTC)", "agent", "requests", "tokens", "cost", "state", "directory"), *rows]
        )


@session.command("handoff")
@_run_argument
@json_option
def show_handoff(run: str, as_json: bool) -> None:
    """Show the state of RUN, by default the last one, and how to continue it."""
    installation = Installation()
    report = installation.accounts.run(run, folder=_find_current_project(installation))
    if as_json:
        print_json(report.to_json() | {"resume": report.resume_command})
        return
    print_lines(_format_handoff(installation, report))


@session.command("native")
@click.argument("run", required=False)
@json_option
def list_native_sessions(run: str | None, as_json: bool) -> None:
    """List the agents' own session ids, for RUN or for this project."""
    installation = Installation()
    project_directory = _find_current_project(installation)
    reports = (
        [installation.accounts.run(run, folder=project_directory)]
        if run
        else installation.accounts.runs(_MAX_RUNS_WITH_LISTED_SESSIONS, folder=project_directory)
    )
    rows = [
        (session_id, report.run.agent, report.run.id, report.run.folder)
        for report in reports
        for session_id in reversed(report.sessions)
    ]
    if as_json:
        print_json(
            {"sessions": [dict(zip(("id", "agent", "run", "folder"), row, strict=True)) for row in rows]}
        )
    elif rows:
        print_table(
            [[cell or "-" for cell in row] for row in [("session", "agent", "run", "directory"), *rows]]
        )
    else:
        print("No session has made a request yet.")


@session.command("continue")
@_run_argument
def continue_run(run: str) -> None:
    """Unpause RUN, by default the last one. Its limits still apply."""
    installation = Installation()
    previous_run = installation.accounts.continue_run(run, folder=_find_current_project(installation))
    command = installation.accounts.run(previous_run.id).resume_command
    print_lines(
        [
            f"Run {previous_run.id} {'may send again' if previous_run.pause_code else 'was not paused'}.",
            *([f"If its agent has exited, resume with: {command}"] if command else ()),
        ]
    )


def _find_current_project(installation: Installation) -> str | None:
    """Return the approved project that contains the current directory, or None."""
    try:
        return str(installation.projects.find_enclosing_project("."))
    except SandboxError:
        return None


def _format_handoff(installation: Installation, report: RunReport) -> Iterator[str]:
    """Yield lines with the usage, limits, last request and uncertain holds of the run in `report`."""
    run, run_usage = report.run, report.used
    yield f"Run {run.id}: {run.agent or 'a client'} in {run.folder or 'no sandbox'}"
    yield (
        f"Used: {pluralize(run_usage.requests, 'request')}, {run_usage.tokens:,} tokens, "
        f"{format_group_cost(run_usage)}"
    )
    for limit in report.limits:
        yield f"Limit: {format_remaining(limit)}"
    if record := report.last:
        yield f"Last request: {format_utc_time(record.started_at)} UTC, {record.model}, {record.phase}"
    if report.stop:
        yield f"Stopped: {report.stop}"
    for record in report.uncertain:
        yield (
            f"Uncertain: {record.id} holds {record.held_tokens:,} tokens ({format_charged_cost(record)}), "
            f"as {record.note}. To free it, {get_reconcile_hint(installation)}."
        )
    yield from format_usage_lines(installation.accounts.get_usage())
    if command := report.resume_command:
        yield f"Resume with: {command}"


def _format_run_state(report: RunReport) -> str:
    """Return "paused"; else "refused", if the last request was, and the remaining limits; else "-"."""
    if report.run.pause_code:
        return "paused"
    return "; ".join([*(["refused"] if report.stop else ()), *map(format_remaining, report.limits)]) or "-"
