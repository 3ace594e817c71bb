"""Discovery of the package hosts that pip and npm use on this machine, which may be private mirrors."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Final
from urllib.parse import urljoin, urlsplit

import anyio

from ccxray_core.relay import Request, UpstreamError, open_upstream_client

from ..policy import Downloads, is_host_name
from ._package_manager_config import (
    RegistryCredential,
    build_auth_header,
    get_npm_registry_url,
    get_pip_index_url,
    parse_host,
    read_registry_credentials,
)

_INDEX_TIMEOUT_SECONDS: Final = 10
_MAX_REDIRECTS: Final = 3


def discover_download_hosts(on_warning: Callable[[str], None]) -> Downloads:
    """Find the hosts of pip's index, of that index's files and of npm's registry.

    It runs pip and npm, and fetches one page from the index. Failures are reported, never raised.

    Args:
        on_warning: Called with a message for each host that cannot be determined.

    Returns:
        The policy's `[downloads]` settings for the hosts that were found.
    """
    with ThreadPoolExecutor() as executor:
        index_url, registry_url = executor.map(
            lambda get_url: _sanitize_url(get_url()), (get_pip_index_url, get_npm_registry_url)
        )
    urls = [index_url, registry_url]
    for program, url in (("pip", index_url), ("npm", registry_url)):
        if url is None:
            on_warning(f"{program} is not installed or its URL is not HTTPS, so no host was approved for it.")
    if index_url:
        try:
            urls += anyio.run(
                _fetch_index_urls, index_url, read_registry_credentials(index_url, registry_url)
            )
        except (UpstreamError, TimeoutError, ValueError, OSError) as error:
            reason = str(error)[:200] or "it timed out"
            on_warning(f"The request to pip's index failed ({reason}), so its file host is not known.")
    return Downloads(
        hosts=tuple(sorted({parse_host(url) for url in urls if url})),
        pip_index_url=index_url,
        npm_registry=registry_url,
    )


def _sanitize_url(url: str) -> str | None:
    """Return `url` without its credentials and query, or None unless it is HTTPS with a valid host name.

    The result is written to the policy, which the agent can read.
    """
    with suppress(ValueError):
        if url.startswith("https://") and is_host_name(host := parse_host(url)):
            return f"https://{host}{urlsplit(url).path}"
    return None


async def _fetch_index_urls(index_url: str, credentials: list[RegistryCredential]) -> list[str | None]:
    """Fetch the index's page for the `pip` package, following redirects, to find the index's hosts.

    Returns:
        The URLs that were requested and the origins that the page links to, with None for an invalid one.
    """
    visited_urls = [f"{index_url.rstrip('/')}/pip/"]
    with anyio.fail_after(_INDEX_TIMEOUT_SECONDS):
        async with open_upstream_client() as upstream:
            while True:
                auth_header = build_auth_header(
                    credentials, parse_host(visited_urls[-1]), urlsplit(visited_urls[-1]).path
                )
                response = await upstream.fetch_response(
                    Request("GET", visited_urls[-1], {"accept": "text/html", **auth_header})
                )
                redirect_url = _sanitize_url(urljoin(visited_urls[-1], response.headers.get("location", "")))
                if response.status // 100 != 3 or not redirect_url or len(visited_urls) > _MAX_REDIRECTS:
                    break
                visited_urls.append(redirect_url)
    if response.status != 200:
        raise UpstreamError(f"status {response.status}", was_sent=True)
    link_origins = set(re.findall(r'href="(https://[\w.:-]+)/', response.body.decode(errors="replace")))
    return [*visited_urls, *map(_sanitize_url, link_origins)]
