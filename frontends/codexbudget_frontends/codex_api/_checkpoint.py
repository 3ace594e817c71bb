"""The `checkpoint` commands, which save and restore named project files."""

import os
from datetime import UTC, datetime

import click

from ccxray_core import pluralize
from codexbudget import Installation
from codexbudget.checkpoints import CheckpointStore, RestorePreview

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_table
from ._prompts import require_confirmation

_name_argument = click.argument("name")


def _open_checkpoint_store() -> CheckpointStore:
    """Return the checkpoint store of the approved project that contains the current directory."""
    projects = Installation().projects
    return projects.get_checkpoint_store(projects.find_enclosing_project("."))


@click.group()
def checkpoint() -> None:
    """Save and restore files of this project."""


@checkpoint.command()
@_name_argument
@click.argument("files", nargs=-1, required=True)
def create(name: str, files: tuple[str, ...]) -> None:
    """Save FILES as NAME."""
    saved_files = _open_checkpoint_store().create(name, map(os.path.abspath, files)).files
    missing_count = list(saved_files.values()).count(None)
    print(
        f"Saved {pluralize(len(saved_files), 'file')}."
        + (f" {missing_count} did not exist; a restore deletes them." if missing_count else "")
    )


@checkpoint.command()
@_name_argument
@json_option
def preview(name: str, as_json: bool) -> None:
    """Show what restoring would change, and its digest."""
    restore_preview = _open_checkpoint_store().preview_restore(name)
    json_value = {"diff": restore_preview.diff, "digest": restore_preview.digest}
    print_result(json_value, lambda: _print_restore_preview(restore_preview), as_json=as_json)


@checkpoint.command()
@_name_argument
@click.option("--digest", help="The digest that `checkpoint preview` printed.")
@click.option("--yes", "-y", is_flag=True, help="Restore without prompting.")
def restore(name: str, digest: str | None, yes: bool) -> None:
    """Restore the files saved as NAME."""
    _print_restore_preview(restore_preview := _open_checkpoint_store().preview_restore(name))
    if restore_preview.changes:
        if digest is None and not yes:
            require_confirmation("Restore these files?", "--digest DIGEST or --yes")
        _open_checkpoint_store().restore(name, restore_preview.digest if digest is None else digest)
        print("Restored. To undo it: codex-api checkpoint restore before-restore")


@checkpoint.command("list")
@json_option
def list_checkpoints(as_json: bool) -> None:
    """List this project's checkpoints."""
    rows = [
        (entry.name, datetime.fromtimestamp(entry.created_at, UTC), list(entry.files))
        for entry in _open_checkpoint_store().list_checkpoints()
    ]
    if as_json:
        print_json(
            [
                {"name": name, "created_at": created_at.isoformat(), "files": files}
                for name, created_at, files in rows
            ]
        )
    else:
        print_table(
            [(name, f"{created_at:%Y-%m-%d %H:%M} UTC", ", ".join(files)) for name, created_at, files in rows]
        )


@checkpoint.command()
@_name_argument
def remove(name: str) -> None:
    """Delete a checkpoint."""
    _open_checkpoint_store().remove(name)


@checkpoint.command()
@click.option("--keep", is_flag=True, help="Leave the files as they are now.")
def recover(keep: bool) -> None:
    """Finish a restore that was interrupted."""
    print(
        "Recovered."
        if _open_checkpoint_store().recover_restore(keep_files=keep)
        else "No restore was interrupted."
    )


def _print_restore_preview(restore_preview: RestorePreview) -> None:
    print(f"{restore_preview.diff or 'The files are as they were saved.'}\nDigest: {restore_preview.digest}")
