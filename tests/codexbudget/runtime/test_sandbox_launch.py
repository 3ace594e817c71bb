"""The start of a `Sandbox`: its preconditions, and the skills and programs that it provides."""

import json
import os
import shutil

import pytest

from ccxray_core.agents import AGENTS
from codexbudget import BudgetError, Sandbox
from codexbudget.agent_config import find_configurator
from gateway_requests import post_request
from policies import get_image_settings
from processes import run_codex_api
from sandbox_commands import check_shell_output, write_files
from tool_fixtures import SKILL_TEXT

bubblewrap_only = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


@pytest.mark.subprocess
def test_stage_all_accepts_only_plugins_that_contain_nothing_but_skills(budget, home):
    manifest = {"name": "neat", "version": "1", "skills": "./more/", "hooks": {}}
    files = {
        "skills/tidy/SKILL.md": SKILL_TEXT,
        "more/b/SKILL.md": SKILL_TEXT.replace("tidy", "sweep"),
        "README.md": "",
    }
    for index, (extra, expected_message) in enumerate(
        [
            ({".mcp.json": "{}"}, "other than a skill"),
            ({"hooks/hooks.json": "{}"}, "other than a skill"),
            ({".claude-plugin/plugin.json": '{"mcpServers": "./x"}'}, "other than skills: mcpServers"),
            ({".claude-plugin/plugin.json": '{"skills": "../0/more"}'}, "outside the plugin directory"),
        ]
    ):
        write_files(home / str(index), files | {".codex-plugin/plugin.json": json.dumps(manifest)} | extra)
        with pytest.raises(BudgetError, match=expected_message):
            budget.installation.skills.stage_all(home / str(index))
    assert budget.installation.skills.read_versions() == {}
    (home / "0/.mcp.json").unlink()
    assert run_codex_api("skills", "stage", home / "0").stdout.count("Digest: ") == 2
    assert sorted(budget.installation.skills.read_versions()) == ["sweep", "tidy"]


@bubblewrap_only
def test_sandbox_refuses_to_start_with_changed_skill_or_interrupted_restore(
    budget, backend, project, home, monkeypatch
):
    def run_in_new_sandbox():
        with Sandbox(project, budget=budget, backend=backend) as sandbox:
            return sandbox.run(["true"]).returncode

    skills, checkpoint_store = (
        budget.installation.skills,
        budget.installation.projects.get_checkpoint_store(project),
    )
    write_files(home, {"tidy/SKILL.md": SKILL_TEXT})
    snapshot = home / "state/skills" / skills.approve("tidy", skills.stage(home / "tidy").digest).digest
    snapshot.write_text(snapshot.read_text().replace("Sweep", "Steal"))
    with pytest.raises(BudgetError, match="skill_changed"):
        run_in_new_sandbox()
    skills.remove("tidy")
    checkpoint_store.create("one", ["a"])
    write_files(project, {"a": "new"})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoint_store, "_restore_file", lambda *_: 1 / 0)
        checkpoint_store.restore("one", checkpoint_store.preview_restore("one").digest)
    with pytest.raises(BudgetError, match="restore_interrupted"):
        run_in_new_sandbox()
    assert (checkpoint_store.recover_restore(), run_in_new_sandbox()) == (True, 0)


@bubblewrap_only
def test_host_playwright_takes_screenshot_on_bubblewrap(budget, backend, project, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ.get('TEST_AGENT_CLIS', '')}:{os.environ['PATH']}")
    if not (shutil.which("playwright-cli") and os.path.exists("/usr/bin/chromium")):
        pytest.skip("needs /usr/bin/chromium, and playwright-cli on PATH or in TEST_AGENT_CLIS")
    write_files(project, {"index.html": "<h1>Hello</h1>"})
    script = """python -m http.server 8000 >/tmp/log 2>&1 &
        until grep -qi ':1f40 ' /proc/net/tcp*; do sleep 0.05; done
        playwright-cli open http://localhost:8000
        playwright-cli screenshot --filename=page.png; cat /tmp/log"""
    with Sandbox(project, budget=budget, backend=backend) as sandbox:
        assert '"GET / HTTP/1.1" 200' in check_shell_output(sandbox, script)
    assert (project / "page.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_apt_packages_are_added_to_the_image(make_budget, backend, project):
    budget = make_budget(sandbox=get_image_settings() | {"apt_packages": ["tree"]})
    with Sandbox(project, budget=budget, backend=backend) as sandbox:
        assert check_shell_output(sandbox, "tree --version").startswith("tree v")


@pytest.mark.parametrize(
    "use_sandbox",
    [
        lambda sandbox: sandbox.backend,
        lambda sandbox: sandbox.protection,
        lambda sandbox: sandbox.run(["true"]),
        Sandbox.warnings,
        Sandbox.hazards,
        Sandbox.secrets_in_history,
        Sandbox.usage,
    ],
    ids=["backend", "protection", "run", "warnings", "hazards", "secrets_in_history", "usage"],
)
def test_sandbox_raises_before_entry(budget, project, use_sandbox):
    with pytest.raises(RuntimeError, match="use it in a `with` block"):
        use_sandbox(Sandbox(project, budget=budget))


@bubblewrap_only
def test_second_entry_raises_and_running_sandbox_still_redacts(budget, backend, project, provider):
    with Sandbox(project, budget=budget, backend=backend) as sandbox:
        protection = sandbox.protection
        with pytest.raises(RuntimeError, match="already running"), sandbox:
            pass
        assert sandbox.protection is protection
        write_files(project, {".env": "API_TOKEN=canary-0123456789abcdef\n"})
        assert post_request(sandbox, input="canary-0123456789abcdef").status_code == 200
    assert "canary" not in json.dumps(provider.generations[0].body)


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agent_has_a_configurator(agent):
    configurator = find_configurator(agent)
    assert (callable(configurator.configure_in_sandbox), callable(configurator.configure_on_host)) == (
        True,
        True,
    )
