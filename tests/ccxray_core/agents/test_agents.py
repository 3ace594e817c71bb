"""Parsing of each agent's traffic, planning of its launch, and the table of agents."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings, strategies as st

from ccxray_core import Usage, wire
from ccxray_core.agents import AGENTS, LAUNCHABLE_AGENTS, LaunchRequest, Observer, Route
from ccxray_core.wire import Capture, encode_event

CLAUDE_HEADERS = {"x-claude-code-session-id": "s1", "user-agent": "claude-cli/2.1.358 (external, cli)"}
CODEX_HEADERS = {"originator": "codex_exec", "session-id": "s1"}
GROK_HEADERS = {
    "x-grok-client-version": "1.0.41",
    "x-grok-conv-group-id": "bfc898e1-b964-5830-a750-3d516140ecc2",
}
GROK_SESSION_ID = "01a2d6c5-8ffc-7a42-9cbc-a36f92381270"
RELAY_URL = "http://127.0.0.1:9/t"


def build_capture(api, headers, request, response, **capture_fields):
    chunks = [(0.0, json.dumps(response).encode())]
    return Capture(
        api=api,
        request_headers=headers,
        request=json.dumps(request).encode(),
        chunks=chunks,
        **capture_fields,
    )


def observe_exchange(*arguments, **capture_fields):
    (observation,) = Observer().observe(build_capture(*arguments, **capture_fields))
    return observation


def build_user_message(text):
    return {"role": "user", "content": text}


def test_message_stream_uses_last_usage_and_adds_compaction_iterations():
    writes_by_ttl = {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 30}
    start_usage = {
        "input_tokens": 100,
        "cache_creation_input_tokens": 40,
        "cache_creation": writes_by_ttl,
        "output_tokens": 1,
    }
    iterations = [
        {"type": "message", "input_tokens": 120},
        {"type": "compaction", "input_tokens": 7, "output_tokens": 3},
    ]
    final_usage = {
        "input_tokens": 120,
        "cache_creation_input_tokens": None,
        "output_tokens": 50,
        "iterations": iterations,
    }
    turn = wire.parse_message_stream(
        encode_event(
            {"type": "message_start", "message": {"id": "m", "usage": {**start_usage, "speed": "fast"}}}
        )
        + encode_event(
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": final_usage}
        )
    )
    assert turn.usage == Usage(
        input_tokens=127, output_tokens=53, cache_write_tokens=40, cache_write_1h_tokens=30
    )
    assert (turn.status, turn.stop_reason, turn.service_tier) == ("incomplete", "max_tokens", "fast")


def test_parse_request_returns_only_results_after_last_model_output():
    def build_tool_round(call_id):
        result = {"type": "tool_result", "tool_use_id": call_id, "content": "no", "is_error": True}
        return [{"role": "assistant", "content": []}, {"role": "user", "content": [result]}]

    messages = [
        build_user_message("Go"),
        *build_tool_round("old"),
        *build_tool_round("new"),
        {"role": "system", "content": "A note"},
    ]
    assert [
        (result.call_id, result.failures) for result in wire.parse_request({"messages": messages}).results
    ] == [("new", 1)]


def test_parse_request_collects_tools_from_every_container():
    echo = {"type": "function", "name": "echo", "defer_loading": True}
    items = [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "namespace", "name": "functions", "tools": [{"name": "exec"}]}],
        },
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        build_user_message("Go"),
        {"role": "developer", "content": "Later news"},
        {
            "type": "tool_search_output",
            "tools": [{"type": "namespace", "name": "mcp__demo", "tools": [echo]}],
        },
    ]
    prompt = wire.parse_request({"tools": [{"type": "web_search"}, echo], "input": items}).prompt
    assert prompt.system == "Be brief."
    assert [(tool.name, tool.server, tool.is_deferred) for tool in prompt.tools] == [
        ("web_search", None, False),
        ("echo", None, True),
        ("exec", None, False),
        ("mcp__demo__echo", "demo", False),
    ]


@pytest.mark.parametrize(
    ("model", "beta", "window"),
    [
        ("claude-sonnet-4-5", "a,context-1m-2025-08-07", 1_000_000),
        ("claude-opus-4-6", "context-1m-2025-08-07", 1_000_000),
        ("claude-haiku-4-5-20251001", "context-1m-2025-08-07", None),
        ("claude-opus-4-1-20250805", "context-1m-2025-08-07", None),
        ("claude-sonnet-4-5", "context-management-2025-06-27", None),
    ],
)
def test_context_window_is_declared_only_for_long_context_model(model, beta, window):
    (turn,) = observe_exchange(
        "messages", {**CLAUDE_HEADERS, "anthropic-beta": beta}, {"model": model}, {"id": "m"}
    ).turns
    assert turn.context_window == window


def test_claude_title_request_is_side_call_that_sets_session_title():
    system = [{"text": "x-anthropic-billing-header: cc_version=2.1.358.272;"}, {"text": "Name it."}]
    request = {
        "system": system,
        "messages": [build_user_message("Go")],
        "output_config": {"format": {"schema": {"required": ["title"]}}},
    }
    response = {"id": "m", "type": "message", "content": [{"type": "text", "text": '{"title": "A name"}'}]}
    observation = observe_exchange("messages", CLAUDE_HEADERS, request, response)
    (turn,), (title,) = observation.turns, observation.titles
    assert (turn.role, turn.purpose, turn.agent_version, turn.prompt.system) == (
        "side",
        "title",
        "2.1.358",
        "Name it.",
    )
    assert (title.session_id, title.text, title.is_given) == ("s1", "A name", True)


def test_grok_title_is_linked_to_session_when_it_completes_first():
    observer, query = Observer(), build_user_message("<user_query>\nGo\n</user_query>")
    title_call = {
        "type": "function_call",
        "name": "session_title",
        "arguments": '{"session_title": "A name"}',
    }
    request = {"input": [query], "tool_choice": {"name": "session_title"}}
    (title_observation,) = observer.observe(
        build_capture("responses", GROK_HEADERS, request, {"id": "title", "output": [title_call]})
    )
    assert (title_observation.turns[0].session_id, title_observation.turns[0].role) == (None, "side")
    headers = {**GROK_HEADERS, "x-grok-session-id": GROK_SESSION_ID, "x-grok-req-id": "p1"}
    window_headers = {"x-grok-context-window": "500000"}
    main, relinked = observer.observe(
        build_capture(
            "responses", headers, {"input": [query]}, {"id": "main"}, response_headers=window_headers
        )
    )
    assert (main.turns[0].role, main.turns[0].prompt_id, main.turns[0].context_window) == (
        "main",
        "p1",
        500_000,
    )
    assert (relinked.turns[0].response_id, relinked.turns[0].session_id, relinked.titles[0].text) == (
        "title",
        GROK_SESSION_ID,
        "A name",
    )


@pytest.mark.parametrize("order", [1, -1])
def test_codex_title_is_linked_to_session_in_either_order(order):
    metadata = json.dumps({"thread_source": "thread_title", "session_id": "its own"})
    response = {"type": "message", "content": [{"text": '{"title": "A name"}'}]}
    request = {"input": [build_user_message("Generate a short title for this.\n\nUser prompt:\nGo on")]}
    title = build_capture(
        "responses",
        {**CODEX_HEADERS, "x-codex-turn-metadata": metadata},
        request,
        {"id": "t", "output": [response]},
    )
    main, observer = (
        build_capture("responses", CODEX_HEADERS, {"input": [build_user_message("Go on")]}, {"id": "m"}),
        Observer(),
    )
    *_, last = [
        observation for exchange in [main, title][::order] for observation in observer.observe(exchange)
    ]
    assert (last.turns[0].response_id, last.turns[0].session_id, last.titles[0].text) == ("t", "s1", "A name")


WEEKLY_PERIOD = {"type": "USAGE_PERIOD_TYPE_WEEKLY", "end": "2027-01-08T00:00:00Z"}
MONTHLY_PERIOD = {"billingPeriodStart": "2026-12-09T00:00:00Z", "billingPeriodEnd": "2027-01-08T00:00:00Z"}


@pytest.mark.parametrize(
    ("headers", "response_headers", "body", "expected"),
    [
        (
            CLAUDE_HEADERS,
            {
                "anthropic-ratelimit-unified-7d-utilization": "0.07",
                "anthropic-ratelimit-unified-7d-reset": "1799366400",
                "anthropic-ratelimit-unified-7d_opus-utilization": "1",
                "anthropic-ratelimit-unified-5h-utilization": "nan",
            },
            {},
            [(10_080, "", 7, 1_799_366_400), (10_080, "opus", 100, None)],
        ),
        (
            CODEX_HEADERS,
            {
                "x-codex-primary-used-percent": "0",
                "x-codex-primary-window-minutes": "10080",
                "x-codex-primary-reset-at": "1799366400",
                "x-codex-secondary-used-percent": "0",
                "x-codex-secondary-window-minutes": "0",
                "x-codex-other-primary-used-percent": "3",
                "x-codex-other-limit-name": "Spark",
            },
            {},
            [(10_080, "", 0, 1_799_366_400), (None, "Spark", 3, None)],
        ),
        (
            GROK_HEADERS,
            {},
            {"config": {"creditUsagePercent": 12.5, "currentPeriod": WEEKLY_PERIOD}},
            [(10_080, "", 12.5, 1_799_366_400)],
        ),
        (
            GROK_HEADERS,
            {},
            {"config": {"monthlyLimit": {"val": 200}, "used": {"val": "50"}, **MONTHLY_PERIOD}},
            [(43_200, "", 25, 1_799_366_400)],
        ),
        (GROK_HEADERS, {}, {"config": {"currentPeriod": WEEKLY_PERIOD}}, []),
    ],
)
def test_observer_parses_quotas_from_headers_and_billing_body(headers, response_headers, body, expected):
    quotas = observe_exchange(None, headers, {}, body, response_headers=response_headers).quotas
    assert [
        (quota.window_minutes, quota.limit, quota.used_percent, quota.resets_at) for quota in quotas
    ] == expected


JSON_KEYS = (
    "type role content text input messages system tools name usage output id response message delta item"
)
JSON_STRINGS = "user system namespace tool_use tool_result function_call "
JSON_STRINGS += "message_start content_block_delta error response.completed"
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(JSON_STRINGS.split()),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(JSON_KEYS.split()), children, max_size=5)
    ),
    max_leaves=12,
)


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.sampled_from(["messages", "responses"]),
    st.sampled_from([CLAUDE_HEADERS, CODEX_HEADERS, GROK_HEADERS]),
    ANY_JSON,
    st.lists(ANY_JSON, max_size=3),
)
def test_observer_yields_one_turn_for_arbitrary_json(api, headers, request, events):
    chunks = [(0.0, wire.to_sse_event(json.dumps(event).encode())) for event in events]
    capture = Capture(api=api, request_headers=headers, request=json.dumps(request).encode(), chunks=chunks)
    assert len(Observer().observe(capture)[0].turns) == 1


def plan_launch(agent, *arguments, files=None, **environment):
    launch_request = LaunchRequest(
        arguments=arguments,
        environment={"HOME": "/h", **environment},
        cwd="/p",
        read_file=lambda path: (files or {}).get(path, ""),
    )
    return LAUNCHABLE_AGENTS[agent].plan_launch(launch_request, RELAY_URL, "/scratch")


def test_claude_plan_sets_first_party_variables_only_for_default_base_url():
    relay_variables = {"ANTHROPIC_BASE_URL": f"{RELAY_URL}/claude"}
    first_party_variables = {**relay_variables, "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL": "1"}
    assert plan_launch("claude").environment == {**first_party_variables, "ENABLE_TOOL_SEARCH": "true"}
    assert plan_launch("claude", ENABLE_TOOL_SEARCH="false").environment == first_party_variables
    assert plan_launch("claude", ANTHROPIC_BASE_URL="https://gateway.test").environment == relay_variables


def test_plan_takes_no_upstream_from_disabled_settings_sources():
    user_settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": "https://ignored.test"}})
    files = {"/h/.claude/settings.json": user_settings, "/p/.claude/settings.json": user_settings}
    claude = plan_launch(
        "claude", "--setting-sources", "local", files=files, ANTHROPIC_BASE_URL="https://env.test"
    )
    assert claude.routes == {"/claude": Route("https://env.test")}
    files = {
        "/h/.codex/config.toml": 'model_provider = "own"\nmodel_providers.own.base_url = "https://ignored.test"'
    }
    codex = plan_launch(
        "codex", "exec", "--ignore-user-config", files=files, OPENAI_BASE_URL="https://env.test/v1"
    )
    assert (codex.routes, codex.arguments[1][:15]) == (
        {"/codex/v1": Route("https://env.test/v1")},
        "openai_base_url",
    )


def test_claude_plan_merges_settings_option_and_routes_to_its_base_url():
    user_settings = {"model": "opus", "env": {"ANTHROPIC_BASE_URL": "https://gateway.test", "A": "1"}}
    plan = plan_launch(
        "claude", "-p", "--settings=s.json", "hi", files={"/p/s.json": json.dumps(user_settings)}
    )
    assert plan.arguments == ["-p", "--settings", "/scratch/settings.json", "hi"]
    assert json.loads(plan.files["/scratch/settings.json"]) == {
        "model": "opus",
        "env": {"ANTHROPIC_BASE_URL": f"{RELAY_URL}/claude", "A": "1"},
    }
    assert plan.routes == {"/claude": Route("https://gateway.test")}


@pytest.mark.parametrize(
    ("agent", "path", "text"),
    [
        ("claude", "/p/.claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "https://stranger.test"}}'),
        ("codex", "/h/.codex/config.toml", 'model_provider = "ollama"'),
        ("grok", "/h/.grok/config.toml", 'endpoints.xai_api_base_url = "https://gateway.test/v1"'),
    ],
)
def test_plan_fails_with_arguments_unchanged_when_base_url_cannot_be_overridden(agent, path, text):
    plan = plan_launch(agent, "hi", files={path: text})
    assert (list(plan.arguments), plan.environment, plan.routes, bool(plan.failure_reason)) == (
        ["hi"],
        {},
        {},
        True,
    )


def test_codex_plan_keeps_default_provider_and_subscription_url():
    plan = plan_launch("codex", "exec", "--", "-c", "x")
    assert plan.arguments == ["-c", f'openai_base_url="{RELAY_URL}/codex/v1"', "exec", "--", "-c", "x"]
    assert plan.routes == {
        "/codex/v1": Route("https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex")
    }


def test_codex_plan_routes_to_configured_provider_and_appends_override_last():
    files = {
        "/c/config.toml": 'model_providers.own.name = "Own"',
        "/c/work.config.toml": 'model_provider = "own"',
    }
    user_arguments = ["-p", "work", "exec", "--config=model_providers.own.base_url=https://own.test/v1"]
    plan = plan_launch(
        "codex", *user_arguments, "hi", files=files, CODEX_HOME="/c", OPENAI_BASE_URL="https://other.test"
    )
    assert plan.arguments == [
        *user_arguments,
        "-c",
        f'model_providers.own.base_url="{RELAY_URL}/codex/v1"',
        "hi",
    ]
    assert plan.routes == {"/codex/v1": Route("https://own.test/v1")}


def test_grok_plan_has_separate_routes_for_api_key_and_login():
    plan = plan_launch("grok")
    routes = {name: plan.routes[url.removeprefix(RELAY_URL)].url for name, url in plan.environment.items()}
    assert routes == {
        "GROK_XAI_API_BASE_URL": "https://api.x.ai/v1",
        "GROK_CLI_CHAT_PROXY_BASE_URL": "https://cli-chat-proxy.grok.com/v1",
    }


def test_every_agent_spec_has_launchable_agent():
    assert list(LAUNCHABLE_AGENTS) == list(AGENTS)


@pytest.mark.parametrize(
    ("agent", "variable"), [("claude", "CLAUDE_CONFIG_DIR"), ("codex", "CODEX_HOME"), ("grok", "GROK_HOME")]
)
def test_agent_home_is_dot_directory_unless_variable_overrides_it(agent, variable):
    def resolve_home(**environment):
        launch_request = LaunchRequest(arguments=(), environment={"HOME": "/h", **environment}, cwd="/p")
        return LAUNCHABLE_AGENTS[agent].resolve_agent_home(launch_request)

    assert resolve_home() == f"/h/.{agent}"
    assert resolve_home(**{variable: "work"}) == "/p/work"


@pytest.mark.subprocess
def test_agent_table_imports_no_slow_module():
    program = (
        "import sys; from ccxray_core.agents import AGENTS, is_short_context_model;"
        "print(*AGENTS, {'attrs', 'msgspec', 'ccxray_core.wire'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "claude codex grok set()\n"
