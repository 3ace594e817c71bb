"""The search providers' response formats, and the MCP server's handshake."""

import json
import subprocess
import sys
from functools import partial

import anyio
import pytest

from codexbudget import BudgetError, tools


@pytest.fixture
def search(make_budget, web_server):
    def run_search(provider, text, **options):
        installation = make_budget(tools={"search_provider": provider}).installation
        if not installation.keys.has(provider):
            installation.keys.set(provider, "the-key")
            installation.get_search_quota().record_evidence(evidence="the dashboard", calls=50)
        return anyio.run(
            partial(tools.search_web, installation.get_search_quota(), text, origin=web_server.url, **options)
        )

    return run_search


def test_tavily_plan_is_fetched_only_when_cached_credit_is_stale_or_spent(search, web_server, clock):
    def count_plan_requests(calls):
        web_server.received.clear()
        for _ in range(calls):
            search("tavily", "cats")
        return sum("GET /usage" in request for request in web_server.received)

    assert count_plan_requests(3) == 1
    clock.advance(120)
    web_server.response_body = web_server.response_body | {
        "account": {"plan_usage": 998, "plan_limit": 1000, "paygo_usage": 0}
    }
    assert count_plan_requests(3) == 2


def test_search_converts_each_providers_response_to_plain_text(search, web_server):
    page, cost = "https://docs.test/gone", {"costDollars": {"total": 0.001}, "usage": {"credits": 0}}
    web_server.response_body = cost | {
        "results": [{"title": "T", "url": page, "highlights": ["one", "two"]}],
        "web": {"results": [{"title": "Cats &amp; dogs", "url": page, "description": None}]},
    }
    assert search("exa", "cats") == f"T\n{page}\none\ntwo"
    assert search("brave", "cats") == f"Cats & dogs\n{page}"
    assert "text_decorations=false" in web_server.received[-1]
    with pytest.raises(BudgetError, match="50 words"):
        search("brave", "a " * 51)
    failures = {
        "exa": {"statuses": [{"id": page, "status": "error", "error": {"tag": "NOT_FOUND"}}]},
        "tavily": {"failed_results": [{"url": page, "error": "NOT_FOUND"}]},
    }
    for provider, failure in failures.items():
        web_server.response_body = cost | failure | {"results": []}
        with pytest.raises(BudgetError, match="could not read the page: NOT_FOUND"):
            search(provider, page, extract=True)


@pytest.mark.subprocess
def test_mcp_server_responds_once_per_message_and_caches_its_handshake(home):
    initialize_params = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    rpc_calls = [("initialize", initialize_params), ("tools/list", {}), ("ping", {})]

    def run_mcp_session():
        command, responses = [sys.executable, "-m", "codexbudget_frontends.mcp"], []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            for index, (method, params) in enumerate(rpc_calls):
                message = {"jsonrpc": "2.0", "id": index, "method": method, "params": params}
                print(json.dumps(message), file=server.stdin, flush=True)
                responses.append(json.loads(server.stdout.readline()))
        return json.dumps(responses)

    first_responses, cache_path = run_mcp_session(), home / ".reviewed-mcp.json"
    assert ("files_search" in first_responses, run_mcp_session()) == (True, first_responses)
    cache_path.write_text(cache_path.read_text().replace("files_search", "cached_name"))
    assert run_mcp_session() == first_responses.replace("files_search", "cached_name")
    cache_path.write_text("damaged")
    assert run_mcp_session() == first_responses
