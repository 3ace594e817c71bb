"""Configuration of Codex to comply with the policy.

In a sandbox the settings are system-wide files that are mounted read-only. On the host they are command-line
flags. The user's `config.toml` is never written, so the preferences that Codex saves there persist.
"""

import json
import posixpath
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, Final

import tomlkit

from ccxray_core.agents import AGENTS, Codex

from ..errors import Code, SandboxError
from ..policy import Policy
from ..sandbox import layout
from ._context import (
    AgentConfig,
    AgentContext,
    GuestShell,
    HostAgentContext,
    SandboxAgentContext,
    list_agent_models,
)

_LIST_MODELS_ARGUMENTS: Final = ("debug", "models", "--bundled")
_LIST_MODELS_SCRIPT: Final = (
    f'CODEX_HOME=$(mktemp -d) && codex {" ".join(_LIST_MODELS_ARGUMENTS)}; rm -r "$CODEX_HOME"'
)
_READ_CONFIG_SCRIPT: Final = 'mkdir -p "$CODEX_HOME"; timeout 5 head -c 1000000 "$CODEX_HOME/config.toml"'
# This id must stay constant, because `resume --last` finds only the sessions with the same provider id.
_PROVIDER_ID: Final = "codex-api"
_SKIP_GIT_CHECK_FLAG: Final = "--skip-git-repo-check"
_DISABLED_FEATURES: Final = (
    # These features need network access, or a provider route that the gate does not meter.
    *("plugins", "remote_plugin", "apps", "hooks", "tool_suggest", "skill_mcp_dependency_install"),
    *("image_generation", "browser_use", "computer_use", "in_app_voice"),
    # A daemon would keep an earlier launch's token.
    *("daemon_auto_start", "daemon_updates"),
    # These features request a costlier service tier, or retry requests automatically.
    *("fast_mode", "ultrafast_mode", "unbounded_connection_retries"),
)


_OPT_OUT_SETTINGS: Final = {
    "web_search": "disabled",
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
}


async def configure_in_sandbox(
    context: SandboxAgentContext, arguments: Sequence[str], shell: GuestShell
) -> AgentConfig:
    """Build the system-wide files and the arguments that configure Codex in a sandbox.

    The agent's own `config.toml` is ignored if it is invalid.
    """
    saved_config = await shell.run_script(_READ_CONFIG_SCRIPT)
    bundled_models = await shell.run_script_once(_LIST_MODELS_SCRIPT)
    required_settings = {
        **_build_required_settings(context, f"/etc/{AGENTS['codex'].system_directory_name}"),
        "allowed_web_search_modes": ["disabled"],
        # Only a server with this name and this command may start.
        "mcp_servers": {"reviewed": {"identity": {"command": layout.MCP_SERVER}}},
    }
    # Without `required`, the first turn can start before the server's tools are available.
    mcp_server = {**context.mcp_server, "required": True, "startup_timeout_sec": 60, "tool_timeout_sec": 130}
    default_settings = {
        **_OPT_OUT_SETTINGS,
        "model": list_agent_models(context.policy, "openai")[0],
        # Codex's own sandbox cannot start inside this one, which already provides the isolation.
        "sandbox_mode": "danger-full-access",
        "approval_policy": "never",
        "mcp_servers": {"reviewed": mcp_server},
        "developer_instructions": context.instructions,
        # By default, Codex also loads the project's skills and its bundled skills, which are unreviewed.
        "skills": {"include_instructions": False, "bundled": {"enabled": False}},
        "projects": {str(context.project_directory): {"trust_level": "trusted"}},
    }
    try:
        saved_settings = tomllib.loads(saved_config.decode("utf-8-sig"))
    except ValueError, RecursionError:
        saved_settings = {}
    overrides = _format_config_overrides(
        _build_preference_overrides(context.policy, {"model": default_settings["model"], **saved_settings})
    )
    return AgentConfig(
        arguments=[
            *(argument for override in overrides for argument in ("-c", override)),
            *_add_skip_git_check_flag(list(arguments)),
        ],
        files={
            "requirements.toml": tomlkit.dumps(required_settings),
            "config.toml": tomlkit.dumps(default_settings),
            "models.json": _build_model_catalog(context, bundled_models),
        },
    )


def configure_on_host(context: HostAgentContext) -> AgentConfig:
    """Build the flags and the model catalog that configure Codex on the host.

    The configured provider has its own `env_key`, so Codex does not use a saved login.
    """
    launch_request, config_directory = context.launch_request, context.config_directory
    bundled_models = context.query_agent(_LIST_MODELS_ARGUMENTS, {"CODEX_HOME": config_directory})
    settings = {
        **_build_required_settings(context, config_directory),
        **_OPT_OUT_SETTINGS,
        **_build_preference_overrides(context.policy, Codex().load_settings(launch_request)),
    }
    # Leave hooks enabled on the host, where the user may rely on them for security.
    del settings["features"]["hooks"]
    return AgentConfig(
        arguments=Codex().add_config_overrides(launch_request, _format_config_overrides(settings)),
        files={"models.json": _build_model_catalog(context, bundled_models)},
    )


