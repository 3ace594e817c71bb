"""Every outbound client trusts a corporate CA in `SSL_CERT_FILE` whose basic constraints are not critical."""

import shlex
import ssl
from functools import partial

import anyio
import httpx
import pytest

from ccxray_core import Relay
from codexbudget import Sandbox, tools
from codexbudget.downloads import discover_download_hosts
from codexbudget.installation._billing._usage_api import open_usage_api
from corporate_ca import CorporateAuthority, clear_network_variables, serve_https
from gateway_requests import create_client
from sandbox_commands import check_shell_output

# The payload is both a valid Usage API page and a valid search response.
PAYLOAD = {"data": [], "has_more": False, "web": {"results": [{"title": "A result"}]}}


@pytest.fixture
def authority(home, monkeypatch):
    clear_network_variables(monkeypatch)
    corporate_authority = CorporateAuthority(home)
    monkeypatch.setenv("SSL_CERT_FILE", str(corporate_authority.ca_file))
    return corporate_authority


@pytest.fixture
def server(authority):
    with serve_https(authority, PAYLOAD) as running_server:
        yield running_server


def test_strict_verification_rejects_corporate_ca(server, authority):
    with pytest.raises(httpx.ConnectError, match="Basic Constraints of CA cert not marked critical"):
        httpx.get(server.url, verify=ssl.create_default_context(cafile=authority.ca_file))


def test_relay_trusts_corporate_ca(server):
    with Relay(server.url) as relay, create_client(relay.url, "dummy") as client:
        assert client.get("/v1/models").json() == PAYLOAD


def test_usage_api_trusts_corporate_ca(server):
    async def fetch_rows():
        async with open_usage_api(f"{server.url}/v1", "admin-key") as usage_api:
            return await usage_api.fetch_rows("1d", 0)

    assert anyio.run(fetch_rows) == []
    assert [headers["authorization"] for headers in server.received] == ["Bearer admin-key"]


def test_search_trusts_corporate_ca(server, make_budget):
    installation = make_budget(tools={"search_provider": "brave"}).installation
    installation.keys.set("brave", "search-key")
    search_quota = installation.get_search_quota()
    search_quota.record_evidence(evidence="the dashboard", calls=5)
    assert anyio.run(partial(tools.search_web, search_quota, "cats", origin=server.url)) == "A result"


def test_fetch_trusts_corporate_ca(server):
    class LoopbackResolver(tools.Resolver):
        async def look_up_addresses(self, host, port):
            return [("127.0.0.1", port)]

    # The host resolves to loopback even if the override is not called.
    allowed_hosts = [server.url.removeprefix("https://")]
    resolver = LoopbackResolver(is_allowed=lambda address: address == "127.0.0.1")
    assert "A result" in anyio.run(tools.fetch_page, server.url, allowed_hosts, resolver)


@pytest.mark.subprocess
def test_host_discovery_trusts_corporate_ca(server, monkeypatch, notices):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server.url}/simple")
    discover_download_hosts(notices.append)
    assert [notice for notice in notices if "pip" in notice] == []
    assert len(server.received) == 1


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_download_proxy_trusts_corporate_ca(server, make_budget, project, backend):
    budget = make_budget(downloads={"hosts": [server.url.removeprefix("https://")]})
    script = f"import urllib.request; print(urllib.request.urlopen({server.url!r}).read())"
    with Sandbox(project, budget=budget, backend=backend) as sandbox:
        # The guest bypasses its proxy for `localhost` by default.
        output = check_shell_output(sandbox, f"env -u no_proxy -u NO_PROXY python -c {shlex.quote(script)}")
    assert "A result" in output
