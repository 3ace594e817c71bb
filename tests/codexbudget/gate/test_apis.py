"""Messages, xAI, Chat Completions and embeddings through the gateway, over HTTP and the official SDKs."""

import json

import anthropic
import openai
import pytest

from ccxray_core import wire
from ccxray_core.testing import Step, call, say, think
from gateway_requests import create_client, get_refusal_code
from policies import KEY, MODEL, get_pool_usage
from providers import CLAUDE, EMBEDDER, GROK, build_provider_tables, set_provider_keys

MESSAGES = [{"role": "user", "content": "Hello"}]
BODY_BY_ROUTE = {
    "messages": {"model": CLAUDE, "messages": MESSAGES, "max_tokens": 64_000},
    "responses": {"model": GROK, "input": "Hello"},
    "chat/completions": {"model": MODEL, "messages": MESSAGES},
    "embeddings": {"model": EMBEDDER, "input": "Hello"},
}
IMAGE_URL = "data:image/png;base64,AA=="
SEARCH_TOOL = {"type": "web_search_20260318", "name": "web_search"}
REMOTE_IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.test/a"}}


@pytest.fixture
def make_multi_provider_budget(make_budget, provider):
    def create_budget(daily_tokens=1_000_000, model=None, **options):
        tables = build_provider_tables(provider, **(model or {}))
        return set_provider_keys(make_budget(daily_tokens=daily_tokens, **tables, **options), provider)

    return create_budget


@pytest.fixture
def budget(make_multi_provider_budget):
    return make_multi_provider_budget()


def post_to_route(gateway, route, *, headers=None, **fields):
    with create_client(gateway.url, gateway.token) as client:
        return client.post(f"/v1/{route}", json=BODY_BY_ROUTE[route] | fields, headers=headers)


def build_messages_field(*blocks, role="user", **fields):
    return {"messages": [{"role": role, "content": list(blocks), **fields}]}


def get_last_record(budget):
    return budget.report().recent[0]


def create_anthropic_client(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key=gateway.token)


def create_openai_client(gateway):
    return openai.OpenAI(base_url=gateway.base_url, api_key=gateway.token)


REFUSED_FIELDS = {
    ("messages", "tool_not_allowed"): [
        {"tools": [SEARCH_TOOL]},
        {"tools": [{"type": "tool_search_tool_regex_20251119"}]},
        {"tools": [{"name": "f", "allowed_callers": ["code_execution_20260120"]}]},
        build_messages_field(
            {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH_TOOL}}
        ),
        build_messages_field({"type": "tool_addition", "tool": {"type": "mcp_toolset_reference"}}),
    ],
    ("messages", "input_not_allowed"): [
        build_messages_field(REMOTE_IMAGE),
        build_messages_field({"type": "server_tool_use"}),
        build_messages_field({"type": "tool_result", "content": [REMOTE_IMAGE]}),
        build_messages_field({"type": "document", "source": {"type": "content", "content": [REMOTE_IMAGE]}}),
        {"system": [{"type": "document", "source": {"type": "file", "file_id": "f"}}]},
    ],
    ("messages", "field_not_allowed"): [
        {"inference_geo": "us"},
        {"mcp_servers": [{"url": "https://example.test"}]},
        {"fallbacks": [{"model": "claude-opus-5-6"}]},
        {"container": "c"},
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        build_messages_field(speed="fast"),
    ],
    ("messages", "tier_not_allowed"): [{"speed": "fast"}, {"service_tier": "auto"}],
    ("messages", "model_not_allowed"): [{"model": MODEL}, {"model": GROK}],
    ("messages", "bad_request"): [
        {"max_tokens": "9"},
        {"thinking": {"budget_tokens": 1.5}},
        build_messages_field(5),
    ],
    ("responses", "tool_not_allowed"): [{"tools": [{"type": "x_search"}]}],
    ("responses", "field_not_allowed"): [{"search_parameters": {"mode": "on"}}],
    ("responses", "tier_not_allowed"): [{"service_tier": "priority"}],
    ("responses", "model_not_allowed"): [{"model": CLAUDE}],
    ("responses", "input_not_allowed"): [
        {"input": build_messages_field({"type": "input_file", "file_data": "AA"})["messages"]}
    ],
    ("chat/completions", "field_not_allowed"): [
        {"web_search_options": {}},
        {"prediction": {"type": "content", "content": "x"}},
        {"modalities": ["text", "audio"]},
        build_messages_field(role="assistant", audio={"id": "a"}),
        build_messages_field({"type": "text", "text": "x", "prompt_cache_breakpoint": {"ttl": "12h"}}),
    ],
    ("chat/completions", "input_not_allowed"): [
        build_messages_field({"type": "image_url", "image_url": {"url": "https://example.test/a"}}),
        build_messages_field({"type": "file", "file": {"file_data": "AA"}}),
        build_messages_field({"type": "input_audio"}),
    ],
    ("chat/completions", "tool_not_allowed"): [{"tools": [{"type": "live_search"}]}],
    ("chat/completions", "tier_not_allowed"): [{"service_tier": "auto"}],
    ("chat/completions", "bad_request"): [{"n": 0}, {"n": 129}, {"n": "2"}, {"stream": "true"}],
    ("embeddings", "model_not_allowed"): [{"model": GROK}],
    ("embeddings", "bad_request"): [{"input": [{"image": "x"}]}, {"input": None}],
}


