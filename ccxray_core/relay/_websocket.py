"""The WebSocket proxy, which forwards messages between a client and its provider.

The provider's handshake completes first, so that the client receives the provider's handshake response,
including a rejection.
"""

from collections import defaultdict, deque
from contextlib import suppress
from typing import Final

import anyio
import attrs
import msgspec
from aiohttp import ClientWebSocketResponse, WSCloseCode, WSMsgType, web

from ..agents import detect_agent
from ..clock import Clock
from ..wire import MAX_CAPTURE_BYTES, SSEParser, parse_json_object, parse_socket_message, to_sse_event
from ._capture_buffer import CaptureBuffer
from ._http import Request
from ._protocols import Interceptor, RelayFailure
from ._recorder import RecorderHandle

_MAX_PENDING_RESPONSES: Final = 64
_CLOSE_TIMEOUT_SECONDS: Final = 2
_DATA_MESSAGE_TYPES: Final = (WSMsgType.TEXT, WSMsgType.BINARY)
_FORWARDED_MESSAGE_TYPES: Final = (*_DATA_MESSAGE_TYPES, WSMsgType.PING, WSMsgType.PONG)

_WebSocket = web.WebSocketResponse | ClientWebSocketResponse


def create_client_websocket(provider: ClientWebSocketResponse) -> web.WebSocketResponse:
    """Create the client-facing WebSocket, with the subprotocol that `provider` selected."""
    return web.WebSocketResponse(
        protocols=[provider.protocol] if provider.protocol else [],
        autoping=False,
        compress=False,
        max_msg_size=MAX_CAPTURE_BYTES,
        timeout=_CLOSE_TIMEOUT_SECONDS,
    )


@attrs.frozen
class _PendingResponse:
    """A `response.create` message whose response has not ended yet."""

    request_message: bytes
    capture_buffer: CaptureBuffer
    original_request: Request | None


