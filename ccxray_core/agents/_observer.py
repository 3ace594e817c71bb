"""Conversion of captured exchanges to observations.

Most fields of a turn come from its own exchange. The others come from bounded caches of earlier exchanges,
because a request that continues a response omits the earlier context, and some requests do not identify their
session.
"""

from collections import OrderedDict
from typing import Final, Literal

import attrs

from ..observation import Bodies, Observation, Title
from ..redact import extract_credentials, redact_headers
from ..turn import Prompt, Turn
from ..wire import Capture, CapturedResponse, ModelRequest, as_count, parse_request
from ._agent import Agent, RequestOrigin
from ._registry import detect_agent

_MAX_CACHE_ENTRIES: Final = 256
_MAX_TITLE_CHARACTERS: Final = 2_000
_PROMPT_MATCH_CHARACTERS: Final = 200


@attrs.frozen
class _ThreadContext:
    """The properties of a conversation that its later requests may omit."""

    prompt: Prompt | None = None
    cwd: str | None = None
    git_branch: str | None = None
    first_prompt: str | None = None


@attrs.frozen
class _UnattributedTurn:
    """A turn whose request has a group id but no session id.

    Attributes:
        turn: The turn.
        title: The generated title, for a title request.
        first_prompt: The request's first prompt. For a title request, it identifies the titled conversation.
    """

    turn: Turn
    title: str | None
    first_prompt: str | None


class Observer:
    """Converts one client's captured exchanges to observations for the history.

    Pass the exchanges to `observe` in the order in which they ended. An instance is not thread-safe.
    """

    def __init__(self) -> None:
        self._context_by_response: OrderedDict[str, _ThreadContext] = OrderedDict()
        self._context_by_session: OrderedDict[str, _ThreadContext] = OrderedDict()
        self._session_by_group: OrderedDict[str, str] = OrderedDict()
        self._unattributed_by_group: OrderedDict[str, list[_UnattributedTurn]] = OrderedDict()

    def observe(self, capture: Capture) -> list[Observation]:
        """Extract the turn, tool results, titles and quotas from one exchange.

        Args:
            capture: The completed exchange.

        Returns:
            The observation of `capture`, followed by one for each earlier turn whose session `capture`
                identifies. Those turns are repeated with `session_id` set. A prewarm request, a quota probe
                and an error with no response id give an observation with no turn.
        """
        credentials = extract_credentials(capture.request_headers)
        return [
            attrs.evolve(observation, credentials=credentials)
            for observation in self._build_observations(capture)
        ]

    def _build_observations(self, capture: Capture) -> list[Observation]:
        """Return the result of `observe` without credentials, and update the caches from `capture`."""
        agent, response = detect_agent(capture.request_headers), CapturedResponse(capture)
        quotas = tuple(agent.parse_quotas(capture, response))
        if capture.api is None:
            return [Observation(quotas=quotas)]
        request_body = capture.decode_request()
        request = parse_request(request_body or b"", agent.name)
        origin = agent.parse_origin(capture.request_headers, request)
        session_id = origin.session_id or self._session_by_group.get(origin.group_id or "")
        thread_context = self._update_thread_context(agent, request, origin, session_id)
        turn, status = response.parse_turn(), _get_effective_status(capture, response)
        can_continue = capture.status == 101 or request.fields.get("store") is not False
        if turn.response_id and capture.api == "responses" and can_continue:
            self._context_by_response.pop(request.previous_response_id or "", None)
            _store_bounded(self._context_by_response, turn.response_id, thread_context)
        observation = Observation(
            quotas=quotas,
            results=request.results,
            rate_limited=[(session_id or "", capture.started_at)] if status == 429 else (),
        )
        if not agent.is_turn(request) or (status >= 300 and turn.response_id is None):
            return [observation]

        turn = _add_request_metadata(
            turn, capture, agent, request, attrs.evolve(origin, session_id=session_id), thread_context
        )
        title = None
        if origin.purpose == "title":
            # A tool call in a title response is only structured output. No tool runs, so drop the call.
            title, turn = agent.parse_title(turn, response), attrs.evolve(turn, tool_calls=())
        titles: list[Title] = []
        if origin.session_id is None and origin.group_id:
            unattributed = _UnattributedTurn(turn, title, agent.find_first_prompt(request))
            if session_id:
                titles = self._match_title(unattributed, session_id)
            else:
                pending_turns = self._unattributed_by_group.get(origin.group_id, [])[-_MAX_CACHE_ENTRIES:]
                _store_bounded(self._unattributed_by_group, origin.group_id, [*pending_turns, unattributed])
        elif session_id and (text := title or (thread_context.first_prompt if turn.role == "main" else None)):
            titles = [Title(session_id=session_id, text=text, is_given=bool(title))]
        bodies = (
            _build_bodies(capture, request_body, response)
            if request_body is not None and capture.is_whole
            else None
        )
        return [
            attrs.evolve(observation, turns=[turn], titles=titles, bodies=bodies),
            *self._attribute_pending_turns(origin),
        ]

    def _update_thread_context(
        self, agent: Agent, request: ModelRequest, origin: RequestOrigin, session_id: str | None
    ) -> _ThreadContext:
        """Fill in the context that `request` omits from the caches, and cache it for a main turn."""
        previous_context = self._context_by_response.get(request.previous_response_id or "", _ThreadContext())
        session_context = self._context_by_session.get(session_id or "", _ThreadContext())
        first_prompt = (agent.find_first_prompt(request) or "").strip()[:_MAX_TITLE_CHARACTERS] or None
        thread_context = _ThreadContext(
            _merge_prompt(previous_context.prompt, request),
            origin.cwd or previous_context.cwd or session_context.cwd,
            origin.git_branch or session_context.git_branch,
            previous_context.first_prompt or first_prompt,
        )
        if session_id and origin.role == "main":
            # Prefer the cached `first_prompt`, because compaction replaces it with a summary.
            thread_context = attrs.evolve(
                thread_context, first_prompt=session_context.first_prompt or thread_context.first_prompt
            )
            _store_bounded(self._context_by_session, session_id, attrs.evolve(thread_context, prompt=None))
        return thread_context

    def _attribute_pending_turns(self, origin: RequestOrigin) -> list[Observation]:
        """If `origin` is a main turn, map its group to its session and return the group's pending turns.

        Those turns are removed from the cache, and each becomes an observation with `session_id` set.
        """
        session_id, group_id = origin.session_id, origin.group_id
        if not (session_id and group_id and origin.role == "main"):
            return []
        _store_bounded(self._session_by_group, group_id, session_id)
        cwd = self._context_by_session[session_id].cwd
        return [
            Observation(
                turns=[
                    attrs.evolve(unattributed.turn, session_id=session_id, cwd=unattributed.turn.cwd or cwd)
                ],
                titles=self._match_title(unattributed, session_id),
            )
            for unattributed in self._unattributed_by_group.pop(group_id, [])
        ]

    def _match_title(self, unattributed: _UnattributedTurn, session_id: str) -> list[Title]:
        """Return the title in `unattributed` if it was generated for the first prompt of `session_id`.

        A subagent's task also gets a title in the same group, and that title must not name the session.
        """
        first_prompt = self._context_by_session.get(session_id, _ThreadContext()).first_prompt
        if (
            unattributed.title
            and unattributed.first_prompt
            and first_prompt
            and first_prompt[:_PROMPT_MATCH_CHARACTERS]
            == unattributed.first_prompt[:_PROMPT_MATCH_CHARACTERS]
        ):
            return [Title(session_id=session_id, text=unattributed.title, is_given=True)]
        return []


