"""The state and history directories that each release wrote open whole, and every stored hash still matches.

`write_sample.py` writes the samples. The databases' rows have tests of their own.
"""

import hashlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import httpx
import msgspec
import pytest

import transcript_files
from ccxray_core import History
from ccxray_core.hub import Hub
from codexbudget import Budget, Installation, Refused
from codexbudget.installation import Audit
from codexbudget.policy import digest, parse_policy
from codexbudget.team import Coordinator, Invitation, join, start_team
from fake_herdr import FakeHerdr
from fork_server import start_fork_server
from gateway_requests import build_request_body, create_client
from json_shapes import compute_shape, find_shape_changes
from member_protocol import run_member, send_request, serve_exchanges, write_certificate
from policies import KEY, MODEL
from processes import build_user_environment
from sample_transcripts import CLAUDE_SESSION, CODEX_SESSION, GROK_SESSION, PADDING, build_transcripts
from scenario import FIXTURES, KEYS, SESSION_ID, SKILL_TEXT, build_policy, record_session, use_home
from write_sample import (
    CLAUDE_SETTINGS,
    EXPOSED_VALUE,
    HERDR_CONFIG,
    PROGRAM_DIRECTORY,
    SAMPLE_HOME,
    open_secret_registry,
)

pytestmark = pytest.mark.subprocess

SAMPLES = sorted(FIXTURES.glob("sample-*.tar.zst"))
SAMPLE_PROJECT = SAMPLE_HOME / "shop"
CURSOR_INODE_INDEX = 3
CURSOR_STATE_INDEX = 8


def hash_project_path(project):
    """Return the name under which the state directory keeps a project's files."""
    return hashlib.sha256(os.fsencode(project)).hexdigest()[:16]


def read_json(path):
    return json.loads(path.read_text())


def update_json(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def connect_history(directory):
    return closing(sqlite3.connect(directory / "history.sqlite3", autocommit=True))


def read_cursors(directory):
    """Map each transcript's path to its decoded cursor, from the documented table `sources`."""
    with connect_history(directory) as database:
        rows = database.execute("SELECT path, cursor FROM sources").fetchall()
    return {os.fsdecode(path): msgspec.msgpack.decode(cursor) for path, cursor in rows}


def relocate_sample(home):
    """Replace what an extracted sample has of its first location: paths, their hashes and inode numbers."""
    substitutions = {str(SAMPLE_HOME): str(home), PROGRAM_DIRECTORY: str(Path(sys.executable).parent)}
    for path in [*home.rglob("*.json"), home / "ccxray/herdr/plugin/environment"]:
        text = path.read_text()
        for old, new in substitutions.items():
            text = text.replace(old, new)
        path.write_text(text)
    old_hash, new_hash = hash_project_path(SAMPLE_PROJECT), hash_project_path(home / "shop")
    for path in list(home.rglob(f"*{old_hash}*")):
        path.rename(path.with_name(path.name.replace(old_hash, new_hash)))
    with connect_history(home / "ccxray") as database:
        for old_path, cursor in read_cursors(home / "ccxray").items():
            path = home / Path(old_path).relative_to(SAMPLE_HOME)
            cursor[CURSOR_INODE_INDEX] = path.stat().st_ino
            values = os.fsencode(path), msgspec.msgpack.encode(cursor), os.fsencode(old_path)
            database.execute("UPDATE sources SET path = ?, cursor = ? WHERE path = ?", values)


@pytest.fixture(scope="module")
def run_command(tmp_path_factory):
    with use_home(tmp_path_factory.mktemp("fork-server")), start_fork_server() as run:
        yield run


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name.removesuffix(".tar.zst"))
def sample(request, home):
    """Extract a sample into the scratch home, and return the values that its release recorded."""
    with tarfile.open(request.param) as archive:
        archive.extractall(home, filter="tar")
    relocate_sample(home)
    return read_json(home / "expected.json")


