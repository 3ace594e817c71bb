"""The status line command that Claude Code runs, with the session's state as JSON on stdin.

Usage: python -m ccxray_core.statusline HISTORY_DIRECTORY ACCOUNT [ORIGINAL_COMMAND]
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
lazy import subprocess

from ..errors import RecordError
from ..history import History
from ..quota import Quota
from ..text import escape_for_display

_WINDOW_MINUTES = {"five_hour": 300, "seven_day": 10_080}
_MAX_PLAUSIBLE_PERCENT = 1_000


def _parse_quotas(session_state: Any, account: str) -> Iterator[Quota]:
    """Yield a quota for each valid rate limit window in the untrusted `session_state`."""
    for name, minutes in _WINDOW_MINUTES.items():
        with suppress(LookupError, TypeError, ValueError):
            window = session_state["rate_limits"][name]
            used_percent, resets_at = float(window["used_percentage"]), window.get("resets_at")
            if 0 <= used_percent <= _MAX_PLAUSIBLE_PERCENT:
                yield Quota(
                    agent="claude",
                    account=account,
                    window_minutes=minutes,
                    used_percent=used_percent,
                    resets_at=float(resets_at) if isinstance(resets_at, int | float) else None,
                    observed_at=time.time(),
                )


def _run_status_line(history_directory: str, account: str, original_command: str | None = None) -> int:
    """Print the status line, and record the quotas in the session state on stdin.

    If `original_command` is given, it prints the line and its exit status is returned. Otherwise the result
    is 0.
    """
    stdin_bytes, exit_status = sys.stdin.buffer.read(), 0
    session_state: Any = None
    with suppress(ValueError, RecursionError):
        session_state = json.loads(stdin_bytes)
    quotas = list(_parse_quotas(session_state, account))
    if original_command:
        exit_status = subprocess.run(original_command, shell=True, input=stdin_bytes).returncode
    else:
        parts = [f"{quota.window_name} {quota.used_percent:.0f}%" for quota in quotas]
        with suppress(LookupError, TypeError):
            parts.insert(0, escape_for_display(session_state["model"]["display_name"], 40))
        print(" · ".join(parts), flush=True)
    try:
        if quotas:
            History.open(history_directory).add_quotas(quotas)
    except RecordError as error:
        # A recording failure must not break the user's status line.
        print(f"ccxray: {error}", file=sys.stderr)
    return exit_status


sys.exit(_run_status_line(*sys.argv[1:]))
