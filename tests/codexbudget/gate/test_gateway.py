"""Reservation, settlement and release of holds, over real sockets."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

from ccxray_core.relay import RelayFailure, Request, serve_relay
from ccxray_core.testing import FakeProvider, Step
from ccxray_core.wire import SSEParser
from codexbudget import Budget
from codexbudget.gate import BudgetGate, ErrorResponse
from gateway_requests import CODEX_HEADERS, build_request_body, create_client, get_refusal_code, post_request
from policies import KEY, MODEL, build_policy_text, get_pool_usage
from polling import wait_until


def parse_last_event(response):
    return json.loads(SSEParser().feed(response.content)[-1].data)


def get_token_totals(budget):
    """Return the pool's settled, reserved and uncertain tokens."""
    pool_usage = get_pool_usage(budget)
    return pool_usage.settled, pool_usage.reserved, pool_usage.uncertain


def test_hold_is_reserved_while_streaming_and_settled_before_terminal_event(gateway, provider, budget):
    resume_response = threading.Event()
    provider.play([Step(until=resume_response, cached_tokens=900)])
    with (
        create_client(gateway.url, gateway.token) as client,
        client.stream("POST", "/v1/responses", json=build_request_body()) as response,
    ):
        totals_by_event = {}
        for line in response.iter_lines():
            if line in ("event: response.output_text.delta", "event: response.completed"):
                totals_by_event[line.rpartition(".")[2]] = get_token_totals(budget)
                resume_response.set()
    assert totals_by_event == {"delta": (0, 2_000, 0), "completed": (1_050, 0, 0)}


def test_only_one_of_eight_concurrent_requests_is_sent_when_one_fits(make_budget, provider):
    """The day has no row in `totals` yet, so the requests also race to create it."""
    budget = make_budget(daily_tokens=2_000)
    provider.play(lambda request: Step(delay_seconds=0.3))
    with budget.gateway() as gateway, ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(lambda _: post_request(gateway), range(8)))
    assert sorted(response.status_code for response in responses) == [200] + [402] * 7
    assert len(provider.generations) == 1


def test_request_that_could_exceed_limit_is_refused_until_limit_is_raised(make_budget, provider):
    with make_budget(daily_tokens=1_199).gateway() as gateway:
        response = post_request(gateway)
        assert (response.status_code, get_refusal_code(response), provider.generations) == (
            402,
            "pool_exhausted",
            [],
        )
        assert "1,199 of 1,199 tokens left; this request needs 1,200" in response.json()["error"]["message"]
        assert "00:00 UTC on 2027-03-11, in 12 h 0 min" in response.json()["error"]["message"]
        make_budget(daily_tokens=1_200)
        assert post_request(gateway).status_code == 200
    assert provider.generations[0].body["max_output_tokens"] == 200


def test_refusal_is_plain_text_for_codex(make_budget):
    with make_budget(daily_tokens=10).gateway() as gateway:
        response = post_request(gateway, headers=CODEX_HEADERS)
    assert (response.status_code, get_refusal_code(response)) == (400, "pool_exhausted")
    assert response.text.startswith("codex-api: Pool Daily has 10 of 10 tokens left")


@pytest.mark.parametrize("stream", [True, False])
def test_short_responses_leave_nothing_reserved(gateway, provider, budget, stream):
    provider.play(lambda request: Step(output_tokens=1))
    for _ in range(5):
        assert post_request(gateway, stream=stream).status_code == 200
    assert get_token_totals(budget) == (provider.billed_tokens(), 0, 0) == (5_005, 0, 0)
    provider.input_tokens = 9_000
    assert f"has {get_pool_usage(budget).remaining:,} of" in post_request(gateway).text


def test_waiting_requests_are_sent_in_order_with_full_cap(make_budget, provider):
    budget, resume_response = make_budget(daily_tokens=1_500), threading.Event()
    provider.input_tokens = 10
    provider.play([Step(until=resume_response)])
    with budget.gateway() as gateway, ThreadPoolExecutor(4) as executor:
        for index in range(4):
            executor.submit(post_request, gateway, input=str(index))
            wait_until(lambda index=index: len(provider.received) >= index + 2)
            threading.Event().wait(0.2)
        assert len(provider.generations) == 1
        resume_response.set()
    sent = [(request.body["input"], request.body["max_output_tokens"]) for request in provider.generations]
    assert sent == [(str(index), 1_000) for index in range(4)]


def test_output_cap_is_lowered_after_max_wait_seconds(make_budget, provider):
    budget = make_budget(daily_tokens=3_500, defaults={"max_wait_seconds": 1})
    with budget.gateway() as gateway, budget.hold(MODEL, input_tokens=1_000):
        assert post_request(gateway).elapsed.total_seconds() >= 1
    assert provider.generations[0].body["max_output_tokens"] == 500


