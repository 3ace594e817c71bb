"""Recovery from the codes of projects, the sandbox, tools, skills and checkpoints."""

from contextlib import closing
from functools import partial

import anyio
import pytest

from ccxray_core.testing import FakeClock
from codexbudget import Code, Installation, Sandbox
from codexbudget.tools import fetch_page, search_web
from gateway_requests import post_request
from processes import run_codex_api
from recovery import (
    apply_policy,
    assert_command_fails,
    assert_process_failed,
    assert_raises_code,
    assert_refused,
    assert_succeeded,
    run_next_step,
)
from tool_fixtures import SKILL_TEXT

on_bubblewrap = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


@pytest.fixture
def open_sandbox(budget, project, backend):
    return partial(Sandbox, project, budget=budget, backend=backend)


@pytest.fixture
def run_in_sandbox(open_sandbox):
    def run(*argv, **options):
        with open_sandbox() as sandbox:
            return sandbox.run(argv, **options)

    return run


@pytest.fixture
def search_installation(make_budget, web_server):
    budget = make_budget(tools={"search_provider": "exa", "search_base_url": web_server.url})
    budget.installation.keys.set("exa", "the-key")
    return budget.installation


@pytest.fixture
def skill_directory(home):
    (home / "tidy").mkdir()
    return home / "tidy"


def run_search(installation, web_server):
    return anyio.run(partial(search_web, installation.get_search_quota(), "cats", origin=web_server.url))


def verify_search_plan(calls):
    run_codex_api("tools", "verify", "--evidence", "the dashboard", "--calls", calls)


def fetch_docs_page(path, approved_hosts, web_server):
    return anyio.run(
        fetch_page, f"https://docs.test/{path}", approved_hosts, web_server.loopback_allowed_resolver
    )


@pytest.mark.subprocess
def test_project_not_approved_is_resolved_by_project_add(budget, project):
    assert_command_fails(Code.PROJECT_NOT_APPROVED, "checkpoint", "list", cwd=project)
    run_next_step(Code.PROJECT_NOT_APPROVED, "project add", cwd=project)
    run_codex_api("checkpoint", "list", cwd=project, status=0)


@pytest.mark.subprocess
def test_project_unsafe_is_resolved_by_subdirectory_of_home(budget, home, project):
    assert_command_fails(Code.PROJECT_UNSAFE, "project", "add", cwd=home)
    run_codex_api("project", "add", cwd=project, status=0)


@on_bubblewrap
def test_sandbox_unavailable_is_resolved_by_usable_backend(budget, backend, run_in_sandbox, monkeypatch):
    budget.installation.sandbox_backend = backend
    with monkeypatch.context() as patch, assert_raises_code(Code.SANDBOX_UNAVAILABLE):
        patch.setattr("sys.platform", "darwin")
        run_in_sandbox("true")
    assert backend in run_next_step(Code.SANDBOX_UNAVAILABLE, "doctor", status=None).stdout
    assert run_in_sandbox("true").returncode == 0


@on_bubblewrap
def test_sandbox_failed_is_resolved_by_new_sandbox(open_sandbox, run_in_sandbox):
    with open_sandbox() as sandbox:
        run_codex_api("stop")
        with assert_raises_code(Code.SANDBOX_FAILED):
            sandbox.run(["true"])
    assert run_in_sandbox("true").returncode == 0


@on_bubblewrap
def test_protection_lost_is_resolved_by_new_sandbox(open_sandbox, project):
    with open_sandbox() as sandbox:
        (project / "huge.pem").write_text("x" * 9_000_000)
        assert_refused(post_request(sandbox), Code.PROTECTION_LOST)
    with open_sandbox() as sandbox:
        assert_succeeded(post_request(sandbox))


@on_bubblewrap
def test_secret_in_request_is_resolved_by_omitting_secret(run_in_sandbox, search_installation, project):
    def search_in_sandbox(query):
        script = f"from codexbudget.tools import call_host_tool; call_host_tool('search', {query!r})"
        return run_in_sandbox("python", "-c", script, capture_output=True, text=True)

    verify_search_plan(calls=5)
    (project / ".env").write_text("TOKEN=needle-canary-77")
    assert_process_failed(search_in_sandbox("why is needle-canary-77 refused"), Code.SECRET_IN_REQUEST)
    assert search_in_sandbox("why is my token refused").returncode == 0


