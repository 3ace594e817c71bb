"""HTTP requests to a gateway."""

import httpx

from policies import MODEL

CODEX_HEADERS = {"originator": "codex_exec"}


def build_request_body(**fields):
    return {"model": MODEL, "input": "Hello", "stream": True, **fields}


def create_client(url, token):
    # Plain HTTP needs no certificates, and loading them takes longer than most tests.
    headers = {"authorization": f"Bearer {token}"}
    return httpx.Client(base_url=url, headers=headers, timeout=60, verify=False, trust_env=False)


def post_request(gateway, *, headers=None, **fields):
    with create_client(gateway.url, gateway.token) as client:
        return client.post("/v1/responses", json=build_request_body(**fields), headers=headers)


def get_refusal_code(response):
    return response.headers.get("x-codex-api-refusal")
