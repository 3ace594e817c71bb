"""Fetch one HTTPS page from an approved host.

The resolver validates the same IP addresses that the connection then uses, which prevents DNS rebinding.
"""

import ipaddress
import socket
from collections.abc import Callable, Collection
from typing import Final

import anyio
import httpx
from aiohttp.abc import AbstractResolver, ResolveResult
lazy from justhtml import JustHTML

from ccxray_core.relay import Request, UpstreamClient, UpstreamError, open_upstream_client
from ccxray_core.text import escape_for_display

from ..errors import Code, Refused

MAX_PAGE_BYTES: Final = 1024 * 1024
MAX_REDIRECTS: Final = 3
_MAX_URL_CHARS: Final = 2048
_TIMEOUT_SECONDS: Final = 30

_HEADERS: Final = {
    "accept": "text/markdown, text/html, text/*, application/json",
    "user-agent": "codexbudget",
}
# An IPv6 address outside this range, or a 6to4 or Teredo address in it, can route to a private IPv4 address.
_GLOBAL_V6: Final = ipaddress.ip_network("2000::/3")


def is_public_address(ip_address: str) -> bool:
    """Return whether an IP address is a globally routable unicast address.

    Args:
        ip_address: An IPv4 or IPv6 address.

    Raises:
        ValueError: `ip_address` is not a valid address.
    """
    address = ipaddress.ip_address(ip_address)
    if isinstance(address, ipaddress.IPv6Address) and (
        address not in _GLOBAL_V6 or address.sixtofour or address.teredo
    ):
        return False
    return address.is_global and not address.is_multicast


class Resolver(AbstractResolver):
    """An aiohttp DNS resolver that rejects a host unless all of its addresses are allowed.

    Args:
        is_allowed: A predicate on an IP address. By default only public addresses are allowed.
    """

    def __init__(self, is_allowed: Callable[[str], bool] = is_public_address) -> None:
        self._is_allowed = is_allowed

    async def look_up_addresses(self, host: str, port: int) -> list[tuple[str, int]]:
        """Query DNS, without validating the result. A subclass can override this method.

        Args:
            host: The host name.
            port: The TCP port.

        Returns:
            The `(ip_address, port)` pairs.
        """
        return [info[4] for info in await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)]

    async def resolve(self, host: str, port: int = 0, family: int = 0) -> list[ResolveResult]:
        """Resolve a host name and validate its addresses.

        Args:
            host: The host name.
            port: The TCP port.
            family: The address family, which is ignored.

        Returns:
            The addresses, in aiohttp's format.

        Raises:
            Refused: An address is not allowed.
        """
        addresses = await self.look_up_addresses(host, port)
        if not all(self._is_allowed(address) for address, _ in addresses):
            raise Refused(
                Code.HOST_NOT_APPROVED,
                f"{host} resolves to an address that is not public.",
                "Use a public host.",
            )
        return [
            ResolveResult(
                hostname=host, host=address, port=address_port, family=0, proto=0, flags=socket.AI_NUMERICHOST
            )
            for address, address_port in addresses
        ]

    async def close(self) -> None:
        """Do nothing, because the resolver holds no resources."""


def parse_https_url(url: str, base_url: str = "") -> httpx.URL:
    """Resolve `url` against `base_url`, and remove its fragment.

    Raises:
        Refused: The result is not an HTTPS URL or has credentials, or `url` exceeds 2,048 characters.
    """
    try:
        parsed_url = httpx.URL(base_url).join(url)
        if (
            parsed_url.scheme == "https"
            and parsed_url.host
            and not parsed_url.userinfo
            and len(url) <= _MAX_URL_CHARS
        ):
            return parsed_url.copy_with(fragment=None)
    except httpx.InvalidURL, ValueError:
        pass
    raise Refused(
        Code.BAD_ARGUMENT,
        f"{escape_for_display(url)} is not a supported URL.",
        f"Use an https:// URL of at most {_MAX_URL_CHARS:,} characters, without a user name or password.",
    )


async def fetch_page(url: str, allowed_hosts: Collection[str], resolver: Resolver) -> str:
    """Download a text page within 30 seconds, without cookies, credentials or a proxy.

    Args:
        url: An HTTPS URL.
        allowed_hosts: The hosts that `url` and each redirect may name.
        resolver: The resolver that validates each host's IP addresses.

    Returns:
        The page's text. HTML is converted to Markdown.

    Raises:
        Refused: A URL, host or address is not allowed, the request fails or exceeds `MAX_REDIRECTS`, or the
            page is not text or exceeds `MAX_PAGE_BYTES`.
    """
    async with open_upstream_client(resolver=resolver) as upstream:
        try:
            with anyio.fail_after(_TIMEOUT_SECONDS):
                content_type, text = await _download_page(upstream, parse_https_url(url), allowed_hosts)
        except (UpstreamError, TimeoutError) as error:
            raise Refused(
                Code.TOOL_FAILED, f"The page request failed: {str(error) or 'timed out'}."
            ) from error
    return await anyio.to_thread.run_sync(_convert_to_markdown, text) if "html" in content_type else text


async def _download_page(
    upstream: UpstreamClient, url: httpx.URL, allowed_hosts: Collection[str]
) -> tuple[str, str]:
    """Return the content type and text at `url`, checking each redirect against `allowed_hosts`."""
    for _ in range(MAX_REDIRECTS + 1):
        if (host := url.netloc.decode()) not in allowed_hosts:
            next_step = "The owner can add it to tools.fetch_hosts in the policy."
            raise Refused(
                Code.HOST_NOT_APPROVED, f"{escape_for_display(host)} is not approved for fetch.", next_step
            )
        async with upstream.stream_response(Request("GET", str(url), _HEADERS)) as response:
            if response.status in (301, 302, 303, 307, 308):
                url = parse_https_url(response.headers.get("location", ""), str(url))
                continue
            content_type, body = response.headers.get("content-type", "").lower(), b""
            if response.status != 200 or not (
                content_type.startswith("text/") or "json" in content_type or "xml" in content_type
            ):
                raise Refused(
                    Code.TOOL_FAILED,
                    f"{host} returned HTTP {response.status} "
                    f"with content type {escape_for_display(content_type, 60)}.",
                )
            async for chunk in response.iter_decoded_chunks():
                if len(body := body + chunk) > MAX_PAGE_BYTES:
                    raise Refused(Code.TOOL_FAILED, f"The page is larger than {MAX_PAGE_BYTES:,} bytes.")
            return content_type, httpx.Response(
                200, headers={"content-type": escape_for_display(content_type)}, content=body
            ).text
    raise Refused(Code.TOOL_FAILED, f"The request exceeded {MAX_REDIRECTS} redirects.")


def _convert_to_markdown(html: str) -> str:
    return JustHTML(html).to_markdown()
