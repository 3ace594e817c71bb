"""The `team` command group, and its commands that create, serve and join a team."""

import re
from pathlib import Path

import attrs
import click

from ccxray_core import escape_for_display
from codexbudget import BudgetError, Code, Installation
from codexbudget.installation import PolicyReview
from codexbudget.sandbox import AUTO_BACKENDS
from codexbudget.team import Invitation, Team, compute_certificate_fingerprint, join, move_ledger, start_team
lazy from codexbudget.team import Coordinator

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_lines, print_warning
from .._cli._signals import catch_shutdown_signals
from . import _team_limits, _team_reports
from ._options import parse_token_count
from ._prompts import require_confirmation
from ._usage import format_usage_lines

_FILE_TYPE = click.Path(dir_okay=False, path_type=Path)
_certificate_option = click.option("--certificate", type=_FILE_TYPE, help="Your own TLS certificate, as PEM.")
_key_option = click.option("--key", type=_FILE_TYPE, help="Its private key, unless that is in the same file.")


@click.group(commands=[*_team_limits.COMMANDS, *_team_reports.COMMANDS])
def team() -> None:
    """Share one budget. Members use join, request and requests; the other commands are the owner's."""


@team.command()
@click.option("--database", metavar="URL", help="postgresql://…, for a ledger that several machines share.")
@_certificate_option
@_key_option
@click.option(
    "--yes", "-y", is_flag=True, help="Adopt the policy of the team in that database without prompting."
)
def init(database: str | None, certificate: Path | None, key: Path | None, yes: bool) -> None:
    """Make this installation a team's coordinator."""

    def confirm_team_policy(review: PolicyReview) -> None:
        print_lines(["The team's policy differs from this machine's:"])
        print_lines(
            f"  {change.key}: {change.before or '-'} -> {change.after or '-'}" for change in review.changes
        )
        if not yes:
            require_confirmation(
                "Enforce the team's policy here, and send this machine's keys to its provider URLs?", "--yes"
            )

    new_team = start_team(
        Installation(), database=database, certificate=certificate, key=key, approve=confirm_team_policy
    )
    print(f"This installation is a coordinator. Certificate (SHA-256): {new_team.fingerprint}")
    print("Add members with `codex-api team member add`, and start it with `codex-api team serve`.")


@team.command()
@click.option("--database", metavar="URL", required=True, help="postgresql://…, an empty database.")
def move(database: str) -> None:
    """Move the whole ledger from SQLite to PostgreSQL."""
    row_count = move_ledger(Installation(), database)
    print(f"Moved {row_count:,} rows. The SQLite file is kept in the state directory, and is no longer used.")


@team.command("certificate")
@_certificate_option
@_key_option
@click.option("--yes", "-y", is_flag=True, help="Replace the certificate without prompting.")
def replace_certificate(certificate: Path | None, key: Path | None, yes: bool) -> None:
    """Replace the TLS certificate with a newly generated one or with your own."""
    owned_team = Team()
    if not yes:
        require_confirmation("Every member will need a new invitation. Replace the certificate?", "--yes")
    owned_team.replace_certificate(certificate, key)
    print(f"Certificate (SHA-256): {owned_team.fingerprint}")
    print("Restart each coordinator, and invite each member with `codex-api team member rotate`.")


@team.command("metrics-token")
def create_metrics_token() -> None:
    """Print a new token for /metrics, which replaces the previous one."""
    print(Team().new_metrics_token())


