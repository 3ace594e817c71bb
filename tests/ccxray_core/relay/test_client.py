"""The HTTP client factories: their TLS, proxy and cookie behavior."""

import socket
import threading

import anyio
import httpx
import pytest
from aiohttp.resolver import ThreadedResolver

from ccxray_core.relay import (
    Request,
    UpstreamError,
    create_blocking_client,
    create_pinned_client,
    open_upstream_client,
    parse_bearer_token,
)
from corporate_ca import CorporateAuthority, clear_network_variables, serve_https


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def authority(home, monkeypatch):
    clear_network_variables(monkeypatch)
    return CorporateAuthority(home)


@pytest.fixture
def server(authority):
    with serve_https(authority, {}) as running_server:
        yield running_server


@pytest.fixture
def unreachable_proxy_port(monkeypatch):
    """Set every proxy variable to a port that refuses connections."""
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        _, port = unlistening_socket.getsockname()
        for name in ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        yield port


async def fetch_status(url, **options):
    async with open_upstream_client(**options) as client:
        return (await client.fetch_response(Request("GET", url, {}))).status


@pytest.mark.anyio
async def test_client_rejects_certificate_of_untrusted_authority(server):
    with pytest.raises(UpstreamError, match="CERTIFICATE_VERIFY_FAILED") as caught:
        await fetch_status(server.url)
    assert (caught.value.was_sent, server.received) == (False, [])


@pytest.mark.anyio
async def test_client_trusts_ca_files_and_checks_host_name(server, authority, home):
    ca_files = [str(home / "missing.pem"), str(authority.ca_file)]
    assert await fetch_status(server.url, ca_files=ca_files) == 200
    with pytest.raises(UpstreamError, match="mismatch"):
        await fetch_status(server.url.replace("localhost", "127.0.0.1"), ca_files=ca_files)


@pytest.mark.anyio
async def test_client_reports_missing_ssl_cert_file_only_for_https(server, provider, home, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "missing.pem"))
    await fetch_status(provider.url)
    assert len(provider.received) == 1
    with pytest.raises(UpstreamError, match="check SSL_CERT_FILE") as caught:
        await fetch_status(server.url)
    assert not caught.value.was_sent


@pytest.mark.anyio
async def test_client_loads_certificates_once_in_a_thread_at_first_request(server, authority):
    loading_threads = []

    class ObservedPath:
        def __fspath__(self):
            loading_threads.append(threading.current_thread())
            return str(authority.ca_file)

    async with open_upstream_client(ca_files=[ObservedPath()]) as client:
        assert loading_threads == []
        async with anyio.create_task_group() as task_group:
            for _ in range(3):
                task_group.start_soon(client.fetch_response, Request("GET", server.url, {}))
    (loading_thread,) = loading_threads
    assert loading_thread is not threading.current_thread()
    assert len(server.received) == 3


@pytest.mark.anyio
async def test_client_sends_no_cookies(server, authority):
    async with open_upstream_client(ca_files=[str(authority.ca_file)]) as client:
        for _ in range(2):
            await client.fetch_response(Request("GET", server.url, {}))
    assert [headers["cookie"] for headers in server.received] == [None, None]


@pytest.mark.anyio
async def test_client_uses_proxy_unless_disabled_or_bypassed(
    server, authority, unreachable_proxy_port, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
    with pytest.raises(UpstreamError, match=f"127.0.0.1:{unreachable_proxy_port}"):
        await fetch_status(server.url)
    assert await fetch_status(server.url, use_proxy=False) == 200
    assert await fetch_status(server.url, resolver=ThreadedResolver()) == 200
    monkeypatch.setenv("NO_PROXY", "localhost")
    assert await fetch_status(server.url) == 200


@pytest.mark.anyio
async def test_client_never_uses_proxy_for_plain_http(provider, unreachable_proxy_port):
    await fetch_status(provider.url)
    assert len(provider.received) == 1


@pytest.mark.anyio
async def test_client_reports_invalid_proxy_url_without_its_password(server, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "ftp://user:canary@127.0.0.1")
    with pytest.raises(UpstreamError) as caught:
        await fetch_status(server.url)
    assert (str(caught.value), caught.value.was_sent) == ("HTTPS_PROXY is not an http:// URL", False)


@pytest.mark.anyio
async def test_client_leaves_callers_own_client_open():
    async with httpx.AsyncClient(
        transport=httpx.MockTransport(lambda _: httpx.Response(204, stream=httpx.ByteStream(b"")))
    ) as own_client:
        assert await fetch_status("https://provider.test/", client=own_client) == 204
        assert not own_client.is_closed


@pytest.mark.anyio
async def test_pinned_clients_ignore_host_name_and_proxy(server, authority, unreachable_proxy_port):
    url = server.url.replace("localhost", "127.0.0.1")
    async with create_pinned_client(authority.server_certificate) as client:
        assert (await client.get(url)).status_code == 200
    with create_blocking_client(pinned_certificate=authority.server_certificate, timeout=20) as client:
        assert client.get(url).status_code == 200


@pytest.mark.anyio
async def test_pinned_clients_reject_other_certificate_even_from_trusted_authority(
    server, authority, tmp_path, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
    other_certificate = CorporateAuthority(tmp_path).server_certificate
    async with create_pinned_client(other_certificate) as client:
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await client.get(server.url)
    for pinned_certificate in (other_certificate, None):
        with (
            create_blocking_client(pinned_certificate=pinned_certificate, timeout=20) as client,
            pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"),
        ):
            client.get(server.url)
    assert server.received == []


@pytest.mark.parametrize(
    ("authorization", "expected_token"),
    [("Bearer abc", "abc"), ("bEARER  abc ", "abc"), ("Basic abc", ""), ("abc", ""), ("", "")],
)
def test_parse_bearer_token_requires_bearer_scheme_in_any_letter_case(authorization, expected_token):
    assert parse_bearer_token({"authorization": authorization}) == expected_token
