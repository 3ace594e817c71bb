"""The `codex-api` and `ccxray` commands, run as subprocesses in a user's environment."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from policies import UNREACHABLE_URL

ROOT = Path(__file__).parents[2]
CODEX_API = str(Path(sys.executable).with_name("codex-api"))
CCXRAY = str(Path(sys.executable).with_name("ccxray"))


def build_user_environment(**overrides):
    """Return a minimal environment with the scratch directories, debug output and `overrides`."""
    inherited = {name: os.environ[name] for name in ("HOME", "CODEX_API_HOME", "CCXRAY_HOME", "DOCKER_HOST")}
    return {
        "PATH": "/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "CODEX_API_DEBUG": "1",
        "CCXRAY_DEBUG": "1",
        # `setup` reads the index URLs of pip and npm, and never contacts a plain HTTP one.
        "PIP_INDEX_URL": UNREACHABLE_URL,
        "npm_config_registry": UNREACHABLE_URL,
        **inherited,
        **overrides,
    }


def run_program(program, *arguments, status=0, cwd=None, input="", env=None):
    """Run `program`, and assert that it prints no traceback and exits with `status`, unless that is None."""
    completed_process = subprocess.run(
        [program, *map(str, arguments)],
        input=input,
        capture_output=True,
        text=True,
        cwd=cwd or os.environ["HOME"],
        env=build_user_environment(**(env or {})),
        timeout=600,
    )
    assert "Traceback" not in completed_process.stderr, completed_process.stderr
    assert status in (None, completed_process.returncode), completed_process.stdout + completed_process.stderr
    return completed_process


run_codex_api = partial(run_program, CODEX_API)
run_ccxray = partial(run_program, CCXRAY)


@contextmanager
def start_program(program, *arguments, cwd=None):
    """Start `program` in the background, yield the process, and kill it on exit if it is running."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [program, *arguments], cwd=cwd, env=build_user_environment(), text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


start_codex_api = partial(start_program, CODEX_API)


@contextmanager
def serve_gateway():
    """Run `codex-api serve`, and yield the process with added `url` and `token` attributes."""
    with start_codex_api("serve", "--port", "0", "--json") as process:
        assert select.select([process.stdout], [], [], 60)[0]
        announcement = json.loads(process.stdout.readline() or process.stderr.read())
        process.url, process.token = announcement["url"], announcement["token"]
        yield process
