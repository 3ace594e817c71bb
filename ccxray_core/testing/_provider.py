"""A scripted model provider that listens on a loopback socket and records billed usage."""

import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, date, datetime
from email.utils import formatdate
from typing import Any, Final

import anyio
import attrs
import msgspec
from aiohttp import WSMsgType, web

from ..clock import SYSTEM_CLOCK, Clock
from ..relay import parse_bearer_token, serve_http
from ..service import Service
from ..wire import MAX_CAPTURE_BYTES, Api, WireError, decode_body, detect_api, encode_event, parse_json_object
from ._chat import build_completion, build_completion_chunks, build_embeddings_response
from ._messages import build_message, build_message_events, find_request_error
from ._script import JsonObject, Step, apply_fault, build_response, build_response_events

_SCRIPTED_STATUS_MESSAGE: Final = "The fake provider returned HTTP {}, as scripted."
_COUNTED_FIELDS: Final = ("input", "instructions", "tools", "text")
_COUNT_PARAMETERS: Final = {
    "/responses/input_tokens": "model input instructions tools text tool_choice parallel_tool_calls "
    "reasoning truncation",
    "/v1/messages/count_tokens": "model messages system tools tool_choice thinking output_config "
    "context_management cache_control speed",
}
_ID_PREFIXES: Final[dict[Api | None, str]] = {"messages": "msg_", "chat": "chatcmpl-"}


@attrs.frozen
class Received:
    """A request that a `FakeProvider` received.

    Attributes:
        method: The HTTP method, or `WS` for a WebSocket message, which has its handshake's path and headers.
        path: The URL's path.
        headers: The request headers, with lowercase names.
        body: The decoded JSON body, or an empty dict if the body is not a JSON object.
        query: The URL's query string.
    """

    method: str
    path: str
    headers: Mapping[str, str]
    body: dict[str, Any]
    query: str = ""


