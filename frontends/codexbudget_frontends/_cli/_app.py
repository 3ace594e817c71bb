"""The process life cycle that `codex-api` and `ccxray` share: start-up, error reporting and exit.

`codex-api usage` and `ccxray herdr refresh-badges` must start quickly, so click and logging load lazily.
"""

import gc
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Final, NoReturn
lazy import logging

lazy import click

from ._output import get_program_name, print_warning, set_program_name

FAILURE_STATUS: Final = 1
USAGE_ERROR_STATUS: Final = 2
_INTERRUPTED_STATUS: Final = 130
# Imports create many objects and no garbage, and the default threshold scans them repeatedly.
_GC_THRESHOLD: Final = 20_000


def run_program(
    name: str, dispatch: Callable[[list[str]], int], describe_error: Callable[[Exception], tuple[str, int]]
) -> NoReturn:
    """Run a program with `sys.argv` and exit the process.

    Ctrl+C exits with 130 and a broken pipe with 1.

    Args:
        name: The program's name, which prefixes its warnings.
        dispatch: Takes the arguments, runs the command and returns the exit status.
        describe_error: Returns the message and the exit status for an exception from `dispatch`.
    """
    set_program_name(name)
    gc.set_threshold(_GC_THRESHOLD)
    # httpx imports its own CLI when rich is installed, which accounts for a tenth of a launch's imports.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = dispatch(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        exit_status = _INTERRUPTED_STATUS
    except BrokenPipeError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        exit_status = FAILURE_STATUS
    except Exception as error:
        message, exit_status = describe_error(error)
        print_warning(message)
    sys.exit(exit_status)


def is_debug_enabled() -> bool:
    """Return whether the running program's `CODEX_API_DEBUG` or `CCXRAY_DEBUG` is non-empty."""
    return bool(os.environ.get(f"{get_program_name().upper().replace('-', '_')}_DEBUG"))


@contextmanager
def exit_on_click_error() -> Iterator[None]:
    """Print a usage error or a declined prompt that the block raises, and exit with its status."""
    try:
        yield
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        click.echo("\nCancelled.", err=True)
        sys.exit(FAILURE_STATUS)


def run_click_command(command: click.Command, argv: Sequence[str], name: str, **settings: Any) -> int:
    """Run `command` with logging to stderr, and return its exit status.

    Args:
        command: The command or group to run.
        argv: Its arguments.
        name: The command's name in usage messages, such as `codex-api run`.
        **settings: Settings for the click context, such as `default_map`.
    """
    logging.basicConfig(format=f"{get_program_name()}: %(message)s")
    logging.getLogger("ccxray_core").setLevel(logging.DEBUG if is_debug_enabled() else logging.WARNING)
    return int(command.main(argv, name, standalone_mode=False, **settings) or 0)


@contextmanager
def exit_without_teardown() -> Iterator[None]:
    """Disable garbage collection and, if the block succeeds, exit without interpreter teardown.

    This shortens commands that run very often.
    """
    gc.disable()
    yield
    sys.stdout.flush()
    os._exit(0)
