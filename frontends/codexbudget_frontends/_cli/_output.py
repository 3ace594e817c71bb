"""Console output. Results go to stdout; warnings and errors go to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ccxray_core import escape_for_display

# A process runs one program, whose entry point sets this name before it dispatches a command.
_program_name = "codexbudget"


def set_program_name(name: str) -> None:
    """Set the name of the running program, which prefixes each warning."""
    global _program_name
    _program_name = name


def get_program_name() -> str:
    """Return the name of the running program, such as `ccxray`."""
    return _program_name


def print_warning(message: str) -> None:
    """Print `message` to stderr with the program's name as its prefix and control characters escaped.

    A long line is truncated, and a write error is ignored.
    """
    # A terminal may be in raw mode, where a newline alone does not return the cursor to column 0.
    line_ending = "\r\n" if sys.stderr.isatty() else "\n"
    lines = [escape_for_display(line.rstrip(), 2000) for line in f"{_program_name}: {message}".split("\n")]
    with suppress(OSError):
        print(*lines, sep=line_ending, end=line_ending, file=sys.stderr, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` to stdout with control characters escaped. A long line is truncated."""
    print(*(escape_for_display(line, 5000) for line in lines), sep="\n")


def print_json(value: object) -> None:
    """Print `value` as one line of JSON, converting unsupported types with `str`."""
    print(json.dumps(value, default=str), flush=True)


def print_result(json_value: object, text: str | Callable[[], None], *, as_json: bool) -> None:
    """Print a command's result: `json_value` if `as_json` is true, and otherwise `text`.

    `text` is either a string, which the caller has escaped, or a function that prints the result.
    """
    if as_json:
        print_json(json_value)
    elif isinstance(text, str):
        print(text)
    else:
        text()


def print_table(rows: Sequence[Sequence[str | int | None]], indent: str = "") -> None:
    """Print `rows` in aligned columns, each line prefixed with `indent`.

    A column that contains an integer or None is right-aligned. None means unknown and prints as a dash.
    """
    is_numeric_column = [
        any(not isinstance(cell, str) for cell in column) for column in zip(*rows, strict=True)
    ]
    formatted_rows = [[_format_cell(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*formatted_rows, strict=True)]
    for row in formatted_rows:
        columns = zip(row, widths, is_numeric_column, strict=True)
        print(
            indent
            + "  ".join(
                text.rjust(width) if is_numeric else text.ljust(width) for text, width, is_numeric in columns
            ).rstrip()
        )


def _format_cell(value: str | int | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else escape_for_display(value)
