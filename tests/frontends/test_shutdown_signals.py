"""The `serve` commands stop on a signal, whenever it arrives after they announce that they are ready."""

import signal
import sys
import textwrap

import pytest

from codexbudget.team import start_team
from processes import CCXRAY, CODEX_API, run_program, start_program

pytestmark = pytest.mark.subprocess

SERVE_COMMANDS = {
    "gateway": (CODEX_API, "serve", "--json"),
    "coordinator": (CODEX_API, "team", "serve", "--listen", "127.0.0.1:0", "--json"),
    "hub": (CCXRAY, "serve", "--port", "0", "--json"),
}
# Python discards an exception from a finalizer, including one that a signal handler raises there.
SIGNAL_IN_FINALIZER_SCRIPT = """
    import builtins, runpy, signal, sys

    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def print_and_signal(*arguments, **options):
        builtins.print = original_print
        print(*arguments, **options)
        Finalizer()

    original_print, builtins.print = print, print_and_signal
    signal.alarm(60)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(params=SERVE_COMMANDS)
def serve_argv(request, budget):
    if request.param == "coordinator":
        start_team(budget.installation)
    return SERVE_COMMANDS[request.param]


def run_script(script, *arguments, status):
    return run_program(sys.executable, "-c", textwrap.dedent(script), *arguments, status=status)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_serve_exits_with_0_on_signal_right_after_first_line(serve_argv, signal_number):
    with start_program(*serve_argv) as process:
        assert "127.0.0.1" in process.stdout.readline()
        process.send_signal(signal_number)
        assert process.wait(60) == 0


def test_serve_exits_with_0_on_signal_during_finalizer(serve_argv):
    assert "127.0.0.1" in run_script(SIGNAL_IN_FINALIZER_SCRIPT, *serve_argv, status=0).stdout


@pytest.mark.parametrize(
    ("sighup_handler", "delay_seconds", "expected_status"),
    [("SIG_DFL", 2, 1), ("SIG_IGN", 2, 0), ("SIG_DFL", 0.002, 0)],
)
def test_second_signal_exits_with_1_unless_ignored_or_duplicate(
    sighup_handler, delay_seconds, expected_status
):
    script = f"""
        import signal, time
        from codexbudget_frontends._cli._signals import catch_shutdown_signals

        signal.signal(signal.SIGHUP, signal.{sighup_handler})
        with catch_shutdown_signals():
            time.monotonic = lambda: 0
            signal.raise_signal(signal.SIGTERM)
            time.monotonic = lambda: {delay_seconds}
            signal.raise_signal(signal.SIGHUP)
    """
    assert run_script(script, status=None).returncode == expected_status
