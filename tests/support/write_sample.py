"""Writes a sample of all that this version stores, for later versions to open.

Before a release, run `python tests/support/write_sample.py` and commit the new archive.
A released archive is never rewritten.
"""

import io
import json
import shutil
import sys
import tarfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from ccxray_core import History
from ccxray_core.hub import Hub
from ccxray_core.testing import FakeClock
from codexbudget import Budget
from codexbudget.installation import Audit
from codexbudget.policy import digest
from codexbudget.team import Coordinator, Limits, start_team
from fake_herdr import FakeHerdr
from fake_usage_api import FakeUsageApi
from fork_server import start_fork_server
from member_protocol import run_member, send_request, serve_exchanges, write_certificate
from policies import NOON, UNREACHABLE_URL
from processes import ROOT, build_user_environment
from sample_transcripts import write_transcripts
from scenario import (
    FIXTURES,
    KEYS,
    SESSION_ID,
    add_holds,
    build_policy,
    create_project,
    record_session,
    use_home,
    write_files,
)

SAMPLE_HOME = Path("/tmp/codexbudget-sample")
"""The home directory in which a sample is written. Stored paths and their hashes derive from it."""
PROGRAM_DIRECTORY = "/opt/codexbudget-sample/bin"
"""The placeholder for the directory of the Python interpreter and the commands."""
EXPOSED_VALUE = "exposed0value1234567"
CLAUDE_SETTINGS = '{"statusLine": {"type": "command", "command": "echo own status line"}}'
HERDR_CONFIG = '# The user\'s own settings\n[ui.toast]\ndelivery = "herdr"'


def open_secret_registry(installation, project):
    """Start the redaction of `project` as a sandbox does. No documented call does so without a sandbox."""
    registry = installation.projects.create_secret_registry(project)
    registry.start(installation.projects.scan_project(project))
    return closing(registry)


def _write_state(home, run_command):
    """Write the owner's and a member's state directories, and return the values to compare with later."""
    clock = FakeClock(NOON)
    with ExitStack() as stack:
        provider = stack.enter_context(FakeUsageApi(clock))
        budget = Budget.create(home / "state", build_policy(provider.base_url), clock=clock)
        installation = stack.enter_context(closing(budget)).installation
        project = create_project(home, run_command)
        for name in ("openai", "tavily"):
            installation.keys.set(name, KEYS[name])
        installation.billing.record_attestation(budget.policy, evidence="Usage page")
        installation.sandbox_backend = "docker"
        installation.get_search_quota().record_evidence(evidence="Free plan", calls=900)
        add_holds(budget)
        with budget.hold("gpt-4o", input_tokens=100, max_output_tokens=200) as hold:
            hold.release()
        write_files(project, {".env": f"API_TOKEN={EXPOSED_VALUE}\n"})
        with open_secret_registry(installation, project) as registry:
            registry.redact(EXPOSED_VALUE)
        write_files(project, {".env": "before\n"})
        expected = _write_team(home, installation, project, run_command)
        provider.add_usage(20_000)
        installation.keys.set("openai-admin", KEYS["openai-admin"])
        Audit(installation).read()
        preview = json.loads(run_command("codex-api checkpoint preview saved --json", cwd=project))
        return expected | {
            "base_url": provider.base_url,
            "policy_digest": digest(budget.policy),
            "checkpoint_digest": preview["digest"],
            "skills": json.loads(run_command("codex-api skills list --json")),
        }


def _write_team(home, installation, project, run_command):
    """Record `web-1`'s exchanges through a proxy, and leave `web-2`'s invitation unused."""
    certificate = write_certificate(certificate_path := home / "certificate.pem")
    team = start_team(installation, certificate=certificate_path)
    with (
        Coordinator(installation, drain_seconds=0) as coordinator,
        serve_exchanges(
            certificate_path, lambda request: send_request(coordinator.url, certificate, request)
        ) as (url, exchanges),
    ):
        for name in ("web-1", "web-2"):
            limits = Limits(daily={"Daily": 9_000})
            team.add_member(name, project="web", url=url, invite=home / f"{name}.json", limits=limits)
        member_values = run_member(home / "member", home / "web-1.json", project, run_command)
    metrics_token = team.new_metrics_token()
    certificate_path.unlink()
    (home / "state/tls.key").unlink()
    return {"exchanges": exchanges, "member_values": member_values, "metrics_token": metrics_token}


def _write_history(home, run_command):
    """Write the history directory, the hub's files and the edits of Claude's and Herdr's settings."""
    write_transcripts(home)
    with History.open() as history:
        record_session(history, FakeClock(NOON).now())
        history.import_transcripts({}, home)
        shutil.copy(FIXTURES / "ccxray.toml", home / "ccxray")
        system_hashes = [prompt.system_hash for prompt in history.prompt_versions(SESSION_ID)]
    with Hub(port=0, environment={"OPENAI_BASE_URL": UNREACHABLE_URL}) as hub:
        # A hub removes its directory at exit, so the copy is what a crashed one leaves.
        (hub_directory,) = (home / "ccxray/hubs").iterdir()
        shutil.copytree(hub_directory, hub_directory.with_name("serve-sample"))
    write_files(home, {".claude/settings.json": CLAUDE_SETTINGS, ".config/herdr/config.toml": HERDR_CONFIG})
    run_command("ccxray setup-statusline")
    with FakeHerdr(build_user_environment()) as herdr:
        for arguments in ("install --sidebar --keys", "notifications blocked"):
            run_command(f"ccxray herdr {arguments}", env=herdr.environment)
    return {"system_hashes": system_hashes, "base_urls": dict(hub.base_urls), "dashboard": hub.dashboard}


def _write_archive(home, path):
    """Archive the regular files and directories of `home`, with no owner names and no local path."""
    program_directory = str(Path(sys.executable).parent).encode()
    with tarfile.open(path, "x:zst", level=19) as archive:
        for source in sorted(home.rglob("*")):
            member = archive.gettarinfo(source, str(source.relative_to(home)))
            member = member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
            if source.is_dir():
                archive.addfile(member)
            elif source.is_file():
                content = source.read_bytes().replace(program_directory, PROGRAM_DIRECTORY.encode())
                for forbidden in (b"PRIVATE KEY", str(ROOT).encode(), sys.prefix.encode()):
                    assert forbidden not in content, f"{source} contains {forbidden}"
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_sample(path):
    SAMPLE_HOME.mkdir()
    try:
        with use_home(SAMPLE_HOME) as home, start_fork_server() as run_command:
            expected = _write_state(home, run_command) | _write_history(home, run_command)
        (home / "expected.json").write_text(json.dumps(expected, indent=1))
        _write_archive(home, path)
    finally:
        shutil.rmtree(SAMPLE_HOME)


if __name__ == "__main__":
    write_sample(FIXTURES / f"sample-{version('codexbudget')}.tar.zst")