def test_unlisted_value_is_refused_at_any_depth(gateway, provider):
    for (route, code), cases in REFUSED_FIELDS.items():
        for fields in cases:
            assert get_refusal_code(post_to_route(gateway, route, **fields)) == code, (route, fields)
    assert not provider.received


def test_each_model_is_sent_to_its_provider_with_its_key(gateway, provider, budget, history):
    for route in BODY_BY_ROUTE:
        assert (
            post_to_route(gateway, route, headers={"x-grok-model-override": "grok-dear"}).status_code == 200
        )
    assert post_to_route(gateway, "chat/completions", model=GROK).status_code == 200
    assert [request.path for request in provider.received] == [
        "/anthropic/v1/messages/count_tokens",
        "/anthropic/v1/messages",
        "/xai/v1/responses",
        "/openai/v1/chat/completions",
        "/openai/v1/embeddings",
        "/xai/v1/chat/completions",
    ]
    for request in provider.received:
        provider_name = request.path.split("/")[1]
        sent_headers = {
            name: value for name, value in request.headers.items() if KEY in value or "override" in name
        }
        expected_header = (
            ("x-api-key", f"{KEY}-{provider_name}")
            if provider_name == "anthropic"
            else ("authorization", f"Bearer {KEY}-{provider_name}")
        )
        assert sent_headers == dict([expected_header])
    tiers = [request.body.get("service_tier") for request in provider.generations]
    assert tiers == ["standard_only", None, "default", None, None]
    assert get_pool_usage(budget).settled == provider.billed_tokens()


def test_every_api_is_recorded_in_history(budget, provider, history):
    budget.history = True
    provider.play(lambda request: Step([call("look", {"at": "it"})]))
    with budget.gateway(record=True) as gateway:
        for route in BODY_BY_ROUTE:
            post_to_route(gateway, route, **({} if route == "embeddings" else {"stream": True}))
    turns = {turn["model"]: turn for turn in history.turns()}
    assert {
        model: (turn["provider"], turn["output_tokens"], turn["tool_calls"]) for model, turn in turns.items()
    } == {
        CLAUDE: ("anthropic", 50, {"look": 1}),
        GROK: ("xai", 50, {"look": 1}),
        MODEL: ("openai", 50, {"look": 1}),
        EMBEDDER: ("openai", 0, {}),
    }


def test_anthropic_sdk_streams_counts_tokens_and_lists_models(gateway, provider, budget):
    provider.input_tokens = 10_000
    output_items = [think("Hm."), say("Hi."), call("look", {"at": "it"})]
    provider.play([Step(output_items, cached_tokens=6_000, cache_write_tokens=3_000, input_tokens=10_400)])
    with create_anthropic_client(gateway) as client:
        with client.messages.stream(model=CLAUDE, max_tokens=64_000, messages=MESSAGES) as stream:
            message = stream.get_final_message()
        record = get_last_record(budget)
        assert (record.input_tokens, record.max_output_tokens, record.overran) == (10_600, 1_000, False)
        assert (record.usage.cache_read_tokens, record.usage.cache_write_tokens) == (6_000, 3_000)
        follow_up_messages = [*MESSAGES, {"role": "assistant", "content": message.content}]
        assert (
            client.messages.create(
                model=CLAUDE, max_tokens=9, messages=follow_up_messages
            ).usage.output_tokens
            == 9
        )
        assert client.beta.messages.count_tokens(model=CLAUDE, messages=MESSAGES).input_tokens == 10_000
        assert [model.id for model in client.models.list()] == [CLAUDE]
    assert get_pool_usage(budget).settled == provider.billed_tokens() == 20_459


