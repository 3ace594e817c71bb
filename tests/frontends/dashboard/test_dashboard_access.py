"""Tests of the dashboard's authentication, JSON API, workers and `ccxray open`. They need no browser."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest

from agent_clis import CCXRAY
from ccxray_core.hub import Hub, running_hubs
from ccxray_core.observation import Title
from codexbudget_frontends.dashboard import Dashboard
from gateway_requests import build_request_body, create_client
from policies import KEY, UNREACHABLE_URL
from polling import wait_until
from processes import ROOT
from turns import build_turn, record_turns

pytestmark = pytest.mark.subprocess

ROUTES = re.findall(r"^\| `(GET|POST) (/api/[\w-]+)`", (ROOT / "docs/dashboard-api.md").read_text(), re.M)


@pytest.fixture
def hub(provider):
    with Hub(
        port=0, environment={"OPENAI_BASE_URL": provider.base_url}, dashboard=Dashboard()
    ) as running_hub:
        yield running_hub


@pytest.fixture
def anonymous_client(hub):
    with httpx.Client(base_url=hub.dashboard.partition("/?")[0], verify=False, trust_env=False) as client:
        yield client


@pytest.fixture
def api_client(hub):
    with create_client(*hub.dashboard.split("/?token=")) as client:
        yield client


def test_routes_reject_missing_token_relay_token_and_cross_site_request(hub, anonymous_client, api_client):
    relay_token = httpx.URL(hub.base_urls["claude"]).path.split("/")[1]
    script_path = re.search(r'src="(.*?main\.js)"', api_client.get("/").text)[1]
    for method, path in [
        *ROUTES,
        ("GET", "/"),
        ("GET", script_path),
        ("GET", "/key.json"),
        ("GET", "/proof.json"),
    ]:
        assert anonymous_client.request(method, path).status_code == 401, path
        assert anonymous_client.request(method, path, params={"token": relay_token}).status_code == 401, path
        for cross_site_headers in (
            {"host": "example.test"},
            {"origin": "http://127.0.0.1:1"},
            {"origin": "null"},
        ):
            assert api_client.request(method, path, headers=cross_site_headers).status_code == 403, path


def test_cookie_grants_page_but_api_also_requires_key(hub, anonymous_client, api_client):
    """A browser sends the cookie to every other server on 127.0.0.1 as well."""
    key_headers = {"authorization": f"Bearer {api_client.get('/key.json').json()}"}
    assert anonymous_client.get("/api/totals", headers=key_headers).status_code == 401

    cookie = anonymous_client.get(hub.dashboard).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie
    assert hub.dashboard.partition("=")[2] not in cookie
    assert anonymous_client.get("/").is_success
    assert anonymous_client.get("/api/totals", headers=key_headers).is_success
    for headers in ({}, {"authorization": f"Bearer {next(iter(anonymous_client.cookies.values()))}"}):
        for method, path in [*ROUTES, ("GET", "/status.json")]:
            assert anonymous_client.request(method, path, headers=headers).status_code == 401, path
    assert not anonymous_client.get("/key.json").is_success


def test_cookie_is_bound_to_port_and_expires_after_a_week(hub, anonymous_client, monkeypatch):
    (cookie,) = anonymous_client.get(hub.dashboard).cookies.values()
    with Hub(port=0, environment={}, dashboard=Dashboard()) as other_hub:
        url = httpx.URL(other_hub.dashboard).copy_with(query=None)
        assert anonymous_client.get(url, headers={"cookie": f"ccxray-{url.port}={cookie}"}).status_code == 401
    port, after_expiry = anonymous_client.base_url.port, time.time() + 8 * 86_400
    monkeypatch.setattr(time, "time", lambda: after_expiry)
    assert anonymous_client.get("/", headers={"cookie": f"ccxray-{port}={cookie}"}).status_code == 401


def test_page_has_same_origin_policy_and_serves_only_its_assets(api_client):
    directives = dict(
        directive.split(maxsplit=1)
        for directive in api_client.get("/").headers["content-security-policy"].split(";")
    )
    assert directives["default-src"] == directives["frame-ancestors"] == "'none'"
    sources = {source for source_list in directives.values() for source in source_list.split()}
    assert {source for source in sources if not source.startswith("'sha256-")} == {
        "'none'",
        "'self'",
        "'script'",
    }
    url_prefix = re.search(r"/static/\w+", api_client.get("/").text)[0]
    assert api_client.get(f"{url_prefix}/main.js").headers["content-type"].startswith("text/javascript")
    assert api_client.get(f"{url_prefix}/%2e%2e/_api.py").status_code == 404


def test_every_documented_get_route_responds(api_client, history):
    record_turns(history, build_turn())
    parameters = {"session": "s1", "turn": "r1", "by": "model", "q": "a", "hash": "a", "old": "a", "new": "b"}
    responses = {path: api_client.get(path, params=parameters) for method, path in ROUTES if method == "GET"}
    failures = {path: response.status_code for path, response in responses.items() if not response.is_success}
    assert failures == {"/api/request": 404, "/api/response": 404, "/api/held": 400, "/api/changes": 400}
    assert responses["/api/budget"].json() is None
    totals = responses["/api/totals"].json()
    assert (totals["turns"], totals["cost"]["usd"]) == (1, float(history.totals().cost.usd))


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "expected_text"),
    [
        ("GET", "turn", None, 400, "parameter 'turn'"),
        ("GET", "sessions?limit=many", None, 400, "must be an integer"),
        ("GET", "sessions?limit=0", None, 400, "from 1 to 10,000"),
        ("GET", f"sessions?limit={10**30}", None, 400, "from 1 to 10,000"),
        ("GET", f"search?q=a&limit={-(10**30)}", None, 400, "from 1 to 10,000"),
        ("GET", "sessions?after=%5B", None, 400, "Invalid pagination cursor"),
        ("GET", "totals?since=soon", None, 400, "soon"),
        ("GET", "nothing", None, 404, "no route"),
        ("GET", "arm?session=s1", None, 404, "no route"),
        ("POST", "totals", b"{}", 405, "POST is not allowed"),
        ("POST", "stars", b'{"kind": "moon", "name": "x"}', 400, "moon"),
        ("POST", "arm", b"\xff", 400, "Invalid request body for /api/arm"),
        ("POST", "forward", b'{"id": "gone"}', 400, "not held any more"),
    ],
)
def test_invalid_request_returns_status_and_cause(api_client, method, path, body, status, expected_text):
    response = api_client.request(method, f"/api/{path}", content=body)
    assert response.status_code == status
    assert expected_text in response.json()["error"]


def test_series_aggregates_groups_beyond_the_seventh(api_client, history):
    record_turns(
        history,
        *(build_turn(f"r{index}", session_id=f"s{index}", cwd=f"/code/{index}") for index in range(10)),
    )
    lines = api_client.get("/api/series", params={"by": "project"}).json()["lines"]
    assert [(line.get("others"), line["totals"]["turns"]) for line in lines] == [(None, 1)] * 7 + [(3, 3)]
    assert sum(cost["nano_usd"] for line in lines for cost in line["points"]) == history.totals().nano_usd


def list_worker_pids():
    process = subprocess.run(["pgrep", "-P", str(os.getpid()), "-f", "_query_routes"], capture_output=True)
    return [int(pid) for pid in process.stdout.split()]


def test_blocked_worker_does_not_delay_relay_and_is_replaced(hub, api_client, history):
    api_client.get("/api/totals")
    (worker_pid,) = list_worker_pids()
    os.kill(worker_pid, signal.SIGSTOP)
    with pytest.raises(httpx.ReadTimeout):
        api_client.get("/api/why", timeout=0.5)
    wait_until(lambda: worker_pid not in list_worker_pids())

    api_client.get("/api/totals")
    os.kill(*list_worker_pids(), signal.SIGSTOP)
    with ThreadPoolExecutor() as executor, create_client(hub.base_urls["codex"], KEY) as agent_client:
        blocked_query = executor.submit(api_client.get, "/api/why")
        assert "response.completed" in agent_client.post("/responses", json=build_request_body()).text
        wait_until(lambda: history.totals().turns == 1)
        assert not blocked_query.done()
        os.kill(*list_worker_pids(), signal.SIGKILL)
    assert blocked_query.result().status_code == 503
    assert api_client.get("/api/totals").json()["turns"] == 1


def test_workers_exit_with_hub():
    with Hub(port=0, environment={}, dashboard=Dashboard()) as hub:
        httpx.get(hub.dashboard, verify=False, trust_env=False)
        assert list_worker_pids()
    assert not list_worker_pids()


@pytest.fixture
def run_on_desktop(home):
    """A function that runs `ccxray` on a terminal, with a stub browser that logs the URLs it receives."""
    for name, script in (("browser", f'echo "$1" >> "{home}/opened"'), ("claude", "")):
        (home / name).write_text(f"#!/bin/sh\n{script}\n")
        (home / name).chmod(0o755)
    environment = {"PATH": str(home), "BROWSER": str(home / "browser"), "DISPLAY": ""}
    environment |= {name: os.environ[name] for name in ("HOME", "CCXRAY_HOME", "CODEX_API_HOME")}
    environment |= {"ANTHROPIC_BASE_URL": UNREACHABLE_URL}
    pty_descriptors = os.openpty()

    def run_ccxray(*arguments, stdout=pty_descriptors[1], **variables):
        argv = [CCXRAY, *arguments]
        return subprocess.run(
            argv, env=environment | variables, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=60
        )

    yield run_ccxray
    for hub in running_hubs():
        with suppress(ProcessLookupError):
            os.kill(hub.pid, signal.SIGTERM)
    for descriptor in pty_descriptors:
        os.close(descriptor)


def wait_for_opened_urls(home):
    return wait_until(lambda: (home / "opened").exists() and (home / "opened").read_text()).splitlines()


def test_open_starts_shared_hub_and_links_to_session(run_on_desktop, home, history):
    record_turns(
        history, build_turn(session_id='a&b "c"'), titles=[Title(session_id='a&b "c"', text="Mend the roof")]
    )
    link = run_on_desktop("open", "--session", "roof", stdout=subprocess.PIPE).stdout.strip()
    assert link.endswith("#/sessions?session=a%26b+%22c%22")
    (redirect_url,) = wait_for_opened_urls(home)
    assert "token" not in redirect_url
    assert link in Path(unquote(redirect_url.removeprefix("file://"))).read_text()
    assert "main.js" in httpx.get(link, verify=False, trust_env=False).text

    assert run_on_desktop("claude").returncode == 0
    second_result = json.loads(run_on_desktop("open", "--json", stdout=subprocess.PIPE).stdout)
    assert (
        [hub.dashboard for hub in running_hubs()] == [second_result["dashboard"]] == [link.partition("#")[0]]
    )
    assert "No session matches" in run_on_desktop("open", "--session", "cellar").stderr
    assert len(wait_for_opened_urls(home)) == 1


def test_open_skips_running_hub_without_dashboard(run_on_desktop, hub):
    with Hub(port=0, environment={}):
        assert run_on_desktop("open", "--no-browser", stdout=subprocess.PIPE).stdout.strip() == hub.dashboard


def test_hub_started_by_open_outlasts_idle_launch_hub(run_on_desktop):
    link = run_on_desktop("open", "--no-browser", stdout=subprocess.PIPE).stdout.strip()
    # Different proxy settings give this launch a separate hub, whose idle timeout starts later.
    run_on_desktop("--no-browser", "claude", NO_PROXY="127.0.0.1")
    wait_until(lambda: [hub.dashboard for hub in running_hubs()] == [link], timeout_seconds=60)


def test_launch_inside_herdr_opens_no_browser(run_on_desktop, home):
    assert run_on_desktop("--port", "0", "claude", HERDR_ENV="1").returncode == 0
    run_on_desktop("claude")
    assert ["shared" in redirect_url for redirect_url in wait_for_opened_urls(home)] == [True]
