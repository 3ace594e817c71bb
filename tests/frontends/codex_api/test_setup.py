"""`codex-api setup`, and the policy drafts that it edits."""

import json
import os
import shutil
import subprocess
import tomllib
from datetime import date

import pytest

from ccxray_core.clock import SYSTEM_CLOCK
from codexbudget import Installation, Refused
from codexbudget.installation import Draft
from fake_registry import FILES, serve_registry
from fake_usage_api import ADMIN_KEY, serve_usage_api
from policies import KEY, MODEL, build_policy_text
from processes import CODEX_API, build_user_environment, run_codex_api
from terminal import Terminal

on_bubblewrap = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


@pytest.fixture
def provider():
    with serve_usage_api(SYSTEM_CLOCK) as usage_api:
        yield usage_api


def read_active_policy(home):
    return tomllib.loads((home / "state/policy.toml").read_text())


@on_bubblewrap
def test_setup_discovers_download_hosts_probes_and_ends_ready(provider, home, project, backend):
    provider.add_usage(500)
    with serve_registry() as registry:
        files = {
            "policy": build_policy_text(provider.base_url, billing="free-only"),
            "key-file": KEY,
            "admin-key-file": ADMIN_KEY,
        }
        for name, text in {**files, "ca.pem": registry.certificate}.items():
            (home / name).write_text(text)
        index = f"localhost:{registry.server_port}"
        env = {
            "SSL_CERT_FILE": str(home / "ca.pem"),
            "PIP_INDEX_URL": f"https://{index}/simple",
            "npm_config_registry": f"https://{index}/",
        }
        flags = [argument for name in files for argument in (f"--{name}", name)]
        output = run_codex_api("setup", "--yes", "--project", project, *flags, "--probe", env=env).stdout
    assert read_active_policy(home)["downloads"]["hosts"] == [FILES, index]
    assert (FILES in output, "Ready" in output, len(provider.generations)) == (True, True, 1)
    assert f"{10_000 - 500 - provider.billed_tokens():,} / 10,000" in output
    assert (home / "policy").read_text() == files["policy"]


@on_bubblewrap
def test_setup_succeeds_when_index_is_unreachable_and_npm_is_missing(home, project, backend):
    (home / "bin").mkdir()
    if bwrap := shutil.which("bwrap"):
        (home / "bin/bwrap").symlink_to(bwrap)
    (home / "key").write_text(KEY)
    env = {"PATH": str(home / "bin"), "PIP_INDEX_URL": "https://localhost:1/simple"}
    completed_process = run_codex_api(
        "setup", "--yes", "--key-file", home / "key", "--evidence", "a page", cwd=project, env=env
    )
    assert ("npm" in completed_process.stderr, "Ready" in completed_process.stdout) == (True, True)


@on_bubblewrap
def test_metered_setup_prompts_for_dollar_limit_and_adds_expiring_prices(home, project, backend):
    with Terminal("setup", "--billing", "metered", "--daily-tokens", "500000", cwd=project) as terminal:
        inputs = {
            "Project directory": "",
            "Model": "",
            "Dollars a day": "five",
            "not a valid dollar amount": "$2.50",
        }
        for prompt, text in (inputs | {"already used": "", "API key": KEY, "Save this": "y"}).items():
            terminal.wait_for(prompt)
            terminal.read_for(0.1)
            terminal.press(text + "\r")
        assert terminal.wait_for_exit() == 0
        terminal.wait_for("Ready")
    policy = read_active_policy(home)
    suggested = json.loads(run_codex_api("policy", "prices", "--json").stdout)["models"][MODEL]
    assert {key: policy["models"][MODEL][key] for key in suggested} == {
        key: float(price) for key, price in suggested.items()
    }
    assert (policy["spending"]["daily_usd"], type(policy["spending"]["prices_valid_until"])) == (2.5, date)
    assert "$1.50 / $2.50" in run_codex_api("baseline", "--usd-today", "1").stdout


@pytest.mark.subprocess
def test_setup_changes_sbx_setting_only_after_interactive_confirmation(fake_sbx, home, project):
    forwarding, env = {"ssh.agentForwardingEnabled": "true"}, {"PATH": os.environ["PATH"]}
    fake_sbx(settings=forwarding)
    output = run_codex_api("setup", "--yes", "--sandbox", "sbx", cwd=project, env=env, status=1).stdout
    assert ("unverified" in output, fake_sbx()["settings"]) == (True, forwarding)
    assert "unverified" in run_codex_api("doctor", env=env, status=1).stdout

    master_descriptor, slave_descriptor = os.openpty()
    os.write(master_descriptor, b"y\n\x04")
    command = [CODEX_API, "setup", "--sandbox", "sbx"]
    subprocess.run(
        command, stdin=slave_descriptor, env=build_user_environment(**env), capture_output=True, timeout=120
    )
    os.close(master_descriptor)
    os.close(slave_descriptor)
    assert fake_sbx()["settings"] == {"ssh.agentForwardingEnabled": "false"}


def create_draft(text):
    return Draft(Installation(), Installation().policy.review(text))


@pytest.mark.parametrize("hosts", [[], ["mirror.test"]])
@pytest.mark.parametrize("should_discover", [None, False])
def test_choose_downloads_keeps_existing_downloads_table(hosts, should_discover):
    draft = create_draft(text := build_policy_text(downloads={"hosts": hosts}))
    draft.choose_downloads(should_discover, pytest.fail)
    assert draft.review.source == text.encode()


def test_set_spending_keeps_existing_prices():
    draft = create_draft(build_policy_text(model={"input_usd_per_million": 7, "output_usd_per_million": 9}))
    draft.set_spending(monthly_usd="100")
    policy = draft.review.policy
    assert (policy.spending.monthly_usd, policy.models[MODEL].input_usd_per_million) == (100, 7)


def test_set_spending_refuses_unpriced_model():
    with pytest.raises(Refused, match="model_unpriced"):
        create_draft(build_policy_text().replace(MODEL, "unheard-of")).set_spending(daily_usd=1)


@pytest.mark.parametrize("layout", ["inline", "dotted", "windows"])
def test_draft_edits_any_toml_layout(layout):
    common_text = f'defaults.model = "{MODEL}"\npools.Daily.daily_tokens = 100_000\n'
    text = {
        "inline": f'{common_text}models = {{ "{MODEL}" = {{ pool = "Daily" }} }}',
        "dotted": f'{common_text}models."{MODEL}".pool = "Daily"\nspending.monthly_usd = 9\n',
        "windows": "\ufeff" + build_policy_text(billing="free-only").replace("\n", "\r\n"),
    }[layout]
    draft = create_draft(text)
    draft.set_spending(daily_usd=5)
    draft.choose_downloads(False, pytest.fail)
    draft.set_billing("metered")
    policy = draft.review.policy
    assert (policy.billing, policy.spending.daily_usd) == ("metered", 5)
    assert policy.models[MODEL].output_usd_per_million > 0


def test_set_provider_selects_anthropic_for_claude_model():
    draft = create_draft(build_policy_text().replace(MODEL, "claude-opus-5"))
    draft.set_provider("claude-opus-5")
    assert draft.review.policy.models["claude-opus-5"].provider == "anthropic"
