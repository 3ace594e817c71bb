"""Scripted tasks for the real agents under `codex-api run`."""

import json

import tomlkit

from agent_clis import assert_equal
from ccxray_core.testing import Step, call
from codexbudget import Budget
from policies import MODEL, build_policy_text, get_pool_usage
from processes import CODEX_API
from providers import CLAUDE, GROK, build_provider_tables, set_provider_keys

MODEL_BY_AGENT = {"claude": CLAUDE, "grok": GROK, "codex": MODEL}
TASK_ARGUMENTS = {
    "claude": ["-p", "Do the work"],
    "grok": ["-p", "Do the work"],
    "codex": ["exec", "Do the work"],
}


def is_title_request(request):
    return request.headers.get("x-grok-session-id") == ""


def play_steps(provider, steps):
    """Have `provider` respond with `steps`, except to Grok's requests for a session title."""
    steps = iter(steps)
    title_step = Step([call("session_title", {"session_title": "Work"})])
    provider.play(lambda request: title_step if is_title_request(request) else next(steps, Step()))


def list_task_requests(provider):
    return [request for request in provider.generations if not is_title_request(request)]


def run_agent_without_sandbox(machine, agent):
    """Check that `agent` ignores the user's own login, key, base URL and model. This runs in a namespace."""
    provider, user_base_url = machine.provider, f"{machine.provider.url}/elsewhere"
    state_directory = machine.directory / "state"
    budget = Budget.create(
        state_directory, build_policy_text(daily_tokens=500_000, **build_provider_tables(provider))
    )
    set_provider_keys(budget, provider)
    user_variables = {
        "ANTHROPIC_BASE_URL": user_base_url,
        "ANTHROPIC_API_KEY": "personal",
        "CLAUDE_CODE_USE_BEDROCK": "1",
    }
    machine.write(".claude/settings.json", json.dumps({"env": user_variables, "model": "claude-opus-5-6"}))
    login = {"accessToken": "sk-ant-oat01-personal", "expiresAt": 4 * 10**12, "scopes": ["user:inference"]}
    machine.write(".claude/.credentials.json", json.dumps({"claudeAiOauth": login}))
    machine.write(".codex/auth.json", json.dumps({"OPENAI_API_KEY": "personal"}))
    machine.write(".codex/config.toml", tomlkit.dumps({"model": "gpt-5.5", "openai_base_url": user_base_url}))
    session = {
        "key": "eyJpersonal",
        "auth_mode": "oidc",
        "user_id": "u",
        "create_time": "2027-01-01T00:00:00Z",
    }
    session |= {"expires_at": "2099-01-01T00:00:00Z"}
    machine.write(".grok/auth.json", json.dumps({"https://accounts.x.ai/sign-in": session}))
    machine.write(".grok/config.toml", tomlkit.dumps({"models": {"default": "grok-4.5"}}))
    machine.environment |= {
        "CODEX_API_HOME": str(state_directory),
        "XAI_API_KEY": "personal",
        "XAI_BASE_URL": user_base_url,
    }
    flags = ["-c", "hide_agent_reasoning=true"] if agent == "codex" else []
    play_steps(provider, [])

    completed_process = machine.run(
        CODEX_API, "run", "--no-sandbox", "--", agent, *TASK_ARGUMENTS[agent], *flags
    )
    assert_equal(completed_process.stdout, "Done.\n")
    assert_equal({request.body.get("model") for request in provider.received}, {MODEL_BY_AGENT[agent]})
    assert not any(
        "personal" in str(request.headers) or "elsewhere" in request.path for request in provider.received
    )
    assert_equal(get_pool_usage(budget).settled, provider.billed_tokens())
    assert f"codex-api run --no-sandbox -- {agent} " in machine.run(CODEX_API, "session", "handoff").stdout
