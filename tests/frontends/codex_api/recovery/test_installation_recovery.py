"""Recovery from the codes of billing, keys, the policy and the ledger."""

import sqlite3
from contextlib import closing

import pytest

from codexbudget import Code
from codexbudget.ledger._migrations import MIGRATIONS
from fake_usage_api import ADMIN_KEY
from gateway_requests import post_request
from policies import KEY, build_policy_text
from processes import run_codex_api
from recovery import assert_command_fails, assert_refused, assert_succeeded, run_next_step


@pytest.mark.subprocess
def test_free_use_unverified_is_resolved_by_attestation(make_budget, gateway):
    make_budget(billing="free-only")
    assert_refused(post_request(gateway), Code.FREE_USE_UNVERIFIED)
    run_next_step(Code.FREE_USE_UNVERIFIED, "billing verify", "--yes", "--evidence", "the usage page")
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_free_allowance_exceeded_is_resolved_by_metered_billing(make_budget):
    make_budget(billing="free-only")
    assert_command_fails(Code.FREE_ALLOWANCE_EXCEEDED, "grant", "--tokens", 1)
    run_next_step(Code.FREE_ALLOWANCE_EXCEEDED, "billing metered", "--yes")
    run_codex_api("grant", "--tokens", 1, status=0)


@pytest.mark.subprocess
def test_paid_use_seen_is_resolved_by_acknowledgement(make_budget, gateway, provider):
    make_budget(billing="free-only").installation.keys.set("openai-admin", ADMIN_KEY)
    provider.add_usage(1_234, tier="default")
    run_next_step(Code.PAID_USE_SEEN, "billing show", "--refresh")
    assert_refused(post_request(gateway), Code.PAID_USE_SEEN)
    run_next_step(Code.PAID_USE_SEEN, "billing verify --acknowledge", "--yes", "--evidence", "sharing is on")
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_usage_api_failed_is_resolved_by_retrying(make_budget, provider):
    async def respond_with_error(_page):
        return provider._build_error_response(500, "Try later")

    make_budget(billing="free-only").installation.keys.set("openai-admin", ADMIN_KEY)
    provider.response_handler = respond_with_error
    assert_command_fails(Code.USAGE_API_FAILED, "billing", "show", "--refresh")
    provider.response_handler = None
    run_next_step(Code.USAGE_API_FAILED, "billing show --refresh", status=0)


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_not_set_up_is_resolved_by_setup(backend, home, provider, project):
    assert_command_fails(Code.NOT_SET_UP, "usage")
    (home / "key").write_text(KEY)
    (home / "custom.toml").write_text(build_policy_text(provider.base_url))
    options = ("--project", project, "--sandbox", backend, "--policy", "custom.toml", "--key-file", "key")
    run_next_step(Code.NOT_SET_UP, "setup", "--yes", "--no-downloads", *options)
    run_codex_api("usage", status=0)


@pytest.mark.subprocess
def test_key_missing_is_resolved_by_storing_key(gateway, home):
    (home / "state/openai.key").unlink()
    assert_refused(post_request(gateway), Code.KEY_MISSING)
    run_next_step(Code.KEY_MISSING, "credentials set openai", input=KEY)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_provider_rejected_is_resolved_by_replacing_key(budget, gateway):
    budget.installation.keys.set("openai", "sk-revoked")
    assert_refused(post_request(gateway), Code.PROVIDER_REJECTED)
    run_next_step(Code.PROVIDER_REJECTED, "credentials set", "openai", input=KEY)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_policy_invalid_is_resolved_by_template(home):
    (home / "custom.toml").write_text("pools = 3")
    assert_command_fails(Code.POLICY_INVALID, "policy", "check", "custom.toml")
    (home / "custom.toml").write_text(run_next_step(Code.POLICY_INVALID, "policy template").stdout)
    run_codex_api("policy", "check", "custom.toml", status=0)


@pytest.mark.subprocess
def test_policy_edited_is_resolved_by_applying_edit(budget, gateway):
    policy_path = budget.installation.policy.path
    policy_path.write_text(policy_path.read_text().replace("10000", "20000"))
    assert_refused(post_request(gateway), Code.POLICY_EDITED)
    assert "20000" in run_next_step(Code.POLICY_EDITED, "policy check").stdout
    run_next_step(Code.POLICY_EDITED, "policy apply", "--yes")
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_review_required_is_resolved_by_current_digest(budget):
    assert_command_fails(Code.REVIEW_REQUIRED, "policy", "apply", "--digest", "0" * 64)
    digest = run_next_step(Code.REVIEW_REQUIRED, "policy check").stdout.split()[-1]
    run_codex_api("policy", "apply", "--digest", digest, status=0)


@pytest.mark.subprocess
def test_ledger_lost_is_resolved_by_new_ledger(gateway, home):
    (home / "state/ledger.sqlite3").unlink()
    assert_refused(post_request(gateway), Code.LEDGER_LOST)
    run_next_step(Code.LEDGER_LOST, "reconcile --new-ledger", "--baseline", "Daily=0")
    assert_succeeded(post_request(gateway))


def test_ledger_too_new_is_resolved_by_upgrading(gateway, home, monkeypatch):
    with closing(sqlite3.connect(home / "state/ledger.sqlite3")) as connection:
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS) + 1}")
    assert_refused(post_request(gateway), Code.LEDGER_TOO_NEW)
    # A later release has one more migration.
    monkeypatch.setattr("codexbudget.ledger._sqlite.MIGRATIONS", [*MIGRATIONS, []])
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_state_unavailable_is_resolved_by_fixing_path_that_doctor_names(gateway, home):
    key_path = home / "state/openai.key"
    key_path.unlink()
    key_path.mkdir()
    assert_refused(post_request(gateway), Code.STATE_UNAVAILABLE)
    assert "openai.key" in run_next_step(Code.STATE_UNAVAILABLE, "doctor", status=1).stdout
    key_path.rmdir()
    key_path.write_text(KEY)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_bad_argument_is_resolved_by_valid_argument(budget):
    assert_command_fails(Code.BAD_ARGUMENT, "baseline", "Nightly=1")
    run_codex_api("baseline", "Daily=1", status=0)
