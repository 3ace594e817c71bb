"""Reduce a command's output to its first, last and diagnostic lines, and store the full output."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import attrs

from ccxray_core.process import get_exit_status
from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code
from ..sandbox import get_spawn_error_status
from ..state_directory import StateDirectory

MAX_STORED_BYTES: Final = 8 * 1024 * 1024
MAX_STORED_OUTPUTS: Final = 16

_HEAD_LINES, _TAIL_LINES, _MAX_DIAGNOSTIC_LINES = 10, 30, 40
_DIAGNOSTIC_PATTERN: Final = re.compile(r"(?i)error|fail|fatal|panic|traceback|exception|warning")
_ANSI_ESCAPE: Final = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@attrs.frozen
class FilteredOutput:
    """The result of a command whose output was truncated.

    Attributes:
        id: The id of the stored output, for `read_output` and `remove_output`.
        exit_status: The status as a shell reports it: 128 plus the number of a fatal signal, 127 if the
            command was not found, or 126 if it could not be executed.
        display_text: The truncated output, escaped for display.
    """

    id: str
    exit_status: int
    display_text: str


def truncate_output(text: str) -> str:
    """Select the first 10 lines, the last 30, and up to 40 others that mention an error or a warning.

    Args:
        text: A command's output.

    Returns:
        The selected lines, with a marker for each omitted range. Each line has its ANSI escape sequences
            removed, is escaped for display, and is limited to 400 characters.
    """
    # A progress bar overwrites its line after each carriage return, so retain only the final text.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip("\n").split("\n")]
    middle_indexes = range(_HEAD_LINES, len(lines) - _TAIL_LINES)
    diagnostic_indexes = [index for index in middle_indexes if _DIAGNOSTIC_PATTERN.search(lines[index])][
        :_MAX_DIAGNOSTIC_LINES
    ]
    selected_indexes = sorted(
        {*range(len(lines))[:_HEAD_LINES], *diagnostic_indexes, *range(len(lines))[-_TAIL_LINES:]}
    )
    output_lines = []
    for previous_index, index in zip([-1, *selected_indexes], selected_indexes, strict=False):
        if index > previous_index + 1:
            output_lines.append(f"[{index - previous_index - 1:,} lines left out]")
        output_lines.append(escape_for_display(_ANSI_ESCAPE.sub("", lines[index]).expandtabs(4), 400))
    return "\n".join(output_lines)


def run_command(argv: Sequence[str]) -> FilteredOutput:
    """Run a command with stderr merged into stdout, and store the last 8 MiB of its output.

    Only the 16 most recent outputs are retained.

    Args:
        argv: The program and its arguments.

    Returns:
        The exit status, the truncated output and the id of the stored output.
    """
    buffer, dropped_bytes = bytearray(), 0
    try:
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0) as process:
            assert process.stdout
            while chunk := process.stdout.read(65536):
                buffer += chunk
                dropped_bytes += (excess_bytes := max(0, len(buffer) - MAX_STORED_BYTES))
                del buffer[:excess_bytes]
        exit_status = get_exit_status(process.returncode)
    except OSError as error:
        buffer += f"{argv[0]}: {error.strerror}".encode(errors="replace")
        exit_status = get_spawn_error_status(error)
    content = (
        f"[the first {dropped_bytes:,} bytes were not kept]\n".encode() if dropped_bytes else b""
    ) + buffer
    output_directory, output_id = _get_output_directory(), os.urandom(4).hex()
    with output_directory.hold_lock():
        output_directory.write(output_id, content)
        stored_paths = sorted(output_directory.path.iterdir(), key=lambda path: path.stat().st_mtime_ns)
        for expired_path in stored_paths[:-MAX_STORED_OUTPUTS]:
            expired_path.unlink()
    return FilteredOutput(output_id, exit_status, truncate_output(content.decode(errors="replace")))


def read_output(output_id: str) -> bytes:
    """Read a stored output.

    Args:
        output_id: A `FilteredOutput.id`.

    Returns:
        The output as it was stored, without line filtering or escaping.

    Raises:
        BudgetError: No stored output has the id `output_id`.
    """
    if (
        not re.fullmatch(r"[0-9a-f]{8}", output_id)
        or (content := _get_output_directory().read(output_id)) is None
    ):
        message = f"No stored output has the id {escape_for_display(output_id, 20)}."
        raise BudgetError(
            Code.BAD_ARGUMENT,
            message,
            f"Only the last {MAX_STORED_OUTPUTS} outputs are stored. Run the command again.",
        )
    return content


def remove_output(output_id: str) -> None:
    """Delete a stored output.

    Args:
        output_id: A `FilteredOutput.id`.

    Raises:
        BudgetError: No stored output has the id `output_id`.
    """
    read_output(output_id)
    (_get_output_directory().path / output_id).unlink()


def _get_output_directory() -> StateDirectory:
    return StateDirectory(Path.home() / ".codex-api-output")
