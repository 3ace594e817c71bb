"""The `search` and `star` commands."""

import shutil
import time
from typing import Any

import click

from ccxray_core import escape_for_display
from ccxray_core.analysis import plain
from ccxray_core.history import Hit

from .._cli._formatting import abbreviate_home_directory, fit_to_width
from .._cli._history_import import open_progress_bar, open_updated_history
from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_table, print_warning
from ._filter_options import add_filter_options, build_filters

_SEGMENT_KINDS_BY_OPTION = {"prompt": "prompt", "reply": "text", "call": "tool_call"}


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option(
    "--in",
    "kind",
    type=click.Choice(list(_SEGMENT_KINDS_BY_OPTION), case_sensitive=False),
    help="Search only this kind of text.",
)
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True)
@add_filter_options
@json_option
def search(words: tuple[str, ...], kind: str | None, limit: int, as_json: bool, **options: Any) -> None:
    """Find the prompts, replies and tool calls that contain all of WORDS, newest first.

    To search for a phrase, protect its double quotes from the shell: '"rate limit"'.
    """
    filters, history = build_filters(options), open_updated_history(options["no_import"])
    with open_progress_bar("Indexing transcripts") as on_progress:
        history.index_text(transcripts=not options["no_import"], progress=on_progress)
    page = history.search(
        " ".join(words), kind=kind and _SEGMENT_KINDS_BY_OPTION[kind], limit=limit, **filters
    )
    if as_json:
        print_json({"hits": plain(page.items), "has_more": page.next is not None})
        return
    for hit in page.items:
        _print_search_hit(hit)
    if page.next is not None:
        print_warning("There are more matches. Increase --limit, or add a word or a filter.")
    elif not page.items:
        print("Nothing matches.")
        if not history.settings.bodies:
            print_warning("Text storage is off. `ccxray config --bodies` stores text from now on.")


def _print_search_hit(hit: Hit) -> None:
    start_time = (
        time.strftime("%Y-%m-%d %H:%M", time.localtime(hit.started_at)) if hit.started_at else "undated"
    )
    heading = " · ".join(
        filter(
            None, (start_time, hit.agent, hit.project and abbreviate_home_directory(hit.project), hit.title)
        )
    )
    click.secho(fit_to_width(heading, shutil.get_terminal_size().columns).rstrip(), bold=True)
    kind = next(name for name, segment_kind in _SEGMENT_KINDS_BY_OPTION.items() if segment_kind == hit.kind)
    styled_snippet = (
        click.style(escape_for_display(text, 400), reverse=is_match or None) for text, is_match in hit.snippet
    )
    click.echo(f"  {kind}: {''.join(styled_snippet)}")
    click.secho(
        escape_for_display(f"  session {hit.session_id[:13] or '-'}, turn {hit.turn_id}") + "\n", dim=True
    )


@click.command()
@click.argument("session", required=False)
@click.option("--turn", metavar="ID", help="Star a turn, by the id that search or export prints.")
@click.option("--project", type=click.Path(), help="Star a project, by its directory.")
@click.option("--remove", is_flag=True, help="Remove the star.")
@json_option
def star(session: str | None, turn: str | None, project: str | None, remove: bool, as_json: bool) -> None:
    """Exempt SESSION from pruning and retention. With no target, list the stars.

    SESSION is latest, costliest, a session id prefix, or words from a title.
    """
    names_by_kind = {"session": session, "turn": turn, "project": project}
    targets = [(kind, name) for kind, name in names_by_kind.items() if name is not None]
    if len(targets) > 1:
        raise click.UsageError("Pass only one of SESSION, --turn and --project.")
    if remove and not targets:
        raise click.UsageError("--remove requires SESSION, --turn or --project.")
    history = open_updated_history(no_import=not targets)
    for kind, name in targets:
        if kind == "session":
            name = history.session(session=name or " ").id
        name = history.star(kind, name, on=not remove)
        if not as_json:
            print(f"{'Unstarred' if remove else 'Starred'} {kind} {escape_for_display(name, 400)}.")
            return
    stars = history.stars()
    if as_json:
        print_json({"stars": plain(stars)})
    elif stars:
        print_table([(entry.kind, entry.name, escape_for_display(entry.title or "", 60)) for entry in stars])
    else:
        print("Nothing is starred. `ccxray star latest` stars the latest session.")
