"""The lifecycle of one request in the relay: authentication, admission, forwarding and recording.

An exchange runs in its own task, separate from the client's connection, so that it outlives a client that
disconnects. The provider bills the response regardless, and only the terminal event reports the usage.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Final

import anyio
import attrs
from aiohttp import web

from ..clock import Clock
from ..text import escape_for_display
from ..turn import Turn
from ..wire import (
    MAX_BODY_BYTES,
    MAX_CAPTURE_BYTES,
    Api,
    StreamParser,
    WireError,
    create_stream_parser,
    detect_api,
    parse_response_body,
)
from ._capacity import CapacityTracker
from ._capture_buffer import CaptureBuffer
from ._http import Request, Response, remove_hop_by_hop_header_pairs, remove_hop_by_hop_headers
from ._inbound import Upload, extract_token, has_loopback_host, parse_request_head
from ._protocols import AdmittedRequest, Gate, Interceptor, PassThrough, RelayFailure, UpstreamResult
from ._recorder import RecorderHandle
from ._upstream import StreamingResponse, UpstreamClient, UpstreamError
from ._websocket import WebSocketProxy, create_client_websocket

_TERMINAL_EVENT_TIMEOUT_SECONDS: Final = 5
# With no hold to settle, reading after a disconnect only pays for tokens that the user has cancelled. This
# grace period still captures the usage of a response that was almost complete when its agent exited.
_UNGATED_DISCONNECT_GRACE_SECONDS: Final = 2
_log: Final = logging.getLogger("ccxray_core.relay")


@attrs.frozen
class TokenBinding:
    """The gate and recorder handle that serve the requests of one token.

    Attributes:
        gate: The admission control, or a `PassThrough` for none.
        recorder_handle: The handle that records the exchanges, or None to record nothing.
    """

    gate: Gate | PassThrough
    recorder_handle: RecorderHandle | None = None


@attrs.frozen(kw_only=True)
class RelayConfig:
    """The configuration and resources that all exchanges of one relay share. See `open_relay`."""

    find_token_binding: Callable[[str], TokenBinding | None]
    build_rejection: Callable[[Request, RelayFailure], Response]
    upstream: UpstreamClient
    capacity: CapacityTracker
    token_in_path: bool
    allow_any_host: bool
    clock: Clock
    disconnect_grace_seconds: float
    interceptor: Interceptor | None


class Exchange:
    """One client request and its response.

    Attributes:
        response: The response for the HTTP handler to return. A streamed one has already been written.
        completed: The event that is set when `run` ends.
    """

    def __init__(self, raw_request: web.BaseRequest, config: RelayConfig) -> None:
        self.response: web.StreamResponse = web.Response(status=503)
        self.completed = anyio.Event()
        self._raw_request, self._config = raw_request, config
        self._request = parse_request_head(raw_request)
        self._cancel_scope = anyio.CancelScope()
        self._disconnect_grace_seconds = config.disconnect_grace_seconds
        self._is_client_disconnected = self._was_sent = self._was_finish_called = False
        self._stream_parser: StreamParser | None = None
        self._turn = Turn()
        self._capture_buffer = CaptureBuffer(config.clock)
        self._original_request: Request | None = None
        self._streamed_upload: Upload | None = None

    def handle_disconnect(self) -> None:
        """Cancel the exchange: after the grace period if the request was sent, otherwise at once."""
        self._is_client_disconnected = True
        grace_seconds = self._disconnect_grace_seconds if self._was_sent else 0
        self._cancel_scope.deadline = min(self._cancel_scope.deadline, anyio.current_time() + grace_seconds)

    async def run(self) -> None:
        """Check the Host header and token, process the request, and set `completed`."""
        try:
            provided_token, request = extract_token(self._request, in_path=self._config.token_in_path)
            if not (self._config.allow_any_host or has_loopback_host(request)):
                self._reject_request(
                    RelayFailure("foreign_host", "the Host header is not a loopback address")
                )
            elif (token_binding := self._config.find_token_binding(provided_token)) is None:
                self._reject_request(
                    RelayFailure("bad_token", "the token is missing or does not belong to this launch")
                )
            else:
                self._request = request
                request_tracker = (
                    token_binding.recorder_handle.track_request()
                    if token_binding.recorder_handle
                    else nullcontext()
                )
                with request_tracker, self._config.capacity.release_capacity_on_exit(self):
                    await self._dispatch_request(token_binding.gate, token_binding.recorder_handle)
        except Exception as error:
            # An exception must not reach the relay's task group, which every other agent shares.
            _log.error("A request failed inside the relay: %s", escape_for_display(repr(error)))
            _log.debug("Traceback of the failed request", exc_info=True)
            if self.response.prepared:
                self._close_client_connection()
            else:
                self._reject_request(RelayFailure("internal", type(error).__name__))
        finally:
            self.completed.set()

    async def _dispatch_request(
        self, gate: Gate | PassThrough, recorder_handle: RecorderHandle | None
    ) -> None:
        """Admit the request, respond to it or forward it, and record it if it was sent."""
        decision: RelayFailure | Response | AdmittedRequest | Request | None = None
        api = detect_api(self._request.method, self._request.target)
        if recorder_handle and api:
            recorder_handle.request_count += 1
        with self._cancel_scope:
            decision = await self._admit_request(gate, api)
        if isinstance(decision, RelayFailure):
            self._reject_request(decision)
        elif isinstance(decision, Response):
            self._set_response(decision)
        elif isinstance(decision, Request) and self._request.is_websocket_upgrade:
            await self._proxy_websocket(decision, recorder_handle)
        elif decision is not None:
            try:
                await (
                    self._forward_admitted_request(decision)
                    if isinstance(decision, AdmittedRequest)
                    else self._proxy_http(decision)
                )
            finally:
                outbound = decision.outbound if isinstance(decision, AdmittedRequest) else decision
                if recorder_handle and self._was_sent:
                    body = (
                        self._streamed_upload.get_received_body() if self._streamed_upload else outbound.body
                    )
                    recorder_handle.submit_capture(
                        self._capture_buffer.build_capture(api, outbound.headers, body),
                        self._original_request,
                    )

    async def _admit_request(
        self, gate: Gate | PassThrough, api: Api | None
    ) -> RelayFailure | Response | AdmittedRequest | Request:
        """Reserve capacity, read the body, and apply the interceptor and then `gate`.

        Returns:
            A `RelayFailure` or `Response` if nothing is to be sent, an `AdmittedRequest` from a gate, or the
                outbound `Request` of a `PassThrough`.
        """
        is_ungated, head = isinstance(gate, PassThrough), self._request
        if head.is_websocket_upgrade and not is_ungated:
            return RelayFailure("upgrade", "WebSocket is not relayed")
        interceptor = self._config.interceptor if api else None
        should_review = interceptor and interceptor.should_review(head.headers)
        upload = Upload(self._raw_request, MAX_CAPTURE_BYTES if is_ungated else MAX_BODY_BYTES)
        # The decompressed size is unknown in advance, so such a body reserves `upload.limit_bytes`.
        will_decompress = "content-encoding" in head.headers and (should_review or not is_ungated)
        capacity = self._config.capacity
        if capacity_failure := capacity.reserve_capacity(
            self, upload.limit_bytes if will_decompress else upload.max_memory_bytes
        ):
            return capacity_failure
        if isinstance(gate, PassThrough) and upload.can_stream and not should_review:
            # No gate or interceptor needs the complete body, so it is streamed to the provider.
            self._streamed_upload = upload
            return gate.build_outbound_request(head)
        body = await upload.read()
        if isinstance(body, RelayFailure):
            return body
        if not will_decompress:
            capacity.reserve_capacity(self, len(body))
        request = attrs.evolve(head, body=body)
        if api and interceptor and should_review:
            review_result = await self._review_request(request, api, interceptor)
            if isinstance(review_result, RelayFailure):
                return review_result
            request = review_result
        if isinstance(gate, PassThrough):
            return gate.build_outbound_request(request)
        decision = await gate.admit_request(request, self._config.upstream)
        if will_decompress and isinstance(decision, AdmittedRequest):
            capacity.reserve_capacity(self, len(decision.outbound.body))
        return decision

    async def _review_request(
        self, request: Request, api: Api, interceptor: Interceptor
    ) -> Request | RelayFailure:
        """Return `request` with any edit by `interceptor` applied, or the interceptor's rejection.

        The turn's timing restarts, and the original of an edited request is saved for recording.
        """
        decision = await interceptor.review_request(request, api)
        # Restart the timing, so that the turn's duration excludes the time spent in review.
        self._capture_buffer = CaptureBuffer(self._config.clock)
        if not isinstance(decision, bytes):
            return decision or request
        self._original_request = request
        headers = {name: value for name, value in request.headers.items() if name != "content-encoding"}
        return attrs.evolve(request, headers=headers, body=decision)

    async def _proxy_http(self, outbound: Request) -> None:
        """Send the ungated `outbound` request, and copy each response chunk to the client unparsed."""
        if self._is_client_disconnected:
            return
        self._cancel_scope = anyio.CancelScope()
        self._disconnect_grace_seconds = _UNGATED_DISCONNECT_GRACE_SECONDS
        self._was_sent = True
        if upload := self._streamed_upload:
            length_header = {"content-length": str(self._raw_request.content_length)}
            outbound = attrs.evolve(outbound, headers={**outbound.headers, **length_header})
        try:
            with self._cancel_scope:
                async with self._config.upstream.stream_response(
                    outbound, allow_compression=True, body_stream=upload
                ) as upstream_response:
                    headers = upstream_response.get_raw_headers()
                    self._capture_buffer.status = upstream_response.status
                    self._capture_buffer.response_headers = dict(headers)
                    self.response = web.StreamResponse(
                        status=upstream_response.status, headers=remove_hop_by_hop_header_pairs(headers)
                    )
                    await self._write_to_client(b"")
                    async for chunk in upstream_response.iter_raw_chunks():
                        self._capture_buffer.add_chunk(chunk)
                        await self._write_to_client(chunk)
                    # End the response now, before the recording thread competes for the GIL.
                    await self._write_to_client(b"", is_last=True)
        except UpstreamError as error:
            self._was_sent = error.was_sent
            if self.response.prepared:
                self._close_client_connection()
            else:
                failure = RelayFailure("cut_off" if error.was_sent else "unreachable", str(error))
                self._reject_request((upload and upload.failure) or failure)
        finally:
            if upload and not upload.is_complete and self._capture_buffer.status is None:
                # A provider does not process a request whose body is incomplete.
                self._was_sent = False

    async def _proxy_websocket(self, outbound: Request, recorder_handle: RecorderHandle | None) -> None:
        """Connect to the provider's WebSocket and proxy it, or forward the handshake's rejection."""
        if self._is_client_disconnected:
            return
        self._cancel_scope = anyio.CancelScope()
        self._disconnect_grace_seconds = _UNGATED_DISCONNECT_GRACE_SECONDS
        try:
            with self._cancel_scope:
                async with self._config.upstream.open_websocket(outbound) as (
                    handshake_response,
                    provider_websocket,
                ):
                    headers = {
                        name: value
                        for name, value in remove_hop_by_hop_headers(handshake_response.headers).items()
                        if not name.startswith("sec-websocket-")
                    }
                    if provider_websocket is None:
                        self._capture_buffer.status = handshake_response.status
                        self._capture_buffer.response_headers = headers
                        if recorder_handle and handshake_response.status == 429:
                            recorder_handle.submit_capture(
                                self._capture_buffer.build_capture("responses", outbound.headers, b"")
                            )
                        self._set_response(
                            Response(handshake_response.status, headers, handshake_response.body)
                        )
                        return
                    self.response = client_websocket = create_client_websocket(provider_websocket)
                    client_websocket.headers.update(headers)
                    await client_websocket.prepare(self._raw_request)
                    self._was_sent = True
                    config = self._config
                    websocket_proxy = WebSocketProxy(
                        self._request, headers, recorder_handle, config.clock, config.interceptor
                    )
                    await websocket_proxy.relay_messages(
                        client_websocket, provider_websocket, self._disconnect_grace_seconds
                    )
        except UpstreamError as error:
            self._reject_request(RelayFailure("unreachable", str(error)))

    async def _forward_admitted_request(self, admitted_request: AdmittedRequest) -> None:
        """Send `admitted_request` within its timeout, and call its `finish` on every code path."""
        self._cancel_scope = anyio.move_on_after(admitted_request.timeout_seconds)
        failure: RelayFailure | None = RelayFailure(
            "cut_off", "the request was cancelled before the response ended"
        )
        try:
            with self._cancel_scope:
                if not self._is_client_disconnected and admitted_request.timeout_seconds > 0:
                    await self._send_request(admitted_request)
                    failure = None
            if failure and not self._is_client_disconnected:
                timeout_seconds = round(max(0.0, admitted_request.timeout_seconds), 1)
                failure = RelayFailure(
                    "cut_off", f"the request's deadline passed after {timeout_seconds:g} s"
                )
        except UpstreamError as error:
            self._was_sent = error.was_sent
            failure = RelayFailure("cut_off" if error.was_sent else "unreachable", str(error))
        except WireError as error:
            failure = RelayFailure("cut_off", str(error))
        finally:
            was_result_reported = self._was_finish_called
            if not was_result_reported:
                await self._report_result(
                    admitted_request, failure or RelayFailure("cut_off", "the stream ended early")
                )
        if self._stream_parser is not None:
            await self._end_stream(admitted_request, self._stream_parser, failure)
        elif failure and not was_result_reported:
            self._set_response(admitted_request.build_failure_response(failure))

    async def _send_request(self, admitted_request: AdmittedRequest) -> None:
        """Send `admitted_request.outbound`. Forward an event stream, or else set `response` to the body."""
        self._was_sent = True
        async with self._config.upstream.stream_response(admitted_request.outbound) as upstream_response:
            self._capture_buffer.status = upstream_response.status
            self._capture_buffer.response_headers = upstream_response.headers
            if upstream_response.is_event_stream:
                await self._forward_stream(admitted_request, upstream_response)
                return
            self._capture_buffer.add_chunk(body := await upstream_response.read())
        if 200 <= upstream_response.status < 300:
            self._turn = parse_response_body(
                detect_api(admitted_request.outbound.method, admitted_request.outbound.target), body
            )
        await self._report_result(admitted_request, None)
        self._set_response(
            admitted_request.rewrite_response(
                Response(
                    upstream_response.status,
                    admitted_request.rewrite_headers(upstream_response.headers),
                    body,
                )
            )
        )

    async def _forward_stream(
        self, admitted_request: AdmittedRequest, upstream_response: StreamingResponse
    ) -> None:
        """Forward complete events to the client, reporting the result before each terminal event."""
        self._stream_parser = stream_parser = create_stream_parser(
            detect_api(admitted_request.outbound.method, admitted_request.outbound.target)
        )
        self.response = web.StreamResponse(
            status=upstream_response.status,
            headers=admitted_request.rewrite_headers(upstream_response.headers),
        )
        await self._write_to_client(b"")
        async for chunk in upstream_response.iter_decoded_chunks():
            self._capture_buffer.add_chunk(chunk)
            previous_terminal_event_count = stream_parser.terminal_event_count
            events = stream_parser.feed(chunk)
            if stream_parser.terminal_event_count > previous_terminal_event_count:
                await self._report_result(admitted_request, None)
            if events := admitted_request.rewrite_events(events):
                await self._write_to_client(events)

    async def _end_stream(
        self, admitted_request: AdmittedRequest, stream_parser: StreamParser, failure: RelayFailure | None
    ) -> None:
        """End the client's stream, with the gate's terminal event if the provider sent none.

        Close the connection instead if the stream failed and has no terminal event, or if the write times
        out.
        """
        terminal_event = None
        if not stream_parser.terminal_event_count:
            terminal_event = admitted_request.build_terminal_event(
                failure or RelayFailure("cut_off", "the stream ended early")
            )
        should_abort = failure and not terminal_event and not stream_parser.terminal_event_count
        with anyio.move_on_after(_TERMINAL_EVENT_TIMEOUT_SECONDS) as write_scope:
            await self._write_to_client(
                terminal_event or stream_parser.buffered_bytes, is_last=not should_abort
            )
        if write_scope.cancelled_caught or should_abort:
            self._close_client_connection()

    async def _report_result(self, admitted_request: AdmittedRequest, failure: RelayFailure | None) -> None:
        """Call `admitted_request.finish`, shielded from cancellation."""
        self._was_finish_called = True
        if self._stream_parser is not None:
            self._turn = self._stream_parser.billed_turn
        with anyio.CancelScope(shield=True):
            await admitted_request.finish(
                UpstreamResult(
                    was_sent=self._was_sent,
                    status=self._capture_buffer.status,
                    turn=self._turn,
                    failure=failure,
                )
            )

    async def _write_to_client(self, data: bytes, *, is_last: bool = False) -> None:
        """Write `data`, preceded by the headers on the first call. Do nothing after a disconnect.

        A connection error is not raised: it is handled as the client's disconnect.
        """
        if self._is_client_disconnected:
            return
        try:
            if not self.response.prepared:
                await self.response.prepare(self._raw_request)
            if is_last:
                await self.response.write_eof(data)
            elif data:
                await self.response.write(data)
        except ConnectionError:
            self.handle_disconnect()

    def _reject_request(self, failure: RelayFailure) -> None:
        """Set `response` to the error response for `failure`."""
        self._set_response(self._config.build_rejection(self._request, failure))

    def _set_response(self, response: Response) -> None:
        self.response = web.Response(status=response.status, headers=response.headers, body=response.body)

    def _close_client_connection(self) -> None:
        if self._raw_request.transport is not None:
            self._raw_request.transport.close()