def test_request_is_not_sent_when_client_disconnects_while_waiting(make_budget, provider):
    budget = make_budget(daily_tokens=2_500)
    with budget.gateway() as gateway, create_client(gateway.url, gateway.token) as client:
        with budget.hold(MODEL, input_tokens=1_000) as hold:
            with pytest.raises(httpx.ReadTimeout):
                client.post("/v1/responses", json=build_request_body(), timeout=0.3)
            threading.Event().wait(0.3)
            hold.release()
        post_request(gateway, input="the next one")
    assert [request.body["input"] for request in provider.generations] == ["the next one"]


def disconnect_after_first_event(url, token):
    with (
        create_client(url, token) as client,
        client.stream("POST", "/v1/responses", json=build_request_body()) as response,
    ):
        next(response.iter_lines())


def test_hold_settles_exactly_after_client_disconnects(gateway, provider, budget):
    provider.play([Step(output_tokens=500, delay_seconds=0.3)])
    disconnect_after_first_event(gateway.url, gateway.token)
    wait_until(lambda: get_token_totals(budget) == (1_500, 0, 0))


def test_closing_gateway_waits_for_response_to_settle(budget, provider):
    provider.play([Step(output_tokens=500, delay_seconds=0.5)])
    with budget.gateway() as gateway:
        disconnect_after_first_event(gateway.url, gateway.token)
    assert get_token_totals(budget) == (1_500, 0, 0)


def test_hold_is_uncertain_when_disconnect_grace_period_expires(provider, budget):
    provider.play([Step(until=threading.Event())])

    async def serve_and_disconnect():
        async with serve_relay(
            BudgetGate(budget.create_reservation_manager(), lambda _: KEY),
            token="t",
            disconnect_grace_seconds=0.1,
        ) as port:
            await anyio.to_thread.run_sync(disconnect_after_first_event, f"http://127.0.0.1:{port}", "t")
            await anyio.to_thread.run_sync(wait_until, lambda: get_token_totals(budget) == (0, 0, 2_000))

    anyio.run(serve_and_disconnect)


def test_zero_usage_settles_and_missing_usage_is_uncertain(gateway, provider, budget):
    provider.play([Step(input_tokens=0, output_tokens=0), Step(fault="no_usage")])
    post_request(gateway)
    assert get_token_totals(budget) == (0, 0, 0)
    post_request(gateway)
    assert get_token_totals(budget) == (0, 0, 2_000)
    assert [record.usage and record.usage.total_tokens for record in budget.report().recent] == [None, 0]


@pytest.mark.parametrize("fault", ["cut", "eof"])
def test_interrupted_stream_is_uncertain_and_ends_with_error_event(gateway, provider, budget, fault):
    provider.play(lambda request: Step(fault=fault))
    assert parse_last_event(post_request(gateway))["error"]["code"] == "outcome_uncertain"
    codex_result = parse_last_event(post_request(gateway, headers=CODEX_HEADERS))["response"]["error"]
    assert codex_result["code"] == "invalid_prompt"
    assert "outcome_uncertain" in codex_result["message"]
    assert get_token_totals(budget) == (0, 0, 4_000)


@pytest.mark.parametrize("step", [Step(status=500), Step(status=408), Step(status=302), Step(fault="drop")])
def test_possibly_billed_failure_is_uncertain_and_not_retried(gateway, provider, budget, step):
    provider.play([step])
    response = post_request(gateway)
    assert (get_refusal_code(response), response.headers["x-should-retry"]) == ("outcome_uncertain", "false")
    assert (get_token_totals(budget), len(provider.generations)) == ((0, 0, 2_000), 1)


@pytest.mark.parametrize("status", [400, 401, 429])
def test_provider_rejection_releases_hold(gateway, provider, budget, status):
    provider.play(lambda request: Step(status=status))
    assert post_request(gateway).status_code == status
    codex_result = post_request(gateway, headers=CODEX_HEADERS)
    assert (codex_result.status_code, get_refusal_code(codex_result)) == (400, "provider_rejected")
    assert f"The provider returned status {status}" in codex_result.text
    assert get_token_totals(budget) == (0, 0, 0)


def test_unsent_request_releases_hold(budget):
    def fail_after_count(request):
        if request.url.path.endswith("input_tokens"):
            return httpx.Response(200, stream=httpx.ByteStream(b'{"input_tokens": 5}'))
        raise httpx.ConnectError("refused")

    with budget.gateway(client=httpx.AsyncClient(transport=httpx.MockTransport(fail_after_count))) as gateway:
        assert get_refusal_code(post_request(gateway)) == "provider_unreachable"
    assert [record.phase for record in budget.report().recent] == ["released"]


def test_failed_count_holds_and_sends_nothing(gateway, provider, budget, tmp_path):
    provider.count_status = 503
    assert get_refusal_code(post_request(gateway)) == "count_failed"
    assert (provider.generations, budget.report().recent) == ([], ())
    with Budget.create(tmp_path / "other", build_policy_text(), api_key=KEY).gateway() as unreachable_gateway:
        assert get_refusal_code(post_request(unreachable_gateway)) == "provider_unreachable"


