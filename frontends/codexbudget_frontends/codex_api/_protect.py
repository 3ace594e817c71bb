"""The `project` and `protect` commands, which choose the directories and files that an agent can access."""

from pathlib import Path

import click

from ccxray_core import escape_for_display
from codexbudget import Installation
lazy from codexbudget import Sandbox

from .._cli._lazy_group import json_option
from .._cli._output import print_result, print_table, print_warning

_paths_argument = click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
_directory_argument = click.argument("directory", default=".", type=click.Path(path_type=Path))


@click.group()
def project() -> None:
    """List, approve or remove the directories that agents may change."""


@project.command("list")
@json_option
def list_projects(as_json: bool) -> None:
    """List the approved directories."""
    approved_directories = Installation().projects.list_approved()
    text = "\n".join(escape_for_display(path, 4096) for path in approved_directories)
    print_result({"projects": approved_directories}, text or "No directory is approved.", as_json=as_json)


@project.command("add")
@_directory_argument
def add_project(directory: Path) -> None:
    """Approve DIRECTORY, by default the current one."""
    print(f"Approved {escape_for_display(Installation().projects.approve(directory), 4096)}")


@project.command("remove")
@_directory_argument
def remove_project(directory: Path) -> None:
    """Withdraw the approval of DIRECTORY. The directory and its sessions are not deleted."""
    revoked_directory = Installation().projects.revoke_approval(directory)
    print(f"No longer approved: {escape_for_display(revoked_directory, 4096)}")


@click.group()
def protect() -> None:
    """Show and choose the files that the agent cannot read."""


@protect.command("list")
@json_option
def list_protected_paths(as_json: bool) -> None:
    """List what is masked, read-only or shadowed in this project."""
    installation = Installation()
    project_directory = installation.projects.find_enclosing_project(".")
    protection = installation.projects.scan_project(project_directory)
    paths_by_kind = {
        "chosen": installation.projects.list_user_masked_paths(project_directory),
        "readable": installation.projects.list_unmasked_paths(project_directory),
        "masked": protection.masked_files + protection.masked_folders,
        "read_only": protection.read_only,
        "shadowed": protection.shadowed,
    }
    relative_paths = {
        kind: [str(path.relative_to(project_directory)) for path in paths]
        for kind, paths in paths_by_kind.items()
    }
    rows = [(kind.replace("_", "-"), path) for kind, paths in relative_paths.items() for path in paths]
    print_result(relative_paths, lambda: print_table(rows), as_json=as_json)


@protect.command()
@_paths_argument
def add(paths: tuple[Path, ...]) -> None:
    """Mask files or directories from the next launch on."""
    projects = Installation().projects
    for path in paths:
        masked_path = projects.mask_path(projects.find_enclosing_project("."), path)
        print(f"Masked from the next start: {escape_for_display(masked_path, 4096)}")


@protect.command()
@_paths_argument
def remove(paths: tuple[Path, ...]) -> None:
    """Undo `protect add`, or unmask files that are masked only because of their names."""
    projects = Installation().projects
    project_directory = projects.find_enclosing_project(".")
    removed_paths = [projects.unmask_path(project_directory, path) for path in paths]
    masked_paths = projects.find_masked_paths(project_directory, removed_paths)
    for path in removed_paths:
        path_text = escape_for_display(path, 4096)
        if path in masked_paths:
            print(f"Still masked by its name, its directory or a link to it: {path_text}")
        else:
            print(f"Readable from the next start: {path_text}")


def warn_of_suspicious_changes(sandbox: Sandbox) -> None:
    """List on stderr the hooks, settings and symlinks that were added or changed in `sandbox`."""
    if suspicious_changes := sandbox.hazards():
        lines = [
            f"  {change.kind}: {escape_for_display(change.path.relative_to(sandbox.project), 400)}"
            for change in suspicious_changes
        ]
        print_warning(
            "\n".join(["New or changed. Review these before you run git or an editor there:", *lines])
        )