@pytest.fixture
def read_output(run_command, sample, home):
    """Return a function that runs a command with `--json` in the sample's project."""
    return lambda line: json.loads(run_command(f"{line} --json", cwd=home / "shop"))


@pytest.fixture
def installation(sample, clock):
    with closing(Installation(clock=clock)) as opened:
        yield opened


@pytest.fixture
def coordinator(installation, home):
    """Run a coordinator on the sample's ledger. It gains a new `certificate`, as no sample has a TLS key."""
    certificate = write_certificate(home / "certificate.pem")
    (home / "state/tls.key").write_text((home / "certificate.pem").read_text())
    with closing(sqlite3.connect(home / "state/ledger.sqlite3", autocommit=True)) as ledger:
        ledger.execute("UPDATE team SET certificate = ?", (certificate,))
    with Coordinator(installation, drain_seconds=0) as running:
        running.certificate = certificate
        yield running


def replay_replies(sample, home):
    """Serve the released coordinator's replies, at an address that the member's files are given."""
    replies = {
        (exchange["request"]["path"], exchange["request"]["body"].get("model")): exchange["reply"]
        for exchange in reversed(sample["exchanges"])
    }
    certificate = write_certificate(home / "certificate.pem")
    for name in ("web-1.json", "member/member.json"):
        update_json(home / name, certificate=certificate)
    return serve_exchanges(
        home / "certificate.pem", lambda request: replies[request["path"], request["body"].get("model")]
    )


def test_samples_include_the_first_release():
    assert FIXTURES / "sample-0.1.0.tar.zst" in SAMPLES


@pytest.mark.parametrize("deleted", ["approved-policy.json", None], ids=["without cache", "with cache"])
def test_approved_policy_has_the_released_values_and_digest(sample, read_output, installation, home, deleted):
    if deleted:
        (home / "state" / deleted).unlink()
    approved = installation.policy.approved()
    assert approved == parse_policy(build_policy(sample["base_url"]))
    assert digest(approved) == sample["policy_digest"]
    review = read_output("codex-api policy check")
    assert (review["digest"], review["changes"]) == (sample["policy_digest"], [])


def test_current_policy_cache_is_read_instead_of_the_source(installation, home):
    path = home / "state/approved-policy.json"
    update_json(path, policy=read_json(path)["policy"].replace("Selected models", "From the cache"))
    assert installation.policy.approved().pools["Daily"].label == "From the cache"


def test_keys_and_sandbox_setting_have_the_stored_values(installation):
    assert {name: installation.keys.get(name) for name in KEYS} == KEYS
    assert installation.sandbox_backend == "docker"


def test_ledger_with_its_rollback_guard_has_the_stored_balance_and_accepts_a_hold(sample, clock):
    with closing(Budget.open(clock=clock, history=False)) as budget:
        pool = budget.usage().pool("Daily")
        assert (pool.ceiling, pool.settled, pool.uncertain, pool.baseline) == (90_000, 2_150, 1_500, 17_400)
        with budget.hold(MODEL, input_tokens=100) as hold:
            assert hold.max_output_tokens == 900
            hold.release()


def test_rollback_guard_of_a_deleted_ledger_refuses_with_ledger_lost(sample, clock, home):
    for path in home.glob("state/ledger.sqlite3*"):
        path.unlink()
    with pytest.raises(Refused) as raised, closing(Budget.open(clock=clock)) as budget:
        budget.usage()
    assert raised.value.code == "ledger_lost"


def test_price_cache_for_the_installed_library_supplies_the_rates(sample, clock, home):
    path = home / "state/library-prices.json"
    (released_cards,) = read_json(path).values()

    def hold_unpriced_model():
        with closing(Budget.open(clock=clock, history=False)) as budget:
            before = budget.usage().dollars[0].remaining
            with budget.hold("gpt-4o", input_tokens=1_000, max_output_tokens=200) as hold:
                micro_usd = before - budget.usage().dollars[0].remaining
                hold.release()
        return micro_usd

    # The cache is keyed by the library's version, which only a new file tells.
    path.unlink()
    hold_unpriced_model()
    (library_version,) = read_json(path)
    path.write_text(content := json.dumps({library_version: released_cards}, indent=1))
    assert (hold_unpriced_model(), path.read_text()) == (4_500, content)


