"""The HTTP request handler that a hub mounts to serve the dashboard."""

from aiohttp import web

from ccxray_core.hub import Site

from ._api import ApiRouter
from ._static_files import StaticFiles


class Dashboard:
    """The request handler that serves the dashboard's page and JSON API.

    Pass it as `Hub(dashboard=Dashboard())`. An instance binds to the first hub that calls it, so create one
    for each hub.
    """

    def __init__(self) -> None:
        self._static_files = StaticFiles()
        self._api_router: ApiRouter | None = None

    async def __call__(self, request: web.BaseRequest, site: Site) -> web.StreamResponse:
        """Handle one request that the hub has routed to the dashboard.

        Args:
            request: The HTTP request.
            site: The hub's history, intercepts and exit stack.

        Returns:
            A JSON or WebSocket response for a path under `/api/`, and otherwise a static file or a 404.
        """
        self._api_router = self._api_router or ApiRouter(site)
        if request.path.startswith("/api/"):
            return await self._api_router.handle_request(request, request.path.removeprefix("/api/"))
        if request.path == "/":
            self._api_router.worker_pool.start_workers()
        return self._static_files.build_response(request.path)
