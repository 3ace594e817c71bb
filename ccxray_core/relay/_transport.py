"""The httpx transport of every asynchronous client: aiohttp connection pools, created on first use."""

import ssl
from collections.abc import Callable
from functools import lru_cache
from typing import Final

import aiohttp
import anyio
import httpx
from aiohttp.abc import AbstractResolver
from httpx_aiohttp.transport import AiohttpResponseStream, AiohttpTransport

_KEEPALIVE_SECONDS: Final = 15
_PROXY_CACHE_SIZE: Final = 64
_READ_CHUNK_BYTES: Final = 128 * 1024


class Transport(httpx.AsyncBaseTransport):
    """A transport with one connection pool for each URL scheme and proxy.

    Args:
        create_ssl_context: Creates the TLS context. It runs in a thread, before the first HTTPS connection.
        find_proxy_url: Returns the proxy URL of an HTTPS `host:port`. None means that there is no proxy.
        resolver: The DNS resolver, or None for aiohttp's default.
    """

    def __init__(
        self,
        create_ssl_context: Callable[[], ssl.SSLContext],
        find_proxy_url: Callable[[str], str | None] | None = None,
        resolver: AbstractResolver | None = None,
    ) -> None:
        self._create_ssl_context = create_ssl_context
        self._find_proxy_url = lru_cache(_PROXY_CACHE_SIZE)(find_proxy_url) if find_proxy_url else None
        self._resolver = resolver
        self._ssl_context: ssl.SSLContext | None = None
        self._ssl_context_lock = anyio.Lock()
        self._pools: dict[tuple[str, str | None], AiohttpTransport] = {}

    def get_proxy_url(self, url: httpx.URL) -> str | None:
        """Return the proxy for `url`, or None to connect directly. Only HTTPS uses a proxy."""
        if self._find_proxy_url is None or url.scheme != "https":
            return None
        return self._find_proxy_url(url.netloc.decode())

    async def load_ssl_context(self, url: httpx.URL) -> ssl.SSLContext:
        """Return the TLS context for `url`, loading the certificates once. For plain HTTP it trusts nothing.

        Raises:
            httpx.ConnectError: The certificates cannot be loaded.
        """
        if url.scheme != "https":
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        async with self._ssl_context_lock:
            if self._ssl_context is None:
                try:
                    self._ssl_context = await anyio.to_thread.run_sync(self._create_ssl_context)
                except OSError as error:
                    reason = error.strerror or error
                    raise httpx.ConnectError(
                        f"the CA certificates cannot be loaded ({reason}); check SSL_CERT_FILE"
                    ) from error
            return self._ssl_context

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        proxy_url = self.get_proxy_url(request.url)
        if (pool_key := (request.url.scheme, proxy_url)) not in self._pools:
            ssl_context = await self.load_ssl_context(request.url)
            # A concurrent request may have created the pool during the `await`.
            if pool_key not in self._pools:
                self._pools[pool_key] = self._create_pool(ssl_context, proxy_url)
        response = await self._pools[pool_key].handle_async_request(request)
        if isinstance(response.stream, AiohttpResponseStream):
            # The default chunk size of 16 KB would split a burst of events into many writes.
            response.stream.CHUNK_SIZE = _READ_CHUNK_BYTES
        return response

    async def aclose(self) -> None:
        """Close every connection pool. A later request creates a new one."""
        with anyio.CancelScope(shield=True):
            while self._pools:
                _, pool = self._pools.popitem()
                await pool.aclose()

    def _create_pool(self, ssl_context: ssl.SSLContext, proxy_url: str | None) -> AiohttpTransport:
        try:
            proxy = httpx.Proxy(proxy_url) if proxy_url else None
        except (ValueError, httpx.InvalidURL) as error:
            # The message omits `proxy_url`, which may contain a password.
            raise httpx.ConnectError("HTTPS_PROXY is not an http:// URL") from error
        connector = aiohttp.TCPConnector(
            ssl=ssl_context, resolver=self._resolver, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS
        )
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        # Without `verify`, the constructor would load a second copy of the certificates.
        return AiohttpTransport(verify=ssl_context, proxy=proxy, client=session)
