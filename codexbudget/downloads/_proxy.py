"""The download proxy, which terminates the guest's TLS and forwards GET and HEAD to approved hosts.

Each outbound request is rebuilt from the method, the target and an allowlist of headers. Redirects are
returned to the client and never followed.
"""

import ssl
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, Final
from urllib.parse import unquote

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from ccxray_core.relay import Request, UpstreamClient, UpstreamError
from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code, Refused
from ..policy import Downloads
from ..sandbox import layout
from ._package_manager_config import RegistryCredential, build_auth_header

_MAX_TARGET_CHARS: Final = 2048
_FORWARDED_REQUEST_HEADERS: Final = (
    "accept",
    "range",
    "if-range",
    "if-none-match",
    "if-modified-since",
    "user-agent",
)
_FORWARDED_RESPONSE_HEADERS: Final = (
    *("content-type", "content-range", "accept-ranges", "location", "retry-after"),
    *("etag", "last-modified", "cache-control", "date", "vary"),
)
_DISCONNECT_ERRORS: Final = (
    h11.ProtocolError,
    ssl.SSLError,
    anyio.EndOfStream,
    anyio.BrokenResourceError,
    UpstreamError,
)
_MAX_HEADER_VALUE_CHARS: Final = 1024


def build_proxy_environment(downloads: Downloads) -> dict[str, str]:
    """Build the guest's environment variables that route package managers through the proxy.

    Args:
        downloads: The policy's `[downloads]` settings.

    Returns:
        The proxy, CA certificate, index and registry variables.
    """
    proxy_url, bypassed_hosts = f"http://127.0.0.1:{layout.DOWNLOADS_PORT}", "127.0.0.1,localhost,::1"
    ca_variables = (
        "SSL_CERT_FILE",
        "PIP_CERT",
        "REQUESTS_CA_BUNDLE",
        "NODE_EXTRA_CA_CERTS",
        "npm_config_cafile",
    )
    env = dict.fromkeys(ca_variables, layout.CA_FILE)
    env |= {
        "HTTPS_PROXY": proxy_url,
        "https_proxy": proxy_url,
        "NO_PROXY": bypassed_hosts,
        "no_proxy": bypassed_hosts,
    }
    # The proxy refuses an npm audit, which is a POST, and the agent does not need the update checks.
    env |= {"npm_config_audit": "false", "NO_UPDATE_NOTIFIER": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    if downloads.pip_index_url:
        env |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), downloads.pip_index_url)
    if downloads.npm_registry:
        env["npm_config_registry"] = downloads.npm_registry
    return env


