"""Run every fenced block of every documentation page as it is written, in order, on a terminal.

A command must exit with status 0. A block that needs more, such as existing state, has a handler that is
registered with `@register_step`.
"""

import json
import os
import re
import socket

import pytest

from agent_clis import run_in_namespace
from ccxray_core import History
from ccxray_core.clock import SYSTEM_CLOCK
from codexbudget import Budget, Sandbox
from docs_parser import PAGES, parse_code_blocks
from docs_runner import DocsRunner
from fake_herdr import FakeHerdr
from policies import KEY, MODEL, get_image_settings
from polling import wait_until
from postgres import get_cluster
from processes import ROOT, build_user_environment
from turns import build_turn, record_turns, write_transcript

COMMANDS_TESTED_ELSEWHERE = {
    "make test": (".ci/run", "make test"),
    "make lint": (".ci/run", "make lint"),
    "make docs": ("Makefile", "docs:"),  # It rewrites the checkout. test_examples.py checks its output.
    "make demo": (".ci/run", 'codex-api" demo'),
    "make bench": ("Makefile", "bench:"),  # Run manually: it takes minutes and needs an idle machine.
    "pipx install": (".ci/release", "pipx install"),
    "pipx uninstall": (".ci/release", "pipx uninstall"),
    "_CODEX_API_COMPLETE=fish": ("tests/frontends/test_completion.py", '"fish"'),
    "_CCXRAY_COMPLETE=fish": ("tests/frontends/test_completion.py", '"fish"'),
}
"""The commands that cannot run in this suite, each with the file that runs it and the text that does so."""
PAGES_WITH_AGENTS = ("README.md", "agents.md", "recording.md")
SANDBOX_PAGE = "sandbox.md"
PAGE_MARKERS = {
    **dict.fromkeys(PAGES_WITH_AGENTS, pytest.mark.agent_cli),
    "deployment.md": pytest.mark.postgres,
}
STEP_HANDLERS = {}


def register_step(page, *prefixes):
    """Register a handler for each command or snippet of `page` that starts with one of `prefixes`."""
    return lambda function: (
        STEP_HANDLERS.update({(page, prefix): function for prefix in prefixes}) or function
    )


def iter_page_steps(page):
    """Yield the language and text of each command or snippet of `page` that this suite runs."""
    for block in parse_code_blocks(page):
        for text in block.commands if block.language == "sh" else [block.text]:
            if not text.startswith(tuple(COMMANDS_TESTED_ELSEWHERE)):
                yield block.language, text


def run_python_snippet(runner, text):
    runner.write("snippet.py", text)
    return runner.run("python -W error snippet.py")


RUNNERS = {
    "sh": DocsRunner.run,
    "python": run_python_snippet,
    "toml": DocsRunner.apply,
    "json": lambda _, text: json.loads(text),
}


def run_page(page, runner):
    for language, text in iter_page_steps(page):
        handlers = [
            handler
            for (handler_page, prefix), handler in STEP_HANDLERS.items()
            if handler_page == page and f"{text}$".startswith(prefix)
        ]
        print(f"{page}: {text}", flush=True)
        (handlers[0] if handlers else RUNNERS[language])(runner, text)


def run_page_with_agents(isolated_environment, page):
    home = isolated_environment.home
    directories = {"HOME": home, "CODEX_API_HOME": home / "state", "CCXRAY_HOME": home / "ccxray"}
    os.environ.update(
        {name: str(path) for name, path in directories.items()}, DOCKER_HOST=f"unix://{home}/none"
    )
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "CODEX_API_KEY", "XAI_API_KEY"), KEY)
    environment = isolated_environment.environment | keys | {"CCXRAY_HOME": os.environ["CCXRAY_HOME"]}
    with DocsRunner(home, isolated_environment.provider, **environment) as runner:
        onboarding_settings = {
            "customApiKeyResponses": {"approved": [KEY[-20:]]},
            "hasCompletedOnboarding": True,
        }
        trust_settings = {"projects": {str(runner.project): {"hasTrustDialogAccepted": True}}}
        isolated_environment.write(".claude.json", json.dumps(onboarding_settings | trust_settings))
        runner.run("git init -q")
        run_page(page, runner)


@pytest.fixture
def clock():
    return SYSTEM_CLOCK


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=PAGE_MARKERS.get(page, ()))
        for page in PAGES
        if any(iter_page_steps(page)) and page != SANDBOX_PAGE
    ],
)
def test_page_examples_run_as_written(page, backend, home, provider, tmp_path):
    if page in PAGES_WITH_AGENTS:
        run_in_namespace(run_page_with_agents, tmp_path, page)
    else:
        with DocsRunner(home, provider) as runner:
            run_page(page, runner)


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_sandbox_page_commands_run_in_docker_sandbox(backend, make_budget, project):
    with Sandbox(project, budget=make_budget(sandbox=get_image_settings()), backend=backend) as sandbox:
        sandbox.run(["sh", "-c", "python -m http.server 5173 >/tmp/log 2>&1 &"])
        wait_until(lambda: sandbox.run(["sh", "-c", f"grep -qi :{5173:04x} /proc/net/tcp*"]).returncode == 0)
        for _, command in iter_page_steps(SANDBOX_PAGE):
            assert sandbox.run(["sh", "-c", command], timeout=240).returncode == 0
    assert (project / "page.png").read_bytes().startswith(b"\x89PNG")