def test_free_use_evidence_is_still_valid_for_the_policy(installation, clock):
    evidence = installation.billing.by_model(installation.policy.approved())[MODEL]
    assert (evidence.source, evidence.reference) == ("owner", "Usage page")
    assert evidence.verified_at.timestamp() == clock.now()
    assert evidence.valid_until - evidence.verified_at == timedelta(days=30)


def test_usage_audit_returns_the_stored_reading(installation):
    reading = Audit(installation).last()
    assert (str(reading.date), reading.outside_tokens) == ("2027-03-10", {"Daily": 17_400})
    assert sorted(row.tokens for row in reading.rows) == [1_050, 20_000]


def test_search_allowance_in_its_month_has_the_verified_calls(installation):
    assert installation.get_search_quota().get_remaining_calls() == 900


def test_project_keeps_its_approval_and_masks(read_output, home):
    assert read_output("codex-api project list")["projects"] == [str(home / "shop")]
    paths = read_output("codex-api protect list")
    assert (paths["chosen"], paths["readable"]) == (["notes.txt"], [".env.test"])
    assert sorted(paths["masked"]) == [".env", "notes.txt"]


def test_exposed_value_that_no_file_holds_is_still_redacted(installation, home):
    def hash_value(project):
        salted = (ascii(str(project)) + EXPOSED_VALUE).encode()
        checksum = hashlib.blake2b(salted, digest_size=12).hexdigest()
        return f"{EXPOSED_VALUE[-2:].encode().hex()}:{len(EXPOSED_VALUE)}:{checksum}"

    # The project's path is the salt, so the entry is recomputed for the new location.
    path = home / f"state/exposed-{hash_project_path(home / 'shop')}.json"
    assert hash_value(SAMPLE_PROJECT) in path.read_text()
    path.write_text(path.read_text().replace(hash_value(SAMPLE_PROJECT), hash_value(home / "shop")))
    with open_secret_registry(installation, home / "shop") as registry:
        assert registry.redact(f"token {EXPOSED_VALUE} end") == "token [redacted] end"


def test_skills_keep_their_approval_content_and_digest(sample, read_output, run_command):
    versions = read_output("codex-api skills list")
    assert versions == sample["skills"]
    assert (sorted(versions["format"]), sorted(versions["lint"])) == (["approved", "staged"], ["staged"])
    run_command("codex-api skills verify")
    run_command("codex-api skills stage format")
    skill = read_output("codex-api skills inspect format")
    assert skill["digest"] == versions["format"]["approved"]
    assert skill["files"]["SKILL.md"] == SKILL_TEXT.format(name="format")
    run_command(f"codex-api skills approve lint --allow-scripts --digest {versions['lint']['staged']}")


def test_checkpoint_with_the_released_preview_digest_restores_its_files(sample, run_command, home):
    project = home / "shop"
    run_command(f"codex-api checkpoint restore saved --digest {sample['checkpoint_digest']}", cwd=project)
    assert ((project / "app.py").read_text(), (project / "added.py").exists()) == ("before\n", False)


def test_member_token_and_metrics_token_match_their_stored_hashes(sample, coordinator, home, clock):
    update_json(home / "member/member.json", url=coordinator.url, certificate=coordinator.certificate)
    with closing(Budget.open(home / "member", history=False, clock=clock)) as budget:
        pool = budget.usage().pool("Daily")
    assert (pool.ceiling, pool.settled) == (9_000, 1_050)
    with create_client(coordinator.url, sample["metrics_token"]) as client:
        assert client.get("/metrics").status_code == 200


