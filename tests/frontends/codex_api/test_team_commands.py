"""The `codex-api team` commands, for an owner and a member, with real agents and SIGTERM."""

import csv
import json
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step, run_shell
from codexbudget import Installation
from codexbudget.team import start_team
from gateway_requests import get_refusal_code, post_request
from policies import KEY, get_image_settings, get_pool_usage
from polling import wait_until
from processes import run_codex_api, run_program
from providers import build_provider_tables, set_provider_keys
from team_fixtures import start_coordinator_process


@pytest.fixture
def clock():
    """The system clock, which the commands use."""
    return SYSTEM_CLOCK


@pytest.fixture
def run_as_member(home):
    return partial(run_codex_api, env={"CODEX_API_HOME": str(home / "dev")})


@pytest.mark.subprocess
def test_member_joins_and_requests_tokens_and_owner_report_shows_them(budget, home, run_as_member):
    assert "team init" in run_codex_api("team", "report", status=1).stderr
    run_codex_api("team", "init")
    with start_coordinator_process(home / "state") as coordinator:
        add_command = (
            f"team member add dev --project web --daily Daily=4000 --url {coordinator.url} --invite invite"
        )
        run_codex_api(*add_command.split())
        assert "--yes" in run_as_member("team", "join", "invite", status=2).stderr
        assert "owner can see your traffic" in run_as_member("team", "join", "invite", "--yes").stdout
        assert run_as_member("usage").stdout == "Daily (Selected models): 4,000 / 4,000 tokens remaining\n"
        assert "owner_only" in run_as_member("credentials", "set", "openai", input=KEY, status=1).stderr

        allocation_request = json.loads(run_as_member("team", "request", "--tokens", "500", "--json").stdout)
        assert allocation_request["id"] in run_codex_api("team", "report").stdout
        run_codex_api("team", "approve", allocation_request["id"])
        run_codex_api("team", "project", "web", "--daily", "Daily=3,000")
        assert run_as_member("usage").stdout.endswith(
            "3,000 / 4,500 tokens remaining (limited by the project)\n"
        )
    assert "coordinator_unreachable" in run_as_member("usage", status=1).stderr

    (member,) = json.loads(run_codex_api("team", "report", "--json").stdout)["members"]
    assert (member["state"], member["limits"][0]["allowance"]) == ("active", 4_500)
    rows = csv.DictReader(run_codex_api("team", "report", "--csv").stdout.splitlines())
    assert [(row["level"], row["remaining"]) for row in rows if row["limit"] == "Daily"] == [
        ("organisation", "10000"),
        ("project", "3000"),
        ("member", "4500"),
    ]


def test_codex_completes_task_as_member_without_leaking_secrets(
    make_team_fixture, provider, project, backend, run_as_member
):
    provider.input_tokens = 10_000
    team_fixture = make_team_fixture(daily_tokens=200_000)
    installation = team_fixture.add_member("dev", 100_000).installation
    settings = "".join(f"{name} = {json.dumps(value)}\n" for name, value in get_image_settings().items())
    installation.policy.apply(
        installation.policy.review(f"{installation.policy.path.read_text()}\n[sandbox]\n{settings}")
    )
    installation.sandbox_backend = backend
    (project / ".env").write_text("TOKEN=canary-77ab-0123456789\n")
    shell_command = f"env; cat .env {installation.path}/member.key; codex-api usage; echo made > new.txt"
    provider.play([Step([run_shell(shell_command)])])

    completed_process = run_as_member(
        "--approve-project", "exec", "Not canary-77ab-0123456789, please", cwd=project
    )
    assert (completed_process.stdout, (project / "new.txt").read_text()) == ("Done.\n", "made\n")
    sent_text = json.dumps([request.body for request in provider.received])
    assert "89,950 / 100,000 tokens remaining" in sent_text
    assert not any(
        secret in sent_text for secret in (KEY, installation.membership.client.token, "canary-77ab")
    )
    assert team_fixture.get_allocation_usage("dev").used == provider.billed_tokens() == 20_100

    (run,) = installation.accounts.runs(folder=str(project))
    assert (run.run.agent, run.run.folder) == ("codex", str(project))
    assert f"codex-api resume {run.sessions[0]}" in run_as_member("session", "handoff", cwd=project).stdout
    assert b"jekt" not in (team_fixture.owner.installation.path / "ledger.sqlite3").read_bytes()


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
@pytest.mark.parametrize("agent", ["claude", "grok"])
def test_member_runs_agent_whose_model_owner_just_added(
    team_fixture, make_budget, provider, project, backend, agent_cli_environment, home, agent
):
    team_fixture.add_member("dev", 1_000_000).installation.sandbox_backend = backend
    set_provider_keys(make_budget(daily_tokens=2_000_000, **build_provider_tables(provider)), provider)
    environment = {"CODEX_API_HOME": str(home / "dev"), **agent_cli_environment}
    completed_process = run_codex_api(
        "run", "--approve-project", "--", agent, "-p", "Hello", cwd=project, env=environment
    )
    assert "Done." in completed_process.stdout and "the team's budget" in completed_process.stderr
    assert team_fixture.get_allocation_usage("dev").used == provider.billed_tokens() > 0


@pytest.mark.subprocess
def test_sigterm_finishes_in_flight_request_and_accepts_no_new_one(team_fixture, provider, home):
    response_released = threading.Event()
    provider.play([Step(until=response_released)])
    with start_coordinator_process(home / "state") as coordinator, ThreadPoolExecutor() as executor:
        gateway = team_fixture.open_member_gateway("dev", url=coordinator.url)
        in_flight = executor.submit(post_request, gateway)
        wait_until(lambda: provider.generations)
        coordinator.send_signal(signal.SIGTERM)

        def has_stopped_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(coordinator.url.rpartition(":")[2]))) != 0

        try:
            wait_until(has_stopped_listening)
            assert get_refusal_code(post_request(gateway)) == "coordinator_unreachable"
        finally:
            response_released.set()
        assert "response.completed" in in_flight.result().text
        assert coordinator.wait(60) == 0
    assert (get_pool_usage(team_fixture.owner).settled, get_pool_usage(team_fixture.owner).uncertain) == (
        1_050,
        0,
    )


@pytest.mark.subprocess
def test_team_serve_names_port_in_use(budget):
    start_team(Installation()).installation.close()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        assert (
            f"{address} cannot be used"
            in run_codex_api("team", "serve", "--listen", address, status=2).stderr
        )


@pytest.mark.subprocess
def test_personal_usage_imports_no_team_module(budget):
    script = "import os, sys; os._exit = lambda status: (print(*sys.modules), sys.exit(status))\n"
    script += "from codexbudget_frontends.codex_api import main; main()"
    output = run_program(sys.executable, "-c", script, "usage").stdout
    assert "tokens remaining" in output and "codexbudget.ledger._transaction" in output
    assert not re.findall(r"team|membership|postgres|psycopg", output)