def test_step_handlers_and_exclusions_match_existing_examples():
    for page, prefix in STEP_HANDLERS:
        assert any(f"{text}$".startswith(prefix) for _, text in iter_page_steps(page)), (page, prefix)
    commands = [command for page in PAGES for block in parse_code_blocks(page) for command in block.commands]
    for prefix, (path, expected_text) in COMMANDS_TESTED_ELSEWHERE.items():
        assert any(command.startswith(prefix) for command in commands), prefix
        assert expected_text in (ROOT / path).read_text(), prefix


@register_step("README.md", "codex-api$", "codex-api run -- claude", "ccxray claude")
@register_step("agents.md", "codex-api run -- claude")
@register_step("recording.md", "ccxray claude", "ccxray --no-bodies grok")
def prompt_interactive_agent(runner, command):
    runner.shell.screen.reset()
    runner.start(command)
    runner.shell.wait_for(lambda: re.search("Claude Code v|Grok Build|OpenAI Codex", runner.shell.text))
    runner.shell.enter("Fix the tests")
    runner.shell.wait_for("Done.")
    runner.interrupt()


@register_step("README.md", "codex-api --max-usd")
@register_step("agents.md", "codex-api run --max-usd")
@register_step("recording.md", "ccxray codex exec")
@register_step("stops.md", "codex-api --max-usd")
def run_headless_task(runner, command):
    assert "Done." in runner.run(command)


AGENT_SCRIPT = f"""
import os, httpx
url, headers = os.environ["OPENAI_BASE_URL"], {{"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
body = {{"model": "{MODEL}", "input": "Hello"}}
print(httpx.post(url + "/responses", headers=headers, json=body).raise_for_status().text)
"""


@register_step("agents.md", "codex-api run --no-sandbox")
def run_agent_script(runner, command):
    runner.write("agent.py", AGENT_SCRIPT)
    run_headless_task(runner, command)


@register_step("README.md", "import codexbudget")
@register_step("sdk.md", "import codexbudget")
def run_sdk_snippet(runner, text):
    runner.write("agent.py", AGENT_SCRIPT)
    runner.run(f"export OPENAI_API_KEY={KEY}")
    assert "Done." in run_python_snippet(runner, text)


@register_step("SETUP.md", "codex-api doctor")
def run_before_setup(runner, command):
    runner.open_shell(CODEX_API_HOME=str(runner.home / "new"))
    runner.substitutions["PROJECT"] = str(runner.project)
    assert "not_set_up" in runner.run(command, status=1)


@register_step("SETUP.md", "codex-api billing verify")
def run_and_check_doctor(runner, command):
    runner.run(command)
    runner.run("codex-api doctor")


@register_step("billing.md", "codex-api billing probe [")
@register_step("upkeep.md", "codex-api retire")
def run_with_every_option(runner, command):
    runner.substitutions |= {"NAME": MODEL, "SECONDS": "1"}
    runner.run(re.sub(r"[\[\]]", "", command))


@register_step("billing.md", "codex-api credentials set openai-admin")
def run_with_admin_key(runner, command):
    from fake_usage_api import ADMIN_KEY, serve_usage_api

    openai = runner.enter_context(serve_usage_api(SYSTEM_CLOCK))
    runner.apply(f'billing = "free-only"\nproviders.openai.base_url = "{openai.base_url}"')
    runner.run(f"echo {ADMIN_KEY} | {command}")


@register_step("billing.md", "codex-api billing verify --acknowledge")
def run_without_evidence(runner, command):
    # There is no evidence until the probe that follows it.
    assert "is acknowledged" in runner.run(command, status=1)


@register_step("dashboard-api.md", "curl")
def query_dashboard_api(runner, command):
    assert '"turns"' in runner.run(command)


@register_step("dashboard.md", "ccxray open$")
@register_step("reports.md", "ccxray search flaky")
def run_with_transcript(runner, command):
    write_transcript(runner.home, prompt="A flaky test")
    runner.run(command)


@register_step("history.md", "bodies = ")
def save_history_settings(runner, text):
    with History.open() as history:
        history.totals()
        history.settings_path.write_text(text)
        assert set(history.settings.prices) == {("my-model", "standard"), ("my-model", "flex")}


@register_step("history.md", "ccxray prune")
def run_with_old_turns(runner, command):
    with History.open() as history:
        old_turn = build_turn(
            f"old {command}", session_id="3f2a", cwd=str(runner.home / "clients/acme"), at=-(10**7)
        )
        record_turns(history, old_turn, build_turn("new", session_id="kept", started_at=SYSTEM_CLOCK.now()))
        runner.run(command)
        assert history.totals().turns == (2 if "--text-only" in command else 1)