@pytest.mark.parametrize(
    ("output_cap", "remaining_tokens", "requested", "sent"),
    [
        (16_000, 99_000, (32_000, 31_999), (16_000, 12_000)),
        (16_000, 99_000, (8_000, 2_000), (8_000, 2_000)),
        (16_000, 4_000, (32_000, 31_999), (4_000, 3_000)),
        (16_000, 1_025, (32_000, 31_999), (1_025, 1_024)),
        (16_000, 1_024, (32_000, 31_999), None),
        (1_024, 99_000, (32_000, 31_999), (1_024, None)),
    ],
)
def test_thinking_budget_is_lowered_with_output_cap(
    make_multi_provider_budget, provider, output_cap, remaining_tokens, requested, sent
):
    budget = make_multi_provider_budget(
        daily_tokens=remaining_tokens + 205, defaults={"max_output_tokens": output_cap}
    )
    provider.input_tokens = 100
    thinking = {"type": "enabled", "budget_tokens": requested[1]}
    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    with budget.gateway() as gateway:
        response = post_to_route(
            gateway, "messages", max_tokens=requested[0], thinking=thinking, context_management=edits
        )
    assert response.status_code == (200 if sent else 402)
    for request in provider.generations:
        assert (request.body["max_tokens"], request.body["thinking"].get("budget_tokens")) == sent
        assert ("context_management" in request.body) == bool(sent[1])


def test_only_allowed_betas_are_forwarded(gateway, provider):
    betas = "fast-mode-2026-02-01, interleaved-thinking-2025-05-14,oauth-2025-04-20,next-years-2028-01-01"
    post_to_route(gateway, "messages", headers={"anthropic-beta": betas, "anthropic-workspace-id": "other"})
    for request in provider.received:
        assert {name: value for name, value in request.headers.items() if "anthropic" in name} == {
            "anthropic-beta": "interleaved-thinking-2025-05-14",
            "anthropic-version": "2023-06-01",
        }


def test_effort_is_checked_and_defaulted_for_every_api(make_multi_provider_budget, provider):
    with make_multi_provider_budget(model={"reasoning_efforts": ["low"]}).gateway() as gateway:
        for route, fields in (
            ("messages", {"output_config": {"effort": "max"}}),
            ("messages", build_messages_field(role="system", output_config={"effort": "max"})),
            ("chat/completions", {"reasoning_effort": "high"}),
        ):
            assert get_refusal_code(post_to_route(gateway, route, **fields)) == "effort_not_allowed"
        post_to_route(gateway, "messages")
        post_to_route(gateway, "chat/completions")
    message, chat = (request.body for request in provider.generations)
    assert (message["output_config"], chat["reasoning_effort"]) == ({"effort": "low"}, "low")


@pytest.mark.parametrize("route", ["messages", "chat/completions"])
def test_stream_without_final_usage_is_uncertain(gateway, provider, budget, route):
    """Anthropic's first event also has usage, which is not final."""
    for fault in ("cut", "eof", "no_usage", "failed"):
        provider.play([Step(fault=fault)])
        post_to_route(gateway, route, stream=True)
        assert get_last_record(budget).phase == "uncertain", fault
    assert get_pool_usage(budget).settled == 0


def test_sdks_do_not_retry_refusal_or_interrupted_stream(make_multi_provider_budget, provider):
    provider.play(lambda request: Step(fault="cut"))
    budget = make_multi_provider_budget(daily_tokens=2_700)
    with (
        budget.gateway() as gateway,
        create_anthropic_client(gateway) as anthropic_client,
        create_openai_client(gateway) as openai_client,
    ):
        for code in ("outcome_uncertain", "pool_exhausted"):
            with pytest.raises(anthropic.APIStatusError, match=code):
                list(anthropic_client.messages.create(**BODY_BY_ROUTE["messages"], stream=True))
            with pytest.raises(openai.APIError, match=code):
                list(openai_client.chat.completions.create(**BODY_BY_ROUTE["chat/completions"], stream=True))
    assert [record.phase for record in budget.report().recent] == ["refused"] * 2 + ["uncertain"] * 2


