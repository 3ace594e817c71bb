"""The exit statuses that shells and `timeout` report for a command that did not run to completion."""

from typing import Final

TIMEOUT_EXIT_STATUS: Final = 124
"""The status of the `timeout` program when its command exceeds the time limit."""
SIGKILL_EXIT_STATUS: Final = 137
"""The status of a command that SIGKILL terminated: 128 plus the signal number."""
_NOT_EXECUTABLE_EXIT_STATUS: Final = 126
_NOT_FOUND_EXIT_STATUS: Final = 127


def get_spawn_error_status(error: Exception) -> int:
    """Return the status of a command that failed to spawn with `error`: 127 if not found, or else 126."""
    return _NOT_FOUND_EXIT_STATUS if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE_EXIT_STATUS
