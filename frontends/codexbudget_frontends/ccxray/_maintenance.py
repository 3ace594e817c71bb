"""The history maintenance commands: `import`, `prune` and `config`."""

import sys
import time

import click

from ccxray_core import History, escape_for_display, pluralize
from ccxray_core.history import Pruning

from .._cli._history_import import import_with_progress
from .._cli._lazy_group import json_option
from .._cli._output import print_json

# Values stay strings: `Path("")` is the current directory, which an unset shell variable must not select.
_DIRECTORY_TYPE = click.Path()


@click.command("import")
@json_option
def import_transcripts(as_json: bool) -> None:
    """Import new data from the agents' transcripts."""
    history = History.open()
    result, unknown_record_counts = import_with_progress(history), history.health().unknown_records
    if as_json:
        print_json(result.to_dict() | {"unknown_records": unknown_record_counts})
        return
    print(f"{pluralize(result.new_turns, 'new turn')} from {pluralize(result.files, 'changed file')}.")
    if unknown_record_counts:
        unknown_kinds = escape_for_display(", ".join(unknown_record_counts), 120)
        record_count = sum(unknown_record_counts.values())
        print(f"Ignored {pluralize(record_count, 'record')} of unknown kinds so far: {unknown_kinds}")


@click.command()
@click.option("--older-than", metavar="AGE", help="An age, such as 90d, or a date.")
@click.option("--project", type=_DIRECTORY_TYPE, help="Projects at or below this directory.")
@click.option("--session", help="latest, costliest, or a session id prefix.")
@click.option("--text-only", is_flag=True, help="Delete bodies, titles and arguments; keep the counters.")
@click.option("--yes", "-y", is_flag=True, help="Delete without prompting.")
@json_option
def prune(
    older_than: str | None,
    project: str | None,
    session: str | None,
    text_only: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Permanently delete turns from the history. Transcripts and starred turns are not affected."""
    if (older_than, project, session) == (None, None, None):
        raise click.UsageError("Pass --older-than, --project or --session to select the turns to delete.")
    history = History.open()
    # Import first, or matching turns that are not yet imported would appear in the next report.
    import_with_progress(history)
    plan = history.plan_prune(older_than=older_than, cwd=project, session=session)
    description = f"{'the text of ' * text_only}{pluralize(plan.turns, 'turn')}{_describe_prune_filter(plan)}"
    if plan.turns and not yes:
        if not sys.stdin.isatty():
            raise click.UsageError(
                f"This would delete {description}. Without a terminal, pass --yes to confirm."
            )
        click.confirm(f"Permanently delete {description}?", abort=True, err=True)
    deleted_turn_count = history.prune(plan, text_only=text_only)
    if as_json:
        print_json({"turns": deleted_turn_count, "text_only": text_only, "starred_turns": plan.starred_turns})
    else:
        print(f"Deleted {'the text of ' * text_only}{pluralize(deleted_turn_count, 'turn')}.")
        if plan.starred_turns:
            print(f"Kept {pluralize(plan.starred_turns, 'starred turn')}. `ccxray star` lists the stars.")


def _describe_prune_filter(plan: Pruning) -> str:
    """Describe the filter of `plan` as a suffix, such as " of session X under DIR", or return ""."""
    cutoff_time = None if plan.until is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(plan.until))
    values_by_phrase = {"of session": plan.session_id, "under": plan.directory, "from before": cutoff_time}
    return "".join(
        f" {phrase} {escape_for_display(value, 400)}" for phrase, value in values_by_phrase.items() if value
    )


@click.command()
@click.option("--bodies/--no-bodies", default=None, help="Store requests and responses, or only counters.")
@click.option(
    "--exclude",
    type=_DIRECTORY_TYPE,
    multiple=True,
    help="From now on, store only counters for this project.",
)
@click.option("--include", type=_DIRECTORY_TYPE, multiple=True, help="Undo --exclude.")
@click.option("--retention-days", type=click.IntRange(0), help="Delete turns older than this. 0 keeps all.")
@json_option
def config(
    bodies: bool | None,
    exclude: tuple[str, ...],
    include: tuple[str, ...],
    retention_days: int | None,
    as_json: bool,
) -> None:
    """Show or change what the history stores, and for how long.

    To price a model, add dollars per million tokens to the settings file:

    \b
      [prices."my-model"]
      input = 2.5
      output = 10
      cache_read = 0.25
    """
    history, changes = History.open(), dict[str, object]()
    if bodies is not None:
        changes["bodies"] = bodies
    if retention_days is not None:
        changes["retention_days"] = retention_days or None
    if exclude or include:
        history.update_exclusions(add=exclude, remove=include, **changes)
    elif changes:
        history.configure(**changes)
    settings = history.settings
    priced_models = sorted({model for model, _tier in settings.prices})
    if as_json:
        print_json(settings.to_dict() | {"prices": priced_models, "path": history.settings_path})
        return
    print(f"File:      {history.settings_path}")
    print(f"Bodies:    {'kept' if settings.bodies else 'not kept'}")
    print(f"Excluded:  {escape_for_display(', '.join(settings.exclude), 4_096) or 'nothing'}")
    print(f"Retention: {f'{settings.retention_days} days' if settings.retention_days else 'for ever'}")
    print(f"Prices:    {escape_for_display(', '.join(priced_models), 4_096) or 'none'}")
