"""The ledger compared with the bill of a fake provider that shares no code with the library."""

import json
import threading
from datetime import date
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest

from ccxray_core import Usage
from ccxray_core.testing import FakeClock
from codexbudget import Budget, Installation, Refused
from codexbudget.installation import Draft
from gateway_requests import create_client, get_refusal_code
from policies import KEY, MODEL, NOON, build_policy_text, get_pool_usage
from processes import run_codex_api
from providers import EMBEDDER

MILLION, DAY = 1_000_000, 86_400
CLAUDE = "claude-sonnet-4-5"
PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}


class ChatHandler(BaseHTTPRequestHandler):
    """Bills one token per two characters, at $2 and $10 a million, or $4 and $15 above 272,000 tokens."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.received.append(body)
        input_tokens, output_tokens = len(body["messages"][0]["content"]) // 2, body["max_completion_tokens"]
        self.server.micro_usd += (
            input_tokens * 4 + output_tokens * 15
            if input_tokens > 272_000
            else input_tokens * 2 + output_tokens * 10
        )
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi"}}
        usage = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }
        self.send_json({"id": "chatcmpl-1", "service_tier": "default", "choices": [choice], "usage": usage})

    def do_GET(self):
        self.server.received.append(self.path)
        self.send_json({"object": "list", "data": []})

    def send_json(self, fields):
        body = json.dumps(fields).encode()
        self.send_response_only(200)
        self.send_header("date", formatdate(self.server.clock.now(), usegmt=True))
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.base_url = f"http://127.0.0.1:{server.server_port}/v1"
        server.received, server.micro_usd, server.clock = [], 0, FakeClock(NOON)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def post_chat(gateway, tokens, **fields):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "a " * tokens}], **fields}
    with create_client(gateway.url, gateway.token) as client:
        return client.post("/v1/chat/completions", json=body)


def spend_tokens(budget, tokens):
    with budget.hold(MODEL, input_tokens=tokens, max_output_tokens=0) as hold:
        hold.settle(Usage(input_tokens=tokens, output_tokens=0))


def apply_suggested_prices(budget):
    draft = Draft(budget.installation)
    draft.set_spending(daily_usd=50)
    budget.installation.policy.apply(draft.review)
    return budget


def create_claude_budget(make_budget, **model):
    models = {CLAUDE: {"pool": "Daily", "provider": "anthropic", **model}}
    return make_budget(daily_tokens=MILLION, models=models, defaults={"model": CLAUDE})


def test_uncounted_prompt_above_context_window_is_charged_long_context_price(make_budget, provider):
    budget = apply_suggested_prices(make_budget(daily_tokens=10 * MILLION, model={"context_window": 272_000}))
    with budget.gateway() as gateway:
        for tokens in (1_000, 200_000, 300_000):
            assert post_chat(gateway, tokens).status_code == 200
            assert budget.usage().dollars[0].settled == provider.micro_usd
    assert not budget.report().overruns


def build_anthropic_usage(**extra_fields):
    cache_writes = {"ephemeral_1h_input_tokens": 2_000, "ephemeral_5m_input_tokens": 0}
    counters = {"cache_read_input_tokens": 50_000, "cache_creation_input_tokens": 2_000}
    return anthropic.types.Usage(
        input_tokens=10, output_tokens=100, cache_creation=cache_writes, **counters, **extra_fields
    )


@pytest.mark.parametrize(("region", "price_tenths"), [("global", 10), ("us", 11)])
def test_settle_prices_anthropic_usage_with_cache_and_region(make_budget, region, price_tenths):
    budget = create_claude_budget(make_budget)
    with budget.hold(CLAUDE, input_tokens=52_010) as hold:
        hold.settle(build_anthropic_usage(inference_geo=region))
    (record,) = budget.report().recent
    assert record.charged_tokens == 52_110
    assert record.charged_micro_usd == (10 * 3 + 15_000 + 2_000 * 6 + 100 * 15) * price_tenths // 10


def test_suggested_prices_cover_regional_surcharge(make_budget):
    budget = apply_suggested_prices(create_claude_budget(make_budget, context_window=200_000))
    with budget.hold(CLAUDE, input_tokens=52_010) as hold:
        hold.settle(build_anthropic_usage(inference_geo="us"))
    assert budget.usage().dollars[0].settled == (10 * 3 + 15_000 + 2_000 * 6 + 100 * 15) * 11 // 10


def test_settle_accepts_chat_and_embeddings_usage(budget):
    for usage in (
        openai.types.CompletionUsage(prompt_tokens=70, completion_tokens=30, total_tokens=100),
        openai.types.create_embedding_response.Usage(prompt_tokens=5, total_tokens=5),
    ):
        with budget.hold(MODEL, input_tokens=100) as hold:
            hold.settle(usage)
    assert get_pool_usage(budget).settled == 105
    with pytest.raises(ValueError, match="usage"), budget.hold(MODEL, input_tokens=100) as hold:
        hold.settle({"prompt_tokens": 5})


def test_settle_uses_standard_rate_when_service_tier_is_missing(make_budget):
    spend_tokens(budget := make_budget(defaults={"service_tier": "flex"}), 1_000)
    assert budget.report().recent[0].charged_micro_usd == 2_000


def test_embeddings_are_charged_standard_price_when_policy_tier_is_flex(make_budget):
    models = {name: {"pool": "Daily"} for name in (MODEL, EMBEDDER)}
    budget = make_budget(models=models, defaults={"service_tier": "flex"}, spending={"daily_usd": 1})
    with budget.hold(EMBEDDER, input_tokens=5_000, max_output_tokens=0) as hold:
        hold.settle(Usage(input_tokens=5_000, output_tokens=0))
    (record,) = budget.report().recent
    # The model costs $0.02 per million input tokens.
    assert (record.held_micro_usd, record.charged_micro_usd) == (100, 100)


@pytest.mark.subprocess
def test_policy_review_warns_about_prices_below_catalog(make_budget, tmp_path):
    path = apply_suggested_prices(make_budget()).installation.policy.path
    assert not Installation().policy.review().get_price_warnings()
    path.write_text(path.read_text().replace("[defaults]", '[defaults]\nservice_tier = "fast"'))
    assert (
        "output_usd_per_million is 15, under the price library's 30"
        in run_codex_api("policy", "check").stderr
    )
    budget = create_claude_budget(
        make_budget, input_usd_per_million=3, output_usd_per_million=15, context_window=10**5
    )
    (warning,) = budget.installation.policy.review().get_price_warnings()
    assert "cache_write_usd_per_million is 3, under the price library's 3.75" in warning
    assert "output" not in warning


@pytest.mark.parametrize("step", [DAY, -DAY])
def test_clock_step_does_not_refill_pool_on_route_without_count(make_budget, provider, clock, step):
    budget = make_budget(daily_tokens=4_000)
    with budget.gateway() as gateway:
        assert post_chat(gateway, 1_000).status_code == 200
        clock.step(step)
        assert [get_refusal_code(post_chat(gateway, 1_000)) for _ in range(2)] == ["pool_exhausted"] * 2
        assert (budget.usage().date, provider.received[1:]) == (date(2027, 3, 10), ["/v1/models"])
        # When a suspended virtual machine resumes, its clock is corrected but its uptime has not advanced.
        provider.clock.advance(2 * DAY)
        clock.step(2 * DAY - step)
        assert post_chat(gateway, 1_000).status_code == 200


def test_null_field_is_treated_as_omitted(gateway, provider):
    assert post_chat(gateway, 1, prompt_cache_retention=None, prompt_cache_options=None).status_code == 200
    assert "prompt_cache_retention" not in provider.received[0]
    assert get_refusal_code(post_chat(gateway, 1, prompt_cache_retention="24h")) == "field_not_allowed"


def test_daily_grant_is_spendable_when_monthly_limit_is_exhausted(make_budget, clock):
    budget = make_budget(model=PRICES, spending={"monthly_usd": 1}, daily_tokens=10 * MILLION)
    spend_tokens(budget, 500_000)
    for _ in range(3):
        assert budget.installation.accounts.grant(usd=1).dollars[0].remaining == MILLION
        spend_tokens(budget, 400_000)
        clock.advance(DAY)
        assert budget.usage().dollars[0].remaining == 0
    assert budget.usage().dollars[0].allowance == budget.usage().dollars[0].settled == 3_400_000


def test_refusal_names_next_step_that_resolves_it(make_budget, clock):
    budget = make_budget()
    accounts = budget.installation.accounts

    def get_refusal_text(tokens):
        with pytest.raises(Refused) as refusal:
            spend_tokens(budget, tokens)
        return str(refusal.value)

    with budget.hold(MODEL, input_tokens=8_000):
        pass
    assert "codex-api reconcile" in get_refusal_text(5_000)
    clock.advance(DAY)
    assert "9,000 are carried" in get_refusal_text(5_000) and "codex-api reconcile" in get_refusal_text(5_000)
    accounts.reconcile(None, "unused", "not billed")
    accounts.set_baselines({"Daily": 30_000})
    assert "20,000 over the limit, which a grant covers first" in get_refusal_text(5_000)
    accounts.grant(tokens=60_000)
    clock.advance(DAY // 2 - 300)
    assert "after 00:00 UTC" in get_refusal_text(20_000) and "grant --" not in get_refusal_text(20_000)


@pytest.mark.subprocess
def test_grant_command_reports_remaining_deficit():
    budget = Budget.create(Installation().path, build_policy_text(), api_key=KEY)
    budget.installation.accounts.set_baselines({"Daily": 30_000})
    budget.close()
    output = run_codex_api("grant", "--tokens", "5000").stdout
    assert output.splitlines()[0] == "Granted. Daily is still 15,000 over."


def test_report_lists_requests_of_same_second_newest_first(budget, clock):
    clock.step(0.9)
    spend_tokens(budget, 1)
    clock.step(-0.5)
    spend_tokens(budget, 2)
    assert [record.charged_tokens for record in budget.report().recent] == [2, 1]
