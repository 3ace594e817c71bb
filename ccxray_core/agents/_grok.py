"""The Grok CLI's request format, error handling and launch configuration."""

import posixpath
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Final

from ..quota import Quota
from ..turn import Role, Turn
from ..wire import Capture, CapturedResponse, ModelRequest, as_object, as_text, parse_json_object
from ._agent import EMPTY_REQUEST, LaunchableAgent, RequestOrigin, find_first_group
from ._launch_plan import LaunchPlan, LaunchRequest, Route
from ._quotas import parse_grok_quotas

_API_URL_VARIABLE: Final = "GROK_XAI_API_BASE_URL"
_LOGIN_URL_VARIABLE: Final = "GROK_CLI_CHAT_PROXY_BASE_URL"
_MAX_HEADLESS_MESSAGE_CHARACTERS: Final = 250
_LOGIN_BASE_PATH: Final = "/grok-login/v1"

_CWD_PATTERN: Final = re.compile(r"\A\s*<user_info>.*?\nWorkspace Path: ([^\n]+)", re.DOTALL)
_USER_QUERY_PATTERN: Final = re.compile(r"\A\s*<user_query>(.*)</user_query>", re.DOTALL)
_PURPOSE_BY_REQUEST_ID_PREFIX: Final = {
    "xai-turn-summary-": "summary",
    "xai-title-refresh-": "title",
    "xai-compact-": "compaction",
}


class Grok(LaunchableAgent):
    """The Grok CLI."""

    name = "grok"
    base_path = "/grok/v1"
    # Grok interprets a 401 as an expired login, and a 402 as an exhausted subscription quota.
    shows_provider_errors = False

    def matches_headers(self, headers: Mapping[str, str]) -> bool:
        return "x-grok-client-version" in headers or "grok-shell" in headers.get("user-agent", "")

    def parse_origin(
        self, headers: Mapping[str, str], request: ModelRequest = EMPTY_REQUEST
    ) -> RequestOrigin:
        session_id, group_id = (
            headers.get("x-grok-session-id") or None,
            headers.get("x-grok-conv-group-id") or None,
        )
        request_id = headers.get("x-grok-req-id", "")
        purpose = next(
            (name for prefix, name in _PURPOSE_BY_REQUEST_ID_PREFIX.items() if request_id.startswith(prefix)),
            None,
        )
        if as_object(request.fields.get("tool_choice")).get("name") == "session_title":
            purpose = "title"
        is_subagent = bool(session_id and group_id) and group_id != _derive_group_id(session_id or "")
        is_side_call = bool(purpose) or session_id is None or request_id.startswith("xai-")
        role: Role = "side" if is_side_call else "subagent" if is_subagent else "main"
        return RequestOrigin(
            session_id=None if is_subagent else session_id,
            thread_id=session_id if is_subagent else None,
            prompt_id=None if is_side_call else request_id or None,
            role=role,
            purpose=purpose,
            agent_version=headers.get("x-grok-client-version"),
            cwd=find_first_group(_CWD_PATTERN, request.get_texts("user")),
            group_id=group_id,
        )

    def is_in_session(self, origin: RequestOrigin, session_id: str) -> bool:
        return origin.session_id == session_id or origin.group_id == _derive_group_id(session_id)

    def is_subscription(self, headers: Mapping[str, str]) -> bool | None:
        # A subscription login uses a JSON Web Token, which starts with `eyJ`. An API key does not.
        return headers.get("authorization", "").startswith("Bearer eyJ")

    def is_prompt(self, text: str) -> bool:
        return "<user_query>" in text

    def find_first_prompt(self, request: ModelRequest) -> str | None:
        return find_first_group(_USER_QUERY_PATTERN, request.get_texts("user"))

    def parse_title(self, turn: Turn, response: CapturedResponse) -> str | None:
        """Return the `session_title` argument of a tool call, or else the reply's text, even if empty."""
        titles = (
            parse_json_object(call.arguments or "").get("session_title") for call in turn.tool_calls or ()
        )
        return next(filter(None, map(as_text, titles)), response.extract_text().strip())

    def parse_context_window(self, capture: Capture, model: str) -> int | None:
        header_value = capture.response_headers.get("x-grok-context-window", "")
        return int(header_value) if re.fullmatch(r"[1-9][0-9]{0,11}", header_value) else None

    def parse_quotas(self, capture: Capture, response: CapturedResponse) -> Iterable[Quota]:
        return () if capture.api else parse_grok_quotas(response.fields, capture.started_at)

    def may_truncate_message(self, headers: Mapping[str, str], message: str) -> bool:
        return (
            headers.get("x-grok-client-mode") != "headless" or len(message) > _MAX_HEADLESS_MESSAGE_CHARACTERS
        )

    def build_rejection(self, status: int, code: str, message: str) -> tuple[int, str, bytes]:
        """Build the error response, replacing the status 402 with 400."""
        # For a 402, Grok displays an offer to buy credits instead of `message`.
        return super().build_rejection(400 if status == 402 else status, code, message)

    def get_default_route(self, environment: Mapping[str, str]) -> Route:
        shared_url = environment.get("XAI_BASE_URL")
        return Route(
            environment.get(_API_URL_VARIABLE) or shared_url or "https://api.x.ai/v1",
            environment.get(_LOGIN_URL_VARIABLE) or shared_url or "https://cli-chat-proxy.grok.com/v1",
        )

    def plan_launch(
        self, launch_request: LaunchRequest, relay_url: str, scratch_directory: str
    ) -> LaunchPlan:
        path = posixpath.join(self.resolve_agent_home(launch_request), "config.toml")
        endpoints = as_object(launch_request.read_toml(path).get("endpoints"))
        if endpoints.keys() & {"xai_api_base_url", "cli_chat_proxy_base_url"}:
            reason = (
                f"{path} sets a base URL, which overrides the relay's "
                f"(set {_API_URL_VARIABLE} or {_LOGIN_URL_VARIABLE} instead)"
            )
            return LaunchPlan(arguments=launch_request.arguments, failure_reason=reason)
        route = self.get_default_route(launch_request.environment)
        return LaunchPlan(
            arguments=launch_request.arguments,
            environment={
                _API_URL_VARIABLE: relay_url + self.base_path,
                _LOGIN_URL_VARIABLE: relay_url + _LOGIN_BASE_PATH,
            },
            routes={
                self.base_path: Route(route.url),
                _LOGIN_BASE_PATH: Route(route.subscription_url or route.url),
            },
        )


def _derive_group_id(root_session_id: str) -> str:
    """Derive the group id that a root session shares with its subagents and title requests."""
    name = f"xai:grok-build:conversation-group:{root_session_id}"
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name.encode(errors="replace").decode()))
