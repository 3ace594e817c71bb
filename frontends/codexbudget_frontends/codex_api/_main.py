"""The `codex-api` entry point, which imports only the requested command and reports its errors."""

from typing import NoReturn

from codexbudget import BudgetError, Code
lazy from ccxray_core import unwrap_exception_group

from .._cli._app import (
    FAILURE_STATUS,
    USAGE_ERROR_STATUS,
    exit_without_teardown,
    is_debug_enabled,
    run_program,
)
lazy from ._commands import run_command
lazy from ._usage import print_usage


def main() -> NoReturn:
    """Run `codex-api` with `sys.argv` and exit the process with the command's status."""
    run_program("codex-api", _dispatch_command, _describe_error)


def _dispatch_command(argv: list[str]) -> int:
    if argv in (["usage"], ["usage", "--json"]):
        # Shell prompts and status lines run this command often, so skip the cost of importing click.
        with exit_without_teardown():
            print_usage(as_json="--json" in argv)
    return run_command(argv)


def _describe_error(error: Exception) -> tuple[str, int]:
    """Return the message and exit status for `error`. `CODEX_API_DEBUG` re-raises an unexpected error."""
    if not isinstance(error, BudgetError):
        if is_debug_enabled():
            raise error
        error = BudgetError(Code.INTERNAL_ERROR, f"{unwrap_exception_group(error)!r}.")
    return str(error), USAGE_ERROR_STATUS if error.code is Code.BAD_ARGUMENT else FAILURE_STATUS
