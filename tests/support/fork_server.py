"""Runs `codex-api` and `ccxray` commands in forks of one interpreter, so that imports are paid for once."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from importlib import import_module

from policies import MODEL
from processes import build_user_environment

_TIMEOUT_SECONDS = 120
_PRELOADED_PACKAGES = ("codexbudget", "codexbudget.team", "ccxray_core", "ccxray_core.hub")


@contextmanager
def start_command_runner():
    """Start the server, and yield a function that runs one command line and returns a `CompletedProcess`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = build_user_environment(PYTHONPATH=os.pathsep.join(sys.path))
    with subprocess.Popen([sys.executable, __file__], env=environment, text=True, **pipes) as server:

        def run_process(line, *, cwd=None, env=None, first_line_only=False, block_stdin=False):
            """Run `line` in a fork of the server.

            With `first_line_only`, the command gets SIGKILL after its first line. With `block_stdin`, its
            stdin never reaches end of file, so a command that reads it is killed by the timeout.
            """
            # With no program on PATH, no command finds a sandbox, an agent or a browser.
            variables = build_user_environment(PATH="/nonexistent") | (env or {})
            request = [
                shlex.split(line),
                str(cwd or variables["HOME"]),
                variables,
                first_line_only,
                block_stdin,
            ]
            print(json.dumps(request), file=server.stdin, flush=True)
            return subprocess.CompletedProcess(line, *json.loads(server.stdout.readline()))

        yield run_process


@contextmanager
def start_fork_server():
    """Yield a function that runs one command line, checks its exit status and returns its stdout."""
    with start_command_runner() as run_process:

        def run_command(line, *, statuses=(0,), first_line_only=False, **options):
            """Run `line`. With `first_line_only`, any exit status passes once it has printed a line."""
            result = run_process(line, first_line_only=first_line_only, **options)
            assert (first_line_only and result.stdout) or result.returncode in statuses, result
            return result.stdout

        yield run_command


def _run_main(arguments, cwd, environment):
    """Run the command in this process, and return its exit status."""
    try:
        signal.alarm(_TIMEOUT_SECONDS)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        sys.argv = arguments
        import_module(f"codexbudget_frontends.{arguments[0].replace('-', '_')}").main()
    except SystemExit as exit_request:
        sys.stdout.flush()
        return exit_request.code or 0
    except BaseException:
        traceback.print_exc()
    return os.EX_SOFTWARE


def _run_in_fork(arguments, cwd, environment, first_line_only, block_stdin):
    """Run the command in a child process, and return its exit status, stdout and stderr."""
    read_descriptor, write_descriptor = os.pipe()
    with tempfile.TemporaryFile("w+") as errors, open(read_descriptor) as output:
        if not (process_id := os.fork()):
            # The child keeps the write end of this pipe open, so a read blocks.
            stdin_descriptor = os.pipe()[0] if block_stdin else os.open(os.devnull, os.O_RDONLY)
            streams = (stdin_descriptor, write_descriptor, errors.fileno())
            for number, descriptor in enumerate(streams):
                os.dup2(descriptor, number)
            os._exit(_run_main(arguments, cwd, environment))
        os.close(write_descriptor)
        text = output.readline() if first_line_only else output.read()
        if first_line_only:
            os.kill(process_id, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        errors.seek(0)
        return status, text, errors.read()


def _serve_requests():
    # Reading an export resolves its lazy import.
    for package in map(import_module, _PRELOADED_PACKAGES):
        for name in package.__all__:
            getattr(package, name)
    import_module("ccxray_core.prices").library_card(MODEL, "standard")
    for line in sys.stdin:
        print(json.dumps(_run_in_fork(*json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve_requests()
