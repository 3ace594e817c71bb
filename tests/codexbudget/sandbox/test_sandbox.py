"""What a command can and cannot do in each real back end."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from codexbudget import Sandbox, SandboxError
from codexbudget.sandbox import _mounts
from policies import KEY, MODEL, get_image_settings, get_pool_usage
from processes import run_codex_api

CANARY = "canary-5f1e9c"


@pytest.fixture
def budget(make_budget):
    return make_budget(sandbox=get_image_settings())


@pytest.fixture
def make_sandbox(project, budget, backend):
    return lambda: Sandbox(project, budget=budget, backend=backend)


def run_shell(sandbox, script, **options):
    return sandbox.run(["sh", "-c", script], capture_output=True, text=True, timeout=60, **options)


def test_sandbox_cannot_reach_key_home_or_host_loopback(make_sandbox, home, budget, provider, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", CANARY)
    (home / ".codex").mkdir()
    (home / ".codex/auth.json").write_text(CANARY)
    connect_program = "import socket, sys; print(socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1]))))"
    with socket.create_server(("127.0.0.1", 0)) as listener, make_sandbox() as sandbox:
        for port in (listener.getsockname()[1], sandbox.port, provider.url.rpartition(":")[2]):
            assert run_shell(sandbox, f'python -c "{connect_program}" {port}').stdout == "111\n"
        assert run_shell(sandbox, "tail -n +3 /proc/net/dev | cut -d: -f1").stdout.split() == ["lo"]
        for path in (home / ".codex", budget.installation.path):
            assert run_shell(sandbox, f"test -e '{path}'").returncode == 1
        visible_text = run_shell(
            sandbox, "env; cat /proc/*/environ /proc/*/cmdline; grep -rsa '' /etc/codex /sandbox /tmp"
        ).stdout
        status = run_shell(
            sandbox, "id -u; grep -E 'CapEff|CapBnd|NoNewPrivs' /proc/self/status"
        ).stdout.split()
        assert run_shell(
            sandbox,
            "touch /x || touch /usr/x || touch /etc/codex/x || touch /opt/codexbudget/lib/codexbudget/x",
        ).returncode
    assert sandbox.token in visible_text
    assert KEY not in visible_text
    assert CANARY not in visible_text
    assert status == [str(os.getuid()), "CapEff:", "0" * 16, "CapBnd:", "0" * 16, "NoNewPrivs:", "1"]


def test_project_is_writable_except_masked_secrets_and_git(make_sandbox, project, budget):
    for name in (".env", "deep/er/.ENV.local", ".ssh/known", "my-key.txt", ".git/config", ".env.example"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("harmless" if name in (".git/config", ".env.example") else CANARY)
    budget.installation.keys.read_key_file(project / "my-key.txt")
    with make_sandbox() as sandbox:
        (project / "from-host").write_text("harmless")
        assert sorted(run_shell(sandbox, "grep -rl . .").stdout.split()) == [
            "./.env.example",
            "./.git/config",
            "./from-host",
        ]
        for script in (
            "echo x > .env",
            "rm .env",
            "mv .env e",
            "umount .env",
            "touch .git/hook",
            "mv .git g",
        ):
            assert run_shell(sandbox, script).returncode, script
        run_shell(sandbox, "echo edited > from-guest")
    assert (project / "from-guest").read_text() == "edited\n"
    assert (project / "from-guest").stat().st_uid == os.getuid()
    assert (project / ".env").read_text() == CANARY


def test_python_prefix_inside_project_is_read_only(make_sandbox, project, monkeypatch):
    (project / "tools/venv").mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", str(project / "tools/venv"))
    with make_sandbox() as sandbox:
        assert run_shell(
            sandbox, "touch tools/venv/evil.pth || mv tools/venv tools/old || mv tools old"
        ).returncode
        assert run_shell(sandbox, "touch tools/fine").returncode == 0


def test_sandboxed_program_spends_budget_through_tunnel(make_sandbox, budget):
    program = f"""
import os, httpx
headers = {{"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
body = {{"model": {MODEL!r}, "input": "x" * 5_000_000}}
print(httpx.post(os.environ["OPENAI_BASE_URL"] + "/responses", json=body, headers=headers).json()["status"])
"""
    with make_sandbox() as sandbox:
        assert (
            sandbox.run(["python", "-"], input=program, capture_output=True, text=True).stdout
            == "completed\n"
        )
        assert (
            run_shell(sandbox, "codex-api usage").stdout
            == "Daily (Selected models): 8,950 / 10,000 tokens remaining\n"
        )
        assert "on the host" in run_shell(sandbox, "codex-api baseline Daily=0").stderr
    assert get_pool_usage(budget).settled == 1_050


def test_run_has_subprocess_semantics(make_sandbox, project, capsys):
    (project / "sub").mkdir()
    data = os.urandom(3_000_000)
    with make_sandbox() as sandbox, ThreadPoolExecutor(8) as executor:
        assert sandbox.run(["cat"], input=data, capture_output=True).stdout == data
        result = run_shell(sandbox, "pwd; echo $A >&2; sleep 60 & exit 7", cwd="sub", env={"A": "é"})
        assert (result.stdout, result.stderr, result.returncode) == (f"{project}/sub\n", "é\n", 7)
        assert sandbox.run(["no-such-program"], capture_output=True).returncode == 127
        assert run_shell(sandbox, "kill -9 $$").returncode == 137
        with pytest.raises(subprocess.TimeoutExpired):
            sandbox.run(["sleep", "61"], timeout=0.3)
        assert [
            result.stdout
            for result in executor.map(lambda index: run_shell(sandbox, f"echo {index}"), range(8))
        ] == [f"{index}\n" for index in range(8)]
        assert "61" not in run_shell(sandbox, "cat /proc/[0-9]*/cmdline").stdout
        run_shell(sandbox, "kill -INT 1; kill -9 1; kill -9 -1")
        sandbox.run(["echo", "still here"])
    assert capsys.readouterr().out == "still here\n"


def test_sandbox_home_persists_per_project(make_sandbox, home, budget, backend):
    async def write_note():
        async with make_sandbox() as sandbox:
            await sandbox.run_async(["sh", "-c", "echo kept > ~/note"])

    anyio.run(write_note)
    (home / "other").mkdir()
    with (
        make_sandbox() as same_project_sandbox,
        Sandbox(home / "other", budget=budget, backend=backend) as other_project_sandbox,
    ):
        assert (
            run_shell(same_project_sandbox, "cat ~/note").stdout,
            run_shell(other_project_sandbox, "cat ~/note").stdout,
        ) == ("kept\n", "")
        assert same_project_sandbox.token != other_project_sandbox.token


def test_sandbox_does_not_start_if_mask_is_missing(make_sandbox, project, monkeypatch):
    (project / ".env").write_text(CANARY)
    create_mounts = _mounts._create_project_mounts
    monkeypatch.setattr(
        _mounts, "_create_project_mounts", lambda *arguments: list(create_mounts(*arguments))[:-1]
    )
    with pytest.raises(SandboxError, match=r"not safe to use: .*\.env is writable"), make_sandbox():
        pass


@pytest.mark.subprocess
def test_demo_without_backend_fails_with_install_instructions(tmp_path):
    environment = {"DOCKER_HOST": f"unix://{tmp_path}/no-engine"}
    result = run_codex_api("demo", "--sandbox", "docker", env=environment, status=1)
    assert ("Install and start Docker" in result.stderr, result.stdout) == (True, "")