def _parse_listen_address(_context: click.Context, _option: click.Parameter, text: str) -> tuple[str, int]:
    """Parse `HOST:PORT` or `[IPV6]:PORT` into a host and a port. This is a click callback."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise click.BadParameter(f"{text!r} is not a valid HOST:PORT, such as 0.0.0.0:8443.")
    return match[1] or match[2], int(match[3])


@team.command()
@click.option(
    "--listen",
    required=True,
    callback=_parse_listen_address,
    metavar="HOST:PORT",
    help="Port 0 selects any free port.",
)
@click.option(
    "--drain-seconds",
    type=click.IntRange(0, 3600),
    default=120,
    show_default=True,
    help="Seconds to wait for in-flight requests after SIGTERM.",
)
@json_option
def serve(listen: tuple[str, int], drain_seconds: int, as_json: bool) -> None:
    """Run the coordinator, over TLS."""
    fingerprint = (owned_team := Team()).fingerprint
    host, port = listen
    with (
        catch_shutdown_signals() as shutdown_signals,
        Coordinator(
            owned_team.installation,
            host=host,
            port=port,
            drain_seconds=drain_seconds,
            on_notice=print_warning,
        ) as coordinator,
    ):
        if as_json:
            print_json({"url": coordinator.url, "certificate_sha256": fingerprint})
        else:
            print_warning(f"Serving at {coordinator.url}. Ctrl+C, SIGTERM or `codex-api stop` stops it.")
        if shutdown_signals.wait(coordinator.wait):
            print_warning(
                "Finishing in-flight requests. Another signal aborts them and leaves their holds uncertain."
            )
    owned_team.installation.close()


@team.command("join")
@click.argument("file", type=_FILE_TYPE)
@click.option("--yes", "-y", is_flag=True, help="Join without prompting.")
@click.option("--project", type=click.Path(path_type=Path), help="A directory in which the agent may work.")
@click.option("--sandbox", "backend", type=click.Choice(["auto", *AUTO_BACKENDS]), help="Default: auto.")
def join_team(file: Path, yes: bool, project: Path | None, backend: str | None) -> None:
    """Join a team with the invitation in FILE."""
    invitation, installation = Invitation.read(file), Installation()
    project_directory = project and installation.projects.validate_path(project)
    print_lines(
        [
            f"Member {escape_for_display(invitation.member)} "
            f"of project {escape_for_display(invitation.project)}",
            f"Coordinator: {invitation.url}",
            f"Certificate (SHA-256): {compute_certificate_fingerprint(invitation.certificate)}",
            "The coordinator's owner can see your traffic: prompts, code and responses pass through it.",
            "It keeps counters only. Use of other keys, or of a provider's Playground, is outside its cap.",
        ]
    )
    if not yes:
        require_confirmation("Join?", "--yes")
    join(installation, invitation, on_download_warning=print_warning)
    if project_directory:
        installation.projects.approve(project_directory)
    if backend:
        installation.sandbox_backend = backend
    hosts = ", ".join(installation.policy.approved().downloads.hosts) or "none"
    print_lines(
        [
            "Joined. The invitation is used up, and you can delete it.",
            f"Package hosts for your sandbox: {hosts}",
        ]
    )
    print_lines(format_usage_lines(installation.accounts.get_usage()))


@team.command()
@click.option("--tokens", "token_count", type=parse_token_count, metavar="N", help="Tokens to request.")
@click.option("--pool", help="Default: the default model's pool.")
@click.option("--usd", metavar="AMOUNT", help="Dollars to request.")
@click.option("--reason", default="", help="A note for the owner.")
@json_option
def request(token_count: int | None, pool: str | None, usd: str | None, reason: str, as_json: bool) -> None:
    """As a member, ask the owner for more tokens or dollars for today."""
    if (membership := Installation().membership) is None:
        next_step = "An owner adds budget with `codex-api grant` or `codex-api team transfer`."
        raise BudgetError(Code.BAD_ARGUMENT, "This installation is not a team member's.", next_step)
    allocation_request = membership.request_allocation(tokens=token_count, usd=usd, pool=pool, reason=reason)
    if as_json:
        print_json(attrs.asdict(allocation_request))
    else:
        amount_text = _team_reports.format_requested_amount(allocation_request)
        print_lines([f"Your request {allocation_request.id}, for {amount_text}, awaits the owner."])
