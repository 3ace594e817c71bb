"""The hub's dashboard routes, which require the read token or a login. A launch token grants no access."""

import base64
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from html import escape
from typing import Final

import attrs
from aiohttp import web

from ..history import History
from ..relay import (
    build_json_response,
    compare_tokens,
    has_loopback_host,
    parse_bearer_token,
    parse_request_head,
)
from ._dashboard_auth import LOGIN_LIFETIME_SECONDS, SessionSigner
from ._intercepts import Intercepts
from ._state_directory import HubAddress
from ._status_client import HubStatus, LaunchStatus

# This is long enough for a browser to start or for a page to reload.
_VIEWER_GRACE_SECONDS: Final = 120
_SECURITY_HEADERS: Final = {
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
}


@attrs.frozen
class Site:
    """The dashboard context: the hub's resources that a dashboard handler receives with each request.

    Attributes:
        history: The history that the hub records into.
        intercepts: The hub's intercept controls.
        status: A coroutine function that returns the hub's current status.
        at_exit: An exit stack for the handler's resources, which is closed when the hub stops.
    """

    history: History
    intercepts: Intercepts
    status: Callable[[], Awaitable[HubStatus]]
    at_exit: ExitStack = attrs.field(factory=ExitStack)


DashboardHandler = Callable[[web.BaseRequest, Site], Awaitable[web.StreamResponse]]
"""Handles each authenticated dashboard request, on the relay's event loop.

Data routes belong under `/api/`, where a browser needs its key as well as its cookie.
"""


class ViewerTracker:
    """Tracks dashboard use, so that a hub does not shut down while a page is open.

    An instance is truthy during a dashboard request, and for `_VIEWER_GRACE_SECONDS` after the last one.
    """

    def __init__(self) -> None:
        self._active_count, self._expected_until = 0, 0.0

    def __bool__(self) -> bool:
        return self._active_count > 0 or time.monotonic() < self._expected_until

    def expect_viewer(self) -> None:
        """Count the dashboard as in use for the next `_VIEWER_GRACE_SECONDS`."""
        self._expected_until = time.monotonic() + _VIEWER_GRACE_SECONDS

    @contextmanager
    def track_viewer(self) -> Iterator[None]:
        """Count the dashboard as in use during the context, and for the grace period after it."""
        self._active_count += 1
        try:
            yield
        finally:
            self._active_count -= 1
            self.expect_viewer()


