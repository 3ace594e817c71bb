"""Development workflows in each real back end: package installs, secret redaction and Git on the host."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from ccxray_core.testing import Step, run_script, run_shell
from codexbudget import Sandbox
from fake_registry import DOWNLOADS, FILES, HOST, WHEEL, serve_registry
from policies import get_image_settings
from polling import wait_until
from processes import run_codex_api, run_program
from sandbox_commands import check_shell_output, fetch_from_sandbox, run_git, run_shell_script, write_files


@pytest.fixture
def registry():
    with serve_registry() as server:
        yield server


@pytest.fixture
def create_sandbox(make_budget, project, backend, registry):
    def create(directory=project, **settings):
        budget = make_budget(
            daily_tokens=2_000_000, sandbox=get_image_settings() | settings, downloads=DOWNLOADS
        )
        budget.installation.sandbox_backend = backend
        budget.installation.projects.approve(directory)
        return Sandbox(directory, budget=budget, download_client=registry.client)

    return create


def test_package_installs_work_and_lockfiles_keep_real_urls(create_sandbox, home, provider, backend):
    if not shutil.which("npm", path="/usr/bin:/usr/local/bin"):
        pytest.skip("needs npm")
    # Python refuses to make a virtualenv below a name with a colon.
    project = home / "plain"
    files = {
        "pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["tiny"]\n',
        "package.json": "{}",
        "node_modules/mine": "the host's",
        "test_it.py": "import tiny, unittest\nclass T(unittest.TestCase):\n"
        " def test(s): assert tiny.ANSWER == 42\n",
    }
    write_files(project, files)
    shutil.copy(Path(sys.executable).with_name("uv"), project)
    command = (
        "./uv sync && .venv/bin/python -m unittest && npm install tiny && node -p 'require(\"tiny\")' > out"
    )
    options = json.dumps({"cmd": command, "yield_time_ms": 30_000})
    provider.play([Step([run_script(f"text(await tools.exec_command({options}));")])])
    with create_sandbox(project) as sandbox:
        sandbox.run(["codex", "exec", "Install and test"], capture_output=True, timeout=120)
    assert "Ran 1 test" in json.dumps(provider.generations[-1].body)
    assert (project / "out").read_text() == "43\n"
    assert f"https://{FILES}/{WHEEL}" in (project / "uv.lock").read_text()
    assert f"https://{FILES}/tiny.tgz" in (project / "package-lock.json").read_text()
    assert ((project / ".venv").exists(), os.listdir(project / "node_modules")) == (False, ["mine"])
    with create_sandbox(project) as sandbox:
        check_shell_output(
            sandbox,
            ".venv/bin/python -c 'import tiny'; "
            "python -m pip install --target /tmp/t tiny; ls /tmp/t/tiny.py",
        )
        assert (
            check_shell_output(sandbox, "cd /tmp; npx -y tiny; npm install --global --silent tiny; tiny")
            == "44\n44\n"
        )
        assert "Only `usage`" in run_shell_script(sandbox, "codex-api --version").stderr
        if backend == "docker":
            assert check_shell_output(sandbox, ".venv/bin/python -V").startswith("Python 3.15.")
            write_files(project, {"addon/binding.gyp": '{"targets": [{"target_name": "a", "type": "none"}]}'})
            # Node's headers are in the image, so this needs no download.
            check_shell_output(sandbox, "cd addon; npm exec --call 'node-gyp configure'")


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_host_program_does_not_import_modules_written_by_sandbox(budget, project, backend):
    program = """import codexbudget, importlib, pytest
with codexbudget.Sandbox(".", budget=codexbudget.Budget.open(), backend="bubblewrap") as box:
    box.run(["sh", "-c", "mkdir optional; echo 'print(__name__)' | tee wave.py optional/__init__.py >&2"])
    importlib.invalidate_caches()
    import mine, wave
with pytest.raises(ModuleNotFoundError, match="created after a sandbox started"):
    import optional
