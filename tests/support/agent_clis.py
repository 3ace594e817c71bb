"""Runs the real agent CLIs where only loopback is reachable.

A scenario is a module-level function that takes an `IsolatedEnvironment`. `run_in_namespace` runs it in new
network, mount and PID namespaces with the fake provider inside, so every process that it starts ends with it.
"""

import importlib.util
import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

import attrs
import pytest

from ccxray_core.agents import AGENTS
from ccxray_core.testing import FakeProvider, Step
from requirement_markers import record_requirement

CCXRAY = str(Path(sys.executable).with_name("ccxray"))
_UNSHARE_ARGV = [
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
_TELEMETRY_OFF_VARIABLES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_AUTOUPDATER": "1",
    "GROK_TELEMETRY_ENABLED": "0",
    "GROK_TELEMETRY_TRACE_UPLOAD": "0",
    "GROK_FEEDBACK_ENABLED": "0",
    "GROK_DISABLE_AUTOUPDATER": "1",
}

_MCP_SERVER_SOURCE = """
import json, sys
count = int(sys.argv[1])
text = {"type": "object", "properties": {"text": {"type": "string"}}}
names = ["echo", *(f"spare{number}" for number in range(1, count))]
for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    results = {
        "initialize": {
            "protocolVersion": params.get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "demo", "version": "1"},
        },
        "tools/list": {"tools": [{"name": n, "description": "Echo", "inputSchema": text} for n in names]},
        "tools/call": {"content": [{"type": "text", "text": f"echoed {params.get('arguments')}"}]},
    }
    if "id" in request:
        unknown_method = {"error": {"code": -32601, "message": "no such method"}}
        response = {"result": results[request["method"]]} if request["method"] in results else unknown_method
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)
"""


def run_in_namespace(scenario, tmp_path, *arguments):
    """Run `scenario(machine, *arguments)` in new namespaces, and fail the test if it raises an exception."""
    record_requirement("agent_cli")
    directory = os.environ.get("TEST_AGENT_CLIS")
    if not directory or not all(shutil.which(name, path=directory) for name in AGENTS):
        pytest.skip("needs the agent CLIs: set TEST_AGENT_CLIS to a directory with claude, codex and grok")
    environment = {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", "TEST_AGENT_CLIS": os.path.abspath(directory)}
    probe_argv = ["sh", "-c", shlex.join([*_UNSHARE_ARGV, "ip", "link", "set", "lo", "up"])]
    if subprocess.run(probe_argv, env=environment, capture_output=True).returncode:
        pytest.skip("needs Linux namespaces, unshare and ip")
    path = inspect.getfile(scenario)
    scenario_argv = [sys.executable, __file__, path, scenario.__name__, str(tmp_path), *arguments]
    result = subprocess.run(
        [*_UNSHARE_ARGV, *scenario_argv],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def assert_equal(actual, expected):
    """Assert equality and show both values, which a bare `assert` does not do outside pytest."""
    assert actual == expected, f"\n  actual: {actual!r:.3000}\nexpected: {expected!r:.3000}"


class IsolatedEnvironment:
    """An empty home directory, a Git repository and the environment variables for running agents in them."""

    def __init__(self, directory, provider):
        self.provider, self.directory = provider, directory
        self.home, self.project = directory / "user", directory / "project"
        for path in (self.home, self.project, directory / "tmp"):
            path.mkdir()
        self.environment = {
            "HOME": str(self.home),
            "TMPDIR": str(directory / "tmp"),
            "PATH": f"{os.environ['TEST_AGENT_CLIS']}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "CCXRAY_HOME": str(directory / "live"),
            "CCXRAY_DEBUG": "1",
            **_TELEMETRY_OFF_VARIABLES,
        }
        self.request_kinds = []
        """The kind of request for each entry of the provider's bill."""
        (self.project / "hello.txt").write_text("hello\n")
        self.run("git", "init", "-q", "-b", "trunk")

    def write(self, name, text):
        """Write `text` to the path `name` under the home directory."""
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def build_mcp_server_config(self, tools=1):
        return {"command": sys.executable, "args": ["-c", _MCP_SERVER_SOURCE, str(tools)]}

    def play(self, classify_request, *, writes_cache=True, **scripts):
        """Script the provider with a list of replies per request kind, each with unique token counts."""
        queues = {kind: deque(script) for kind, script in scripts.items()}

        def select_step(request):
            self.request_kinds.append(kind := classify_request(request))
            request_number = len(self.request_kinds)
            reply = queues[kind].popleft() if queues.get(kind) else Step()
            step = reply if isinstance(reply, Step) else Step(reply)
            return attrs.evolve(
                step,
                input_tokens=step.input_tokens or 10_000 + 100 * request_number,
                cached_tokens=4_000 + 10 * request_number,
                cache_write_tokens=1_000 + request_number if writes_cache else 0,
                cache_write_1h_tokens=300,
                output_tokens=50 + request_number,
                reasoning_tokens=10 + request_number,
            )

        self.provider.play(select_step)

    def run(self, *command, **variables):
        """Run `command` in the project with additional environment `variables`, and assert success."""
        result = subprocess.run(
            command,
            cwd=self.project,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return result

    def launch(self, *arguments):
        """Run `ccxray` with `arguments`, and assert that it succeeds without a warning."""
        result = self.run(CCXRAY, *arguments)
        assert "ccxray:" not in result.stderr, result.stderr
        return result

    def export(self, history_name):
        """Import transcripts into the history directory `history_name`, and return all its turns."""
        lines = self.run(CCXRAY, "export", CCXRAY_HOME=str(self.directory / history_name)).stdout.splitlines()
        return [json.loads(line) for line in lines]


def _run_scenario(path, name, directory, *arguments):
    assert os.getpid() == 1, "a scenario runs only in its own namespaces"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Test directories are not on `sys.path`, so the scenario's module is loaded by its file path.
    module_spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    with FakeProvider() as provider:
        getattr(module, name)(IsolatedEnvironment(Path(directory), provider), *arguments)


if __name__ == "__main__":
    _run_scenario(*sys.argv[1:])