def test_deadline_ends_stalled_response_as_uncertain(make_budget, provider):
    budget = make_budget(defaults={"request_deadline_seconds": 1})
    provider.play([Step(until=threading.Event())])
    with budget.gateway() as gateway:
        assert "deadline" in parse_last_event(post_request(gateway))["message"]
    assert get_token_totals(budget) == (0, 0, 2_000)


def test_truncated_response_settles_once_and_warning_names_cap(make_budget, provider, notices):
    budget = make_budget(daily_tokens=1_300)
    provider.play([Step(output_tokens=5_000)])
    with budget.gateway() as gateway:
        assert parse_last_event(post_request(gateway))["type"] == "response.incomplete"
    assert (get_token_totals(budget), len(provider.generations)) == ((1_300, 0, 0), 1)
    assert "output cap of 300 tokens, lowered from 1,000" in notices[-1]


def test_overrun_is_recorded_and_pauses_requests_until_acknowledged(gateway, provider, budget, notices):
    provider.play([Step(output_tokens=3_000, fault="ignore_cap")])
    post_request(gateway)
    assert get_token_totals(budget) == (4_000, 0, 0)
    assert "used 4,000 tokens, but 2,000 were held" in notices[0]
    assert get_refusal_code(post_request(gateway)) == "usage_above_hold"
    budget.installation.accounts.acknowledge_overruns()
    assert post_request(gateway).status_code == 200


def test_input_above_context_window_is_not_sent(make_budget, provider):
    provider.input_tokens = 2_001
    with make_budget(model={"context_window": 2_000}).gateway() as gateway:
        assert get_refusal_code(post_request(gateway)) == "context_window_exceeded"
    assert not provider.generations


def test_low_balance_warning_is_emitted_once_per_pool_and_day(make_budget, clock, notices):
    for expected in (0, 1, 1):
        with make_budget(warning_percent=20).gateway() as gateway:
            headers = post_request(gateway, headers=CODEX_HEADERS).headers
        assert len(notices) == expected
    assert "7,900 of 10,000 tokens left (21% used)" in notices[0]
    assert (headers["x-codex-primary-used-percent"], headers["x-codex-primary-window-minutes"]) == (
        "31.0",
        "1440",
    )
    assert int(headers["x-codex-primary-reset-at"]) == clock.now() + 12 * 3600
    clock.advance(86_400)
    with make_budget(warning_percent=10).gateway() as gateway:
        post_request(gateway)
    assert len(notices) == 2


def test_api_key_quoted_by_provider_is_redacted(gateway, provider):
    def revoke_key():
        provider.api_key = "another"
        return True

    provider.count_until = revoke_key
    generation_response, count_response = post_request(gateway), post_request(gateway)
    assert (generation_response.status_code, get_refusal_code(count_response)) == (401, "provider_rejected")
    for response in (generation_response, count_response):
        assert "The API key [REDACTED] is invalid" in response.text
        assert KEY not in response.text


def test_ledger_contains_no_prompt_text(gateway, budget):
    post_request(gateway, input="a-canary-prompt")
    files = [path for path in budget.installation.path.iterdir() if path.is_file()]
    assert not any(b"a-canary-prompt" in path.read_bytes() for path in files)


def test_plain_http_request_bypasses_proxy(budget, provider, monkeypatch):
    with FakeProvider() as proxy:
        for name in ("HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        with budget.gateway() as gateway:
            assert post_request(gateway).status_code == 200
    assert not proxy.received


def test_on_error_receives_errors_from_before_and_after_admission(provider, budget):
    provider.play([Step(fault="drop")])
    errors = []
    gate = BudgetGate(budget.create_reservation_manager(), lambda _: KEY, on_error=errors.append)

    def post_requests(port):
        with create_client(f"http://127.0.0.1:{port}", "t") as client:
            bodies = build_request_body(model="other"), build_request_body(), build_request_body()
            return [client.post("/v1/responses", json=body) for body in bodies]

    async def serve_and_post():
        async with serve_relay(gate, token="t") as port:
            return await anyio.to_thread.run_sync(post_requests, port)

    *failed_responses, last_response = anyio.run(serve_and_post)
    assert [error.code for error in errors] == ["model_not_allowed", "outcome_uncertain"]
    assert [f"codex-api: {error}" for error in errors] == [
        response.json()["error"]["message"] for response in failed_responses
    ]
    assert last_response.status_code == 200


@pytest.mark.parametrize(
    ("kind", "status", "code"), [("upgrade", 426, "route_not_allowed"), ("bad_token", 401, "bad_token")]
)
def test_rejection_carries_its_error(budget, kind, status, code):
    gate = BudgetGate(budget.create_reservation_manager(), lambda _: KEY)
    response = gate.build_rejection(Request("GET", "/v1/responses", {}, b""), RelayFailure(kind, "detail"))
    assert isinstance(response, ErrorResponse)
    assert (response.status, response.error.code, response.error.message) == (
        status,
        code,
        "Refused: detail.",
    )
