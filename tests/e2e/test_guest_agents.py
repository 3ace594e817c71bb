"""Claude Code and Grok inside each sandbox back end, where only the sandbox's loopback is reachable."""

import os

import pytest

from codexbudget import Sandbox, SandboxError
from policies import get_image_settings

TELEMETRY_OFF_VARIABLES = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "GROK_TELEMETRY_ENABLED": "0"}


def test_requested_agents_are_installed_without_exposing_home_directory(
    make_budget, project, backend, home, monkeypatch
):
    if backend == "bubblewrap":
        if "TEST_AGENT_CLIS" not in os.environ:
            pytest.skip("needs the agent CLIs: set TEST_AGENT_CLIS")
        (bin_directory := home / ".local/bin").mkdir(parents=True)
        for name in ("claude", "grok"):
            (bin_directory / name).symlink_to(os.path.abspath(f"{os.environ['TEST_AGENT_CLIS']}/{name}"))
        monkeypatch.setenv("PATH", f"{bin_directory}:/usr/bin:/bin")
    budget = make_budget(sandbox=get_image_settings())
    script = f"claude --version && grok --version && ! ls {home}/.local && ! touch $(command -v claude)"
    with Sandbox(project, budget=budget, backend=backend, agents=["grok", "claude"]) as sandbox:
        result = sandbox.run(
            ["sh", "-c", script], capture_output=True, text=True, env=TELEMETRY_OFF_VARIABLES, timeout=120
        )
    assert result.returncode == 0, result.stderr
    assert ("2.1.361" in result.stdout, "1.0.41" in result.stdout) == (True, True)
    with Sandbox(project, budget=budget, backend=backend) as sandbox:
        assert sandbox.run(["test", "-e", "/opt/codexbudget/agents"]).returncode == 1


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_unavailable_agent_raises_error_with_cause(budget, project, backend, home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))
    (home / "grok").write_text("#!/bin/sh\n")
    (home / "grok").chmod(0o755)
    for agent, expected_message in (
        ("claude", "not on PATH.*npm install"),
        ("grok", "only a wrapper script"),
        ("x", "Unknown agent x"),
    ):
        with (
            pytest.raises(SandboxError, match=expected_message),
            Sandbox(project, budget=budget, backend=backend, agents=[agent]),
        ):
            pass
