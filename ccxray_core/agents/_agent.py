"""Base classes of the agents. `Agent` itself implements the behaviour for an unrecognized client."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Final

import attrs
import msgspec

from ..quota import Quota
from ..turn import Role, Turn
from ..wire import Capture, CapturedResponse, ModelRequest, as_text, encode_event, parse_json_object
from ._launch_plan import LaunchPlan, LaunchRequest, Route
from ._models import is_short_context_model
from ._quotas import parse_anthropic_quotas
from ._specs import AGENTS

EMPTY_REQUEST: Final = ModelRequest()

_CONTEXT_BETA_PATTERN: Final = re.compile(r"\bcontext-(\d{1,4})([km])-")


@attrs.frozen(kw_only=True)
class RequestOrigin:
    """The session, thread and purpose of a request.

    All attributes except `group_id` are copied to the `Turn`. `None` means unknown or not applicable.

    Attributes:
        session_id: The id of the root session.
        thread_id: The id of the subagent's thread.
        prompt_id: The id of the user prompt that the request serves.
        role: `main`, `subagent` or `side`.
        purpose: The purpose of a request that is not a step of the task, such as `title` or `compaction`.
        agent_version: The agent's version.
        cwd: The agent's working directory.
        git_branch: The current Git branch.
        group_id: A key shared with the root session's requests, which links a request that has no
            `session_id` to that session.
    """

    session_id: str | None = None
    thread_id: str | None = None
    prompt_id: str | None = None
    role: Role | None = None
    purpose: str | None = None
    agent_version: str | None = None
    cwd: str | None = None
    git_branch: str | None = None
    group_id: str | None = None


class Agent:
    """Client-specific parsing of requests and formatting of errors, with defaults for any client.

    Attributes:
        name: The agent's name, or `None` for an unrecognized client.
        shows_provider_errors: False if the client hides or retries a provider's error, so that the error must
            be converted with `build_rejection`.
    """

    name: ClassVar[str | None] = None
    shows_provider_errors: ClassVar[bool] = True

    def parse_origin(
        self, headers: Mapping[str, str], request: ModelRequest = EMPTY_REQUEST
    ) -> RequestOrigin:
        """Determine the session, thread and purpose of a request.

        Args:
            headers: The request headers, with names in lower case.
            request: The parsed body. If omitted, only `headers` are used.

        Returns:
            The origin, with `None` for each field that the request does not reveal.
        """
        return RequestOrigin()

    def is_in_session(self, origin: RequestOrigin, session_id: str) -> bool:
        """Return whether `origin` is the root session `session_id` or one of its subagents."""
        return origin.session_id == session_id

    def is_subscription(self, headers: Mapping[str, str]) -> bool | None:
        """Return whether `headers` carry a subscription login, or `None` if that is unknown."""
        return None

    def is_turn(self, request: ModelRequest) -> bool:
        """Return whether `request` is a turn, and not a connection prewarm or a quota probe."""
        return not request.is_prewarm

    def is_prompt(self, text: str) -> bool:
        """Return whether the user typed `text`, a user-role text. Clients wrap injected text in tags."""
        return not text.lstrip().startswith("<")

    def find_first_prompt(self, request: ModelRequest) -> str | None:
        """Return the first prompt in `request` that the user typed, or `None` if there is none."""
        return next(filter(self.is_prompt, request.get_texts("user")), None)

    def parse_title(self, turn: Turn, response: CapturedResponse) -> str | None:
        """Extract the generated session title from the response to a `title` request.

        Args:
            turn: The parsed response.
            response: The captured response.

        Returns:
            The title, which is `None` or empty if the response has none.
        """
        return as_text(parse_json_object(response.extract_text()).get("title"))

    def parse_context_window(self, capture: Capture, model: str) -> int | None:
        """Read the size of the context window that one exchange declares.

        Args:
            capture: The exchange.
            model: The name of the model that was called.

        Returns:
            The size in tokens, or `None` if none is declared or `model` does not support it.
        """
        beta_match = _CONTEXT_BETA_PATTERN.search(capture.request_headers.get("anthropic-beta", ""))
        if beta_match is None or is_short_context_model(model):
            return None
        return int(beta_match[1]) * (1_000 if beta_match[2] == "k" else 1_000_000)

    def parse_quotas(self, capture: Capture, response: CapturedResponse) -> Iterable[Quota]:
        """Extract the account's quota samples from an exchange.

        Args:
            capture: The exchange.
            response: Its decompressed response.

        Returns:
            One sample for each usage window that the response reports.
        """
        return parse_anthropic_quotas(capture)

    def may_truncate_message(self, headers: Mapping[str, str], message: str) -> bool:
        """Return whether the client that sent `headers` may truncate the rejection `message`."""
        return False

    def build_rejection(self, status: int, code: str, message: str) -> tuple[int, str, bytes]:
        """Build an error response that the client displays and does not retry.

        Args:
            status: The intended HTTP status. An agent substitutes another if its client mishandles this one.
            code: The machine-readable error code.
            message: The text to display.

        Returns:
            The HTTP status, the content type and the body.
        """
        # With any other `error_type`, Claude Code responds to a 402 by trying other models.
        error_type = "billing_error" if status == 402 else "invalid_request_error"
        error = {"message": message, "type": error_type, "param": None, "code": code}
        # Anthropic's error body is OpenAI's plus a top-level `type`, so this body serves both.
        return status, "application/json", msgspec.json.encode({"type": "error", "error": error})

    def build_interruption_event(self, code: str, message: str) -> bytes:
        """Build the terminal error event for an interrupted stream.

        Args:
            code: The machine-readable error code.
            message: The text to display.

        Returns:
            One encoded server-sent event.
        """
        error = {"code": code, "message": message, "param": None}
        # The documented event is flat, but OpenAI's and Anthropic's SDKs read a nested `error` object.
        nested_error = {"type": "invalid_request_error", **error}
        return encode_event({"type": "error", "sequence_number": 0, **error, "error": nested_error})

    def build_limit_headers(self, used_percent: float, resets_at: int) -> dict[str, str]:
        """Build the response headers that make the client display a daily limit.

        Args:
            used_percent: The percentage of the limit that is used.
            resets_at: The time at which the limit resets, in Unix seconds.

        Returns:
            The headers, which are empty if the client has no such display.
        """
        return {}


class LaunchableAgent(Agent, ABC):
    """An agent CLI that can be detected from its headers and launched through the relay.

    Attributes:
        name: The agent's name, which is also its command and its key in `AGENTS`.
        base_path: The path that is appended to the relay's URL in the agent's base URL setting.
    """

    name: ClassVar[str]
    base_path: ClassVar[str]

    @abstractmethod
    def matches_headers(self, headers: Mapping[str, str]) -> bool:
        """Return whether `headers`, with names in lower case, identify this agent."""

    @abstractmethod
    def get_default_route(self, environment: Mapping[str, str]) -> Route:
        """Return the upstream that `environment` selects when no settings file overrides it."""

    @abstractmethod
    def plan_launch(
        self, launch_request: LaunchRequest, relay_url: str, scratch_directory: str
    ) -> LaunchPlan:
        """Plan a launch in which the agent calls the relay and otherwise behaves as usual.

        Args:
            launch_request: The user's invocation.
            relay_url: The relay's base URL.
            scratch_directory: The directory for any files that the plan needs.

        Returns:
            The plan. Its `failure_reason` is set if the agent cannot be routed through the relay.
        """

    def resolve_environment(self, launch_request: LaunchRequest) -> Mapping[str, str]:
        """Return the environment variables that are in effect for the agent under `launch_request`."""
        return launch_request.environment

    def resolve_agent_home(self, launch_request: LaunchRequest) -> str:
        """Return the agent's configuration directory under `launch_request`."""
        spec = AGENTS[self.name]
        return launch_request.resolve_agent_home(spec.home_variable, spec.home_directory_name)


def find_first_group(pattern: re.Pattern[str], texts: Iterable[str]) -> str | None:
    """Return group 1, stripped, of the first match of `pattern` in `texts`, or `None`."""
    return next((match[1].strip() for text in texts if (match := pattern.search(text))), None)
