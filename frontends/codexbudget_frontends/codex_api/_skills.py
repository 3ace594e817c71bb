"""The `skills` commands, which stage, review and approve skills for the agent."""

import attrs
import click

from ccxray_core import escape_for_display, pluralize
from codexbudget import Installation
from codexbudget.skills import Skill

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_table

_name_argument = click.argument("name")


@click.group()
def skills() -> None:
    """Review and approve skills for the agent."""


@skills.command()
@click.argument("directory")
def stage(directory: str) -> None:
    """Snapshot the DIRECTORY of a skill, or of a plugin that has only skills. Nothing in it runs."""
    for skill in Installation().skills.stage_all(directory):
        _print_skill_review(skill)


@skills.command()
@_name_argument
@json_option
def inspect(name: str, as_json: bool) -> None:
    """Show a staged skill's text, findings and digest."""
    skill = Installation().skills.inspect(name)
    if as_json:
        findings = [attrs.asdict(finding) for finding in skill.find_risks()]
        print_json(attrs.asdict(skill) | {"digest": skill.digest, "findings": findings})
        return
    for path, text in skill.files.items():
        lines = (escape_for_display(line.expandtabs(4), len(text) * 4) for line in text.splitlines())
        print(escape_for_display(path, 4096), *lines, sep="\n  | ")
    _print_skill_review(skill)


@skills.command()
@_name_argument
@click.option("--digest", required=True, help="The digest that `skills inspect` printed.")
@click.option("--allow-scripts", is_flag=True, help="Approve the skill even if it contains scripts.")
def approve(name: str, digest: str, allow_scripts: bool) -> None:
    """Approve the staged snapshot that has the given digest."""
    Installation().skills.approve(name, digest, allow_scripts=allow_scripts)
    print("Approved, from the next start.")


@skills.command("list")
@json_option
def list_skills(as_json: bool) -> None:
    """List the approved and the staged skills."""
    versions = Installation().skills.read_versions()
    rows = [(name, state, digest) for name, digests in versions.items() for state, digest in digests.items()]
    print_result(versions, lambda: print_table(rows), as_json=as_json)


@skills.command()
def verify() -> None:
    """Check that each approved skill is unchanged."""
    print(f"{pluralize(len(Installation().skills.load_approved()), 'approved skill')}, all unchanged.")


@skills.command()
@_name_argument
def remove(name: str) -> None:
    """Withdraw a skill and delete its snapshot."""
    Installation().skills.remove(name)


def _print_skill_review(skill: Skill) -> None:
    """Print the description, findings, scripts and digest of `skill`."""
    print(f"{skill.name}: {escape_for_display(skill.description, 1024)}")
    rows = [(f"{finding.path}:{finding.line}", finding.risk, finding.text) for finding in skill.find_risks()]
    print_table(rows + [(path, "a script", "") for path in skill.scripts], indent="  ")
    print(f"Digest: {skill.digest}")
