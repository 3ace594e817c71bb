"""Requests that the gateway refuses before it contacts the provider."""

import gzip
import json
import socket

import pytest

from ccxray_core.wire import MAX_BODY_BYTES
from gateway_requests import CODEX_HEADERS, build_request_body, create_client, get_refusal_code, post_request
from policies import KEY, MODEL, get_pool_usage

HOSTED_TOOL = {"type": "web_search"}
FUNCTION_TOOL = {
    "type": "function",
    "name": "f",
    "parameters": {"type": "object", "file_id": "just a schema"},
}
VALID_BODY = json.dumps(build_request_body()).encode()


def build_user_input(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"model": "gpt-other"}, "model_not_allowed"),
        ({"model": [MODEL]}, "model_not_allowed"),
        ({"service_tier": "auto"}, "tier_not_allowed"),
        ({"service_tier": "priority"}, "tier_not_allowed"),
        ({"previous_response_id": "resp_1"}, "field_not_allowed"),
        ({"background": True}, "field_not_allowed"),
        ({"prompt_cache_options": {"ttl": "12h"}}, "field_not_allowed"),
        ({"next_years_field": 1}, "field_not_allowed"),
        ({"reasoning": {"mode": "pro"}}, "field_not_allowed"),
        ({"reasoning": {"experimental": {}}}, "field_not_allowed"),
        ({"include": ["web_search_call.results"]}, "field_not_allowed"),
        ({"tools": [HOSTED_TOOL]}, "tool_not_allowed"),
        ({"tools": [{"type": "tool_search"}]}, "tool_not_allowed"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "tool_not_allowed"),
        (
            {"tools": [{"type": "namespace", "tools": [{"type": "namespace", "tools": [HOSTED_TOOL]}]}]},
            "tool_not_allowed",
        ),
        ({"tool_choice": HOSTED_TOOL}, "tool_not_allowed"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [HOSTED_TOOL]}}, "tool_not_allowed"),
        ({"input": [{"type": "additional_tools", "tools": [HOSTED_TOOL]}]}, "tool_not_allowed"),
        ({"input": [{"type": "tool_search_output", "tools": [HOSTED_TOOL]}]}, "tool_not_allowed"),
        ({"input": [{"type": "configuration_update", "tools": {"add": [HOSTED_TOOL]}}]}, "tool_not_allowed"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input_not_allowed"),
        ({"input": [{"id": "x"}]}, "input_not_allowed"),
        ({"input": [{"type": "reasoning", "id": "x"}]}, "input_not_allowed"),
        ({"input": [{"type": {"a": 1}}]}, "input_not_allowed"),
        ({"input": build_user_input({"type": "input_file", "file_id": "f"})}, "input_not_allowed"),
        (
            {"input": build_user_input({"type": "input_image", "image_url": "https://example.test/a"})},
            "input_not_allowed",
        ),
        (
            {"input": [{"type": "function_call_output", "output": [{"type": "input_audio"}]}]},
            "input_not_allowed",
        ),
        ({"input": [5]}, "bad_request"),
        ({"tools": {"0": HOSTED_TOOL}}, "bad_request"),
        ({"max_output_tokens": "500"}, "bad_request"),
        ({"max_output_tokens": -5}, "bad_request"),
    ],
)
def test_unlisted_field_input_or_tool_is_refused(gateway, provider, fields, code):
    response = post_request(gateway, **fields)
    assert (get_refusal_code(response), response.json()["error"]["code"]) == (code, code)
    assert response.headers["x-should-retry"] == "false"
    assert not provider.received


def test_client_tools_and_inline_content_are_forwarded_unchanged(gateway, provider):
    fields = {
        "tools": [
            {"type": "namespace", "tools": [FUNCTION_TOOL]},
            {"type": "tool_search", "execution": "client"},
        ],
        "input": build_user_input({"type": "input_image", "image_url": "data:image/png;base64,AA=="}),
        "instructions": "é\u2028",
        "temperature": 0.25,
    }
    assert post_request(gateway, previous_response_id=None, **fields).status_code == 200
    assert fields.items() <= provider.generations[0].body.items()


@pytest.mark.parametrize(
    ("tier", "sent_tier"),
    [("standard", "default"), ("fast", "priority"), ("flex", "flex"), ("ultrafast", "ultrafast")],
)
def test_forwarded_request_sets_output_cap_tier_and_no_storage(make_budget, provider, tier, sent_tier):
    with make_budget(defaults={"service_tier": tier}).gateway() as gateway:
        post_request(gateway, store=True, max_output_tokens=10**9)
        post_request(gateway, service_tier=sent_tier, max_output_tokens=64)
    bodies = [request.body for request in provider.generations]
    assert [(body["max_output_tokens"], body["service_tier"], body["store"]) for body in bodies] == [
        (1_000, sent_tier, False),
        (64, sent_tier, False),
    ]


