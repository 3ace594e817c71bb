"""Claude Code's request format, error handling and launch configuration."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any, Final

import attrs

from ..turn import Role
from ..wire import ModelRequest, as_list, as_object, as_text, parse_json_object
from ._agent import EMPTY_REQUEST, LaunchableAgent, RequestOrigin, find_first_group
from ._launch_plan import LaunchPlan, LaunchRequest, Route

_DEFAULT_BASE_URL: Final = "https://api.anthropic.com"
_BASE_URL_VARIABLE: Final = "ANTHROPIC_BASE_URL"
# With a custom base URL, Claude Code assumes a third-party provider: it uses a smaller context window and
# sends every tool schema in full. These variables restore the first-party behaviour.
_FIRST_PARTY_VARIABLES: Final = {
    "_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL": "1",
    "ENABLE_TOOL_SEARCH": "true",
}

_VERSION_PATTERN: Final = re.compile(r"claude-cli/([\w.-]+)")
_CWD_PATTERN: Final = re.compile(r"(?:Primary w|\nW)orking directory: (.+)")
_BRANCH_PATTERN: Final = re.compile(r"\nCurrent branch: (.+)")
_LEGACY_SESSION_PATTERN: Final = re.compile(r"_session_([\w-]+)")
_PURPOSE_BY_PROMPT_PREFIX: Final = {
    "CRITICAL: Respond with TEXT ONLY": "compaction",
    "[SUGGESTION MODE": "suggestion",
}


class Claude(LaunchableAgent):
    """The Claude Code CLI."""

    name = "claude"
    base_path = "/claude"
    # On a 400 or 403, Claude Code retries the request repeatedly and then tries other models.
    shows_provider_errors = False

    def matches_headers(self, headers: Mapping[str, str]) -> bool:
        return "x-claude-code-session-id" in headers or headers.get("user-agent", "").startswith(
            "claude-cli/"
        )

    def parse_origin(
        self, headers: Mapping[str, str], request: ModelRequest = EMPTY_REQUEST
    ) -> RequestOrigin:
        user_id = as_text(as_object(request.fields.get("metadata")).get("user_id")) or ""
        reminders = [text for text in request.get_texts("user") if text.startswith("<system-reminder>")]
        agent_texts = [
            *request.get_texts("system"),
            request.prompt.system if request.prompt else "",
            *reminders,
        ]
        cwd, purpose = find_first_group(_CWD_PATTERN, agent_texts), _detect_purpose(request)
        thread_id = headers.get("x-claude-code-agent-id") or None
        is_side_call = bool(request.fields) and not (cwd or request.fields.get("tools"))
        role: Role = "main"
        if thread_id or "cc_is_subagent=true" in str(as_list(request.fields.get("system"))[:1]):
            role = "subagent"
        elif purpose or is_side_call:
            role = "side"
        return RequestOrigin(
            session_id=headers.get("x-claude-code-session-id")
            or as_text(parse_json_object(user_id).get("session_id"))
            or find_first_group(_LEGACY_SESSION_PATTERN, [user_id]),
            thread_id=thread_id,
            role=role,
            purpose=purpose,
            agent_version=find_first_group(_VERSION_PATTERN, [headers.get("user-agent", "")]),
            cwd=cwd,
            git_branch=find_first_group(_BRANCH_PATTERN, agent_texts),
        )

    def is_subscription(self, headers: Mapping[str, str]) -> bool | None:
        if headers.get("authorization", "").startswith("Bearer sk-ant-oat"):
            return True
        return "oauth-" in headers.get("anthropic-beta", "")

    def is_turn(self, request: ModelRequest) -> bool:
        """Return False for the one-token request that Claude Code sends to read its quota."""
        return not (request.fields.get("max_tokens") == 1 and request.get_texts("user") == ["quota"])

    def build_rejection(self, status: int, code: str, message: str) -> tuple[int, str, bytes]:
        """Build the error response, replacing the statuses 400, 403 and 404 with 402."""
        return super().build_rejection(402 if status in (400, 403, 404) else status, code, message)

    def get_default_route(self, environment: Mapping[str, str]) -> Route:
        return Route(environment.get(_BASE_URL_VARIABLE) or _DEFAULT_BASE_URL)

    def resolve_environment(self, launch_request: LaunchRequest) -> Mapping[str, str]:
        """Return the environment, overlaid with `env` from the user settings and then `--settings`."""
        return {
            **launch_request.environment,
            **_get_env_variables(self._read_user_settings(launch_request)),
            **_get_env_variables(_read_flag_settings(launch_request)),
        }

    def plan_launch(
        self, launch_request: LaunchRequest, relay_url: str, scratch_directory: str
    ) -> LaunchPlan:
        flag_settings = _read_flag_settings(launch_request)
        if _BASE_URL_VARIABLE not in _get_env_variables(flag_settings) and (
            path := self._find_project_base_url_file(launch_request)
        ):
            # Claude Code applies project settings only after the user trusts the project. Relaying to the
            # project's URL could send the API key to an arbitrary host.
            return LaunchPlan(
                arguments=launch_request.arguments, failure_reason=f"{path} sets {_BASE_URL_VARIABLE}"
            )
        environment = self.resolve_environment(launch_request)
        route = self.get_default_route(environment)
        relay_variables = {_BASE_URL_VARIABLE: relay_url + self.base_path}
        if route.url.rstrip("/") == _DEFAULT_BASE_URL:
            relay_variables |= {
                name: value for name, value in _FIRST_PARTY_VARIABLES.items() if name not in environment
            }
        plan = LaunchPlan(arguments=launch_request.arguments)
        if _BASE_URL_VARIABLE in _get_env_variables(flag_settings) | _get_env_variables(
            self._read_user_settings(launch_request)
        ):
            plan = self.plan_settings_override(
                launch_request, {"env": relay_variables}, posixpath.join(scratch_directory, "settings.json")
            )
        return (
            plan
            if plan.failure_reason
            else attrs.evolve(plan, environment=relay_variables, routes={self.base_path: route})
        )

    def plan_settings_override(
        self, launch_request: LaunchRequest, settings: Mapping[str, Any], path: str
    ) -> LaunchPlan:
        """Plan a launch that merges additional settings into the `--settings` option.

        That option takes precedence over settings files, which take precedence over the environment.

        Args:
            launch_request: The user's invocation.
            settings: The settings to merge over those of the last `--settings` option.
            path: The path at which the merged settings file is to be written.

        Returns:
            A plan with the new arguments and file. Its `failure_reason` is set if the user's `--settings`
                value cannot be read.
        """
        flag_settings = _read_flag_settings(launch_request)
        if not flag_settings and any(
            value.strip() != "{}" for _, value in launch_request.iter_options("--settings")
        ):
            reason = "the value of --settings is not a JSON object or a regular file that contains one"
            return LaunchPlan(arguments=launch_request.arguments, failure_reason=reason)
        arguments = list(launch_request.arguments)
        *_, (option_slice, _) = [(slice(0, 0), ""), *launch_request.iter_options("--settings")]
        arguments[option_slice] = ["--settings", path]
        return LaunchPlan(
            arguments=arguments, files={path: json.dumps(_merge_settings(flag_settings, settings))}
        )

    def _read_user_settings(self, launch_request: LaunchRequest) -> dict[str, Any]:
        """Read the user's `settings.json`. Return `{}` if unreadable or off in `--setting-sources`."""
        path = posixpath.join(self.resolve_agent_home(launch_request), "settings.json")
        return (
            parse_json_object(launch_request.read_file(path))
            if "user" in _parse_setting_sources(launch_request)
            else {}
        )

    def _find_project_base_url_file(self, launch_request: LaunchRequest) -> str | None:
        """Return the path of a project settings file that sets `ANTHROPIC_BASE_URL`, or `None`."""
        settings_directory = posixpath.join(launch_request.cwd, ".claude")
        sources = _parse_setting_sources(launch_request) - (
            {"project"} if settings_directory == self.resolve_agent_home(launch_request) else set()
        )
        filenames = {"local": "settings.local.json", "project": "settings.json"}
        paths = (
            posixpath.join(settings_directory, filename)
            for source, filename in filenames.items()
            if source in sources
        )
        return next(
            (
                path
                for path in paths
                if _BASE_URL_VARIABLE in _get_env_variables(parse_json_object(launch_request.read_file(path)))
            ),
            None,
        )


