"""The WebSocket that notifies a page when its data may be stale."""

from contextlib import suppress
from typing import Final

import anyio
from aiohttp import web

from ccxray_core import History, RecordError
from ccxray_core.hub import Intercepts, Site

from ._importer import ImportProcess

_POLL_SECONDS: Final = 0.2
# The delay lets the first view render before the import process competes for the CPU.
_IMPORT_DELAY_SECONDS: Final = 1


def get_intercept_state(intercepts: Intercepts) -> dict[str, object]:
    """Return the armed sessions and the held requests as JSON values."""
    return {"armed": intercepts.armed(), "held": [request.to_json() for request in intercepts.held()]}


class ChangeFeed:
    """Pushes the history revision, the intercept state and the import status to each open page."""

    def __init__(self, site: Site) -> None:
        self._site = site
        # Open a separate database connection, because the recorder uses the hub's.
        self._history = site.at_exit.enter_context(History(site.history.path))
        self._import_process = ImportProcess(site.history.path)

    async def serve_websocket(self, request: web.BaseRequest) -> web.WebSocketResponse:
        """Upgrade `request` to a WebSocket. Send updates and import transcripts until it disconnects."""
        socket = web.WebSocketResponse(max_msg_size=1024, compress=False)
        await socket.prepare(request)
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self._send_updates, socket)
            task_group.start_soon(self._run_importer)
            async for _ in socket:
                pass
            task_group.cancel_scope.cancel()
        return socket

    async def _run_importer(self) -> None:
        """Keep the import process running until this task is cancelled."""
        await anyio.sleep(_IMPORT_DELAY_SECONDS)
        with self._import_process.acquire():
            await anyio.sleep_forever()

    async def _send_updates(self, socket: web.WebSocketResponse) -> None:
        """Poll the state, and send it on `socket` whenever it changes."""
        last_sent_state = revision = None
        with suppress(ConnectionError):
            while True:
                # The page reports an unreadable history through the error responses of its queries.
                with suppress(RecordError):
                    revision = await anyio.to_thread.run_sync(self._history.revision)
                intercepts = get_intercept_state(self._site.intercepts)
                state = {
                    "revision": revision,
                    "intercepts": intercepts,
                    "importing": self._import_process.state,
                }
                if state != last_sent_state:
                    await socket.send_json(last_sent_state := state)
                await anyio.sleep(_POLL_SECONDS)