class WebSocketProxy:
    """Proxies one WebSocket, and pairs each `response.create` with the messages of its response."""

    def __init__(
        self,
        request: Request,
        handshake_headers: dict[str, str],
        recorder_handle: RecorderHandle | None,
        clock: Clock,
        interceptor: Interceptor | None,
    ) -> None:
        self._request = request
        self._recorder_handle = recorder_handle
        self._clock = clock
        self._interceptor = interceptor
        self._handshake_headers = handshake_headers
        self._pending_by_stream_id: defaultdict[str | None, deque[_PendingResponse]] = defaultdict(deque)
        self._is_client_disconnected = False
        self._close_code_and_reason: tuple[int, bytes] = WSCloseCode.GOING_AWAY, b""

    async def relay_messages(
        self,
        client: web.WebSocketResponse,
        provider: ClientWebSocketResponse,
        disconnect_grace_seconds: float,
    ) -> None:
        """Forward messages in both directions until one side closes, then close the other side.

        If the client closes first, pending responses are read for up to `disconnect_grace_seconds`. Responses
        that are still pending at the end are recorded as they are.
        """
        try:
            async with anyio.create_task_group() as task_group:

                async def forward_until_disconnect() -> None:
                    await self._forward_client_messages(client, provider)
                    self._is_client_disconnected = True
                    task_group.cancel_scope.deadline = anyio.current_time() + (
                        disconnect_grace_seconds if self._pending_by_stream_id else 0
                    )

                task_group.start_soon(forward_until_disconnect)
                while message := await self._receive_message(provider):
                    data, message_type = message
                    if message_type is WSMsgType.TEXT:
                        self._capture_provider_message(data)
                    await _send_frame(client, data, message_type)
                    if self._is_client_disconnected and not self._pending_by_stream_id:
                        break
                task_group.cancel_scope.cancel()
            with anyio.move_on_after(_CLOSE_TIMEOUT_SECONDS):
                code, reason = self._close_code_and_reason
                await (provider if self._is_client_disconnected else client).close(code=code, message=reason)
        finally:
            for stream_id in list(self._pending_by_stream_id):
                while stream_id in self._pending_by_stream_id:
                    self._finish_oldest_response(stream_id)

    async def _forward_client_messages(self, client: _WebSocket, provider: _WebSocket) -> None:
        """Forward the client's messages to `provider`, through the interceptor, until the client closes.

        While a message is in review, pings, pongs and a close frame are still handled. Later data messages
        wait, to preserve their order.
        """
        ordering_semaphore = anyio.Semaphore(1, fast_acquire=True)

        async def review_message(data: bytes, interceptor: Interceptor) -> None:
            request = attrs.evolve(self._request, body=data)
            decision = await interceptor.review_request(request, "responses")
            if isinstance(decision, RelayFailure):
                if self._recorder_handle:
                    self._recorder_handle.request_count += 1
                await _send_frame(client, self._build_rejection_message(decision, data), WSMsgType.TEXT)
            else:
                self._add_pending_response(decision or data, request if decision else None)
                await _send_frame(provider, decision or data, WSMsgType.TEXT)
            ordering_semaphore.release()

        async with anyio.create_task_group() as review_tasks:
            while message := await self._receive_message(client):
                data, message_type = message
                if message_type not in _DATA_MESSAGE_TYPES:
                    await _send_frame(provider, data, message_type)
                    continue
                await ordering_semaphore.acquire()
                interceptor = self._interceptor if message_type is WSMsgType.TEXT else None
                should_review = interceptor and interceptor.should_review(self._request.headers)
                if interceptor and should_review and parse_socket_message(data).is_response_request:
                    review_tasks.start_soon(review_message, data, interceptor)
                    continue
                if message_type is WSMsgType.TEXT:
                    self._add_pending_response(data, None)
                await _send_frame(provider, data, message_type)
                ordering_semaphore.release()
            review_tasks.cancel_scope.cancel()

    async def _receive_message(self, source: _WebSocket) -> tuple[bytes, WSMsgType] | None:
        """Return the data and type of the next message from `source`, or None if it has closed or failed.

        The code and reason of a close frame are saved, for `relay_messages` to send to the other side.
        """
        message = await source.receive()
        data, message_type = message.data, message.type
        if message_type is WSMsgType.CLOSE:
            self._close_code_and_reason = data or WSCloseCode.OK, (message.extra or "").encode()
        return (
            (data.encode() if message_type is WSMsgType.TEXT else data, message_type)
            if message_type in _FORWARDED_MESSAGE_TYPES
            else None
        )

    def _build_rejection_message(self, failure: RelayFailure, message: bytes) -> bytes:
        """Encode `failure` as the error message that responds to the client's `message`."""
        (event,) = SSEParser().feed(
            detect_agent(self._request.headers).build_interruption_event(failure.kind, failure.detail)
        )
        stream_id = parse_socket_message(message).stream_id
        return msgspec.json.encode(
            parse_json_object(event.data) | ({"stream_id": stream_id} if stream_id else {})
        )

    def _create_capture_buffer(self) -> CaptureBuffer:
        """Create a capture buffer with status 101. Only the first one gets the handshake headers."""
        capture_buffer = CaptureBuffer(self._clock)
        capture_buffer.status = 101
        # The quota values in these headers would otherwise be recorded as a new sample on every turn.
        capture_buffer.response_headers = self._handshake_headers
        self._handshake_headers = {}
        return capture_buffer

    def _add_pending_response(self, message: bytes, original_request: Request | None) -> None:
        """Add a pending response if `message` is a `response.create` and recording is enabled.

        Above `_MAX_PENDING_RESPONSES`, one pending response is recorded as it is and removed.
        """
        if self._recorder_handle and (head := parse_socket_message(message)).is_response_request:
            self._recorder_handle.request_count += head.generate is not False
            self._pending_by_stream_id[head.stream_id].append(
                _PendingResponse(message, self._create_capture_buffer(), original_request)
            )
            if sum(map(len, self._pending_by_stream_id.values())) > _MAX_PENDING_RESPONSES:
                self._finish_oldest_response(next(iter(self._pending_by_stream_id)))

    def _capture_provider_message(self, message: bytes) -> None:
        """Add `message` to its stream's oldest pending response, or record it alone if there is none."""
        head = parse_socket_message(message)
        if pending_responses := self._pending_by_stream_id.get(head.stream_id):
            pending_responses[0].capture_buffer.add_chunk(to_sse_event(message))
            if head.is_terminal_event:
                self._finish_oldest_response(head.stream_id)
        elif self._recorder_handle:
            (capture_buffer := self._create_capture_buffer()).add_chunk(to_sse_event(message))
            self._recorder_handle.submit_capture(
                capture_buffer.build_capture(None, self._request.headers, b"")
            )

    def _finish_oldest_response(self, stream_id: str | None) -> None:
        """Remove the oldest pending response of `stream_id` and submit it to the recorder."""
        pending_response = self._pending_by_stream_id[stream_id].popleft()
        if not self._pending_by_stream_id[stream_id]:
            del self._pending_by_stream_id[stream_id]
        if self._recorder_handle:
            capture = pending_response.capture_buffer.build_capture(
                "responses", self._request.headers, pending_response.request_message
            )
            self._recorder_handle.submit_capture(capture, pending_response.original_request)


async def _send_frame(destination: _WebSocket, data: bytes, message_type: WSMsgType) -> None:
    """Send one frame to `destination`, or discard it if the connection is closed."""
    # The task that reads from `destination` detects a closed connection.
    with suppress(ConnectionError):
        await destination.send_frame(data, message_type)