def test_chat_stream_is_settled_with_or_without_include_usage(gateway, provider, budget):
    with create_openai_client(gateway) as client:
        chunks = client.chat.completions.create(model=MODEL, messages=MESSAGES, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Done."
        *_, last_chunk = client.chat.completions.create(
            model=MODEL, messages=MESSAGES, stream=True, stream_options={"include_usage": True}
        )
        assert last_chunk.usage.completion_tokens == 50
        assistant_message = client.chat.completions.create(model=MODEL, messages=MESSAGES).choices[0].message
        client.chat.completions.create(model=MODEL, messages=[*MESSAGES, assistant_message.model_dump()])
    assert (get_pool_usage(budget).settled, len(provider.bill)) == (provider.billed_tokens(), 4)


def test_each_choice_is_held_and_lowered_equally(make_multi_provider_budget, provider):
    provider.play(lambda request: Step(output_tokens=9_000))
    budget = make_multi_provider_budget(daily_tokens=4_500)
    with budget.gateway() as gateway:
        statuses = [
            post_to_route(gateway, "chat/completions", n=3, max_tokens=900).status_code for _ in range(3)
        ]
    first, second = (request.body for request in provider.generations)
    assert (statuses, first["max_completion_tokens"], "max_tokens" in first) == ([200, 200, 402], 900, False)
    assert 200 <= second["max_completion_tokens"] < 600
    assert get_pool_usage(budget).settled == provider.billed_tokens() <= 4_500


def test_route_without_count_holds_body_bytes_plus_padding(gateway, provider, budget):
    def measure_padding_tokens(route, **fields):
        post_to_route(gateway, route, **fields)
        body_size = int(provider.received[-1].headers["content-length"])
        return get_last_record(budget).input_tokens - body_size

    image_input = build_messages_field({"type": "input_image", "image_url": IMAGE_URL})["messages"]
    base_padding = measure_padding_tokens("responses", input="é" * 5_000)
    assert 990 < base_padding <= 1_024
    assert measure_padding_tokens("responses", input=image_input) == base_padding + 16_384
    assert measure_padding_tokens("responses", input=[think("Hm.")] * 2) == base_padding + 1_024
    assert (
        measure_padding_tokens(
            "chat/completions", **build_messages_field({"type": "image_url", "image_url": {"url": IMAGE_URL}})
        )
        > 50_000
    )
    assert 0 <= measure_padding_tokens("embeddings", input=[[1, 2, 3]]) <= 2


def test_xai_reasoning_beyond_output_cap_is_held_and_settled(gateway, provider, budget, notices):
    provider.play([Step(output_tokens=9_000, uncapped_reasoning_tokens=1_000)])
    post_to_route(gateway, "responses", stream=True)
    record = get_last_record(budget)
    assert provider.generations[0].body["max_output_tokens"] == 1_000
    assert (record.max_output_tokens, record.usage.output_tokens) == (2_000, 2_000)
    assert "output cap of 1,000 tokens, set by" in notices[-1]
    assert get_pool_usage(budget).settled == provider.billed_tokens()


def test_embeddings_hold_no_output_tokens(make_multi_provider_budget, provider):
    budget = make_multi_provider_budget(daily_tokens=150)
    with budget.gateway() as gateway, create_openai_client(gateway) as client:
        assert len(client.embeddings.create(model=EMBEDDER, input=["a", "b"]).data) == 2
        with pytest.raises(openai.APIStatusError, match="pool_exhausted"):
            client.embeddings.create(model=EMBEDDER, input="a" * 150)
    assert get_pool_usage(budget).settled == provider.billed_tokens() > 0


def test_cost_follows_served_tier_and_region(make_multi_provider_budget, provider):
    def measure_cost(budget, route, step, **fields):
        provider.play([step])
        with budget.gateway() as gateway:
            post_to_route(gateway, route, stream=True, **fields)
        return get_last_record(budget).micro_usd

    budget = make_multi_provider_budget(spending={"daily_usd": 100}, defaults={"service_tier": "fast"})
    provider.input_tokens = 100
    assert measure_cost(budget, "messages", Step(region="us")) > measure_cost(budget, "messages", Step()) > 0
    standard_tier_cost = measure_cost(budget, "chat/completions", Step(service_tier="default"))
    assert measure_cost(budget, "chat/completions", Step()) > standard_tier_cost > 0


@pytest.mark.parametrize("route", ["messages", "chat/completions"])
def test_stream_parser_ignores_chunk_boundaries(gateway, provider, route):
    provider.play([Step([say('Not the end: data: [DONE] "usage":{'), call("look", {"at": "é" * 40})])])
    options = {} if route == "messages" else {"stream_options": {"include_usage": True}}
    stream = post_to_route(gateway, route, stream=True, **options).content
    whole_parser, bytewise_parser = (
        wire.create_stream_parser(wire.detect_api("POST", f"/v1/{route}")) for _ in range(2)
    )
    whole_parser.feed(stream)
    forwarded = b"".join(bytewise_parser.feed(stream[offset : offset + 1]) for offset in range(len(stream)))
    assert (forwarded, bytewise_parser.terminal_event_count, bytewise_parser.billed_turn) == (
        stream,
        1,
        whole_parser.turn,
    )
    assert json.loads(whole_parser.turn.tool_calls[0].arguments) == {"at": "é" * 40}
    assert whole_parser.turn.usage.output_tokens == 50
