"""The `doctor` and `explain` commands."""

import difflib
from pathlib import Path

import attrs
import click

from ccxray_core import escape_for_display
from codexbudget import Code, Installation, explain
from codexbudget.installation import diagnose_installation, write_support_bundle

from .._cli._diagnostics import has_problem, print_diagnostics, serialize_diagnostics
from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_table


@click.command()
@click.option(
    "--bundle",
    is_flag=False,
    flag_value=".",
    type=click.Path(path_type=Path),
    metavar="[PATH]",
    help="Also write a report with no secrets or prompts in it, by default in this directory.",
)
@json_option
def doctor(bundle: Path | None, as_json: bool) -> int:
    """Check this machine and installation, without calling a provider."""
    installation = Installation()
    diagnostics = diagnose_installation(installation)
    if bundle:
        bundle = write_support_bundle(installation, diagnostics, bundle)
    if as_json:
        print_json(serialize_diagnostics(diagnostics, include_codes=True) | {"bundle": bundle})
    else:
        print_diagnostics(diagnostics)
        if bundle:
            print(f"\nWrote {escape_for_display(bundle, 4096)}. Nothing was sent anywhere.")
    return 1 if has_problem(diagnostics) else 0


@click.command("explain")
@click.argument("code", required=False)
@json_option
def explain_code(code: str | None, as_json: bool) -> None:
    """Explain a refusal's CODE and its next step, or list the codes."""
    normalized_code = code and code.strip("[] ").lower().replace("-", "_")
    if normalized_code and normalized_code not in list(Code):
        close_matches = difflib.get_close_matches(normalized_code, list(Code), n=1)
        hint = f"Did you mean {close_matches[0]}?" if close_matches else "`codex-api explain` lists them."
        raise click.UsageError(f"There is no code {code!r}. {hint}")
    entries = [
        {"code": name, **attrs.asdict(explain(name))}
        for name in ([normalized_code] if normalized_code else Code)
    ]
    if as_json:
        print_json(entries[0] if normalized_code else entries)
    elif normalized_code:
        print("{code}: {meaning}\nNext: {next_step}".format(**entries[0]))
    else:
        print_table([(entry["code"], entry["meaning"]) for entry in entries])
