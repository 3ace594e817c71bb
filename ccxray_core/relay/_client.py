"""The factories of outbound HTTP clients, with the one TLS configuration and the one proxy configuration.

No client retries a request or follows a redirect. Creating a client reads no certificates: an asynchronous
client loads them in a thread before its first HTTPS request.
"""

import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
lazy import urllib.request

import httpx
lazy from aiohttp.abc import AbstractResolver

lazy from ._transport import Transport
lazy from ._upstream import UpstreamClient


def open_upstream_client(
    client: httpx.AsyncClient | None = None,
    *,
    ca_files: Sequence[str] = (),
    use_proxy: bool = True,
    resolver: AbstractResolver | None = None,
) -> UpstreamClient:
    """Create an asynchronous client that trusts the same certificate authorities as the agents.

    It trusts `SSL_CERT_FILE` or `SSL_CERT_DIR` if one is set, and otherwise httpx's bundle and the system's
    trust store. It stores no cookies.

    Args:
        client: A caller's own client, which then sends every HTTP request and is never closed here. The
            other arguments then apply only to WebSockets.
        ca_files: Paths of additional trusted CA certificates. An unreadable file is skipped.
        use_proxy: Whether HTTPS requests follow `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`. Plain HTTP never
            uses a proxy, which could read the request's credentials.
        resolver: The DNS resolver of HTTP requests. Setting it disables the proxy, which would resolve host
            names itself.

    Returns:
        The client. Use it with `async with`, or call its `aclose`.
    """
    find_proxy_url = _find_proxy_url if use_proxy and resolver is None else None
    return UpstreamClient(
        Transport(partial(_create_default_context, ca_files), find_proxy_url, resolver), client
    )


def create_pinned_client(certificate: str) -> httpx.AsyncClient:
    """Create an asynchronous client that trusts only `certificate` and never uses a proxy.

    Args:
        certificate: The server's certificate in PEM format. Its issuer and host names are not checked.

    Returns:
        A client for the `client` argument of `serve_relay`. The caller closes it.
    """
    return httpx.AsyncClient(
        transport=Transport(partial(_create_pinned_context, certificate)), trust_env=False
    )


def create_blocking_client(
    *, pinned_certificate: str | None = None, timeout: httpx.Timeout | float | None
) -> httpx.Client:
    """Create a synchronous client for a loopback or pinned server. It never uses a proxy.

    Args:
        pinned_certificate: The only trusted certificate, in PEM format. With None, no certificate is trusted,
            so only plain HTTP works.
        timeout: The timeout of each network operation in seconds, or None for no timeout.

    Returns:
        The client. The caller closes it.
    """
    return httpx.Client(verify=_create_pinned_context(pinned_certificate), trust_env=False, timeout=timeout)


def _create_default_context(ca_files: Sequence[str]) -> ssl.SSLContext:
    """Create a TLS context that verifies certificate chains and host names as the agents do."""
    context = httpx.create_ssl_context()
    # Strict verification rejects a CA certificate with incomplete extensions, as many corporate CAs have.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        # An agent behind a corporate proxy may depend on a CA in the system's trust store.
        context.load_default_certs()
    for path in ca_files:
        # Skip an unreadable CA file, as the agents do.
        with suppress(OSError):
            context.load_verify_locations(path)
    return context


def _create_pinned_context(certificate: str | None) -> ssl.SSLContext:
    """Create a TLS context whose only trust anchor is `certificate`, whatever its issuer and host names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificate is not None:
        context.load_verify_locations(cadata=certificate)
    return context


def _find_proxy_url(netloc: str) -> str | None:
    """Return the proxy URL that the environment sets for the HTTPS host `netloc`, or None if it sets none."""
    proxies = urllib.request.getproxies()
    proxy_url = proxies.get("https") or proxies.get("all")
    if not proxy_url or urllib.request.proxy_bypass(netloc):
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"
