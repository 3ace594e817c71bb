"""The sandbox's speed: `codex-api exec` beside bare Codex, a start in a huge project, and each MCP tool.

Linux only. It runs in a network namespace with nothing but loopback. Docker is measured if TEST_DOCKER_HOST
names an engine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import tomlkit
from codex_cli_bin import bundled_codex_path

from ccxray_core.testing import FakeProvider, Step
from codexbudget import Budget, Sandbox
from codexbudget.downloads import CertificateAuthority
from codexbudget.policy import SandboxSettings
from codexbudget.sandbox import choose_backend, layout
from codexbudget.tools import Resolver

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from policies import KEY, MODEL, build_policy_text, get_image_settings
from processes import CODEX_API

PARAGRAPH = "<h2>Part</h2><p>Some <a href='/page'>linked</a> words, and <code>code</code> among them.</p>"
PAGES = {"/small": PARAGRAPH * 100, "/large": PARAGRAPH * 10_000}
RESULTS = {"results": [{"title": "A result", "text": "word " * 200}] * 5, "costDollars": {"total": 0.007}}
MCP_CLIENT = """
import json, subprocess, sys, time
server = subprocess.Popen([sys.argv[1]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
def ask(method, **params):
    started = time.perf_counter()
    message = {"jsonrpc": "2.0", "id": str(started), "method": method, "params": params}
    print(json.dumps(message), file=server.stdin, flush=True)
    result = json.loads(server.stdout.readline())["result"]
    assert not result.get("isError"), result
    return time.perf_counter() - started
ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "bench", "version": "1"})
print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin, flush=True)
ask("ping")
rounds, calls = json.load(sys.stdin)
print(json.dumps([[ask("tools/call", name=n, arguments=a) for _ in range(rounds)] for n, a in calls]))
"""


@contextmanager
def serve_web_fixtures(home):
    """Run one loopback server as both docs.test and the search provider."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(PAGES.get(self.path, json.dumps(RESULTS)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class LoopbackResolver(Resolver):
        async def look_up_addresses(self, host, port):
            return [("127.0.0.1", server.server_port)]

    authority = CertificateAuthority(["docs.test", "localhost"])
    (home / "ca.pem").write_text(authority.certificate)
    os.environ["SSL_CERT_FILE"] = str(home / "ca.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = authority.ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://localhost:{server.server_port}", LoopbackResolver(is_allowed=lambda address: True)


def make_project(path, directory_count):
    for index in range(directory_count):
        (directory := path / str(index // 100) / str(index)).mkdir(parents=True)
        for file in range(20):
            (directory / f"module_{file}.py").write_text(f"value_{index}_{file} = 1\n")
    (path / ".env").write_text("TOKEN=not-a-real-one-1\n")
    subprocess.run(["git", "init", "-q", path], check=True)
    return path


def print_timing(name, seconds, note=""):
    low, middle, high = (1000 * statistic(seconds) for statistic in (min, statistics.median, max))
    print(f"  {name:<44}{middle:7.0f} ms  ({low:.0f} to {high:.0f}){note}", flush=True)


def measure_first_requests(budget, provider, home, project, backends, rounds):
    (home / "bare").mkdir()
    bare = {
        "model": MODEL,
        "model_provider": "fake",
        "model_providers": {"fake": {"name": "fake", "base_url": provider.base_url, "env_key": "KEY"}},
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "features": dict.fromkeys(("plugins", "remote_plugin", "apps", "daemon_auto_start"), False),
    }
    (home / "bare/config.toml").write_text(tomlkit.dumps(bare))
    env = {name: os.environ[name] for name in ("HOME", "PATH", "DOCKER_HOST")}
    env |= {"CODEX_API_HOME": str(home / "state"), "CODEX_HOME": str(home / "bare"), "KEY": KEY}
    seconds, arrivals = {name: [] for name in ("bare", *backends)}, []
    provider.play(lambda request: arrivals.append(time.perf_counter()) or Step())
    for _ in range(rounds + 1):
        for name, times in seconds.items():
            budget.installation.sandbox_backend = name
            arrivals.clear()
            command, started = [bundled_codex_path() if name == "bare" else CODEX_API], time.perf_counter()
            completed_process = subprocess.run(
                [*command, "exec", "Hi"], cwd=project, env=env, input=b"", capture_output=True
            )
            assert completed_process.returncode == 0, completed_process.stderr.decode()
            times.append(arrivals[0] - started)
    print("From the command to the provider's first request, after one launch that is not counted")
    print_timing("codex exec", seconds["bare"][1:])
    for name in backends:
        added = statistics.median(seconds[name][1:]) - statistics.median(seconds["bare"][1:])
        print_timing(f"codex-api exec on {name}", seconds[name][1:], f"  +{added:.2f} s")


def measure_starts(budget, project, backend):
    for _ in range(3):
        started = time.perf_counter()
        with Sandbox(project, budget=budget, backend=backend) as sandbox:
            sandbox.run(["true"])
            yield time.perf_counter() - started


def measure_tool_calls(budget, project, backend, resolver, calls, rounds):
    with Sandbox(project, budget=budget, backend=backend, resolver=resolver) as sandbox:
        plan = json.dumps([rounds, list(calls.values())])
        completed_process = sandbox.run(
            ["python", "-c", MCP_CLIENT, layout.MCP_SERVER], input=plan, capture_output=True
        )
    assert completed_process.returncode == 0, completed_process.stderr.decode()
    for name, seconds in zip(calls, json.loads(completed_process.stdout), strict=True):
        print_timing(name, seconds)


def run_benchmarks(home, backends, options):
    with FakeProvider(api_key=KEY) as provider, serve_web_fixtures(home) as (origin, resolver):
        tools = {"fetch_hosts": ["docs.test"], "search_provider": "exa", "search_base_url": origin}
        policy = build_policy_text(
            provider.base_url, daily_tokens=10**9, sandbox=get_image_settings(), tools=tools
        )
        budget = Budget.create(home / "state", policy)
        installation = budget.installation
        installation.keys.set("openai", KEY)
        installation.keys.set("exa", "not-a-real-key")
        installation.get_search_quota().record_evidence(evidence="a mock", calls=500)
        small = installation.projects.approve(make_project(home / "small", 50))
        measure_first_requests(budget, provider, home, small, backends, options.rounds)
        huge, missing = make_project(home / "huge", options.files // 20), {"query": "in no file"}
        calls = {
            "status": ("status", {}),
            "files_search, 1,000 files": ("files_search", missing),
            "fetch, 9 kB of HTML": ("fetch", {"url": "https://docs.test/small"}),
            "fetch, 900 kB of HTML": ("fetch", {"url": "https://docs.test/large"}),
            "search": ("search", {"query": "cats"}),
            "extract": ("extract", {"url": "https://docs.test/small"}),
        }
        for backend in backends:
            print(f"On {backend}")
            print_timing(
                f"Sandbox to a first command, {options.files:,} files",
                list(measure_starts(budget, huge, backend)),
            )
            measure_tool_calls(budget, small, backend, resolver, calls, options.rounds)
            search = {f"files_search, {options.files:,} files": ("files_search", missing)}
            measure_tool_calls(budget, huge, backend, resolver, search, 3)
        budget.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--files", type=int, default=200_000, help="in the huge project")
    parser.add_argument("--home", type=Path, help=argparse.SUPPRESS)
    options, engine = parser.parse_args(), os.environ.get("TEST_DOCKER_HOST")
    backends = ["bubblewrap", *(["docker"] if engine else [])]
    if options.home:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        run_benchmarks(options.home, backends, options)
        return
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"HOME": home, "DOCKER_HOST": engine or f"unix://{home}/no-engine"}
        # Build the image before entering the network namespace, as the build downloads packages.
        for name in backends:
            choose_backend(name, SandboxSettings(**get_image_settings())).prepare(print)
        env = {n: v for n, v in os.environ.items() if n.startswith("TEST_") or n in ("HOME", "DOCKER_HOST")}
        unshare = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.getuid() else [])]
        command = [*unshare, sys.executable, __file__, *sys.argv[1:], "--home", home]
        sys.exit(subprocess.run(command, env=env | {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}).returncode)


if __name__ == "__main__":
    main()
