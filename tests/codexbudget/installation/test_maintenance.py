"""Key rotation, uninstallation, the doctor's checks and the support bundle."""

import gc
import io
import json
import os
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import pytest

from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step
from codexbudget import Budget, BudgetError, Installation, Refused
from codexbudget.installation import build_support_bundle, diagnose_installation, uninstall
from codexbudget.sandbox._backends import _cleanup
from gateway_requests import build_request_body, create_client, post_request
from policies import KEY, MODEL, get_pool_usage
from polling import wait_until
from processes import run_codex_api, serve_gateway

pytestmark = pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")


@pytest.fixture
def no_container_engine(monkeypatch):
    """Hide an installed `sbx` command. The `home` fixture already hides the Docker engine."""
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    yield
    # The docker package leaves the socket open when no engine responds.
    with warnings.catch_warnings(action="ignore"):
        gc.collect()


def find_files_containing(directory, text):
    return [
        path.name for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()
    ]


@pytest.mark.subprocess
def test_key_rotation_under_load_fails_no_request_and_leaves_no_copy(make_budget, provider, home):
    budget, stop_event = make_budget(daily_tokens=10**9), threading.Event()
    provider.api_key, provider.clock = None, SYSTEM_CLOCK
    (home / "state/.openai.key.0a1b2c3d").write_text(KEY)
    keys = [f"sk-rotated-{number:02}-abcdefghij" for number in range(20)]

    def send_until_stopped(gateway):
        statuses = set()
        with create_client(gateway.url, gateway.token) as client:
            while not stop_event.is_set():
                statuses.add(client.post("/v1/responses", json=build_request_body()).status_code)
        return statuses

    def get_sent_keys():
        return {request.headers["authorization"].split()[1] for request in provider.generations}

    with serve_gateway() as gateway, ThreadPoolExecutor() as executor:
        senders = [executor.submit(send_until_stopped, gateway) for _ in range(6)]
        try:
            for key in keys:
                budget.installation.keys.set("openai", key)
                wait_until(lambda key=key: key in get_sent_keys())
        finally:
            stop_event.set()
        assert [sender.result() for sender in senders] == [{200}] * 6
        provider.api_key = keys[-1]
        assert post_request(gateway).status_code == 200
    assert get_sent_keys() <= {KEY, *keys}
    assert [find_files_containing(home, key) for key in (KEY, *keys)] == [[]] * 20 + [["openai.key"]]


@pytest.mark.subprocess
def test_key_with_another_providers_prefix_is_not_stored(budget):
    keys = budget.installation.keys
    for provider, key in (("openai", "sk-admin-abc"), ("openai", "sk-ant-abc"), ("anthropic", "xai-abc")):
        with pytest.raises(Refused, match=r"is for .*, not"):
            keys.set(provider, key)
    run_codex_api("credentials", "set", "Anthropic", input="sk-ant-abc\r\n")
    assert run_codex_api("credentials", "list").stdout == "openai\nanthropic\n"
    run_codex_api("credentials", "remove", "anthropic")
    assert (keys.list_providers(), keys.get("openai")) == (["openai"], KEY)


@pytest.mark.subprocess
def test_retire_stops_launches_removes_shadows_and_archives_state(budget, project, home, no_container_engine):
    (project / "mine.txt").write_text("mine")
    project.chmod(0o750)
    shadow = home / "state/shadows/one/two"
    (shadow / "locked").mkdir(parents=True)
    (shadow / "locked/link").symlink_to(project)
    (shadow / "locked").chmod(0o500)
    budget.installation.accounts.set_baselines({"Daily": 123})
    with serve_gateway() as process:
        assert "--yes" in run_codex_api("retire", status=2).stderr
        assert process.poll() is None
        assert "still contains the keys for openai" in run_codex_api("retire", "--yes").stdout
        assert process.wait(30) == 0
    (archive,) = home.glob("state*")
    assert (archive.name.startswith("state-retired-"), (archive / "shadows").exists()) == (True, False)
    assert ((project / "mine.txt").read_text(), project.stat().st_mode & 0o777) == ("mine", 0o750)
    assert "no installation" in run_codex_api("retire", "--yes", status=1).stderr

    budget.close()
    archive.rename(home / "state")
    with Budget.open(clock=budget.installation.clock) as reopened_budget:
        assert get_pool_usage(reopened_budget).baseline == 123
        reopened_budget.check_ready()