def test_unused_invitation_joins_the_team(coordinator, home):
    update_json(home / "web-2.json", url=coordinator.url, certificate=coordinator.certificate)
    with closing(Installation(home / "new-member")) as installation:
        join(installation, Invitation.read(home / "web-2.json"))
    members = start_team(coordinator.installation).report().to_json()["members"]
    assert [(member["name"], member["state"]) for member in members] == [
        ("web-1", "active"),
        ("web-2", "active"),
    ]


def test_coordinator_responds_to_released_requests_with_the_released_keys(
    sample, coordinator, provider, home
):
    (home / "metered.toml").write_text(build_policy(provider.base_url, billing="metered"))
    policy = coordinator.installation.policy
    policy.apply(policy.review(home / "metered.toml"))
    unused_secret = Invitation.read(home / "web-2.json").secret
    for exchange in sample["exchanges"]:
        request, released = exchange["request"], exchange["reply"]
        if request["path"].endswith("/join"):
            request["authorization"] = f"Bearer {unused_secret}"
        reply = send_request(coordinator.url, coordinator.certificate, request)
        assert reply["status"] == released["status"], (request, reply)
        assert find_shape_changes(compute_shape(released), compute_shape(reply)) == [], request


def test_member_sends_the_released_requests_and_reads_the_released_replies(sample, home, run_command):
    def normalize_requests(exchanges):
        """Drop random ids, times, and the background request for a run's usage, which may not be sent."""
        requests = [exchange["request"] for exchange in exchanges]
        requests = [one for one in requests if not (one["path"].endswith("/usage") and one["body"]["run"])]
        random_values = r'run_[0-9a-f]{12}|"[0-9a-f]{16}"|\d{10}\.\d+'
        return {re.sub(random_values, "*", json.dumps(one, sort_keys=True)) for one in requests}

    with replay_replies(sample, home) as (url, exchanges):
        update_json(home / "web-1.json", url=url)
        values = run_member(home / "new-member", home / "web-1.json", home / "shop", run_command)
    assert values == sample["member_values"]
    assert normalize_requests(exchanges) == normalize_requests(sample["exchanges"])


def test_path_pseudonym_from_the_stored_salt_is_the_released_one(sample, home):
    path = home / "member/team-folders.json"
    (pseudonym,) = read_json(path)["paths"]
    update_json(path, paths={})
    with replay_replies(sample, home) as (url, exchanges), closing(Installation(home / "member")) as member:
        update_json(home / "member/member.json", url=url)
        member.accounts.runs(folder=str(SAMPLE_PROJECT))
    assert exchanges[-1]["request"]["body"]["folder"] == pseudonym


def test_history_keeps_its_settings_and_live_turns(sample, history):
    assert (list(history.settings.exclude), history.settings.retention_days) == (["/code/private"], 36_500)
    totals = history.totals(session=SESSION_ID)
    assert (totals.turns, totals.output_tokens) == (8, 400)
    assert history.system_prompt(sample["system_hashes"][0]) == "Be brief.\n"


def test_prompts_recorded_again_get_the_released_hashes(sample, home, clock):
    def read_prompt_hashes(directory):
        with connect_history(directory) as database:
            query = "SELECT DISTINCT prompt FROM turns WHERE session_id = ? ORDER BY 1"
            return database.execute(query, (SESSION_ID,)).fetchall()

    with History.open(home / "new-history") as history:
        record_session(history, clock.now())
        assert [one.system_hash for one in history.prompt_versions(SESSION_ID)] == sample["system_hashes"]
    released = read_prompt_hashes(home / "ccxray")
    assert (len(released), read_prompt_hashes(home / "new-history")) == (2, released)


