"""Recovery from the codes of invalid, disallowed and undeliverable requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from codexbudget import Budget, Code
from gateway_requests import CODEX_HEADERS, create_client, post_request
from policies import KEY, MODEL, build_policy_text
from recovery import apply_policy, assert_raises_code, assert_refused, assert_succeeded


@pytest.mark.subprocess
def test_model_not_allowed_is_resolved_by_adding_model(gateway, provider):
    assert_refused(post_request(gateway, model="small"), Code.MODEL_NOT_ALLOWED)
    models = {MODEL: {"pool": "Daily"}, "small": {"pool": "Daily"}}
    apply_policy(Code.MODEL_NOT_ALLOWED, provider, models=models)
    assert_succeeded(post_request(gateway, model="small"))


@pytest.mark.subprocess
def test_effort_not_allowed_is_resolved_by_adding_effort(make_budget, gateway, provider):
    make_budget(model={"reasoning_efforts": ["low"]})
    assert_refused(post_request(gateway, reasoning={"effort": "high"}), Code.EFFORT_NOT_ALLOWED)
    apply_policy(Code.EFFORT_NOT_ALLOWED, provider, model={"reasoning_efforts": ["low", "high"]})
    assert_succeeded(post_request(gateway, reasoning={"effort": "high"}))


@pytest.mark.subprocess
def test_tier_not_allowed_is_resolved_by_changing_tier(gateway, provider):
    assert_refused(post_request(gateway, service_tier="flex"), Code.TIER_NOT_ALLOWED)
    apply_policy(Code.TIER_NOT_ALLOWED, provider, defaults={"service_tier": "flex"})
    assert_succeeded(post_request(gateway, service_tier="flex"))


def test_field_not_allowed_is_resolved_by_omitting_field(gateway):
    assert_refused(post_request(gateway, previous_response_id="resp_1"), Code.FIELD_NOT_ALLOWED)
    assert_succeeded(post_request(gateway))


def test_input_not_allowed_is_resolved_by_inline_image(gateway):
    def post_image(url):
        content = [{"type": "input_image", "image_url": url}]
        return post_request(gateway, input=[{"role": "user", "content": content}])

    assert_refused(post_image("https://pictures.test/a.png"), Code.INPUT_NOT_ALLOWED)
    assert_succeeded(post_image("data:image/png;base64,AAAA"))


def test_tool_not_allowed_is_resolved_by_function_tool(gateway):
    assert_refused(post_request(gateway, tools=[{"type": "web_search"}]), Code.TOOL_NOT_ALLOWED)
    assert_succeeded(post_request(gateway, tools=[{"type": "function", "name": "search", "parameters": {}}]))


@pytest.mark.subprocess
def test_output_cap_exceeded_is_resolved_by_raising_cap(budget, provider):
    def create_and_release_hold():
        with budget.hold(MODEL, input_tokens=1, max_output_tokens=2_000) as hold:
            hold.release()

    with assert_raises_code(Code.OUTPUT_CAP_EXCEEDED):
        create_and_release_hold()
    apply_policy(Code.OUTPUT_CAP_EXCEEDED, provider, defaults={"max_output_tokens": 2_000})
    create_and_release_hold()


def test_context_window_exceeded_is_resolved_by_shorter_input(make_budget, gateway, provider):
    make_budget(model={"context_window": 2_000})
    provider.input_tokens = 2_001
    assert_refused(post_request(gateway), Code.CONTEXT_WINDOW_EXCEEDED)
    provider.input_tokens = 2_000
    assert_succeeded(post_request(gateway))


def test_title_skipped_is_resolved_by_next_ordinary_request(gateway):
    title_headers = CODEX_HEADERS | {"x-codex-turn-metadata": '{"thread_source": "thread_title"}'}
    assert_refused(post_request(gateway, headers=title_headers), Code.TITLE_SKIPPED)
    assert_succeeded(post_request(gateway, headers=CODEX_HEADERS))


def test_intercepted_is_resolved_by_forwarding_next_request(armed_intercepts, provider, home):
    policy_text = build_policy_text(provider.base_url)
    with (
        closing(Budget.create(home / "state", policy_text, api_key=KEY, history=True)) as budget,
        budget.gateway() as gateway,
        ThreadPoolExecutor(1) as executor,
    ):

        def post_and_decide(decide):
            future = executor.submit(post_request, gateway, headers=CODEX_HEADERS | {"session-id": "s1"})
            decide(armed_intercepts.wait(20).id)
            return future.result()

        assert_refused(post_and_decide(armed_intercepts.reject), Code.INTERCEPTED)
        assert_succeeded(post_and_decide(armed_intercepts.forward))


def test_route_not_allowed_is_resolved_by_supported_route(gateway):
    with create_client(gateway.url, gateway.token) as client:
        assert_refused(client.post("/v1/images/generations", json={}), Code.ROUTE_NOT_ALLOWED)
    assert_succeeded(post_request(gateway))


def test_bad_token_is_resolved_by_current_token(gateway):
    assert_refused(post_request(gateway, headers={"authorization": "Bearer expired"}), Code.BAD_TOKEN)
    assert_succeeded(post_request(gateway))


def test_foreign_host_is_resolved_by_loopback_host(gateway):
    assert_refused(post_request(gateway, headers={"host": "rebound.test"}), Code.FOREIGN_HOST)
    assert_succeeded(post_request(gateway, headers={"host": "localhost"}))


def test_bad_request_is_resolved_by_valid_json(gateway):
    with create_client(gateway.url, gateway.token) as client:
        assert_refused(client.post("/v1/responses", content="{"), Code.BAD_REQUEST)
    assert_succeeded(post_request(gateway))


def test_body_too_large_is_resolved_by_smaller_body(gateway):
    assert_refused(post_request(gateway, input="x" * 33 * 2**20), Code.BODY_TOO_LARGE)
    assert_succeeded(post_request(gateway))


def test_gateway_busy_is_resolved_by_request_within_capacity(gateway, monkeypatch):
    monkeypatch.setattr("ccxray_core.relay._capacity.MAX_OPEN_BYTES", 10_000)
    assert_refused(post_request(gateway, input="x" * 20_000), Code.GATEWAY_BUSY)
    assert_succeeded(post_request(gateway))


def test_count_failed_is_resolved_by_retrying(gateway, provider):
    provider.count_status = 503
    assert_refused(post_request(gateway), Code.COUNT_FAILED)
    provider.count_status = 200
    assert_succeeded(post_request(gateway))


def test_provider_unreachable_is_resolved_by_correct_base_url(make_budget, gateway):
    make_budget(providers={"openai": {"base_url": "http://127.0.0.1:1/v1"}})
    assert_refused(post_request(gateway), Code.PROVIDER_UNREACHABLE)
    make_budget()
    assert_succeeded(post_request(gateway))


def test_internal_error_is_resolved_by_retrying(budget, gateway, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(budget.installation.keys, "get", lambda _: 1 / 0)
        assert_refused(post_request(gateway), Code.INTERNAL_ERROR)
    assert_succeeded(post_request(gateway))