@register_step("herdr.md", "ccxray herdr install")
def run_with_herdr(runner, command):
    herdr = runner.enter_context(FakeHerdr(build_user_environment(**runner.environment)))
    runner.open_shell(**{name: value for name, value in herdr.environment.items() if name != "TERM"})
    runner.run(command)
    assert "ccxray" in herdr.config.read_text()


@register_step("herdr.md", "ccxray herdr quick-start")
def open_and_quit_quick_start(runner, command):
    runner.start(command)
    runner.shell.wait_for("Sidebar badges on")
    runner.shell.press("q")
    runner.finish()


@register_step("ledger.md", "codex-api reconcile --new-ledger")
def run_with_deleted_ledger(runner, command):
    runner.installation.close()
    for path in (runner.home / "state").glob("ledger.sqlite3*"):
        path.unlink()
    runner.run(command)
    assert "1,960,000 / 2,000,000" in runner.run("codex-api usage")


@register_step("stops.md", "codex-api grant --usd")
def run_with_dollar_limit(runner, command):
    runner.apply("spending.daily_usd = 5")
    assert "$7.50" in runner.run(command)


@register_step("stops.md", "codex-api reconcile --all")
def run_with_uncertain_hold(runner, command):
    budget = Budget(runner.installation)
    with budget.hold(MODEL, input_tokens=100):
        pass
    runner.run(command)
    assert budget.usage().pools[0].uncertain == 0


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@register_step("team.md", "codex-api team init")
def run_with_loopback_address(runner, command):
    runner.substitutions = dict.fromkeys(("budget.example:8443", "0.0.0.0:8443"), find_free_address())
    runner.run(command)


@register_step("team.md", "codex-api team serve")
@register_step("deployment.md", "codex-api team serve")
def start_coordinator(runner, command):
    runner.substitutions.setdefault("0.0.0.0:8443", "127.0.0.1:0")
    runner.start(command)
    runner.shell.wait_for(lambda: b"https://127.0.0.1" in runner.shell.written)
    runner.open_shell(CODEX_API_HOME=str(runner.home / "member"))


@register_step("team.md", "codex-api$")
def prompt_agent_as_member(runner, command):
    runner.run("codex-api project add")
    prompt_interactive_agent(runner, command)


@register_step("team.md", "codex-api team transfer")
def run_with_allocation_request(runner, command):
    output = runner.run("codex-api team request --tokens 1000")
    runner.substitutions["ask_1f3c9a07b2"] = re.search(r"ask_\w+", output)[0]
    runner.open_shell()
    member_options = "--project web --url https://budget.example:8443"
    runner.run(f"codex-api team member add web-2 --daily Daily=200000 --invite web-2.json {member_options}")
    runner.run(command)


@register_step("team.md", "from codexbudget")
def run_in_new_installation(runner, text):
    state_directory = runner.home / "another"
    Budget.create(state_directory, runner.policy.as_string()).close()
    runner.open_shell(CODEX_API_HOME=str(state_directory))
    (runner.project / "web-1.json").unlink(missing_ok=True)
    assert "web-1" in run_python_snippet(runner, text)


@register_step("deployment.md", "codex-api team init --database '", "codex-api team move")
def run_with_database(runner, command):
    state_directory = runner.home / command.split()[2]
    Budget.create(state_directory, runner.policy.as_string()).close()
    runner.open_shell(CODEX_API_HOME=str(state_directory))
    if "move" in command:
        runner.run("codex-api team init")
    runner.substitutions = dict.fromkeys(
        (re.search("postgresql://[^']+", command)[0], "URL"), get_cluster().create_database()
    )
    runner.run(command)
    runner.open_shell(CODEX_API_HOME=str(runner.home / "further"))


@register_step("tools.md", "codex-api credentials set tavily")
def run_with_search_enabled(runner, command):
    runner.apply(f'[tools]\nsearch_provider = "tavily"\nsearch_base_url = "{runner.provider.url}"')
    runner.run(f"echo tvly-test-0123456789 | {command}")


@register_step("tools.md", "codex-api skills stage")
def run_with_skill(runner, command):
    runner.write("my-skill/SKILL.md", "---\nname: my-skill\ndescription: Tidies up\n---\nTidy up.\n")
    runner.run(command)


@register_step("tools.md", "codex-api checkpoint create")
def run_and_modify_file(runner, command):
    runner.write("src/app.py", "before")
    runner.run(command)
    runner.write("src/app.py", "after")


@register_step("tools.md", "codex-api checkpoint restore")
def run_and_check_restored_file(runner, command):
    runner.run(command)
    assert (runner.project / "src/app.py").read_text() == "before"


@register_step("upkeep.md", "codex-api credentials set")
def run_with_provider_name(runner, command):
    runner.substitutions["PROVIDER"] = "openai"
    runner.run(command)