def test_disallowed_effort_is_refused_in_body_and_configuration_update(make_budget, provider):
    with make_budget(model={"reasoning_efforts": ["low", "high"]}).gateway() as gateway:
        update = {"type": "configuration_update", "reasoning": {"effort": "max"}}
        assert get_refusal_code(post_request(gateway, reasoning={"effort": "max"})) == "effort_not_allowed"
        assert get_refusal_code(post_request(gateway, input=[update])) == "effort_not_allowed"
        post_request(gateway)
    assert [request.body["reasoning"] for request in provider.generations] == [{"effort": "low"}]


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        (b"{", {}, 400, "bad_request"),
        (b"", {}, 400, "bad_request"),
        (b"[]", {}, 400, "bad_request"),
        (b"\xff\xfe", {}, 400, "bad_request"),
        (b"[" * 200_000, {}, 400, "bad_request"),
        (VALID_BODY[:-1] + b', "model": "gpt-other"}', {}, 400, "bad_request"),
        (
            VALID_BODY[:-1] + b', "tools": [{"type": "mcp", "typ\\u0065": "function"}]}',
            {},
            400,
            "bad_request",
        ),
        (VALID_BODY[:-1] + b', "temperature": NaN}', {}, 400, "bad_request"),
        (VALID_BODY[:-1] + b', "user": "\\ud800"}', {}, 400, "bad_request"),
        (VALID_BODY, {"content-encoding": "gzip"}, 400, "bad_request"),
        (VALID_BODY, {"content-encoding": "br"}, 400, "bad_request"),
        (VALID_BODY, {"host": "attacker.example.test"}, 403, "foreign_host"),
        (VALID_BODY, {"host": "127.0.0.1.example.test"}, 403, "foreign_host"),
        (VALID_BODY, {"authorization": ""}, 401, "bad_token"),
        (VALID_BODY, {"authorization": f"Bearer {KEY}"}, 401, "bad_token"),
    ],
    ids=range(15),
)
def test_malformed_or_unauthenticated_request_is_refused(gateway, provider, body, headers, status, code):
    with create_client(gateway.url, gateway.token) as client:
        response = client.post("/v1/responses", content=body, headers=headers)
    assert (response.status_code, get_refusal_code(response)) == (status, code)
    assert not provider.received


@pytest.mark.slow
def test_body_limit_applies_to_plain_chunked_and_decompressed_bodies(gateway, provider):
    max_size_body = VALID_BODY.ljust(MAX_BODY_BYTES)
    with create_client(gateway.url, gateway.token) as client:
        for content, headers in (
            (max_size_body + b" ", {}),
            (iter([max_size_body, b" "]), {}),
            (gzip.compress(max_size_body + b" ", 1), {"content-encoding": "gzip"}),
        ):
            assert (
                get_refusal_code(client.post("/v1/responses", content=content, headers=headers))
                == "body_too_large"
            )
        assert not provider.received
        assert client.post("/v1/responses", content=max_size_body).status_code == 200
        compressed_response = client.post(
            "/v1/responses", content=gzip.compress(VALID_BODY), headers={"content-encoding": "gzip"}
        )
        assert compressed_response.status_code == 200


def test_oversized_content_length_is_refused_before_body_is_sent(gateway):
    head = f"POST /v1/responses HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {gateway.token}\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port), 10) as connection:
        connection.sendall(f"{head}content-length: {10**12}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_unlisted_route_is_refused_without_reaching_provider(gateway, provider, budget):
    post_paths = "completions messages/batches responses/compact responses/input_tokens files"
    routes = [("POST", f"/v1/{path}") for path in post_paths.split()]
    routes += [
        ("GET", "/v1/responses/resp_1"),
        ("GET", "/"),
        ("PUT", "/v1/responses"),
        ("POST", "/v1/%72esponses"),
    ]
    with create_client(gateway.url, gateway.token) as client:
        for method, path in routes:
            assert (
                get_refusal_code(client.request(method, path, content=VALID_BODY)) == "route_not_allowed"
            ), path
        for agent_headers in ({}, CODEX_HEADERS):
            upgrade_response = client.get(
                "/v1/responses", headers={"upgrade": "websocket", "connection": "upgrade", **agent_headers}
            )
            assert (upgrade_response.status_code, get_refusal_code(upgrade_response)) == (
                426,
                "route_not_allowed",
            )
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [MODEL]
    assert not provider.received
    assert get_pool_usage(budget).remaining == 10_000


def test_gateway_listens_on_one_loopback_address_only(gateway):
    assert post_request(gateway).status_code == 200
    with pytest.raises(OSError), socket.create_connection(("127.0.0.2", gateway.port), 1):
        pass


def test_state_files_are_owner_only(gateway, budget):
    post_request(gateway)
    state_directory = budget.installation.path
    assert [
        path for path in (state_directory, *state_directory.rglob("*")) if path.stat().st_mode & 0o077
    ] == []


def test_client_billing_headers_are_not_forwarded(gateway, provider):
    post_request(gateway, headers={"openai-organization": "org-other", "cookie": "a=b", "session-id": "s1"})
    for request in provider.received:
        assert request.headers["authorization"] == f"Bearer {KEY}"
        assert request.headers["session-id"] == "s1"
        assert not {"openai-organization", "cookie"} & request.headers.keys()
