"""The proxy and CA environment variables, and the validation and construction of upstream URLs."""

import hashlib
from collections.abc import Mapping
from typing import Final
from urllib.parse import urlsplit

from ..agents import Route
from ..errors import RecordError
from ..text import escape_for_display

_PROXY_VARIABLES: Final = ("https_proxy", "http_proxy", "all_proxy")
_CA_FILE_VARIABLES: Final = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")
_LOOPBACK_HOSTS: Final = ("127.0.0.1", "localhost")


def select_network_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy and CA certificate variables of `environment`, sorted by name."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if name.lower() in (*_PROXY_VARIABLES, "no_proxy")
        or name in (*_CA_FILE_VARIABLES, "SSL_CERT_FILE", "SSL_CERT_DIR")
    }


def build_no_proxy_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Build the variables that make an agent connect to a loopback relay directly, bypassing any proxy.

    Only the relay's own requests should go through the proxy.

    Args:
        environment: The environment variables that the agent would otherwise get.

    Returns:
        `no_proxy` and `NO_PROXY` with `127.0.0.1` added, or an empty dictionary if no proxy is set.
    """
    if not any(value for name, value in environment.items() if name.lower() in _PROXY_VARIABLES):
        return {}
    fallback_hosts = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    hosts_by_variable = {name: environment.get(name) or fallback_hosts for name in ("no_proxy", "NO_PROXY")}
    return {
        name: hosts if hosts == "*" else f"{hosts},127.0.0.1".lstrip(",")
        for name, hosts in hosts_by_variable.items()
    }


def compute_fingerprint(*parts: object) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of `repr(parts)`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def get_ca_files(environment: Mapping[str, str]) -> list[str]:
    """Return the paths of the additional CA certificates that `environment` sets for agents."""
    return [path for name in _CA_FILE_VARIABLES if (path := environment.get(name))]


def validate_routes(routes: Mapping[str, Route], hub_port: int) -> None:
    """Raise `RecordError` if a URL in `routes` is not HTTP(S), or points at the hub's own `hub_port`."""
    for url in {url for route in routes.values() for url in (route.url, route.subscription_url) if url}:
        try:
            parts = urlsplit(url)
            port, is_http_url = parts.port, parts.scheme in ("http", "https") and bool(parts.hostname)
        except ValueError:
            is_http_url = False
        if not is_http_url:
            raise RecordError(
                f"The provider's base URL, {escape_for_display(url)}, is not an http:// or https:// URL. "
                "Correct it, or unset it."
            )
        if parts.hostname in _LOOPBACK_HOSTS and port == hub_port:
            raise RecordError(
                f"A provider's base URL has port {hub_port}, which is the hub's own port, so requests "
                "would loop. Set it to the provider's URL, or unset it."
            )


def build_upstream_url(base_url: str, target: str) -> str:
    """Append the path and query in `target` to `base_url`, which may have its own path and query."""
    base, _, base_query = base_url.partition("?")
    path, _, query = target.partition("?")
    combined_query = "&".join(filter(None, (base_query, query)))
    return base.rstrip("/") + path + (f"?{combined_query}" if combined_query else "")
