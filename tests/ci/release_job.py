"""Exercises an installed copy of the package. `.ci/release` runs this with that copy's Python."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import tomlkit

import codexbudget
from ccxray_core.testing import FakeProvider
from codexbudget.policy import TEMPLATE_MODEL, template

OPTIONAL_PACKAGES = ("codex_cli_bin", "docker", "mcp", "nanoarrow", "opentelemetry", "psycopg", "textual")


def run_command(*command, **options):
    completed_process = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert completed_process.returncode == 0, (command, completed_process.stdout, completed_process.stderr)
    return completed_process.stdout


def build_policy_text(provider):
    tables = {"providers": {"openai": {"base_url": provider.base_url}}, "downloads": {"hosts": []}}
    return f"{template(billing='metered')}\n{tomlkit.dumps(tables)}"


def send_request(base_url, token):
    body, headers = {"model": TEMPLATE_MODEL, "input": "Hello"}, {"authorization": f"Bearer {token}"}
    httpx.post(f"{base_url}/responses", json=body, headers=headers, timeout=60).raise_for_status()


def check_commands(provider):
    """Check that real Codex works in the sandbox, and that the hub records a turn and serves its page."""
    project = Path("mon projét").absolute()
    project.mkdir()
    Path("policy.toml").write_text(build_policy_text(provider))
    Path("key").write_text("sk-dummy")
    run_command(
        "codex-api", "setup", "--yes", "--project", project, "--policy", "policy.toml", "--key-file", "key"
    )
    assert run_command("codex-api", "exec", "Hello", cwd=project, stdin=subprocess.DEVNULL) == "Done.\n"
    (pool,) = json.loads(run_command("codex-api", "usage", "--json"))["pools"]
    assert pool["settled"] == provider.billed_tokens() > 0

    env = os.environ | dict.fromkeys(
        ("OPENAI_BASE_URL", "XAI_BASE_URL", "ANTHROPIC_BASE_URL"), provider.base_url
    )
    serve_argv = ["ccxray", "serve", "--port", "0", "--json", "--no-browser"]
    with subprocess.Popen(serve_argv, env=env, stdout=subprocess.PIPE) as hub:
        try:
            hub_info = json.loads(hub.stdout.readline())
            send_request(hub_info["base_urls"]["codex"], "sk-dummy")
            with httpx.Client(follow_redirects=True, timeout=60) as browser:
                assert "<title>" in browser.get(hub_info["dashboard"]).raise_for_status().text
        finally:
            hub.terminate()
    assert json.loads(run_command("ccxray", "usage", "--json"))["totals"]["turns"] == len(provider.bill) == 2
    run_command("codex-api", "retire", "--yes")


def check_sdk(provider):
    """Check that the SDK and both commands work with no optional package installed."""
    assert [name for name in OPTIONAL_PACKAGES if find_spec(name)] == []
    budget = codexbudget.Budget.create("état", build_policy_text(provider), api_key="sk-dummy")
    with budget.gateway() as gateway:
        send_request(gateway.base_url, gateway.token)
    assert budget.usage().pools[0].settled == provider.billed_tokens() > 0
    for program in ("codex-api", "ccxray"):
        assert "usage" in run_command(program, "--help")
    assert json.loads(run_command("ccxray", "usage", "--json"))["totals"]["turns"] == 0


if __name__ == "__main__":
    assert os.getuid() != 0
    assert "site-packages" in codexbudget.__file__
    with FakeProvider() as fake:
        {"commands": check_commands, "sdk": check_sdk}[sys.argv[1]](fake)