@pytest.mark.subprocess
def test_uninstall_numbers_second_archive_and_deletes_keys_on_request(make_budget, home, no_container_engine):
    first = uninstall(make_budget().installation)
    second = uninstall(make_budget().installation, delete_keys=True)
    assert second.archive_directory.name == f"{first.archive_directory.name}-2"
    assert (
        find_files_containing(first.archive_directory, KEY),
        find_files_containing(second.archive_directory, KEY),
    ) == (
        ["openai.key"],
        [],
    )


def test_uninstall_reports_unreadable_state_directory_as_unusable(home):
    with pytest.raises(Refused, match="cannot be used"):
        uninstall(Installation(home / ("x" * 300)))


def test_uninstall_refuses_directory_that_may_contain_user_files(home, no_container_engine):
    home.chmod(0o700)
    (home / "documents").mkdir(mode=0o755)
    (home / "documents/letter.txt").touch()
    for directory in (home, home / "documents"):
        Installation(directory).keys.set("openai", KEY)
        with pytest.raises(BudgetError, match="nothing was moved"):
            uninstall(Installation(directory))
    assert (home / "documents/letter.txt").exists()


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_uninstall_removes_only_own_containers_and_unused_images(budget, home, backend, monkeypatch):
    import docker

    # Match only this test's tags, so that the image that other tests share is not removed.
    unique_id = os.urandom(7).hex()
    assert _cleanup.IMAGE_TAG_PATTERN.fullmatch(f"codexbudget-sandbox:{unique_id}00")
    monkeypatch.setattr(_cleanup, "IMAGE_TAG_PATTERN", re.compile(f"codexbudget-sandbox:{unique_id}.."))
    unused, in_use, foreign = (
        f"codexbudget-sandbox:{unique_id}00",
        f"codexbudget-sandbox:{unique_id}01",
        f"mine:{unique_id}",
    )
    (home / f"state/runs/run_{unique_id}").mkdir(parents=True)
    with closing(docker.from_env()) as daemon:
        try:
            for tag in (unused, in_use, foreign):
                daemon.images.build(
                    fileobj=io.BytesIO(f'FROM scratch\nCMD ["{tag}"]'.encode()), tag=tag, rm=True
                )
            daemon.containers.create(unused, name=f"codexbudget-run_{unique_id}")
            daemon.containers.create(in_use, name=f"codexbudget-run_{unique_id}-of-another")
            removed = uninstall(budget.installation).removed_resources
            assert removed == (f"the container codexbudget-run_{unique_id}", f"the image {unused}")
            assert [bool(daemon.api.images(tag)) for tag in (unused, in_use, foreign)] == [False, True, True]
        finally:
            for container in daemon.containers.list(all=True, filters={"name": unique_id}):
                container.remove()
            for tag in (unused, in_use, foreign):
                if daemon.api.images(tag):
                    daemon.api.remove_image(tag)


