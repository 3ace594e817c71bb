"""Request dispatch for the JSON API under `/api/`, which docs/dashboard-api.md documents."""

from collections.abc import Callable
from functools import partial
from typing import Final

import anyio
import msgspec
from aiohttp import web

from ccxray_core import History
from ccxray_core.hub import Site
from ccxray_core.wire import MAX_BODY_BYTES

from ._change_feed import ChangeFeed, get_intercept_state
from ._command_routes import COMMAND_ROUTES
from ._responses import ApiError, JsonResponse, build_error_response, run_route_handler
from ._workers import WorkerPool

# An edited request body is embedded in a JSON string, where escaping can double its size.
_MAX_POST_BYTES: Final = 2 * MAX_BODY_BYTES


class ApiRouter:
    """Dispatches each API request to the change feed, a thread of the hub or a worker process."""

    def __init__(self, site: Site) -> None:
        self._site, self._change_feed = site, ChangeFeed(site)
        self.worker_pool = WorkerPool(site.history.path)
        site.at_exit.callback(self.worker_pool.close)

    async def handle_request(self, request: web.BaseRequest, route: str) -> web.StreamResponse:
        """Return the response to `request`, whose path is `/api/` followed by `route`."""
        if route == "changes":
            return await self._change_feed.serve_websocket(request)
        response = await self._dispatch_request(request, route)
        return web.Response(status=response.status, body=response.body, content_type="application/json")

    async def _dispatch_request(self, request: web.BaseRequest, route: str) -> JsonResponse:
        if request.method == "POST" and route in COMMAND_ROUTES:
            body = await request.clone(client_max_size=_MAX_POST_BYTES).read()
            return await _run_in_thread(partial(self._execute_command, route, body))
        if request.method != "GET":
            return build_error_response(405, f"Method {request.method} is not allowed for /api/{route}.")
        if route == "intercepts":
            return await _run_in_thread(partial(get_intercept_state, self._site.intercepts))
        if route == "held":
            return await _run_in_thread(partial(self._get_held_body, request.query.get("id", "")))
        return await self.worker_pool.execute_query(route, dict(request.query))

    def _get_held_body(self, request_id: str) -> object:
        return {"body": self._site.intercepts.get(request_id).body.decode(errors="replace")}

    def _execute_command(self, route: str, body: bytes) -> object:
        """Decode `body` as the command of the POST route `route`, and execute it."""
        try:
            command = msgspec.json.decode(body, type=COMMAND_ROUTES[route])
        except ValueError as error:
            raise ApiError(400, f"Invalid request body for /api/{route}: {error}.") from error
        # Open a separate database connection, because the recorder uses the hub's.
        with History(self._site.history.path) as history:
            command.execute(history, self._site.intercepts)
        return {}


async def _run_in_thread(handler: Callable[[], object]) -> JsonResponse:
    """Run `handler` on a thread of the hub process.

    Held requests exist only in this process, and a decision on one must not queue behind slow queries.
    """
    return await anyio.to_thread.run_sync(run_route_handler, handler)