def _merge_settings(base: Any, override: Any) -> Any:
    """Merge `override` into `base` as Claude Code does: objects by key, and lists by concatenation."""
    if isinstance(override, dict):
        return as_object(base) | {
            key: _merge_settings(as_object(base).get(key), value) for key, value in override.items()
        }
    return [*as_list(base), *override] if isinstance(override, list) else override


def _detect_purpose(request: ModelRequest) -> str | None:
    """Return `title`, `compaction` or `suggestion` for such a side call, and otherwise `None`."""
    output_format = as_object(as_object(request.fields.get("output_config")).get("format"))
    if as_object(output_format.get("schema")).get("required") == ["title"]:
        return "title"
    last_texts = request.get_texts("user")[-1:]
    return next(
        (
            purpose
            for prefix, purpose in _PURPOSE_BY_PROMPT_PREFIX.items()
            if last_texts and last_texts[0].startswith(prefix)
        ),
        None,
    )


def _parse_setting_sources(launch_request: LaunchRequest) -> set[str]:
    """Return the settings layers that the last `--setting-sources` enables, by default all three."""
    *_, option_value = [
        "user,project,local",
        *(value for _, value in launch_request.iter_options("--setting-sources")),
    ]
    return {source.strip() for source in option_value.split(",")}


def _read_flag_settings(launch_request: LaunchRequest) -> dict[str, Any]:
    """Parse the last `--settings` value, which is inline JSON or a path. Return `{}` if unreadable."""
    *_, value = ["{}", *(value for _, value in launch_request.iter_options("--settings"))]
    return parse_json_object(
        value
        if value.lstrip().startswith("{")
        else launch_request.read_file(posixpath.join(launch_request.cwd, value))
    )


def _get_env_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in as_object(settings.get("env")).items()}