@pytest.mark.subprocess
def test_support_bundle_has_counters_and_no_free_text(
    make_budget, provider, home, project, no_container_engine
):
    budget = make_budget(
        billing="free-only",
        pools={"Daily": {"label": "canary-label", "daily_tokens": 10_000}},
        providers={"openai": {"base_url": f"{provider.url}/canary-url/v1"}},
        sandbox={"env": {"CANARY_NAME": "canary-value"}, "base_image": "canary-image"},
        downloads={"hosts": ["canary-host.test"]},
    )
    installation = budget.installation
    installation.billing.record_attestation(budget.policy, evidence="canary-evidence")
    installation.keys.set("xai", "canary-key")
    installation.projects.approve(project)
    provider.play([Step(fault="cut")])
    with budget.gateway() as gateway:
        post_request(gateway, input="canary-prompt")
    installation.accounts.reconcile(None, 77, "canary-reason")
    installation.policy.path.write_text('canary_edit = "canary"\n' + installation.policy.path.read_text())
    (home / "codex-api-report.json").symlink_to(home / "elsewhere")

    assert "report-2.json" in run_codex_api("doctor", "--bundle", status=1).stdout
    text = (home / "codex-api-report-2.json").read_text()
    assert [secret for secret in ("canary", KEY, str(home), "prójekt") if secret in text.lower()] == []
    bundle = json.loads(text)
    assert {"name": "policy", "status": "problem", "code": "policy_edited"} in bundle["checks"]
    assert (bundle["ledger"]["requests"][0]["charged_tokens"], list(bundle["policy"]["models"])) == (
        77,
        [MODEL],
    )
    assert not (home / "elsewhere").exists()


@pytest.mark.subprocess
def test_support_bundle_is_written_before_setup_and_with_lost_ledger(make_budget, home, no_container_engine):
    run_codex_api("doctor", "--bundle", "before.json", status=1)
    make_budget().close()
    (home / "state/ledger.sqlite3").write_text("damaged")
    run_codex_api("doctor", "--bundle", "after.json", status=1)
    errors = [json.loads((home / name).read_text())["ledger"] for name in ("before.json", "after.json")]
    assert errors == [{"error": "not_set_up"}, {"error": "ledger_lost"}]


def get_check_results(budget, name):
    return [
        (check.status, check.code)
        for check in diagnose_installation(budget.installation)
        if check.name == name
    ]


@pytest.mark.subprocess
def test_doctor_checks_the_key_of_each_provider(make_budget, no_container_engine):
    budget = make_budget(models={MODEL: {"pool": "Daily"}, "grok-4": {"pool": "Daily", "provider": "xai"}})
    assert get_check_results(budget, "key") == [("ok", None), ("note", "key_missing")]
    assert get_check_results(make_budget(model={"provider": "anthropic"}), "key")[0] == (
        "problem",
        "key_missing",
    )


@pytest.mark.subprocess
def test_doctor_reports_expiring_prices_and_evidence_and_low_disk_space(
    make_budget, clock, no_container_engine
):
    budget = make_budget(
        billing="free-only",
        model={"input_usd_per_million": 1, "output_usd_per_million": 2},
        spending={"daily_usd": 5, "prices_valid_until": date(2027, 4, 7)},
        controls={"min_free_disk_mb": 10**12},
    )
    budget.installation.billing.record_attestation(budget.policy, evidence="a page")
    assert get_check_results(budget, "disk") == [("problem", "disk_low")]
    assert (get_check_results(budget, "prices"), get_check_results(budget, "billing")) == (
        [("ok", None)],
        [("ok", None)],
    )
    clock.advance(28 * 86_400)
    assert (get_check_results(budget, "prices"), get_check_results(budget, "billing")[1:]) == (
        [("note", None)],
        [("note", None)],
    )
    clock.advance(86_400)
    assert get_check_results(budget, "prices") == [("problem", "prices_expired")]


@pytest.mark.subprocess
def test_member_doctor_checks_coordinator_and_uninstall_deletes_token(team_fixture, no_container_engine):
    member = team_fixture.add_member("ana")
    assert (get_check_results(member, "team"), get_check_results(member, "key")) == ([("ok", None)], [])
    team_fixture.stack.close()
    checks = diagnose_installation(member.installation)
    assert [check.status for check in checks if check.name == "team"] == ["problem"]
    token = (member.installation.path / "member.key").read_text()
    assert token not in build_support_bundle(member.installation, checks)
    assert (
        find_files_containing(uninstall(member.installation, delete_keys=True).archive_directory, token) == []
    )
