"""The Codex CLI's request format, error handling and launch configuration."""

import html
import json
import posixpath
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, Final

from ..quota import Quota
from ..turn import Role
from ..wire import (
    Capture,
    CapturedResponse,
    ModelRequest,
    as_object,
    as_text,
    encode_event,
    parse_json_object,
)
from ._agent import EMPTY_REQUEST, LaunchableAgent, RequestOrigin, find_first_group
from ._launch_plan import LaunchPlan, LaunchRequest, Route
from ._quotas import parse_codex_event_quotas, parse_codex_header_quotas

_TURN_METADATA_KEY: Final = "x-codex-turn-metadata"
_VERSION_PATTERN: Final = re.compile(r"\A[^/]+/([\w.-]+)")
_CWD_PATTERN: Final = re.compile(r"\A<environment_context>.*?<cwd>([^<]*)</cwd>", re.DOTALL)
_TITLE_REQUEST_PATTERN: Final = re.compile(
    r"\AGenerate a[^\n]{0,80}? title .{0,2000}?\nUser prompt:\n(.+)", re.DOTALL
)
_GROUP_ID_CHARACTERS: Final = 200

CODEX_PURPOSE_BY_THREAD_SOURCE: Final = {"thread_title": "title", "guardian_review": "review"}
"""The `Turn.purpose` for each `thread_source` that Codex reports in its requests and its rollouts."""


