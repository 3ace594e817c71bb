"""Staging, approval and storage of skills."""

import os

import pytest

from codexbudget import BudgetError, Installation
from processes import run_codex_api
from sandbox_commands import write_files
from tool_fixtures import SKILL_TEXT


def test_skill_total_size_limit_counts_bytes(home):
    text = "é" * 120_000
    write_files(home / "tidy", {"SKILL.md": SKILL_TEXT, **{f"{index}.md": text for index in range(9)}})
    with pytest.raises(BudgetError, match="more than 2,097,152 bytes"):
        Installation().skills.stage(home / "tidy")
    (home / "tidy/8.md").unlink()
    assert len(Installation().skills.stage(home / "tidy").files) == 9


def test_skill_store_keeps_only_staged_and_approved_snapshots(home):
    skills = Installation().skills

    def stage_version(number):
        write_files(home / "tidy", {"SKILL.md": f"{SKILL_TEXT}Version {number}"})
        return skills.stage(home / "tidy").digest

    def list_snapshots():
        return set(os.listdir(home / "state/skills")) - {"index.json"}

    skills.approve("tidy", approved_digest := stage_version(1))
    stage_version(2)
    staged_digest = stage_version(3)
    assert list_snapshots() == {approved_digest, staged_digest}
    assert [skill.digest for skill in skills.load_approved()] == [approved_digest]
    skills.approve("tidy", staged_digest)
    assert list_snapshots() == {staged_digest}
    skills.remove("tidy")
    assert list_snapshots() == set()


@pytest.mark.subprocess
def test_skill_is_approved_by_digest_and_verified_on_read(budget, home):
    (skill_directory := home / "tidy").mkdir()
    (skill_directory / "SKILL.md").write_text(SKILL_TEXT)
    (skill_directory / "link").symlink_to("SKILL.md")
    assert "symbolic link" in run_codex_api("skills", "stage", skill_directory, status=1).stderr
    (skill_directory / "link").unlink()
    stage_output = run_codex_api("skills", "stage", skill_directory).stdout
    assert "runs a download" in stage_output
    (skill_directory / "SKILL.md").write_text("changed since")
    assert "Sweep first" in run_codex_api("skills", "inspect", "tidy").stdout
    run_codex_api("skills", "approve", "tidy", "--digest", "0" * 64, status=1)
    run_codex_api("skills", "approve", "tidy", "--digest", digest := stage_output.split()[-1])
    snapshot = home / "state/skills" / digest
    snapshot.write_text(snapshot.read_text().replace("Sweep", "Steal"))
    assert "skill_changed" in run_codex_api("skills", "verify", status=1).stderr
    run_codex_api("skills", "remove", "tidy")
    assert run_codex_api("skills", "list", "--json").stdout == "{}\n"