class DownloadProxy:
    """An HTTP CONNECT proxy that allows only GET and HEAD requests to approved hosts.

    Args:
        ssl_context: The TLS server context, with a certificate for the approved hosts.
        upstream: The client for requests to the package hosts.
        get_approved_hosts: Returns the currently approved hosts. It is called for every request.
        redact: Returns a copy of a JSON-like value with secret values removed.
        on_refusal: Called with the refusal message for each request to an unapproved host.
        credentials: The registry credentials. The proxy adds them, so the guest never has them.
    """

    def __init__(
        self,
        ssl_context: ssl.SSLContext,
        upstream: UpstreamClient,
        get_approved_hosts: Callable[[], Collection[str]],
        redact: Callable[[Any], Awaitable[Any]],
        on_refusal: Callable[[str], None],
        credentials: Collection[RegistryCredential] = (),
    ) -> None:
        self._ssl_context = ssl_context
        self._upstream = upstream
        self._get_approved_hosts = get_approved_hosts
        self._redact, self._on_refusal, self._credentials = redact, on_refusal, credentials

    async def serve_connection(self, stream: ByteStream) -> None:
        """Handle a CONNECT request, and then the requests in its TLS tunnel until the connection ends.

        Args:
            stream: The guest's connection to the proxy.
        """
        with suppress(*_DISCONNECT_ERRORS):
            client = _ClientConnection(stream)
            connect_request = await client.receive_request()
            host = connect_request.target.decode().lower().removesuffix(":443")
            try:
                if connect_request.method != b"CONNECT":
                    raise Refused(Code.HOST_NOT_APPROVED, "Downloads must use HTTPS.", "Use an https:// URL.")
                await self._require_approved_host(host)
            except BudgetError as error:
                await client.send_error(403, error)
                return
            await client.send_event(h11.Response(status_code=200, headers=[]))
            client = _ClientConnection(
                await TLSStream.wrap(
                    stream, server_side=True, ssl_context=self._ssl_context, standard_compatible=False
                )
            )
            while True:
                await self._forward_request(client, host)
                client.protocol.start_next_cycle()

    async def _require_approved_host(self, host: str) -> None:
        """Call `on_refusal` and raise `Refused` unless `host` is approved."""
        if host not in self._get_approved_hosts():
            refusal = Refused(
                Code.HOST_NOT_APPROVED,
                f"{escape_for_display(await self._redact(host), 100)} is not approved for downloads.",
                "Add it to downloads.hosts in the policy, run `codex-api policy apply`, and start again.",
            )
            self._on_refusal(str(refusal))
            raise refusal

    async def _forward_request(self, client: _ClientConnection, host: str) -> None:
        """Receive one request from `client`, and send it the response of `host`.

        A refused request gets status 403, and a failed upstream request gets 502. Both close the connection.
        """
        request = await client.receive_request()
        try:
            await self._require_approved_host(host)
            outbound = await self._build_outbound_request(request, host)
            async with self._upstream.stream_response(outbound) as response:
                has_length = request.method == b"HEAD" or response.status == 206
                allowed_headers = (
                    (*_FORWARDED_RESPONSE_HEADERS, "content-length")
                    if has_length
                    else _FORWARDED_RESPONSE_HEADERS
                )
                headers = [
                    (name.encode(), value.encode())
                    for name, value in response.headers.items()
                    if name in allowed_headers
                ]
                await client.send_event(h11.Response(status_code=response.status, headers=headers))
                async for chunk in response.iter_decoded_chunks():
                    await client.send_event(h11.Data(chunk))
                await client.send_event(h11.EndOfMessage())
        except BudgetError as error:
            await client.send_error(403, error)
        except UpstreamError as error:
            await client.send_error(502, f"{host} did not respond: {error}.")

    async def _build_outbound_request(self, request: h11.Request, host: str) -> Request:
        """Build the request to `host` from the method, target and allowed headers of `request`.

        Header values are truncated and redacted, and a matching registry credential is added.

        Raises:
            Refused: `request` is not a plain GET or HEAD of a path on `host`, or its target has a secret.
        """
        request_headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        method, target = request.method.decode(), request.target.decode()
        has_body = request_headers.get("content-length", "0") != "0" or "transfer-encoding" in request_headers
        if method not in ("GET", "HEAD") or has_body or "upgrade" in request_headers:
            message = "Only GET and HEAD requests with no body and no upgrade are forwarded."
            raise Refused(
                Code.ROUTE_NOT_ALLOWED, message, "Run uploads and other such requests outside the sandbox."
            )
        is_same_host = request_headers.get("host", "").lower().removesuffix(":443") == host
        if not is_same_host:
            raise Refused(Code.BAD_REQUEST, f"The Host header does not match the CONNECT host, {host}.")
        if not target.startswith("/"):
            raise Refused(Code.BAD_REQUEST, f"The request target must be a path on {host}.")
        if len(target) > _MAX_TARGET_CHARS:
            message = (
                f"The request target has {len(target):,} characters; the limit is {_MAX_TARGET_CHARS:,}."
            )
            raise Refused(Code.BAD_REQUEST, message)
        target_encodings = [target, unquote(target)]
        redacted_encodings, headers = await self._redact(
            [
                target_encodings,
                {
                    name: request_headers[name][:_MAX_HEADER_VALUE_CHARS]
                    for name in _FORWARDED_REQUEST_HEADERS
                    if name in request_headers
                },
            ]
        )
        if redacted_encodings != target_encodings:
            raise Refused(Code.SECRET_IN_REQUEST, "The URL contains a value from a protected file.")
        return Request(
            method, f"https://{host}{target}", headers | build_auth_header(self._credentials, host, target)
        )


class _ClientConnection:
    """The server side of one HTTP/1.1 connection from the guest."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream, self.protocol = stream, h11.Connection(h11.SERVER)

    async def receive_request(self) -> h11.Request:
        """Return the next request's head, or raise `anyio.EndOfStream` if the client has closed."""
        while (event := self.protocol.next_event()) is h11.NEED_DATA:
            self.protocol.receive_data(await self._stream.receive())
        if not isinstance(event, h11.Request):
            raise anyio.EndOfStream
        # Consume the `EndOfMessage`. A request with a body is refused, and its connection is closed.
        self.protocol.next_event()
        return event

    async def send_event(self, event: h11.Event) -> None:
        if data := self.protocol.send(event):
            await self._stream.send(data)

    async def send_error(self, status: int, cause: object) -> None:
        """Send a `status` response that describes `cause`, with `connection: close`."""
        # The message is also the reason phrase: for a refused CONNECT, most clients show only that.
        message = f"codex-api: {cause}".encode("ascii", "replace")
        headers = [("content-length", str(len(message))), ("connection", "close")]
        await self.send_event(h11.Response(status_code=status, reason=message, headers=headers))
        await self.send_event(h11.Data(message))
        await self.send_event(h11.EndOfMessage())
