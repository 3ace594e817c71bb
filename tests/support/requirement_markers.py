"""A pytest plugin that marks each test with what it needs, and fails a test whose markers are incomplete.

`make test-fast` runs the tests that have none of these markers.
"""

import os
import sys
import threading
import traceback

import pytest

REQUIREMENTS = {
    "subprocess": "starts a child process, such as one of our commands",
    "sandbox": "needs a sandbox back end",
    "docker": "needs a Docker engine",
    "postgres": "needs PostgreSQL",
    "browser": "needs Chromium",
    "agent_cli": "needs the real agent CLIs",
}
_MARKER_BY_FIXTURE = {"backend": "sandbox", "browser": "browser", "agent_cli_environment": "agent_cli"}
_MARKER_BY_PARAMETER = {"docker": "docker", "postgresql": "postgres"}
_PROCESS_EVENTS = ("subprocess.Popen", "os.fork", "os.forkpty")
# Libraries call these once, and they then start a process in whichever test happens to run first.
_CACHING_MODULES = ("platform", "ctypes.util")

# The requirements that the running test has used so far.
_used_requirements = set()


def record_requirement(name):
    """Record that the running test uses the requirement `name`, so it must have that marker."""
    _used_requirements.add(name)


def _audit_process_start(event, _arguments):
    # Another thread may belong to an earlier test, so its processes are not attributed to this one.
    if event in _PROCESS_EVENTS and threading.current_thread() is threading.main_thread():
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())}
        if modules.isdisjoint(_CACHING_MODULES):
            record_requirement("subprocess")


def pytest_configure(config):
    for name, description in {**REQUIREMENTS, "slow": "is too slow for the fast tier"}.items():
        config.addinivalue_line("markers", f"{name}: {description}")
    sys.addaudithook(_audit_process_start)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = [_MARKER_BY_FIXTURE.get(fixture) for fixture in item.fixturenames]
        names += [_MARKER_BY_PARAMETER.get(value) for value in parameters if isinstance(value, str)]
        for name in filter(None, names):
            item.add_marker(name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _used_requirements.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    markers = {marker.name for marker in item.iter_markers()} & REQUIREMENTS.keys()
    # Every other requirement implies child processes.
    missing = _used_requirements - markers - ({"subprocess"} if markers else set())
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip fails in CI: {report.longrepr}"
    elif report.passed and call.when == "call" and missing:
        report.outcome, report.longrepr = "failed", f"The test lacks these markers: {sorted(missing)}"
    return report
