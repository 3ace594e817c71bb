"""The `team` commands with which the owner changes members and their limits."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ccxray_core import escape_for_display
from codexbudget.team import Edit, Limits, Team

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_table, print_warning
from ._options import parse_pool_limits, parse_pool_tokens

_name_argument = click.argument("name")
_url_option = click.option(
    "--url",
    required=True,
    metavar="https://HOST:PORT",
    help="The URL at which the member reaches the coordinator.",
)
_invite_option = click.option(
    "--invite",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The invitation file to write.",
)
_source_option = click.option(
    "--from", "source", metavar="MEMBER", help="The source member. Default: the organisation."
)


def _add_limit_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the daily and monthly limit options to `command`, which receives them as `limits`."""

    @click.option(
        "--daily",
        multiple=True,
        callback=parse_pool_limits,
        metavar="POOL=N",
        help="Tokens a day, or `none`.",
    )
    @click.option("--daily-usd", metavar="AMOUNT", help="Dollars a day, or `none`.")
    @click.option("--monthly-usd", metavar="AMOUNT", help="Dollars a month, or `none`.")
    @functools.wraps(command)
    def wrapper(
        daily: dict[str, int | str], daily_usd: str | None, monthly_usd: str | None, **other_options: Any
    ) -> Any:
        return command(
            limits=Limits(daily=daily, daily_usd=daily_usd, monthly_usd=monthly_usd), **other_options
        )

    return wrapper


def _wrap_team_edit(command: Callable[..., tuple[int, str]]) -> Callable[..., None]:
    """Add `--revision`, `--operation` and `--json` to `command`, and print its result.

    `command` receives the `Team` and an `Edit` that holds the expected revision and the idempotency key. It
    returns the new revision and a message. A change of limits also warns about overbooked pools.
    """

    @click.option(
        "--revision", type=int, metavar="N", help="Refuse unless the team is still at this revision."
    )
    @click.option(
        "--operation", metavar="ID", help="An idempotency key: repeating the command with it changes nothing."
    )
    @json_option
    @functools.wraps(command)
    def wrapper(revision: int | None, operation: str | None, as_json: bool, **other_options: Any) -> None:
        team = Team()
        new_revision, message = command(team, Edit(revision, operation), **other_options)
        text = escape_for_display(f"{message} (revision {new_revision})", 5000)
        print_result({"revision": new_revision}, text, as_json=as_json)
        if "limits" in other_options and (overbooked_pools := team.report().overbooked):
            print_warning(
                f"Allocations add up to more than {', '.join(overbooked_pools)} has. "
                "Its ceiling still applies."
            )

    return wrapper


@click.group()
def member() -> None:
    """Add, list, change, rotate and revoke members."""


@member.command()
@_name_argument
@click.option("--project", required=True, help="A project name. The project is created on first use.")
@_url_option
@_invite_option
@_add_limit_options
@_wrap_team_edit
def add(
    team: Team, edit: Edit, name: str, project: str, url: str, invite: Path, limits: Limits
) -> tuple[int, str]:
    """Add a member, and write their invitation."""
    revision = team.add_member(name, project=project, url=url, invite=invite, limits=limits, edit=edit)
    if not team.report().has_token_allowance(name):
        print_warning(
            f"{name} has no tokens yet. Allocate some with `codex-api team member set` or `team defaults`."
        )
    return revision, f"Send {invite} to {name} privately. It works once, within 7 days."


@member.command("set")
@_name_argument
@click.option("--project", help="Move the member to this project, from their next request on.")
@_add_limit_options
@_wrap_team_edit
def set_member(team: Team, edit: Edit, name: str, project: str | None, limits: Limits) -> tuple[int, str]:
    """Change a member's recurring limits or project. `none` resets a limit to the default."""
    return team.set_member(name, limits, project=project, edit=edit), f"Changed {name}."


@member.command()
@_name_argument
@_url_option
@_invite_option
@_wrap_team_edit
def rotate(team: Team, edit: Edit, name: str, url: str, invite: Path) -> tuple[int, str]:
    """Invalidate a member's token now, and write them a new invitation."""
    revision = team.rotate(name, url=url, invite=invite, edit=edit)
    return revision, f"The old token is no longer valid. Send {invite} to {name} privately."


@member.command()
@_name_argument
@_wrap_team_edit
def revoke(team: Team, edit: Edit, name: str) -> tuple[int, str]:
    """Invalidate a member's token and invitation. Their usage still counts."""
    return team.revoke(name, edit=edit), f"Revoked {name}."


@member.command("list")
@json_option
def list_members(as_json: bool) -> None:
    """List the members."""
    report = Team().report()
    if as_json:
        print_json({key: report.to_json()[key] for key in ("revision", "members")})
    elif report.members:
        print_table(
            [
                ("member", "project", "state"),
                *((entry.name, entry.project, entry.state) for entry in report.members),
            ]
        )
    else:
        print("There are no members yet.")


@click.command()
@_name_argument
@_add_limit_options
@_wrap_team_edit
def project(team: Team, edit: Edit, name: str, limits: Limits) -> tuple[int, str]:
    """Limit the combined usage of the members of project NAME."""
    revision = team.set_project(name, limits, edit=edit)
    if not team.report().has_members_in(name):
        print_warning(
            f"No member is in project {name}, so it caps no one yet. `codex-api team report` lists them."
        )
    return revision, f"Changed project {name}."


@click.command()
@_add_limit_options
@_wrap_team_edit
def defaults(team: Team, edit: Edit, limits: Limits) -> tuple[int, str]:
    """Set the limits of members who have none of their own."""
    return team.set_defaults(limits, edit=edit), "Changed the defaults."


@click.command()
@_source_option
@click.option("--to", required=True, metavar="MEMBER")
@click.option(
    "--tokens",
    "tokens_by_pool",
    multiple=True,
    callback=parse_pool_tokens,
    metavar="POOL=N",
    help="Unused tokens to transfer.",
)
@click.option("--usd", metavar="AMOUNT", help="Unused dollars to transfer.")
@click.option("--reason", default="", help="A note to store in the ledger.")
@_wrap_team_edit
def transfer(
    team: Team,
    edit: Edit,
    source: str | None,
    to: str,
    tokens_by_pool: dict[str, int],
    usd: str | None,
    reason: str,
) -> tuple[int, str]:
    """Transfer unused tokens or dollars to a member, until midnight UTC."""
    revision = team.transfer(source=source, to=to, tokens=tokens_by_pool, usd=usd, reason=reason, edit=edit)
    return revision, f"Moved to {to}, for today."


@click.command()
@click.argument("request")
@_source_option
@_wrap_team_edit
def approve(team: Team, edit: Edit, request: str, source: str | None) -> tuple[int, str]:
    """Grant a member's REQUEST for more budget, once."""
    return team.approve(request, source=source, edit=edit), f"Approved {request}."


@click.command()
@click.argument("request")
@_wrap_team_edit
def decline(team: Team, edit: Edit, request: str) -> tuple[int, str]:
    """Decline a member's REQUEST for more budget."""
    return team.decline(request, edit=edit), f"Declined {request}."


COMMANDS = [member, project, defaults, transfer, approve, decline]