def test_import_from_released_cursors_adds_exactly_the_appended_turns(sample, history, home):
    transcripts = build_transcripts(home)
    for path, (_, appended_rows) in transcripts.items():
        transcript_files.append_bytes(path, transcript_files.encode_lines(appended_rows))
    with History.open(home / "new-history") as reference:
        reference.import_transcripts({}, home)
        expected_rows = list(reference.turns())
    # An import that discards a cursor reads this damaged line and reports it.
    for path in transcripts:
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(PADDING) + len(PADDING) // 2)
            file.write(b"damaged")

    result = history.import_transcripts({}, home)

    assert (result.files, result.new_turns, dict(result.problems)) == (3, 3, {})
    sessions = (CLAUDE_SESSION, CODEX_SESSION, GROK_SESSION)
    output_tokens = [[row["output_tokens"] for row in history.turns(session=one)] for one in sessions]
    assert output_tokens == [[11, 12], [21, 22], [31, 32]]
    assert [row for row in history.turns() if row["session_id"] in sessions] == expected_rows


def test_parser_state_for_the_same_transcripts_keeps_the_released_keys(sample, home):
    def read_state_shape(directory):
        cursors = read_cursors(directory)
        return compute_shape([msgspec.msgpack.decode(one[CURSOR_STATE_INDEX]) for one in cursors.values()])

    with History.open(home / "new-history") as history:
        history.import_transcripts({}, home)
    assert find_shape_changes(read_state_shape(home / "ccxray"), read_state_shape(home / "new-history")) == []


def test_hub_keeps_the_stored_token_and_writes_the_released_files(sample, home):
    hubs = home / "ccxray/hubs"

    def read_hub_files(directory):
        paths = [directory / "address.json", *directory.glob("launches/*/launch")]
        return {str(path.relative_to(directory)): compute_shape(read_json(path)) for path in paths}

    with Hub(port=0, environment={}) as hub:
        for agent, url in sample["base_urls"].items():
            assert httpx.URL(hub.base_urls[agent]).path == httpx.URL(url).path
        (directory,) = set(hubs.iterdir()) - {hubs / "serve-sample"}
        current = read_hub_files(directory)
    for name, released in read_hub_files(hubs / "serve-sample").items():
        assert find_shape_changes(released, current[name]) == []


def test_hub_routes_a_launch_with_a_released_registration(sample, home, provider):
    (home / "ccxray/serve-token").unlink()
    (registration,) = home.glob("ccxray/hubs/serve-sample/launches/*/launch")
    registration.write_text(registration.read_text().replace("http://127.0.0.1:1/v1", provider.base_url))
    with Hub(port=0, environment={"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}) as hub:
        (launches,) = set(home.glob("ccxray/hubs/*/launches")) - {registration.parent.parent}
        registration.parent.move_into(launches)
        url = httpx.URL(sample["base_urls"]["codex"]).copy_with(port=httpx.URL(hub.dashboard).port)
        with create_client(url, KEY) as client:
            assert client.post("/responses", json=build_request_body()).status_code == 200
    assert len(provider.generations) == 1


def test_status_line_command_records_a_quota_and_is_removed_byte_for_byte(sample, home, history, run_command):
    path = home / ".claude/settings.json"
    output = subprocess.check_output(
        read_json(path)["statusLine"]["command"],
        shell=True,
        input=json.dumps({"rate_limits": {"seven_day": {"used_percentage": 42}}}),
        env=build_user_environment(),
        text=True,
        timeout=60,
    )
    assert output == "own status line\n"
    assert {quota.window_minutes: quota.used_percent for quota in history.quotas()} == {300: 95, 10_080: 42}
    run_command("ccxray setup-statusline --remove")
    assert path.read_text() == CLAUDE_SETTINGS


def test_herdr_plugin_keeps_its_setting_and_uninstalls_byte_for_byte(sample, home, run_command):
    with FakeHerdr(build_user_environment()) as herdr:
        herdr.link(home / "ccxray/herdr/plugin")
        assert herdr.config.read_text() != HERDR_CONFIG
        assert run_command("ccxray herdr notifications", env=herdr.environment).split() == ["blocked"]
        run_command("ccxray herdr uninstall", env=herdr.environment)
        assert herdr.config.read_text() == HERDR_CONFIG