@pytest.mark.subprocess
def test_host_not_approved_is_resolved_by_adding_host(budget, provider, web_server):
    with assert_raises_code(Code.HOST_NOT_APPROVED):
        fetch_docs_page("page", budget.policy.tools.fetch_hosts, web_server)
    apply_policy(Code.HOST_NOT_APPROVED, provider, tools={"fetch_hosts": ["docs.test"]})
    assert "Title" in fetch_docs_page("page", budget.policy.tools.fetch_hosts, web_server)


def test_tool_failed_is_resolved_by_smaller_page(web_server):
    with assert_raises_code(Code.TOOL_FAILED):
        fetch_docs_page("huge", ["docs.test"], web_server)
    assert "Title" in fetch_docs_page("page", ["docs.test"], web_server)


@pytest.mark.subprocess
def test_search_unverified_is_resolved_by_tools_verify(search_installation, web_server):
    with assert_raises_code(Code.SEARCH_UNVERIFIED):
        run_search(search_installation, web_server)
    assert "codex-api tools verify" in run_next_step(Code.SEARCH_UNVERIFIED, "tools status").stdout
    verify_search_plan(calls=5)
    assert "A result" in run_search(search_installation, web_server)


@pytest.mark.subprocess
def test_search_exhausted_is_resolved_by_new_month(search_installation, web_server):
    verify_search_plan(calls=1)
    run_search(search_installation, web_server)
    with assert_raises_code(Code.SEARCH_EXHAUSTED):
        run_search(search_installation, web_server)
    with closing(Installation(clock=FakeClock("2099-01-01T00:00:00Z"))) as later_installation:
        later_installation.get_search_quota().record_evidence(evidence="the dashboard", calls=1)
        assert "A result" in run_search(later_installation, web_server)


@pytest.mark.subprocess
def test_search_uncertain_is_resolved_by_tools_resolve(search_installation, web_server, monkeypatch):
    verify_search_plan(calls=5)
    with monkeypatch.context() as patch, assert_raises_code(Code.SEARCH_UNCERTAIN):
        patch.setattr(web_server, "response_body", {"results": []})
        run_search(search_installation, web_server)
    run_next_step(Code.SEARCH_UNCERTAIN, "tools resolve")
    assert "A result" in run_search(search_installation, web_server)


@pytest.mark.subprocess
def test_skill_invalid_is_resolved_by_adding_skill_file(budget, skill_directory):
    assert_command_fails(Code.SKILL_INVALID, "skills", "stage", skill_directory)
    (skill_directory / "SKILL.md").write_text(SKILL_TEXT)
    run_next_step(Code.SKILL_INVALID, "skills stage", skill_directory, status=0)


@on_bubblewrap
def test_skill_changed_is_resolved_by_approving_again(budget, home, skill_directory, run_in_sandbox):
    (skill_directory / "SKILL.md").write_text(SKILL_TEXT)
    skill_store = budget.installation.skills
    digest = skill_store.approve("tidy", skill_store.stage(skill_directory).digest).digest
    snapshot_path = home / "state/skills" / digest
    snapshot_path.write_text(snapshot_path.read_text().replace("Sweep", "Steal"))
    with assert_raises_code(Code.SKILL_CHANGED):
        run_in_sandbox("true")
    run_next_step(Code.SKILL_CHANGED, "skills remove", "tidy")
    skill_store.approve("tidy", skill_store.stage(skill_directory).digest)
    assert run_in_sandbox("true").returncode == 0


@pytest.mark.subprocess
def test_checkpoint_conflict_is_resolved_by_new_preview(run_checkpoint, project):
    stale_digest = run_checkpoint("preview", "one").stdout.split()[-1]
    (project / "a").write_text("newer")
    completed_process = run_checkpoint("restore", "one", "--digest", stale_digest, status=None)
    assert_process_failed(completed_process, Code.CHECKPOINT_CONFLICT)
    preview = run_next_step(Code.CHECKPOINT_CONFLICT, "checkpoint preview", "one", cwd=project).stdout
    run_checkpoint("restore", "one", "--digest", preview.split()[-1], status=0)


@on_bubblewrap
def test_restore_interrupted_is_resolved_by_checkpoint_recover(
    budget, run_checkpoint, project, run_in_sandbox, monkeypatch
):
    checkpoint_store = budget.installation.projects.get_checkpoint_store(project)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoint_store, "_restore_file", lambda *_: 1 / 0)
        checkpoint_store.restore("one", checkpoint_store.preview_restore("one").digest)
    with assert_raises_code(Code.RESTORE_INTERRUPTED):
        run_in_sandbox("true")
    run_next_step(Code.RESTORE_INTERRUPTED, "checkpoint recover", cwd=project)
    assert run_in_sandbox("true").returncode == 0
