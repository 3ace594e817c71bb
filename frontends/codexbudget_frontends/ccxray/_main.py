"""The `ccxray` entry point, which imports only the requested command and reports its errors."""

from typing import NoReturn

lazy from ccxray_core import InvalidArgumentError, RecordError, unwrap_exception_group
lazy from codexbudget import BudgetError

from .._cli._app import (
    FAILURE_STATUS,
    USAGE_ERROR_STATUS,
    exit_without_teardown,
    is_debug_enabled,
    run_program,
)
lazy from ..herdr import refresh_badges
lazy from ._commands import run_command


def main() -> NoReturn:
    """Run `ccxray` with `sys.argv` and exit the process with the command's status."""
    run_program("ccxray", _dispatch_command, _describe_error)


def _dispatch_command(argv: list[str]) -> int:
    # Herdr runs this command for every event, so skip the cost of importing click.
    if argv == ["herdr", "refresh-badges"]:
        with exit_without_teardown():
            refresh_badges()
    return run_command(argv)


def _describe_error(error: Exception) -> tuple[str, int]:
    """Return the message and exit status for `error`. `CCXRAY_DEBUG` re-raises an unexpected error."""
    if isinstance(error, InvalidArgumentError):
        return str(error), USAGE_ERROR_STATUS
    if isinstance(error, RecordError | BudgetError):
        return str(error), FAILURE_STATUS
    if is_debug_enabled():
        raise error
    cause = unwrap_exception_group(error)
    return f"Internal error: {cause!r}. Please report it; CCXRAY_DEBUG=1 shows the traceback.", FAILURE_STATUS
