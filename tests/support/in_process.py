"""The `codex-api` and `ccxray` commands, run in the test's own process.

Use these for a command that succeeds. Signals, terminals and exit statuses need `processes`.
"""

import gc
from functools import partial

from click.testing import CliRunner

from codexbudget_frontends.ccxray._commands import COMMAND_GROUP as CCXRAY_GROUP
from codexbudget_frontends.codex_api._commands import COMMAND_GROUP as CODEX_API_GROUP


def _invoke_command(group, *arguments, input=None):
    """Run a command of `group` and return click's result. An error propagates as an exception."""
    runner = CliRunner(env={"COLUMNS": "80"}, catch_exceptions=False)
    try:
        result = runner.invoke(group, list(map(str, arguments)), input=input, standalone_mode=False)
    finally:
        # An import of transcripts freezes the heap, which suits only a process that is about to exit.
        gc.unfreeze()
    assert not result.return_value, result.output
    return result


invoke_codex_api = partial(_invoke_command, CODEX_API_GROUP)
invoke_ccxray = partial(_invoke_command, CCXRAY_GROUP)
