"""Text and JSON output for the `doctor` commands."""

import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Final

import click

from ccxray_core import Check, escape_for_display

STATUS_COLORS: Final = {"ok": "green", "note": "yellow", "problem": "red"}

_STATUS_WIDTH: Final = 8
_NAME_WIDTH: Final = 10
_MIN_DETAIL_WIDTH: Final = 40
_MAX_DETAIL_LENGTH: Final = 2000


def has_problem(diagnostics: Sequence[Check]) -> bool:
    """Return whether any of `diagnostics` failed, in which case a `doctor` command exits with 1."""
    return any(diagnostic.status == "problem" for diagnostic in diagnostics)


def serialize_diagnostics(diagnostics: Sequence[Check], *, include_codes: bool = False) -> dict[str, object]:
    """Return the JSON object of a `doctor` command. `include_codes` adds `code` to each check."""
    keys = ["name", "status", "detail", *(["code"] if include_codes else [])]
    return {
        "ok": not has_problem(diagnostics),
        "checks": [{key: getattr(diagnostic, key) for key in keys} for diagnostic in diagnostics],
    }


def print_diagnostics(diagnostics: Sequence[Check]) -> None:
    """Print the status, name and detail of each of `diagnostics`, with control characters escaped.

    A long detail wraps only on a terminal, so piped output has exactly one line for each diagnostic.
    """
    indent_width = _STATUS_WIDTH + _NAME_WIDTH
    detail_width = max(_MIN_DETAIL_WIDTH, shutil.get_terminal_size().columns - indent_width)
    for diagnostic in diagnostics:
        detail = escape_for_display(diagnostic.detail, _MAX_DETAIL_LENGTH)
        if sys.stdout.isatty():
            lines = textwrap.wrap(detail, detail_width, break_long_words=False, break_on_hyphens=False)
            detail = ("\n" + " " * indent_width).join(lines)
        status = click.style(diagnostic.status.ljust(_STATUS_WIDTH), STATUS_COLORS[diagnostic.status])
        click.echo(f"{status}{diagnostic.name.ljust(_NAME_WIDTH)}{detail}")
