"""Helpers that write project files and run commands in a sandbox."""

import subprocess

_FETCH_PROGRAM = """import httpx, sys
try: print(httpx.request(*sys.argv[1:3], headers={"user-agent": sys.argv[3]}).status_code)
except httpx.ProxyError as error: print(error)"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def run_shell_script(sandbox, script):
    return sandbox.run(["sh", "-ec", script], capture_output=True, text=True, timeout=120)


def check_shell_output(sandbox, script):
    result = run_shell_script(sandbox, script)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fetch_from_sandbox(sandbox, url, method="GET", agent="test"):
    return sandbox.run(
        ["python", "-c", _FETCH_PROGRAM, method, url, agent], capture_output=True, text=True
    ).stdout.strip()


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=T", "-c", "user.email=t@example.org", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout
