"""Collects the output of every `--json` command and dashboard GET route, on a populated installation.

Run this file to rewrite `json-keys.json`. Its diff must only add keys.
"""

import csv
import json
import shutil
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import aiohttp
import anyio
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import transcript_files
from ccxray_core import History, Turn, Usage
from ccxray_core.hub import EVERY_SESSION, Hub
from ccxray_core.observation import Observation
from ccxray_core.testing import FakeClock, Step
from codexbudget import Budget, RunLimits
from codexbudget.team import Coordinator, start_team
from codexbudget_frontends.dashboard import Dashboard
from fake_herdr import PLUGIN, FakeHerdr
from fake_usage_api import FakeUsageApi
from fork_server import start_fork_server
from gateway_requests import CODEX_HEADERS, build_request_body, create_client, post_request
from herdr_fixtures import COMMAND_DIRECTORY, LAUNCHER, start_launch
from json_shapes import compute_shape, encode_shape
from policies import KEY, MODEL
from processes import build_user_environment
from scenario import (
    FIXTURES,
    KEYS,
    SESSION_ID,
    add_holds,
    build_policy,
    create_project,
    record_session,
    use_home,
)

PINNED_KEYS = FIXTURES / "json-keys.json"

_AGENT_SCRIPT = f"""#!{sys.executable} -IS
import contextlib, json, os, urllib.request
headers = {CODEX_HEADERS | {"session-id": "session-agent"}}
headers["authorization"] = "Bearer " + os.environ["OPENAI_API_KEY"]
url, body = os.environ["OPENAI_BASE_URL"] + "/responses", json.dumps({build_request_body()}).encode()
for _ in range(3):
    with contextlib.suppress(Exception):
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
"""
"""A stand-in for an agent. Its first request settles, its second is cut off, and its third is refused."""

_BUDGET_COMMANDS = {
    "usage": [""],
    "report": [""],
    "policy check": ["../changed.toml"],
    "policy prices": [""],
    "policy show": [""],
    "credentials list": [""],
    "billing show": ["--refresh"],
    "project list": [""],
    "protect list": [""],
    "checkpoint list": [""],
    "checkpoint preview": ["saved"],
    "skills inspect": ["format"],
    "skills list": [""],
    "tools status": [""],
    "grant": ["--tokens 100"],
    "session handoff": [""],
    "session list": [""],
    "session native": [""],
    "reconcile": [""],
    "explain": ["", "pool_exhausted"],
}
_HISTORY_COMMANDS = {
    "import": [""],
    "usage": ["--tools", "--by day", "--by model", "--by session", f"--session {SESSION_ID}"],
    "why": [SESSION_ID, "--window 5h"],
    "search": ["checkout"],
    "star": [""],
    "quota": [""],
    "config": [""],
    "open": ["--no-browser"],
    "status": [""],
    "top": [""],
    "herdr mission-control": [""],
    "herdr usage-summary": [""],
    "herdr capability-footprint": [""],
}


class Outputs:
    """The decoded JSON values of each command or route, by its name."""

    def __init__(self, run_command, cwd):
        self.values = defaultdict(list)
        self.run_command = partial(run_command, cwd=cwd)

    def add_command(self, command, arguments="", **options):
        value = json.loads(self.run_command(f"{command} {arguments} --json", **options))
        self.values[command].append(value)
        return value

    def add_commands(self, program, commands, **options):
        for command, variants in commands.items():
            for arguments in variants:
                self.add_command(f"{program} {command}", arguments, **options)


def collect_shapes(directory):
    """Populate a home in `directory`, and return the shape of each output by its command or route."""
    with ExitStack() as stack:
        home = stack.enter_context(use_home(directory.resolve() / "home"))
        run_command = stack.enter_context(start_fork_server())
        clock = FakeClock(datetime.now(UTC) - timedelta(minutes=20))
        provider = stack.enter_context(FakeUsageApi(clock))
        budget = stack.enter_context(
            closing(Budget.create(home / "state", build_policy(provider.base_url), clock=clock))
        )
        outputs = Outputs(run_command, create_project(home, run_command))
        gateway = _populate_budget(stack, budget, provider, clock, outputs)
        _collect_team_outputs(outputs, budget, home)
        with budget.hold(MODEL, input_tokens=100, max_output_tokens=100) as overrun:
            overrun.settle(Usage(input_tokens=5_000, output_tokens=100))
        # A price below the library's gives the review a caution.
        prices = {"pool": "Daily", "input_usd_per_million": 0.001, "output_usd_per_million": 0.001}
        changed = build_policy(provider.base_url, models=dict.fromkeys((MODEL, "gpt-4o"), prices))
        (home / "changed.toml").write_text(changed)
        outputs.add_commands("codex-api", _BUDGET_COMMANDS)
        outputs.add_command("codex-api doctor", "--bundle ../bundle.json", statuses=(0, 1))
        outputs.add_command("codex-api serve", "--port 0", first_line_only=True)

        _populate_history(home, gateway.run_id)
        outputs.add_command("ccxray serve", "--port 0 --no-browser", first_line_only=True)
        upstream = {"OPENAI_BASE_URL": provider.base_url}
        hub = stack.enter_context(Hub(port=0, environment=upstream, dashboard=Dashboard()))
        herdr_variables = _start_herdr(stack, home, gateway.run_id)
        outputs.add_commands("ccxray", _HISTORY_COMMANDS, env=herdr_variables)
        outputs.add_commands(
            "ccxray", {"doctor": [""], "herdr doctor": [""]}, env=herdr_variables, statuses=(0, 1)
        )
        _collect_exports(outputs)
        _collect_routes(outputs, hub)
        outputs.add_command("ccxray prune", "--session other-0 --yes")
        outputs.add_command("codex-api stop")
        return {name: compute_shape(*values) for name, values in sorted(outputs.values.items())}


def _populate_budget(stack, budget, provider, clock, outputs):
    """Add keys, evidence, holds and two runs. Return the first run's gateway, which stays open."""
    # The admin key comes after the requests, so that no background reading precedes them.
    budget.installation.keys.set("openai", KEY)
    outputs.run_command("codex-api billing verify --evidence 'Usage page' --yes")
    add_holds(budget)
    clock.advance(1_190)
    gateway = stack.enter_context(budget.gateway(limits=RunLimits(tokens=9_000, usd="1", requests=9)))
    assert post_request(gateway, headers=CODEX_HEADERS | {"session-id": "session-codex"}).status_code == 200
    post_request(gateway, max_output_tokens=100, model="unlisted-model")
    (agent := Path.home() / "agent").write_text(_AGENT_SCRIPT)
    agent.chmod(0o700)
    provider.play([Step(), Step(fault="cut")])
    outputs.run_command("codex-api run --no-sandbox --max-requests 2 -- ../agent")
    provider.add_usage(20_000)
    for name, key in KEYS.items():
        budget.installation.keys.set(name, key)
    outputs.add_command("codex-api tools status")
    outputs.run_command("codex-api tools verify --calls 900 --evidence 'Free plan'")
    return gateway


def _collect_team_outputs(outputs, budget, home):
    start_team(budget.installation)
    member = {"env": {"CODEX_API_HOME": str(home / "member")}}

    def add_team_command(command, arguments="", **options):
        return outputs.add_command(f"codex-api team {command}", arguments, **options)

    add_team_command("serve", "--listen 127.0.0.1:0 --drain-seconds 0", first_line_only=True)
    with Coordinator(budget.installation, drain_seconds=0) as coordinator:
        limits, invitation = "--daily Daily=9000 --daily-usd 1 --monthly-usd 9", f"--url {coordinator.url}"
        for name in ("web-1", "web-2"):
            add_team_command("member add", f"{name} --project web {limits} {invitation} --invite ../{name}")
        outputs.run_command("codex-api team join ../web-1 --yes", **member)
        with closing(Budget.open(home / "member", history=False)) as joined, joined.gateway() as gateway:
            assert post_request(gateway).status_code == 200
        for decision, amount in (("approve", "--tokens 500"), ("decline", "--usd 0.5")):
            add_team_command(decision, add_team_command("request", amount, **member)["id"])
        add_team_command("request", "--tokens 100 --reason tests", **member)
        add_team_command("requests", **member)
        add_team_command("project", "web --daily Daily=3000")
        outputs.add_commands("codex-api", {"usage": [""], "report": [""]}, **member)
    for command, arguments in {
        "defaults": limits,
        "member set": "web-2 --daily Daily=8000",
        "transfer": "--from web-2 --to web-1 --tokens Daily=10",
        "member rotate": f"web-2 {invitation} --invite ../web-2",
        "member revoke": "web-2",
        "member list": "",
        "requests": "",
        "report": "",
    }.items():
        add_team_command(command, arguments)


def _populate_history(home, launch_id):
    """Add a live session, enough models to overflow a series, and a transcript with unreadable rows."""
    now = time.time()
    with History.open() as history:
        shutil.copy(FIXTURES / "ccxray.toml", home / "ccxray")
        record_session(history, now - 90, launch_id)
        common = {"agent": "codex", "usage": Usage(input_tokens=10, output_tokens=1), "role": "main"}
        turns = [
            Turn(response_id=name, session_id=name, model=name, started_at=now - 7_200, **common)
            for name in (f"other-{index}" for index in range(9))
        ]
        history.add(Observation(turns=turns))
    rows = [
        transcript_files.build_user_row("Fix checkout"),
        transcript_files.build_assistant_row("imported", 5),
        {"type": "new"},
    ]
    transcript_files.write_rows(
        transcript_files.get_claude_path(home), b"damaged\n" + transcript_files.encode_lines(rows)
    )


def _start_herdr(stack, home, launch_id):
    """Start the stand-in with a budgeted launch and an unlinked pane, and return its variables."""
    (home / "launcher.py").write_text(LAUNCHER)
    herdr = stack.enter_context(FakeHerdr(build_user_environment(PATH=f"{COMMAND_DIRECTORY}:/usr/bin:/bin")))
    herdr.link(PLUGIN)
    start_launch(herdr.add_shell(agent="claude", status="working"), launch_id, budget=home / "state")
    herdr.add_pane("unlinked", agent="codex", status="blocked")
    return {name: value for name, value in herdr.environment.items() if name.startswith("HERDR_")}


def _collect_exports(outputs):
    """Add the JSON Lines, the OpenTelemetry span attributes and the CSV columns."""
    lines = outputs.run_command("ccxray export").splitlines()
    outputs.values["ccxray export (JSON Lines)"] = list(map(json.loads, lines))
    for command in ("ccxray usage --by day --csv", "codex-api team report --csv"):
        outputs.values[command] = list(csv.DictReader(outputs.run_command(command).splitlines()))
    request = ExportTraceServiceRequest()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request.ParseFromString(self.rfile.read(int(self.headers["content-length"])))
            self.send_response_only(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        outputs.add_command("ccxray export", f"--otel http://127.0.0.1:{server.server_port}")
    outputs.values["ccxray export (span attributes)"] = [
        {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}
        for span in request.resource_spans[0].scope_spans[0].spans
    ]


def _collect_routes(outputs, hub):
    origin, token = hub.dashboard.split("/?token=")
    with (
        create_client(origin, token) as dashboard,
        create_client(hub.base_urls["codex"], KEY) as agent,
        ThreadPoolExecutor() as executor,
    ):

        def add_route(route, **parameters):
            value = dashboard.get(f"/api/{route}", params=parameters).raise_for_status().json()
            outputs.values[f"GET /api/{route}"].append(value)
            return value

        for route in ("live", "budget", "quotas", "totals", "why", "footprint", "tools", "stars"):
            add_route(route)
        for route in ("projects", "sessions"):
            add_route(route)
            add_route(route, limit=1)
        for route in ("session", "turns", "lanes", "makeup"):
            add_route(route, session=SESSION_ID)
        add_route("turns", session=SESSION_ID, limit=1)
        for route in ("turn", "request", "response"):
            for turn_id in ("response-2", "response-3", "response-6"):
                add_route(route, turn=turn_id)
        add_route("turn", turn="imported")
        add_route("series", by="model")
        add_route("search", q="checkout", limit=5)
        old, *_, new = (version["system_hash"] for version in add_route("prompts", session=SESSION_ID))
        add_route("prompt", hash=old)
        add_route("prompt-diff", old=old, new=new)
        outputs.values["dashboard error"].append(dashboard.get("/api/session").json())

        hub.intercepts.arm(EVERY_SESSION)
        headers = CODEX_HEADERS | {"session-id": "session-held"}
        executor.submit(agent.post, "/responses", json=build_request_body(), headers=headers)
        held = hub.intercepts.wait(timeout=60)
        try:
            add_route("intercepts")
            add_route("held", id=held.id)
            outputs.values["GET /api/changes"].append(anyio.run(_receive_first_change, origin, token))
        finally:
            hub.intercepts.reject(held.id)


async def _receive_first_change(origin, token):
    async with (
        aiohttp.ClientSession(headers={"authorization": f"Bearer {token}"}) as session,
        session.ws_connect(f"{origin}/api/changes") as socket,
    ):
        return await socket.receive_json(timeout=60)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shapes = {name: encode_shape(shape) for name, shape in collect_shapes(Path(scratch)).items()}
    PINNED_KEYS.write_text(json.dumps(shapes, indent=1) + "\n")