def _store_bounded[Value](cache: OrderedDict[str, Value], key: str, value: Value) -> None:
    """Store `value` as the newest entry of `cache`, evicting the oldest beyond `_MAX_CACHE_ENTRIES`."""
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _MAX_CACHE_ENTRIES:
        cache.popitem(last=False)


def _merge_prompt(previous_prompt: Prompt | None, request: ModelRequest) -> Prompt | None:
    """Combine `previous_prompt` with the tools and instructions of a continuing `request`.

    A leading developer message in such a request is conversation content, not the system prompt, so only
    changed `instructions` replace the system prompt.
    """
    if previous_prompt is None or request.prompt is None:
        return previous_prompt or request.prompt
    tools = {tool.name: tool for tool in (*previous_prompt.tools, *request.prompt.tools)}
    instructions = request.fields.get("instructions")
    is_system_unchanged = not isinstance(instructions, str) or previous_prompt.system.startswith(instructions)
    return Prompt(
        system=previous_prompt.system if is_system_unchanged else request.prompt.system,
        tools=tuple(tools.values()),
    )


def _get_effective_status(capture: Capture, response: CapturedResponse) -> int:
    """Return the HTTP status or, for a WebSocket, the status of the first `error` event.

    The result is 200 if no response or no `error` event arrived, and 400 for an event with no status.
    """
    if capture.status != 101:
        return capture.status or 200
    error_statuses = (
        as_count(event.get("status", event.get("status_code"))) or 400
        for event in response.iter_events("error")
    )
    return next(error_statuses, 200)


def _add_request_metadata(
    turn: Turn,
    capture: Capture,
    agent: Agent,
    request: ModelRequest,
    origin: RequestOrigin,
    thread_context: _ThreadContext,
) -> Turn:
    """Return `turn` with the provider, agent, session, prompt and timing of its request."""
    model, headers = turn.model or request.model, capture.response_headers
    provider: Literal["anthropic", "openai", "xai"] = "openai"
    if capture.api == "messages":
        provider = "anthropic"
    elif agent.name == "grok" or (model or "").startswith("grok"):
        provider = "xai"
    return attrs.evolve(
        turn,
        # A WebSocket's request id belongs to the handshake, not to any one response.
        request_id=None
        if capture.status == 101
        else headers.get("request-id") or headers.get("x-request-id"),
        provider=provider,
        model=model,
        agent=agent.name,
        agent_version=origin.agent_version,
        is_subscription=agent.is_subscription(capture.request_headers),
        session_id=origin.session_id,
        thread_id=origin.thread_id,
        prompt_id=origin.prompt_id,
        role=origin.role,
        purpose=origin.purpose,
        cwd=thread_context.cwd,
        git_branch=thread_context.git_branch,
        prompt=thread_context.prompt,
        context_window=agent.parse_context_window(capture, model or ""),
        started_at=capture.started_at,
        duration_seconds=capture.duration_seconds,
    )


def _build_bodies(capture: Capture, request: bytes, response: CapturedResponse) -> Bodies:
    return Bodies(
        request=request,
        response=response.body,
        request_headers=redact_headers(capture.request_headers),
        response_headers=redact_headers(capture.response_headers),
        timeline=response.timeline,
    )
