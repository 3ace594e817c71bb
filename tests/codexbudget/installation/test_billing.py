"""Free-only billing, against a fake of OpenAI's Usage API."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from aiohttp import web

from ccxray_core.clock import SYSTEM_CLOCK
from ccxray_core.testing import Step
from codexbudget import Refused
from codexbudget.installation import Audit, await_evidence, send_probe
from fake_usage_api import ADMIN_KEY, serve_usage_api
from gateway_requests import create_client, get_refusal_code, post_request
from policies import KEY, MODEL, build_policy_text, get_pool_usage
from polling import wait_until
from processes import run_codex_api

pytestmark = pytest.mark.slow

OTHER_MODEL = "gpt-6-luna"


@pytest.fixture
def provider(clock):
    with serve_usage_api(clock) as usage_api:
        yield usage_api


@pytest.fixture
def free_budget(make_budget):
    """A free-only budget with two models and an admin key, and no evidence yet."""
    budget = make_budget(
        billing="free-only", models={MODEL: {"pool": "Daily"}, OTHER_MODEL: {"pool": "Daily"}}
    )
    budget.installation.keys.set("openai-admin", ADMIN_KEY)
    return budget


@pytest.fixture
def cli_installation(provider, home):
    """A free-only installation that the commands set up, on the system clock."""
    provider.clock = SYSTEM_CLOCK
    text = "# A comment.\n" + build_policy_text(provider.base_url, billing="free-only")
    (home / "custom.toml").write_text(text.replace('"free-only"', '"free-only"  # for now'))
    run_codex_api("policy", "apply", "custom.toml", "--yes")
    run_codex_api("credentials", "set", "openai", input=KEY)


def attest_free_use(budget, **options):
    budget.installation.billing.record_attestation(
        budget.policy, evidence="the data controls page", **options
    )


def read_usage_api(budget):
    return Audit(budget.installation).read()


def get_billing_refusal_code(budget, model=MODEL):
    try:
        budget.installation.billing.check_sending_allowed(budget.policy, model)
    except Refused as error:
        return error.code
    return None


def test_probe_is_recorded_in_ledger_and_verifies_only_its_model(free_budget, provider, clock):
    provider.lag_seconds = 120
    probe = send_probe(free_budget.installation)
    (request,) = provider.generations
    assert (request.body["max_output_tokens"], request.body["service_tier"]) == (64, "default")
    assert get_pool_usage(free_budget).settled == probe.charged_tokens == provider.billed_tokens()
    assert await_evidence(free_budget.installation, probe, 0) is None
    assert get_billing_refusal_code(free_budget) == "free_use_unverified"
    clock.advance(120)
    assert probe.id in await_evidence(free_budget.installation, probe, 0).reference
    assert (
        get_billing_refusal_code(free_budget),
        get_billing_refusal_code(free_budget, OTHER_MODEL),
        get_pool_usage(free_budget).baseline,
    ) == (
        None,
        "free_use_unverified",
        0,
    )
    clock.advance(7 * 86_400)
    assert get_billing_refusal_code(free_budget) == "free_use_unverified"


def test_probe_reports_provider_rejection_and_exhausted_pool(free_budget, provider):
    provider.play([Step(status=401)])
    with pytest.raises(Refused, match=r"401.*provider_rejected"):
        send_probe(free_budget.installation)
    free_budget.installation.accounts.set_baselines({"Daily": 9_999})
    with pytest.raises(Refused, match="pool_exhausted"):
        send_probe(free_budget.installation)
    assert provider.bill == []


def test_await_evidence_ignores_free_usage_outside_the_probe_minute(free_budget, provider):
    provider.add_usage(5_000, ago=3_600)
    provider.lag_seconds = 60
    probe = send_probe(free_budget.installation)
    assert await_evidence(free_budget.installation, probe, 0) is None


@pytest.mark.parametrize("name", ["anthropic", "xai"])
def test_paid_only_provider_cannot_be_attested_or_probed(make_budget, provider, name):
    attest_free_use(make_budget(billing="free-only"))
    budget = make_budget(billing="free-only", model={"provider": name})
    for operation in (
        budget.check_ready,
        lambda: attest_free_use(budget),
        lambda: send_probe(budget.installation),
    ):
        with pytest.raises(Refused, match="always charged"):
            operation()
    assert provider.received == []


def test_evidence_is_invalidated_only_by_changes_to_models_or_pools(make_budget):
    attest_free_use(make_budget(billing="free-only"))
    assert (
        get_billing_refusal_code(make_budget(billing="free-only", downloads={"hosts": ["index.test"]}))
        is None
    )
    assert (
        get_billing_refusal_code(make_budget(billing="free-only", daily_tokens=10_001))
        == "free_use_unverified"
    )


def test_audit_sets_baseline_to_usage_outside_the_gateway(free_budget, provider):
    attest_free_use(free_budget)
    provider.add_usage(2_000)
    provider.add_usage(700, ago=86_400)
    provider.add_usage(9_000, model="gpt-unlisted", tier="default")
    with free_budget.gateway() as gateway:
        post_request(gateway)
        post_request(gateway, model=OTHER_MODEL)
    for _ in range(2):
        assert read_usage_api(free_budget).outside_tokens == {"Daily": 2_000}
        assert get_pool_usage(free_budget).remaining == 10_000 - 2_000 - provider.billed_tokens()
    provider.add_usage(300, model="gpt-unlisted")
    assert (read_usage_api(free_budget).outside_tokens, get_billing_refusal_code(free_budget)) == (
        {"Daily": 2_300},
        None,
    )


def test_audit_never_lowers_baseline_when_rows_are_delayed(free_budget, provider):
    attest_free_use(free_budget)
    provider.add_usage(2_000, ago=600)
    read_usage_api(free_budget)
    provider.lag_seconds = 300
    with free_budget.gateway() as gateway:
        post_request(gateway)
    read_usage_api(free_budget)
    assert get_pool_usage(free_budget).baseline == 2_000


def test_gateway_refuses_after_paid_use_until_acknowledged_and_attested(
    free_budget, provider, clock, notices
):
    attest_free_use(free_budget)
    with free_budget.gateway() as gateway:
        wait_until(Audit(free_budget.installation).last)
        provider.tier = "default"
        assert post_request(gateway).status_code == 200
        clock.advance(600)
        wait_until(lambda: any("paid_use_seen" in notice for notice in notices))
        assert get_refusal_code(post_request(gateway)) == "paid_use_seen"
        with pytest.raises(Refused, match="paid_use_seen"):
            attest_free_use(free_budget)
        free_budget.installation.billing.acknowledge_paid_use()
        assert get_refusal_code(post_request(gateway)) == "free_use_unverified"
        attest_free_use(free_budget)
        read_usage_api(free_budget)
        assert post_request(gateway).status_code == 200
        read_usage_api(free_budget)
        assert get_refusal_code(post_request(gateway)) == "paid_use_seen"
    assert len(provider.generations) == 2


def test_audit_detects_paid_use_on_an_earlier_day_and_later_page(free_budget, provider, clock):
    attest_free_use(free_budget)
    read_usage_api(free_budget)
    clock.advance(3 * 86_400)
    provider.add_usage(50, tier="default", ago=2 * 86_400)
    read_usage_api(free_budget)
    assert get_billing_refusal_code(free_budget) == "paid_use_seen"


def test_paid_use_under_metered_billing_does_not_block_free_only(make_budget, free_budget, provider):
    provider.add_usage(50, tier="default")
    read_usage_api(make_budget())
    budget = make_budget(billing="free-only")
    attest_free_use(budget)
    read_usage_api(budget)
    assert get_billing_refusal_code(budget) is None


def test_background_audit_renews_only_valid_evidence(make_budget, free_budget, provider, clock):
    attest_free_use(free_budget, days=1)
    with free_budget.gateway() as gateway:
        post_request(gateway)
        clock.advance(600)
        wait_until(
            lambda: (
                free_budget.installation.billing.get_evidence(free_budget.policy, MODEL).source == "usage-api"
            )
        )
        larger_budget = make_budget(billing="free-only", daily_tokens=10**9)
        clock.advance(600)
        wait_until(lambda: Audit(free_budget.installation).last().read_at.timestamp() == clock.now())
    assert get_billing_refusal_code(larger_budget) == "free_use_unverified"


def test_request_succeeds_while_usage_api_is_blocked(free_budget, provider):
    attest_free_use(free_budget)
    released = threading.Event()

    async def respond_when_released(page):
        while not released.is_set():
            await anyio.sleep(0.01)
        return web.json_response(page)

    provider.response_handler = respond_when_released
    with free_budget.gateway() as gateway:
        wait_until(lambda: provider.usage_requests)
        assert post_request(gateway).status_code == 200
    released.set()


@pytest.mark.parametrize(
    "change",
    [
        {"has_more": True, "next_page": None},
        {"has_more": True, "next_page": "1804636800"},
        {"data": [{"start_time": 1804636800, "results": [{"input_tokens": -5, "output_tokens": 0}]}]},
        {"data": [{"start_time": 1804636800, "results": [{"input_tokens": 5}]}]},
        {"data": None},
    ],
)
def test_malformed_or_incomplete_usage_response_changes_nothing(free_budget, provider, change):
    async def respond_with_change(page):
        return web.json_response(page | change)

    provider.response_handler = respond_with_change
    provider.add_usage(2_000)
    with pytest.raises(Refused, match="usage_api_failed"):
        read_usage_api(free_budget)
    assert (get_pool_usage(free_budget).baseline, Audit(free_budget.installation).last()) == (0, None)


@pytest.mark.subprocess
def test_billing_mode_command_preserves_comments_and_rejects_manual_edits(cli_installation, home):
    policy_path = home / "state/policy.toml"
    original_text = policy_path.read_text()
    assert "--yes" in run_codex_api("billing", "metered", status=2).stderr
    assert '"metered" (was "free-only")' in run_codex_api("billing", "metered", "--yes").stdout
    assert policy_path.read_text() == original_text.replace("free-only", "metered")
    assert run_codex_api("billing", "show").stdout == "metered\n"
    policy_path.write_text(policy_path.read_text().replace("10000", "99999"))
    assert "policy_edited" in run_codex_api("billing", "free-only", "--yes", status=1).stderr


@pytest.mark.subprocess
def test_billing_commands_verify_detect_paid_use_and_recover(cli_installation, provider):
    run_codex_api("billing", "probe", status=2)
    run_codex_api("credentials", "set", "openai-admin", input="sk-admin-wrong-0123456789")
    stderr = run_codex_api("billing", "verify", status=1).stderr
    assert ("usage_api_failed" in stderr, "wrong" in stderr, provider.received) == (True, False, [])
    assert "rejected the admin key" in run_codex_api("doctor", status=1).stdout
    run_codex_api("credentials", "set", "openai-admin", input=ADMIN_KEY)
    assert "by the Usage API" in run_codex_api("billing", "probe", "--yes", "--wait", "0").stdout

    provider.add_usage(1_234, tier="default")
    output = run_codex_api("billing", "show", "--refresh").stdout
    assert ("paid_use_seen" in output, "at least 1,234 tokens did not go through" in output) == (True, True)
    assert "billing probe" in run_codex_api("billing", "verify", "--acknowledge", status=1).stderr
    run_codex_api("billing", "probe", "--yes", "--wait", "0")
    status = json.loads(run_codex_api("billing", "show", "--json").stdout)
    assert (status["refusal"], status["models"][MODEL]["source"]) == (None, "usage-api")
    assert status["usage_api"]["outside_tokens"] == {"Daily": 1_234}


@pytest.mark.parametrize(
    ("name", "route", "body"),
    [
        ("anthropic", "/v1/messages", {"max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}),
        ("xai", "/v1/responses", {"input": "Hi"}),
    ],
)
def test_free_only_sends_no_request_or_count_to_other_providers(make_budget, provider, name, route, body):
    urls = {"openai": provider.base_url, "xai": provider.base_url, "anthropic": provider.url}
    budget = make_budget(
        billing="free-only",
        models={MODEL: {"pool": "Daily"}, "paid-model": {"pool": "Daily", "provider": name}},
        providers={provider_name: {"base_url": url} for provider_name, url in urls.items()},
    )
    budget.installation.keys.set(name, KEY)
    attest_free_use(budget)
    with budget.gateway() as gateway, create_client(gateway.url, gateway.token) as client:
        response = client.post(route, json={"model": "paid-model", **body})
        assert (get_refusal_code(response), provider.received) == ("free_use_unverified", [])
        assert post_request(gateway).status_code == 200
    with pytest.raises(Refused, match="always charged"), budget.hold("paid-model", input_tokens=1):
        pass


def test_await_evidence_requires_a_row_for_the_probe_itself(free_budget, provider, clock):
    attest_free_use(free_budget)
    assert (
        await_evidence(free_budget.installation, send_probe(free_budget.installation), 0).source
        == "usage-api"
    )
    clock.advance(600)
    provider.lag_seconds, provider.tier = 60, "default"
    probe = send_probe(free_budget.installation)
    assert await_evidence(free_budget.installation, probe, 0) is None
    clock.advance(60)
    with pytest.raises(Refused, match="paid_use_seen"):
        await_evidence(free_budget.installation, probe, 0)


@pytest.mark.parametrize("step", [Step(status=500), Step(fault="cut")], ids=["server error", "disconnect"])
def test_probe_with_lost_response_is_reported_as_uncertain(free_budget, provider, step):
    provider.play([step])
    with pytest.raises(Refused, match="The probe failed") as caught:
        send_probe(free_budget.installation)
    assert (caught.value.code, str(caught.value).count("[outcome_uncertain]")) == ("outcome_uncertain", 1)
    assert get_pool_usage(free_budget).uncertain == 1_064


def test_probe_is_not_sent_after_paid_use(free_budget, provider):
    provider.add_usage(50, tier="default")
    read_usage_api(free_budget)
    with pytest.raises(Refused, match="paid_use_seen"):
        send_probe(free_budget.installation)
    assert provider.received == []


def test_stop_all_ends_a_probe_in_flight(free_budget, provider):
    provider.play([Step(until=threading.Event())])
    with ThreadPoolExecutor() as executor:
        future = executor.submit(send_probe, free_budget.installation)
        wait_until(lambda: provider.generations)
        result = free_budget.installation.runs.stop_all()
        assert (len(result.stopped_ids), result.running_ids) == (1, ())
        assert future.exception(20).code == "outcome_uncertain"
    assert (get_pool_usage(free_budget).reserved, get_pool_usage(free_budget).uncertain) == (0, 1_064)


def test_audit_stores_read_at_in_unix_seconds_and_loads_the_same_reading(free_budget, provider, clock):
    provider.add_usage(2_000)
    reading = read_usage_api(free_budget)
    stored = json.loads((free_budget.installation.path / "provider-usage.json").read_text())["reading"]
    assert (stored["read_at"], stored["date"]) == (clock.now(), "2027-03-10")
    assert Audit(free_budget.installation).last() == reading


def test_verify_free_use_acknowledges_the_rows_that_it_reads(free_budget, provider):
    provider.add_usage(50, tier="default")
    audit, readings = Audit(free_budget.installation), []
    assert audit.verify_free_use(has_attestation=True, acknowledge_paid_use=True) is None
    provider.add_usage(50, tier="default")
    with pytest.raises(Refused, match="paid_use_seen"):
        audit.verify_free_use(has_attestation=True, on_reading=readings.append)
    assert [reading.outside_tokens for reading in readings] == [{"Daily": 100}]


def test_verify_free_use_tolerates_a_failed_read_only_with_an_attestation(free_budget, notices):
    free_budget.installation.keys.set("openai-admin", "sk-admin-wrong-0123456789")
    audit = Audit(free_budget.installation)
    with pytest.raises(Refused, match="usage_api_failed"):
        audit.verify_free_use()
    assert audit.verify_free_use(has_attestation=True, on_warning=notices.append) is None
    assert ["rejected the admin key" in notice for notice in notices] == [True]