@attrs.frozen
class Billed:
    """The usage that a `FakeProvider` billed for one response.

    Attributes:
        response_id: The response's id.
        day: The UTC date of the request, by the provider's time.
        input_tokens: All input tokens, cached or not.
        output_tokens: All output tokens, including reasoning.
        cached_tokens: The part of `input_tokens` that was read from the cache.
        cache_write_tokens: The part of `input_tokens` that was written to the cache.
    """

    response_id: str
    day: date
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class FakeProvider(Service):
    """A scripted provider on loopback, which runs inside a `with` or `async with` block.

    It serves Responses (over HTTP and WebSocket), Messages, the token count endpoints of both, Chat
    Completions and embeddings. Its attributes may be changed while it runs.

    To point a policy at it, set `base_url` in `[providers.openai]` or `[providers.xai]` to its `base_url`,
    or in `[providers.anthropic]` to its `url`.

    Args:
        script: The steps to execute in order, after which every reply is "Done.", or a function that returns
            the step for each request.
        input_tokens: The initial value of the attribute `input_tokens`.
        api_key: The initial value of the attribute `api_key`.
        clock: The initial value of the attribute `clock`.

    Attributes:
        url: The server's origin. It is set when the server starts.
        base_url: `url` followed by `/v1`.
        input_tokens: The input token count of every request, or None for one token per four bytes of input.
        api_key: The only API key that is accepted, or None to accept any key.
        clock: The source of the provider's time.
        date: A fixed provider time that overrides `clock`, or None to use `clock`.
        count_status: The HTTP status of the token count endpoints.
        count_until: A predicate. The token count endpoints respond only once it returns True.
        websocket_status: The HTTP status of a WebSocket handshake. Any status but 101 rejects it.
        pages: The JSON value to return for a GET request, by path.
        received: The requests received, in order.
        bill: The usage billed for each response, in order.
    """

    url: str
    base_url: str
    count_status: int
    websocket_status: int

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Received], Step] = (),
        *,
        input_tokens: int | None = None,
        api_key: str | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.input_tokens = input_tokens
        self.api_key = api_key
        self.clock = clock
        self.date: datetime | None = None
        self.count_status = 200
        self.count_until: Callable[[], bool] = lambda: True
        self.websocket_status = 101
        self.pages: dict[str, object] = {}
        self.received: list[Received] = []
        self.bill: list[Billed] = []
        self._response_numbers = itertools.count(1)
        self.play(script)

    def play(self, script: Iterable[Step] | Callable[[Received], Step]) -> None:
        """Replace the script, discarding any remaining steps.

        Args:
            script: The steps to execute in order, or a function that returns the step for each request.
        """
        if callable(script):
            self._get_next_step = script
        else:
            steps = deque(script)
            self._get_next_step = lambda _request: steps.popleft() if steps else Step()

    @property
    def generations(self) -> list[Received]:
        """The received generation requests, excluding token counts and prewarm requests."""
        return [
            request
            for request in self.received
            if request.method != "GET"
            and detect_api("POST", request.path)
            and request.body.get("generate") is not False
        ]

    def billed_tokens(self, day: date | None = None) -> int:
        """Sum the billed input and output tokens.

        Args:
            day: The UTC date to sum, or None for all dates.

        Returns:
            The number of tokens.
        """
        return sum(row.input_tokens + row.output_tokens for row in self.bill if day in (None, row.day))

    @asynccontextmanager
    async def _serve(self) -> AsyncIterator[None]:
        async with serve_http(self._handle_request) as port:
            self.url = f"http://127.0.0.1:{port}"
            self.base_url = f"{self.url}/v1"
            yield

    def _get_time(self) -> float:
        return self.date.timestamp() if self.date else self.clock.now()

    def _count_input_tokens(self, body: Mapping[str, Any]) -> int:
        """Return `input_tokens` or, if that is None, one token per four bytes of the input in `body`."""
        if self.input_tokens is not None:
            return self.input_tokens
        fields = ("messages", "system", "tools") if "messages" in body else _COUNTED_FIELDS
        return len(msgspec.json.encode([body.get(field) for field in fields])) // 4

    def _build_json_response(
        self, value: object, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> web.Response:
        date = formatdate(self._get_time(), usegmt=True)
        return web.json_response(value, status=status, headers={"date": date, **(headers or {})})

    def _build_error_response(
        self, status: int, message: str, headers: Mapping[str, str] | None = None
    ) -> web.Response:
        return self._build_json_response(_build_error_body(message), status, headers)

    async def _handle_request(self, http_request: web.BaseRequest) -> web.StreamResponse:
        """Record and authenticate `http_request`, and dispatch it by method and path."""
        headers = {name.lower(): value for name, value in http_request.headers.items()}
        try:
            body = parse_json_object(
                decode_body(await http_request.content.read(), headers.get("content-encoding"))
            )
        except WireError as error:
            return self._build_error_response(400, f"Bad request: {error}.")
        request = Received(http_request.method, http_request.path, headers, body, http_request.query_string)
        self.received.append(request)
        key = parse_bearer_token(headers) or headers.get("x-api-key", "")
        if self.api_key not in (None, key):
            return self._build_error_response(401, f"The API key {key} is invalid.")
        for path, parameters in _COUNT_PARAMETERS.items():
            if http_request.method == "POST" and http_request.path.endswith(path):
                return await self._handle_token_count(body, parameters.split())
        if detect_api(http_request.method, http_request.path) == "messages" and (
            error_message := find_request_error(body)
        ):
            return self._build_error_response(400, error_message)
        if detect_api(http_request.method, http_request.path):
            return await self._handle_generation(http_request, request)
        if "upgrade" in headers and http_request.path.endswith("/responses"):
            return await self._handle_websocket(http_request, request)
        if http_request.method == "GET" and http_request.path in self.pages:
            return self._build_json_response(self.pages[http_request.path])
        return self._build_error_response(404, "There is no such route.")

    async def _handle_token_count(
        self, body: Mapping[str, Any], allowed_parameters: list[str]
    ) -> web.Response:
        await _wait_until(self.count_until)
        if unknown_parameters := body.keys() - allowed_parameters:
            return self._build_error_response(400, f"Unknown parameter: {min(unknown_parameters)}.")
        if self.count_status != 200:
            return self._build_error_response(self.count_status, "Counting failed, as scripted.")
        return self._build_json_response(
            {"object": "response.input_tokens", "input_tokens": self._count_input_tokens(body)}
        )

    def _execute_next_step(self, request: Received) -> tuple[Step, JsonObject]:
        """Consume the next step, bill it, and return it with its Responses object.

        A prewarm request consumes no step. Neither a prewarm nor a 4xx status other than 408 is billed.
        """
        is_prewarm, now = request.body.get("generate") is False, self._get_time()
        step = Step([], output_tokens=0) if is_prewarm else self._get_next_step(request)
        if (api := detect_api(request.method, request.path)) == "embeddings":
            step = attrs.evolve(step, output_tokens=0)
        input_tokens = (
            self._count_input_tokens(request.body) if step.input_tokens is None else step.input_tokens
        )
        response = build_response(step, request.body, next(self._response_numbers), input_tokens, now)
        response["id"] = response["id"].replace("resp_", _ID_PREFIXES.get(api, "resp_"))
        if not is_prewarm and (not 400 <= step.status < 500 or step.status == 408):
            day, output_tokens = (
                datetime.fromtimestamp(now, UTC).date(),
                response["usage"]["total_tokens"] - input_tokens,
            )
            cache_tokens = step.cached_tokens, step.cache_write_tokens
            self.bill.append(Billed(response["id"], day, input_tokens, output_tokens, *cache_tokens))
        return step, response

    async def _handle_generation(
        self, http_request: web.BaseRequest, request: Received
    ) -> web.StreamResponse:
        """Respond to a generation request in its API's format, applying the step's fault."""
        step, response = self._execute_next_step(request)
        if step.status != 200:
            return self._build_error_response(
                step.status, _SCRIPTED_STATUS_MESSAGE.format(step.status), step.headers
            )
        id_header, encode = "x-request-id", encode_event
        match detect_api(request.method, request.path):
            case "messages":
                response_body, id_header = build_message(response, step), "request-id"
                content_events, terminal_events = build_message_events(response_body, step)
            case "chat":
                response_body = build_completion(response, step, request.body.get("n") or 1)
                encode = _encode_chunk
                content_events, terminal_events = build_completion_chunks(response_body, step, request.body)
            case "embeddings":
                response_body = build_embeddings_response(response, step, request.body)
                content_events, terminal_events = [], []
            case _:
                response_body = apply_fault(response, step)
                events = build_response_events(response_body)
                content_events, terminal_events = events[:-1], events[-1:]
        headers = {id_header: f"req_{response['id']}", **step.headers}
        if not request.body.get("stream") or step.fault == "drop":
            await _wait_for_step(step)
            if step.fault in ("drop", "cut", "eof"):
                _close_connection(http_request)
            return self._build_json_response(response_body, headers=headers)
        headers |= {"content-type": "text/event-stream", "date": formatdate(self._get_time(), usegmt=True)}
        stream = web.StreamResponse(headers=headers)
        await stream.prepare(http_request)
        await _stream_events(
            http_request, step, content_events, terminal_events, lambda event: stream.write(encode(event))
        )
        return stream

    async def _handle_websocket(
        self, http_request: web.BaseRequest, handshake: Received
    ) -> web.StreamResponse:
        """Accept a WebSocket, and respond to each `response.create` message with one step."""
        if self.websocket_status != 101:
            return self._build_error_response(
                self.websocket_status, _SCRIPTED_STATUS_MESSAGE.format(self.websocket_status)
            )
        socket = web.WebSocketResponse(max_msg_size=MAX_CAPTURE_BYTES)
        await socket.prepare(http_request)
        async for message in socket:
            body = parse_json_object(message.data) if message.type is WSMsgType.TEXT else {}
            if body.get("type") != "response.create":
                continue
            self.received.append(request := attrs.evolve(handshake, method="WS", body=body))
            step, response = self._execute_next_step(request)
            if step.status != 200:
                error = _build_error_body(_SCRIPTED_STATUS_MESSAGE.format(step.status))
                await socket.send_json({**error, "status": step.status, "headers": dict(step.headers)})
            elif step.fault == "drop":
                _close_connection(http_request)
            else:
                events = build_response_events(apply_fault(response, step))
                await _stream_events(http_request, step, events[:-1], events[-1:], socket.send_json)
                if step.fault == "eof":
                    await socket.close()
        return socket


def _encode_chunk(event: Mapping[str, object]) -> bytes:
    """Encode a Chat Completions chunk as a server-sent event. An empty `event` becomes `[DONE]`."""
    return b"data: %b\n\n" % (msgspec.json.encode(event) if event else b"[DONE]")


def _build_error_body(message: str) -> JsonObject:
    return {"type": "error", "error": {"message": message, "type": "error", "param": None, "code": None}}


async def _stream_events(
    http_request: web.BaseRequest,
    step: Step,
    content_events: list[JsonObject],
    terminal_events: list[JsonObject],
    send: Callable[[JsonObject], Awaitable[None]],
) -> None:
    """Send a stream's events through `send`, applying the extra events, delay and fault of `step`."""
    for event in (content_events[0], *step.events, *content_events[1:]):
        await send(event)
    await _wait_for_step(step)
    if step.fault == "cut":
        _close_connection(http_request)
    elif step.fault != "eof":
        for event in terminal_events:
            await send(event)


async def _wait_for_step(step: Step) -> None:
    """Sleep for `step.delay_seconds`, then wait for `step.until` if it is not None."""
    await anyio.sleep(step.delay_seconds)
    if step.until is not None:
        await _wait_until(step.until.is_set)


async def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        await anyio.sleep(0.005)


def _close_connection(http_request: web.BaseRequest) -> None:
    if http_request.transport is not None:
        http_request.transport.close()
