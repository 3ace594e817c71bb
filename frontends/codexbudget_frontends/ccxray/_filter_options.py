"""The filter and import options that the reporting commands share."""

from collections.abc import Callable
from datetime import tzinfo
from typing import Any
lazy from zoneinfo import ZoneInfo, available_timezones

import click

from ccxray_core.agents import AGENTS
from ccxray_core.history import Filters

agent_option = click.option("--agent", type=click.Choice(list(AGENTS), case_sensitive=False))
no_import_option = click.option("--no-import", is_flag=True, help="Do not import new transcripts first.")


def add_filter_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the time, project, session, agent and model filters and `--no-import` to `command`."""
    options = [
        click.option("--last", metavar="AGE", help="Only this recent period, such as 5h, 7d or 2w."),
        click.option("--since", metavar="WHEN", help="A date, a time, an age, today or yesterday."),
        click.option(
            "--until", metavar="WHEN", help="The same formats as --since. A date includes its whole day."
        ),
        click.option(
            "--cwd", multiple=True, metavar="DIR", help="Projects at or below DIR. May be repeated."
        ),
        click.option("--session", help="latest, costliest, a session id prefix, or words from a title."),
        agent_option,
        click.option("--model"),
        click.option(
            "--tz", metavar="ZONE", help="A time zone, such as UTC or Asia/Tokyo. Default: the local zone."
        ),
        no_import_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def build_filters(options: dict[str, Any]) -> Filters:
    """Build history filters from the parsed `options` that `add_filter_options` declares."""
    if options["last"] and options["since"]:
        raise click.UsageError("Pass --last or --since, not both.")
    return Filters(
        since=options["last"] or options["since"],
        until=options["until"],
        # Include the unsplit value too, because a directory name may contain a comma.
        cwd=[directory for value in options["cwd"] for directory in {value, *value.split(",")} if directory],
        session=options["session"],
        agent=options["agent"],
        model=options["model"],
        tz=_parse_time_zone(options["tz"]),
    )


def _parse_time_zone(name: str | None) -> tzinfo | None:
    """Look up the IANA time zone `name`, ignoring case. None means the local zone."""
    if name is None:
        return None
    zone_names = {zone_name.lower(): zone_name for zone_name in available_timezones()}
    if name.lower() not in zone_names:
        raise click.BadParameter(
            f"there is no time zone {name!r}. Use a name like UTC or Asia/Tokyo.", param_hint="--tz"
        )
    return ZoneInfo(zone_names[name.lower()])
