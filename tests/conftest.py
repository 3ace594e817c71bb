"""Fixtures that tests in every directory use."""

import os
import signal

import pytest

from ccxray_core import History
from ccxray_core.testing import FakeClock, FakeProvider
from codexbudget import Budget
from codexbudget.policy import SandboxSettings
from codexbudget.sandbox import AUTO_BACKENDS, probe_backends
from policies import KEY, NOON, build_policy_text, get_image_settings

pytest_plugins = [
    "agent_setup",
    "herdr_fixtures",
    "hub_fixtures",
    "sbx_fixture",
    "team_fixtures",
    "tool_fixtures",
]


def pytest_configure():
    # Under `nohup` or in a background job these signals are ignored, and child processes would inherit that.
    # A handler that does nothing keeps them harmless here, and `exec` resets it to the default in a child.
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(signal_number) is signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: None)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch home, so that no test touches the real user's files or their Docker engine."""
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("CODEX_API_HOME", str(path / "state"))
    monkeypatch.setenv("CCXRAY_HOME", str(path / "ccxray"))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GROK_HOME", "LOGS_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    return path


@pytest.fixture
def clock():
    return FakeClock(NOON)


@pytest.fixture
def provider(clock):
    with FakeProvider(input_tokens=1_000, api_key=KEY, clock=clock) as fake_provider:
        yield fake_provider


@pytest.fixture
def history():
    with History.open() as open_history:
        yield open_history


@pytest.fixture
def notices():
    return []


@pytest.fixture
def make_budget(home, provider, clock, notices):
    """A function that applies a policy to the scratch installation. A second call keeps the ledger."""
    budgets = []

    def create_budget(**options):
        policy_text = build_policy_text(provider.base_url, **options)
        budgets.append(Budget.create(home / "state", policy_text, on_notice=notices.append, clock=clock))
        budgets[-1].installation.keys.set("openai", KEY)
        return budgets[-1]

    yield create_budget
    for budget in budgets:
        budget.close()


@pytest.fixture
def budget(make_budget):
    return make_budget()


@pytest.fixture
def gateway(budget):
    with budget.gateway() as running_gateway:
        yield running_gateway


@pytest.fixture
def project(home):
    """An empty project directory whose name has a space, an accent and a colon."""
    path = home / "my prójekt:1"
    path.mkdir()
    return path.resolve()


@pytest.fixture(params=AUTO_BACKENDS)
def backend(request, home, monkeypatch):
    """The name of each available sandbox back end in turn.

    Only a Docker test is given the engine, because `codex-api retire` in another test would remove the image.
    """
    if request.param == "docker":
        if "TEST_DOCKER_HOST" not in os.environ:
            pytest.skip("needs a Docker engine: set TEST_DOCKER_HOST")
        monkeypatch.setenv("DOCKER_HOST", os.environ["TEST_DOCKER_HOST"])
    ((candidate, error_message),) = probe_backends(request.param, SandboxSettings(**get_image_settings()))
    if error_message:
        pytest.skip(f"{request.param}: {error_message}")
    candidate.prepare(print)
    return request.param
