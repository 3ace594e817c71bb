"""Configuration that points each real agent CLI at the fake provider."""

import json
import os

import pytest
import tomlkit

TASK = "Do the demo"


def set_up_claude(machine, tools=1):
    """Configure Claude Code, and return the arguments that add an MCP server with `tools` tools."""
    machine.environment |= {
        "ANTHROPIC_BASE_URL": f"{machine.provider.url}/base",
        "ANTHROPIC_API_KEY": "dummy",
    }
    servers = json.dumps({"mcpServers": {"demo": machine.build_mcp_server_config(tools)}})
    return ["--allowedTools", "Bash,Read,Edit,Agent,mcp__demo__echo", "--mcp-config", servers]


def classify_claude_request(request):
    if "x-claude-code-agent-id" in request.headers:
        return "child"
    return "compaction" if "TEXT ONLY" in json.dumps(request.body["messages"][-1]) else "main"


def set_up_codex(machine, **settings):
    disabled_features = ("plugins", "remote_plugin", "apps", "daemon_auto_start", "daemon_updates")
    default_settings = {
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "sandbox_mode": "danger-full-access",
        "approval_policy": "never",
        "features": dict.fromkeys(disabled_features, False),
        "mcp_servers": {"demo": machine.build_mcp_server_config()},
        "chatgpt_base_url": f"{machine.provider.url}/backend-api/",
        "projects": {str(machine.project): {"trust_level": "trusted"}},
    }
    machine.write(".codex/config.toml", tomlkit.dumps(default_settings | settings))
    machine.environment |= {"OPENAI_BASE_URL": f"{machine.provider.url}/base/v1", "CODEX_API_KEY": "dummy"}


def build_custom_provider_settings(machine):
    table = {"name": "Own", "base_url": f"{machine.provider.url}/own/v1", "env_key": "CODEX_API_KEY"}
    return {"model_provider": "own", "model_providers": {"own": table}}


def classify_codex_request(request):
    metadata = json.loads(request.body["client_metadata"]["x-codex-turn-metadata"])
    if metadata["request_kind"] == "compaction":
        return "compaction"
    return "child" if metadata["thread_source"] == "subagent" else "main"


def set_up_grok(machine):
    machine.write(
        ".grok/config.toml", tomlkit.dumps({"mcp_servers": {"demo": machine.build_mcp_server_config()}})
    )
    machine.environment |= {"XAI_BASE_URL": f"{machine.provider.url}/base/v1", "XAI_API_KEY": "dummy"}


def classify_grok_request(request):
    if not request.headers["x-grok-session-id"]:
        return "title" if TASK in json.dumps(request.body) else "child's title"
    if "x-grok-turn-idx" not in request.headers:
        return "compaction" if "compact" in request.headers["x-grok-req-id"] else "side"
    return "child" if "Child task" in json.dumps(request.body["input"][:5]) else "main"


CODEX_READY_TEXT = "Ask Codex to do anything"


@pytest.fixture
def agent_cli_environment(backend):
    if "TEST_AGENT_CLIS" not in os.environ:
        pytest.skip("needs the agent CLIs: set TEST_AGENT_CLIS")
    return {"PATH": f"{os.path.abspath(os.environ['TEST_AGENT_CLIS'])}:/usr/bin:/bin"}
