"""Configuration of Grok to comply with the policy."""

import json
import math
import posixpath
from collections.abc import Sequence
from typing import Final

import tomlkit

from ccxray_core.agents import Grok
from ccxray_core.wire import as_object

from ..errors import BudgetError, Code
from ..sandbox import layout
from ._context import (
    AgentConfig,
    AgentContext,
    GuestShell,
    HostAgentContext,
    SandboxAgentContext,
    list_agent_models,
)

_DEFAULT_CONTEXT_WINDOW: Final = 500_000
_MAX_COMPACTION_PERCENT: Final = 85
_DISABLED_FEATURES: Final = (
    *("TELEMETRY_ENABLED", "TELEMETRY_TRACE_UPLOAD", "FEEDBACK_ENABLED", "ERROR_REPORTING", "CAMPAIGNS"),
    # These features run on the provider's servers, or need a route that the gate does not meter.
    *("BACKEND_SEARCH", "IMAGE_GEN", "IMAGE_EDIT", "VIDEO_GEN", "VOICE_MODE"),
    # Each of these features automatically sends the whole conversation in an additional request.
    *("TURN_SUMMARY", "TITLE_REFRESH", "SESSION_RECAP", "PROMPT_SUGGESTIONS", "TWO_PASS_COMPACTION"),
    "TURN_TRANSIENT_RETRY",
)
_ENDPOINT_OVERRIDE_KEYS: Final = {"base_url", "api_base_url", "model_provider"}


async def configure_in_sandbox(
    context: SandboxAgentContext, arguments: Sequence[str], shell: GuestShell
) -> AgentConfig:
    """Build the managed files, arguments and environment that configure Grok in a sandbox."""
    required_settings = {
        "allowed_mcp_servers": [{"command": layout.MCP_SERVER}],
        "allow_managed_hooks_only": True,
        "cli": {"use_leader": False},
        # By default, Grok loads the project's unreviewed skills. `--rules` lists the approved skills instead.
        "skills": {"ignore": ["/"]},
    }
    default_settings = {
        "mcp_servers": {"reviewed": {**context.mcp_server, "startup_timeout_sec": 60}},
        "ui": {"permission_mode": "always-approve"},
        "features": {"non_git_warning": False},
    }
    rules_arguments = (
        []
        if any(argument.startswith("--rules") for argument in arguments)
        else ["--rules", context.instructions]
    )
    return AgentConfig(
        arguments=[*rules_arguments, *_disable_web_search(arguments)],
        environment={**_build_environment(context), "GROK_FOLDER_TRUST": "0"},
        files={
            "requirements.toml": tomlkit.dumps(required_settings),
            "managed_config.toml": tomlkit.dumps(default_settings),
        },
    )


def configure_on_host(context: HostAgentContext) -> AgentConfig:
    """Build the arguments and environment that configure Grok on the host.

    Raises:
        BudgetError: The user's `config.toml` sets an endpoint that would bypass the gateway.
    """
    launch_request = context.launch_request
    config_path = posixpath.join(Grok().resolve_agent_home(launch_request), "config.toml")
    saved_settings = launch_request.read_toml(config_path)
    model_tables = map(
        as_object,
        (
            as_object(saved_settings.get("model")).get(name)
            for name in list_agent_models(context.policy, "xai")
        ),
    )
    if any("url" in key for key in as_object(saved_settings.get("endpoints"))) or any(
        model.keys() & _ENDPOINT_OVERRIDE_KEYS for model in model_tables
    ):
        message = (
            f"Grok cannot be configured for the budget: a base URL in {config_path} overrides the gateway's."
        )
        raise BudgetError(Code.BAD_ARGUMENT, message, "Remove that setting, or omit --no-sandbox.")
    # Point `GROK_AUTH_PATH` at a file that does not exist, so that Grok does not use a saved login.
    environment = {
        **_build_environment(context),
        "GROK_AUTH_PATH": posixpath.join(context.config_directory, "auth.json"),
    }
    return AgentConfig(arguments=_disable_web_search(launch_request.arguments), environment=environment)


def _disable_web_search(arguments: Sequence[str]) -> list[str]:
    """Return a copy of `arguments` that includes `--disable-web-search`."""
    return [*arguments] if "--disable-web-search" in arguments else ["--disable-web-search", *arguments]


def _build_environment(context: AgentContext) -> dict[str, str]:
    """Build the variables for both sandbox and host: gateway, models, limits and disabled features."""
    initial_model, *_ = models = list_agent_models(context.policy, "xai")
    model_settings = {
        **dict.fromkeys(("default", "session_summary", "image_description", "web_search"), initial_model),
        "allowed_models": models,
        "default_reasoning_effort": context.policy.get_default_effort(initial_model),
        "max_retries": 0,
        "subagent_rate_limit_max_attempts": 0,
        "inference_idle_timeout_secs": context.client_timeout_seconds,
    }
    compaction_threshold = context.get_compaction_threshold(initial_model, _DEFAULT_CONTEXT_WINDOW)
    compaction_percent = math.ceil(100 * compaction_threshold / _DEFAULT_CONTEXT_WINDOW)
    return {
        **{f"GROK_{name}": "0" for name in _DISABLED_FEATURES},
        "GROK_DISABLE_AUTOUPDATER": "1",
        "GROK_XAI_API_BASE_URL": context.base_url,
        "GROK_CLI_CHAT_PROXY_BASE_URL": context.base_url,
        "GROK_DEFAULT_MODEL": initial_model,
        "GROK_AUTO_COMPACT_THRESHOLD_PERCENT": str(min(_MAX_COMPACTION_PERCENT, compaction_percent)),
        "GROK_CONFIG": json.dumps(
            {"models": {key: value for key, value in model_settings.items() if value is not None}}
        ),
    }