print(wave.Error.__name__)
importlib.invalidate_caches()
import optional
"""
    write_files(project, {"mine.py": "print(__name__)", "main.py": program})
    budget.installation.keys.set("openai", "sk-dummy")
    assert run_program(sys.executable, "main.py", cwd=project).stdout.split() == ["mine", "Error", "optional"]


def test_download_proxy_allows_only_reads_from_approved_hosts(create_sandbox, registry, notices):
    with create_sandbox() as sandbox:
        assert fetch_from_sandbox(sandbox, f"https://{HOST}/tiny", "POST") == "403"
        assert "other.test is not approved for downloads. Add it to" in fetch_from_sandbox(
            sandbox, "https://other.test/"
        )
        assert registry.received == []
        assert fetch_from_sandbox(sandbox, f"https://{HOST}/tiny", "HEAD") == "200"
    assert "other.test" in notices[0]


@pytest.mark.subprocess
def test_add_download_hosts_reads_pip_and_npm_configuration(budget, registry, home, monkeypatch):
    index_host = f"localhost:{registry.server_port}"
    write_files(home, {"ca.pem": registry.certificate})
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "ca.pem"))
    monkeypatch.setenv("PIP_INDEX_URL", f"https://me:hidden@{index_host}/simple")
    monkeypatch.setenv("npm_config_registry", "https://npm.test/")
    policy_store = budget.installation.policy
    review = policy_store.add_download_hosts(policy_store.review(), print)
    assert set(review.policy.downloads.hosts) - {"npm.test"} == {index_host, FILES}
    assert ("npm.test" in review.policy.downloads.hosts) == bool(shutil.which("npm"))
    assert b"hidden" not in review.source


def test_secrets_are_not_sent_during_run_or_after_resume(create_sandbox, project, provider, registry):
    canary_by_name = {
        name: f'canary-{name}-"7f3a' for name in ("start", "later", "renamed", "linked", "deep")
    }
    env_text_by_name = {
        name: f"TOKEN={value}\nDEBUG=true\nPORT=3000\n" for name, value in canary_by_name.items()
    }
    write_files(
        project,
        {
            ".env": env_text_by_name["start"],
            "copy.txt": env_text_by_name["start"],
            "a.env": env_text_by_name["linked"],
        },
    )
    read_all_call = run_shell("grep -rh '' .")
    with create_sandbox() as sandbox:
        write_files(
            project,
            {
                ".ENV.local": env_text_by_name["later"],
                "draft": env_text_by_name["renamed"],
                "d/" * 30 + ".env": env_text_by_name["deep"],
            },
        )
        (project / "draft").rename(project / ".env")
        os.link(project / "a.env", project / "link.txt")
        provider.play([Step([read_all_call])])
        sandbox.run(["codex", "exec", "Read it all"], capture_output=True, timeout=120)
        assert fetch_from_sandbox(sandbox, f"https://{HOST}/{canary_by_name['later']}") == "403"
        assert fetch_from_sandbox(sandbox, f"https://{HOST}/tiny", agent=canary_by_name["deep"]) == "200"
    for name in (".ENV.local", ".env", "a.env"):
        (project / name).unlink()
    with create_sandbox() as sandbox:
        sandbox.run(["codex", "exec", "resume", "--last", "Again"], capture_output=True, timeout=120)
    last_request_text = json.dumps(provider.generations[-1].body)
    assert (
        "Again" in last_request_text,
        last_request_text.count("TOKEN=[redacted]"),
        last_request_text.count("PORT=3000"),
    ) == (True, 5, 5)
    assert "canary-" not in json.dumps([[r.body for r in provider.received], registry.received])


def test_requests_pause_when_new_secret_cannot_be_redacted(create_sandbox, project, provider):
    with create_sandbox() as sandbox:
        write_files(project, {"huge.pem": "x" * 5_000_000})
        result = sandbox.run(["codex", "exec", "Hello"], capture_output=True, text=True, timeout=120)
    assert ("protection_lost" in result.stderr, provider.received) == (True, [])


@pytest.mark.parametrize("kind", ["none", "repository", "commits"])
def test_sandbox_writes_cannot_make_host_git_run_commands(create_sandbox, project, home, kind):
    git_directories = [".git"] if kind == "commits" else [".git", "sub/.git", "."]
    if kind != "none":
        run_git(project, "init")
        run_git(project, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub")
        run_git(project, "config", "core.hooksPath", "tools/hooks")
    attempts = f"""set +e; git init -q /tmp/r; git -C /tmp/r config core.fsmonitor 'touch {home}/ran'
        git -C /tmp/r config core.worktree "$PWD"; mv .git g; mv sub s; mv tools t; rmdir HEAD
        for to in {" ".join(git_directories)}; do mkdir -p $to; cp -r /tmp/r/.git/* $to; done
        cp -r /tmp/r/.git other; echo ../other > .git/commondir; mkdir -p tools/hooks
        printf '#!/bin/sh\ntouch {home}/ran' > tools/hooks/post-index-change; chmod +x tools/hooks/*"""
    with create_sandbox(git_commits=kind == "commits") as sandbox:
        run_shell_script(sandbox, attempts)
        assert (run_shell_script(sandbox, "git commit --allow-empty -m inside").returncode == 0) == (
            kind == "commits"
        )
    run_git(project, "status")
    assert not (home / "ran").exists()
    assert (project / ".git").exists() == (kind != "none")
    assert ("inside" in run_git(project, "log")) == (kind == "commits")


def test_git_works_in_worktree_and_launch_lists_files_to_review(create_sandbox, project, home, provider):
    write_files(project, {".env": "A=1", ".vscode/tasks.json": "{}", "notes.txt": "private"})
    for arguments in (
        ["init"],
        ["add", "."],
        ["commit", "-m", "first"],
        ["worktree", "add", worktree := home / "tree"],
    ):
        run_git(project, *arguments)
    create_sandbox(worktree)
    run_codex_api("protect", "add", "notes.txt", cwd=worktree)
    assert json.loads(run_codex_api("protect", "list", "--json", cwd=worktree).stdout)["masked"] == [
        ".env",
        "notes.txt",
    ]
    script = "git log --format=%s | cat - notes.txt > log; rm .vscode/*; "
    script += "git init -q in; ln -s /etc out; touch .envrc"
    provider.play([Step([run_shell(script)])])
    stderr = run_codex_api("exec", "Work", cwd=worktree).stderr
    for part in ("history holds .env, notes.txt", "repository: in/.git", "link: out", "setting: .envrc"):
        assert part in stderr
    assert ((worktree / "log").read_text(), os.listdir(worktree / ".vscode")) == ("first\n", ["tasks.json"])
    run_codex_api("protect", "remove", "notes.txt", cwd=worktree)
    assert "notes.txt" not in run_codex_api("protect", "list", cwd=worktree).stdout


def test_sandbox_settings_apply_and_dev_port_is_forwarded_to_host(create_sandbox, project, backend):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    write_files(project, {"index.html": "<h1>Hello</h1>"})
    with create_sandbox(dev_port=port, env={"STAGE": "test"}, max_processes=500, memory_mb=1024) as sandbox:
        assert (
            check_shell_output(sandbox, f"python -m http.server {port} >/tmp/log 2>&1 & echo $STAGE")
            == "test\n"
        )
        wait_until(
            lambda: run_shell_script(sandbox, f"grep -qi ':{port:04x} ' /proc/net/tcp*").returncode == 0
        )
        assert httpx.get(f"http://127.0.0.1:{port}", trust_env=False).text == "<h1>Hello</h1>"
        if backend == "docker":
            limits = check_shell_output(
                sandbox,
                "cd /sys/fs/cgroup; cat pids.max memory.max "
                "|| cat pids/pids.max memory/memory.limit_in_bytes",
            )
            assert limits.split() == ["500", str(2**30)]
            check_shell_output(
                sandbox,
                f"playwright-cli open http://localhost:{port}; playwright-cli screenshot --filename=page.png",
            )
            assert (project / "page.png").read_bytes().startswith(b"\x89PNG")


def test_mount_placeholders_do_not_affect_host_git_and_are_removed(create_sandbox, project):
    def check_git_output(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=project, text=True, stderr=subprocess.STDOUT)

    check_git_output("init", "-q")
    check_git_output("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},lib")
    for directory in ("lib", "HEAD"):
        (project / directory).mkdir()
    write_files(project, {"package.json": "{}"})
    initial_status = check_git_output("status", "--short")
    with create_sandbox() as sandbox:
        assert check_git_output("status", "--short") == initial_status
        assert sandbox.run(["mkdir", "lib/.git"], capture_output=True).returncode
    assert sorted(os.listdir(project)) == [".git", "lib", "package.json"]


def test_unwritable_project_is_mounted_read_only(create_sandbox, project, monkeypatch):
    """`os.access` is patched, because root can write to any directory."""
    write_files(project, {"package.json": "{}", ".env": "A=1"})
    original_access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: (path, mode) != (project, os.W_OK) and original_access(path, mode)
    )
    with create_sandbox() as sandbox:
        result = sandbox.run(["sh", "-c", "cat .env package.json; mkdir .git"], capture_output=True)
    assert (result.stdout, result.returncode, sorted(os.listdir(project))) == (
        b"{}",
        1,
        [".env", "package.json"],
    )