class DashboardRouter:
    """Authenticates dashboard requests, serves the hub's own JSON routes and delegates the others."""

    def __init__(
        self,
        address: HubAddress,
        history: History,
        intercepts: Intercepts,
        get_status: Callable[[str | None], Awaitable[HubStatus]],
        dashboard: DashboardHandler,
        viewers: ViewerTracker,
    ) -> None:
        self._read_token, self._get_status = address.reading_token, get_status
        self._dashboard, self._viewers = dashboard, viewers
        self._site = Site(history, intercepts, lambda: get_status(None))
        self._session_signer = SessionSigner.open(history.path, address.port)
        # The name includes the port: cookies are not scoped by port, and all ports count as one site.
        self._cookie_name = f"ccxray-{address.port}"

    def close(self) -> None:
        """Close `Site.at_exit`, which releases the dashboard handler's resources."""
        self._site.at_exit.close()

    async def handle_request(self, raw_request: web.BaseRequest) -> web.StreamResponse:
        """Respond to `raw_request`, adding the security headers that the handler did not set."""
        response = await self._authenticate_and_route(raw_request)
        if not response.prepared:
            for name, value in _SECURITY_HEADERS.items():
                response.headers.setdefault(name, value)
        return response

    async def _authenticate_and_route(self, raw_request: web.BaseRequest) -> web.StreamResponse:
        """Check the Host and Origin headers, and route `raw_request` by its credential.

        A read token in the query string also logs the browser in, by setting the cookie.
        """
        request = parse_request_head(raw_request)
        is_same_origin = raw_request.headers.get("origin") in (None, f"http://{raw_request.host}")
        if not (has_loopback_host(request) and is_same_origin):
            return web.Response(status=403, text="This request comes from another site.\n")
        bearer_token = parse_bearer_token(request.headers)
        if compare_tokens(bearer_token, self._read_token):
            return await self._route_token_request(raw_request)
        if compare_tokens(raw_request.query.get("token", ""), self._read_token):
            response = await self._route_token_request(raw_request)
            cookie = self._session_signer.issue_credential("cookie")
            response.set_cookie(
                self._cookie_name, cookie, max_age=LOGIN_LIFETIME_SECONDS, httponly=True, samesite="Strict"
            )
            return response
        if self._session_signer.is_valid_credential("cookie", raw_request.cookies.get(self._cookie_name, "")):
            return await self._route_cookie_request(
                raw_request, key=bearer_token or raw_request.query.get("key", "")
            )
        return _build_unauthorized_response(raw_request)

    async def _route_token_request(self, raw_request: web.BaseRequest) -> web.StreamResponse:
        """Route a request that has the read token, which authorizes every route."""
        if raw_request.path == "/status.json":
            return build_json_response(await self._get_status(raw_request.query.get("settled")))
        if raw_request.path == "/key.json":
            return build_json_response(self._session_signer.issue_credential("key"))
        if raw_request.path == "/visit.json":
            if has_dashboard := self._dashboard is not serve_status_page:
                self._viewers.expect_viewer()
            return build_json_response(has_dashboard)
        return await self._call_dashboard(raw_request)

    async def _route_cookie_request(self, raw_request: web.BaseRequest, key: str) -> web.StreamResponse:
        """Route a request that has the login cookie. Data routes also require a valid `key`."""
        if raw_request.path == "/proof.json":
            return build_json_response(
                self._session_signer.sign_challenge(
                    raw_request.query.get("expiry", ""), raw_request.query.get("challenge", "")
                )
            )
        is_data = raw_request.path.startswith("/api/") or raw_request.path == "/status.json"
        if is_data and not self._session_signer.is_valid_credential("key", key):
            return _build_unauthorized_response(raw_request)
        return await self._call_dashboard(raw_request)

    async def _call_dashboard(self, raw_request: web.BaseRequest) -> web.StreamResponse:
        with self._viewers.track_viewer():
            return await self._dashboard(raw_request, self._site)


def _build_unauthorized_response(raw_request: web.BaseRequest) -> web.Response:
    """Build the 401 response, which reloads the page once after a cross-site navigation to `/`."""
    login_hint = "Run `ccxray open` to log in.\n"
    if raw_request.path != "/" or raw_request.headers.get("sec-fetch-site") != "cross-site":
        return web.Response(status=401, text=login_hint)
    # A cross-site navigation omits the SameSite=Strict cookie. A reload from this origin includes it.
    script = 'location.replace("/?again" + location.hash)'
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    content_security_policy = f"default-src 'none'; script-src 'sha256-{digest}'; frame-ancestors 'none'"
    page = f"<!doctype html><script>{script}</script>{login_hint}"
    return web.Response(
        status=401,
        text=page,
        content_type="text/html",
        headers={"content-security-policy": content_security_policy},
    )


async def serve_status_page(raw_request: web.BaseRequest, site: Site) -> web.StreamResponse:
    """Serve the default dashboard: one HTML page that lists the hub's launches."""
    if raw_request.path != "/":
        return web.Response(status=404, text="There is no such page.\n")
    status = await site.status()
    start_time = _format_local_time(status.started_at)
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="5"><title>ccxray</title>
<style>:root {{ color-scheme: light dark; font: 16px system-ui }} body {{ margin: 2em }}
td, th {{ padding: .3em 1.5em .3em 0; text-align: left }}</style>
<h1>ccxray</h1>
<p>Recording on port {status.port} since {start_time}, into {escape(str(site.history.path))}.</p>
<table><tr><th>Agent<th>Directory<th>Started<th>Requests<th>Recording</tr>
{"".join(map(_render_launch_row, status.launches))}</table>
<p><code>ccxray usage</code> shows the tokens and what they cost.</p>
"""
    return web.Response(body=page.encode(errors="replace"), content_type="text/html", charset="utf-8")


def _render_launch_row(launch: LaunchStatus) -> str:
    start_time = _format_local_time(launch.started_at)
    cells = (
        launch.agent or "any",
        launch.cwd or "",
        start_time,
        f"{launch.requests:,}",
        launch.problem or "ok",
    )
    return "<tr>" + "".join(f"<td>{escape(cell)}" for cell in cells) + "</tr>\n"


def _format_local_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).astimezone().strftime("%Y-%m-%d %H:%M")