def _build_required_settings(context: AgentContext, config_directory: str) -> dict[str, Any]:
    """Build the settings that the user cannot override: provider, model catalog and disabled features."""
    provider = {
        "name": "codex-api",
        "base_url": context.base_url,
        "env_key": "OPENAI_API_KEY",
        "request_max_retries": 0,
        "stream_max_retries": 0,
        "stream_idle_timeout_ms": context.client_timeout_seconds * 1000,
    }
    return {
        "model_provider": _PROVIDER_ID,
        "model_catalog_json": posixpath.join(config_directory, "models.json"),
        "check_for_update_on_startup": False,
        "model_providers": {_PROVIDER_ID: provider},
        "features": dict.fromkeys(_DISABLED_FEATURES, False),
    }


def _build_preference_overrides(policy: Policy, saved_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return replacements for the model and reasoning effort in `saved_settings` that `policy` forbids.

    If `saved_settings` has no model, the result sets one.
    """
    overrides: dict[str, Any] = {}
    if (model := saved_settings.get("model")) not in (models := list_agent_models(policy, "openai")):
        overrides["model"] = model = models[0]
    allowed_efforts, effort = (
        policy.get_model(model).reasoning_efforts,
        saved_settings.get("model_reasoning_effort"),
    )
    if allowed_efforts and effort is not None and effort not in allowed_efforts:
        overrides["model_reasoning_effort"] = policy.get_default_effort(model)
    return overrides


def _format_config_overrides(settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Flatten `settings` to the `dotted.key=value` strings that Codex's `-c` option accepts."""
    return [
        assignment
        for key, value in settings.items()
        for assignment in (
            _format_config_overrides(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else [f"{prefix}{key}={tomlkit.item(value).as_string()}"]
        )
    ]


def _add_skip_git_check_flag(arguments: list[str]) -> list[str]:
    """Return `arguments` with `--skip-git-repo-check` after any `exec` subcommand that lacks it.

    The user has approved the project directory, but `codex exec` has no setting that skips this check.
    """
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    exec_index = next((index for index, argument in enumerate(options) if argument in ("exec", "e")), None)
    if exec_index is None or _SKIP_GIT_CHECK_FLAG in options:
        return arguments
    return [*arguments[: exec_index + 1], _SKIP_GIT_CHECK_FLAG, *arguments[exec_index + 1 :]]


def _build_model_catalog(context: AgentContext, bundled_models: bytes) -> str:
    """Return a JSON catalog of the policy's OpenAI models, based on `bundled_models`.

    Raise `SandboxError` if `bundled_models` is not a valid catalog.
    """
    try:
        entries_by_slug = {entry["slug"]: entry for entry in json.loads(bundled_models)["models"]}
        ranked_names = enumerate(list_agent_models(context.policy, "openai"))
        return json.dumps(
            {
                "models": [
                    _build_catalog_entry(name, rank, context, entries_by_slug) for rank, name in ranked_names
                ]
            }
        )
    except (ValueError, LookupError, TypeError) as error:
        raise SandboxError(Code.SANDBOX_FAILED, "Codex did not list its models.") from error


def _build_catalog_entry(
    name: str, rank: int, context: AgentContext, entries_by_slug: Mapping[str, Any]
) -> dict[str, Any]:
    """Build the catalog entry of the model `name`, with the policy's efforts and context limits."""
    policy, model = context.policy, context.policy.get_model(name)
    # A model that is not in the bundled catalog uses the standard request format, which every model accepts.
    fallback_entry = next(entry for entry in entries_by_slug.values() if not entry.get("use_responses_lite"))
    entry = entries_by_slug.get(name) or {**fallback_entry, "slug": name, "display_name": name}
    level_by_effort = {level["effort"]: level for level in entry["supported_reasoning_levels"]}
    efforts = list(level_by_effort) if model.reasoning_efforts is None else model.reasoning_efforts
    context_window = model.context_window or entry["context_window"]
    return {
        **entry,
        "description": f"Pool {model.pool}: {policy.get_pool_ceiling(model.pool):,} tokens a day",
        "visibility": "list",
        "priority": rank,
        "supported_reasoning_levels": [
            level_by_effort.get(effort, {"effort": effort, "description": ""}) for effort in efforts
        ],
        "default_reasoning_level": policy.get_default_effort(name),
        "context_window": context_window,
        "max_context_window": context_window,
        "auto_compact_token_limit": context.get_compaction_threshold(name, context_window),
        **dict.fromkeys(("upgrade", "availability_nux", "default_service_tier")),
        **{key: [] for key in ("service_tiers", "additional_speed_tiers")},
    }
