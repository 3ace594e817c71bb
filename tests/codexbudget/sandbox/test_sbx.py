"""The Docker Sandboxes back end, against a fake `sbx`."""

import json
import os
import shlex

import pytest

from ccxray_core.testing import Step, run_script, run_shell
from codexbudget import Sandbox, SandboxError
from codexbudget.policy import SandboxSettings
from codexbudget.sandbox import find_unsafe_sbx_settings, probe_backends
from codexbudget.sandbox._backends import _image, _sbx
from policies import get_image_settings
from sandbox_commands import run_git, write_files

pytestmark = pytest.mark.subprocess


def read_sbx_calls(home):
    return [json.loads(line) for line in (home / "sbx.log").read_text().splitlines()]


def test_unsafe_machine_settings_block_launch_and_change_only_through_apply_fix(
    fake_sbx, home, budget, project
):
    fake_sbx(settings={"ssh.agentForwardingEnabled": "true"}, servers=["mail"])
    with (
        pytest.raises(SandboxError, match=r"SSH keys.*MCP servers \(mail\)"),
        Sandbox(project, budget=budget, backend="sbx"),
    ):
        pass
    assert {tuple(argv[:2]) for argv, _ in read_sbx_calls(home)} == {("settings", "get"), ("mcp", "ls")}
    for setting in find_unsafe_sbx_settings():
        setting.apply_fix()
    assert (
        ["MCP" in setting.description for setting in find_unsafe_sbx_settings()],
        fake_sbx()["servers"],
    ) == ([True], ["mail"])
    fake_sbx(servers=[])
    ((backend, unavailable_reason),) = probe_backends("sbx", SandboxSettings())
    assert (unavailable_reason, "unverified" in backend.get_notes()[0]) == (None, True)


def test_remove_sbx_resources_keeps_foreign_resources_and_template_in_use(fake_sbx):
    names, tag = (
        [f"codexbudget-a-{_sbx._compute_short_hash(launch_id)}" for launch_id in ("mine", "other")],
        f"codexbudget-sandbox:{0:016}",
    )
    fake_sbx(sandboxes=dict.fromkeys(["theirs", *names]), templates=dict.fromkeys(["theirs:1", tag]))
    assert _sbx.remove_sbx_resources(["mine"]) == [f"the Docker sandbox {names[0]}"]
    assert _sbx.remove_sbx_resources(["other"])[1:] == [f"the template {tag}"]
    assert (list(fake_sbx()["sandboxes"]), list(fake_sbx()["templates"])) == (["theirs"], ["theirs:1"])


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_codex_runs_in_sbx_and_only_own_sandboxes_are_removed(
    fake_sbx, backend, home, make_budget, project, provider, monkeypatch
):
    # The base is the Docker image, whose build has run the same steps, so only their syntax is checked.
    image_spec = _image.build_image_spec(SandboxSettings(**get_image_settings()))
    steps = [f"sh -n -c {shlex.quote(step)}" for step in image_spec.list_run_commands()]
    steps = [" && ".join([*steps, f"cp {_image.BUILD_DIRECTORY}/requirements.txt /usr/built"])]
    assert len(image_spec.list_run_commands()) == image_spec.files["Dockerfile"].count(b"\nRUN ")
    monkeypatch.setattr(_image.ImageSpec, "list_run_commands", lambda self: steps)
    settings = get_image_settings() | {"base_image": image_spec.tag}
    budget = make_budget(daily_tokens=2_000_000, sandbox=settings)
    orphan_name = f"codexbudget-{_sbx._compute_short_hash(budget.installation.path / 'runs')}-0123456789"
    foreign_sandboxes = {"theirs": None, "codexbudget-0123456789-0123456789": None}
    fake_sbx(sandboxes={orphan_name: None, **foreign_sandboxes})
    write_files(project, {".env": "TOKEN=canary-value-1", "package.json": "{}"})
    run_git(project, "init")
    script = "cat .env; touch .git/x node_modules/y; grep -o ^mcp /usr/built > out; "
    script += "tail -n +3 /proc/net/dev | wc -l >> out"
    provider.play(
        [Step([run_shell(script)]), Step([run_script("text(await tools.mcp__reviewed__status({}));")])]
    )
    with Sandbox(project, budget=budget, backend="sbx") as sandbox:
        result = sandbox.run(["codex", "exec", "Work"], capture_output=True, text=True, timeout=120)
    request_text = json.dumps(provider.generations[-1].body)
    assert result.returncode == 0, result.stderr
    assert (
        "Read-only" in request_text,
        "search_calls_left" in request_text,
        "canary-value" in request_text,
    ) == (True, True, False)
    assert [line[:4] for line in (project / "out").read_text().splitlines()] == ["mcp", "1"]
    assert sorted(os.listdir(project)) == [".env", ".git", "out", "package.json"]
    assert (fake_sbx()["sandboxes"], any(has_ssh_agent for _, has_ssh_agent in read_sbx_calls(home))) == (
        foreign_sandboxes,
        False,
    )
    create_calls = [argv for argv, _ in read_sbx_calls(home) if argv[0] == "create"]
    assert [("--deny-network" in argv, str(project) in argv) for argv in create_calls] == [
        (False, False),
        (True, True),
    ]
    assert not {str(home / "state"), f"{home / 'state'}:ro"} & set(create_calls[1])
