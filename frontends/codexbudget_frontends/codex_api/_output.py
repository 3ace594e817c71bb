"""The `output` commands, which run a command and truncate its output.

On the host, each of them starts a sandbox and runs itself there.
"""

import sys
from pathlib import Path

import click

from ccxray_core import escape_for_display
from codexbudget.runtime import is_inside_sandbox
from codexbudget.tools import read_output, remove_output, run_command
lazy from codexbudget import Budget, Sandbox

from .._cli._output import print_warning
lazy from ._protect import warn_of_suspicious_changes


@click.group()
def output() -> None:
    """Run a verbose command in the sandbox, and show a shortened form of its output."""


@output.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...]) -> int:
    """Run COMMAND, and exit with its status."""
    if not is_inside_sandbox():
        return _run_in_sandbox("run", "--", *command)
    result = run_command(command)
    print(
        f"{result.display_text}\n[exit {result.exit_status}; full output: codex-api output show {result.id}]"
    )
    return result.exit_status


@output.command()
@click.argument("id")
def show(id: str) -> int:
    """Print the full output stored as ID."""
    if not is_inside_sandbox():
        return _run_in_sandbox("show", "--", id)
    content = read_output(id)
    if sys.stdout.isatty():
        lines = content.decode(errors="replace").expandtabs().splitlines()
        print(*(escape_for_display(line, len(line)) for line in lines), sep="\n")
    else:
        sys.stdout.buffer.write(content)
    return 0


@output.command()
@click.argument("id")
def remove(id: str) -> int:
    """Delete the full output stored as ID."""
    if not is_inside_sandbox():
        return _run_in_sandbox("remove", "--", id)
    remove_output(id)
    return 0


def _run_in_sandbox(*argv: str) -> int:
    """Run `codex-api output` with `argv` in the project's sandbox and return its exit status."""
    budget = Budget.open(on_notice=print_warning)
    with Sandbox(
        budget.installation.projects.find_enclosing_project("."), budget=budget, progress=print_warning
    ) as sandbox:
        exit_status = sandbox.attach(["codex-api", "output", *argv], cwd=Path.cwd())
    warn_of_suspicious_changes(sandbox)
    return exit_status