class Codex(LaunchableAgent):
    """The Codex CLI."""

    name = "codex"
    base_path = "/codex/v1"
    # Codex displays a 429 as "exceeded retry limit", and by default sends a request 30 times on a 5xx.
    shows_provider_errors = False

    def matches_headers(self, headers: Mapping[str, str]) -> bool:
        client_names = (headers.get("originator", ""), headers.get("user-agent", ""))
        return _TURN_METADATA_KEY in headers or any(
            client_name.lower().startswith("codex") for client_name in client_names
        )

    def parse_origin(
        self, headers: Mapping[str, str], request: ModelRequest = EMPTY_REQUEST
    ) -> RequestOrigin:
        # A WebSocket's headers describe only its first request, so the body's metadata takes precedence.
        body_metadata = as_text(as_object(request.fields.get("client_metadata")).get(_TURN_METADATA_KEY))
        metadata = parse_json_object(body_metadata or headers.get(_TURN_METADATA_KEY, "{}"))
        thread_source = as_text(metadata.get("thread_source")) or (
            "subagent" if "x-openai-subagent" in headers else "user"
        )
        role: Role = (
            "main" if thread_source == "user" else "subagent" if thread_source == "subagent" else "side"
        )
        is_compaction = metadata.get("request_kind") == "compaction"
        session_id = (
            as_text(metadata.get("session_id")) or headers.get("session-id") or headers.get("session_id")
        )
        thread_id = as_text(metadata.get("thread_id")) or headers.get("thread-id")
        cwd = find_first_group(_CWD_PATTERN, reversed(request.get_texts("user")))
        if thread_source == "thread_title":
            # A title request runs in a separate session. Only the prompt, in `group_id`, links it to the
            # session that it titles.
            session_id = thread_id = None
        return RequestOrigin(
            session_id=session_id,
            thread_id=None if thread_id == session_id else thread_id,
            role=role,
            purpose=CODEX_PURPOSE_BY_THREAD_SOURCE.get(thread_source)
            or ("compaction" if is_compaction else None),
            agent_version=find_first_group(_VERSION_PATTERN, [headers.get("user-agent", "")]),
            cwd=cwd and html.unescape(cwd),
            group_id=(self.find_first_prompt(request) or "").strip()[:_GROUP_ID_CHARACTERS] or None,
        )

    def is_subscription(self, headers: Mapping[str, str]) -> bool | None:
        return "chatgpt-account-id" in headers

    def is_prompt(self, text: str) -> bool:
        return not text.startswith(("<", "# AGENTS.md instructions"))

    def find_first_prompt(self, request: ModelRequest) -> str | None:
        """Return the first user prompt. For a title request, return the prompt that it quotes."""
        prompt = super().find_first_prompt(request)
        return find_first_group(_TITLE_REQUEST_PATTERN, [prompt or ""]) or prompt

    def parse_quotas(self, capture: Capture, response: CapturedResponse) -> Iterator[Quota]:
        yield from parse_codex_header_quotas(capture.response_headers, capture.started_at)
        for event in response.iter_events("error"):
            yield from parse_codex_header_quotas(as_object(event.get("headers")), capture.started_at)
        for event in response.iter_events("codex.rate_limits"):
            yield from parse_codex_event_quotas(event, capture.started_at)

    def get_default_route(self, environment: Mapping[str, str]) -> Route:
        if url := environment.get("OPENAI_BASE_URL"):
            return Route(url)
        return Route("https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex")

    def plan_launch(
        self, launch_request: LaunchRequest, relay_url: str, scratch_directory: str
    ) -> LaunchPlan:
        """Override only the provider's URL, because Codex finds resumable sessions by provider id."""
        settings = self.load_settings(launch_request)
        provider = as_text(settings.get("model_provider")) or "openai"
        route = self.get_default_route(launch_request.environment)
        if provider == "openai":
            url_key, url = "openai_base_url", as_text(settings.get("openai_base_url"))
            if route.subscription_url and (chatgpt_base_url := as_text(settings.get("chatgpt_base_url"))):
                route = Route(route.url, f"{chatgpt_base_url.rstrip('/')}/codex")
        else:
            provider_table = as_object(as_object(settings.get("model_providers")).get(provider))
            url_key, url = f"model_providers.{provider}.base_url", as_text(provider_table.get("base_url"))
            if not provider_table or "." in provider:
                reason = f"the base URL of Codex's model_provider {provider!r} cannot be set with --config"
                return LaunchPlan(arguments=launch_request.arguments, failure_reason=reason)
        return LaunchPlan(
            arguments=self.add_config_overrides(
                launch_request, [f"{url_key}={json.dumps(relay_url + self.base_path)}"]
            ),
            routes={self.base_path: Route(url) if url else route},
        )

    def add_config_overrides(self, launch_request: LaunchRequest, settings: Iterable[str]) -> list[str]:
        """Add `-c` options to the user's arguments.

        Args:
            launch_request: The user's invocation.
            settings: Overrides in the form `key=value`.

        Returns:
            The arguments, with `settings` inserted after the user's overrides, because the last one applies.
        """
        insert_index = max(
            (option_slice.stop for option_slice, _ in launch_request.iter_options("--config", "-c")),
            default=0,
        )
        override_arguments = (argument for setting in settings for argument in ("-c", setting))
        return [
            *launch_request.arguments[:insert_index],
            *override_arguments,
            *launch_request.arguments[insert_index:],
        ]

    def load_settings(self, launch_request: LaunchRequest) -> dict[str, Any]:
        """Load the configuration that Codex will use.

        Args:
            launch_request: The user's invocation.

        Returns:
            The system, user and profile files and the `--config` overrides, merged in that order.
        """
        profile_filenames = [
            f"{name}.config.toml" for _, name in launch_request.iter_options("--profile", "-p")
        ]
        user_filenames = (
            () if launch_request.has_flag("--ignore-user-config") else ("config.toml", *profile_filenames)
        )
        paths = [
            "/etc/codex/config.toml",
            *(posixpath.join(self.resolve_agent_home(launch_request), name) for name in user_filenames),
        ]
        overrides = (
            _parse_config_override(text) for _, text in launch_request.iter_options("--config", "-c")
        )
        return reduce(_merge_tables, [*map(launch_request.read_toml, paths), *overrides])

    def build_rejection(self, status: int, code: str, message: str) -> tuple[int, str, bytes]:
        """Build a plain-text error response without `code`. Every status but 426 becomes 400."""
        # Codex displays a plain-text 400 verbatim and never retries it. A 426 makes Codex fall back from
        # WebSocket to HTTP.
        return 426 if status == 426 else 400, "text/plain; charset=utf-8", message.encode()

    def build_interruption_event(self, code: str, message: str) -> bytes:
        """Build a `response.failed` event whose error code is `invalid_prompt`, whatever `code` is."""
        # With any other error code, Codex retries the request or replaces `message` with its own text.
        response = {"status": "failed", "error": {"code": "invalid_prompt", "message": message}}
        return encode_event({"type": "response.failed", "response": response})

    def build_limit_headers(self, used_percent: float, resets_at: int) -> dict[str, str]:
        return {
            "x-codex-primary-used-percent": f"{used_percent:.1f}",
            "x-codex-primary-window-minutes": "1440",
            "x-codex-primary-reset-at": str(resets_at),
        }


def _parse_config_override(text: str) -> dict[str, Any]:
    """Parse `key.path=value` into nested tables. A value that is not valid TOML is a string."""
    key, _, raw_value = text.partition("=")
    try:
        value = tomllib.loads(f"value={raw_value}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw_value.strip().strip("\"'")
    for name in reversed(key.strip().split(".")):
        value = {name: value}
    return as_object(value)


def _merge_tables(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Merge `override` into `base` recursively, without modifying either."""
    return base | {
        key: _merge_tables(as_object(base.get(key)), value) if isinstance(value, dict) else value
        for key, value in override.items()
    }
