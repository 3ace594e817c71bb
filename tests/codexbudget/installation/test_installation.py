"""An installation's roles, launch registry, policy review and masked paths."""

import os

import httpx
import pytest

from ccxray_core.filesystem import replace_atomically
from codexbudget import PolicyError, Refused
from policies import MODEL, build_policy_text


def test_member_has_no_local_ledger(team_fixture):
    member = team_fixture.add_member("ana")
    for operation in (
        lambda: member.installation.ledger,
        member.installation.check_ledger,
        lambda: member.installation.accounts.grant(tokens=1),
        lambda: member.hold(MODEL, input_tokens=1),
    ):
        with pytest.raises(Refused, match="owner_only"):
            operation()


def test_member_gateway_rejects_a_custom_client(team_fixture):
    with pytest.raises(ValueError, match="omit client="):
        team_fixture.add_member("ana").gateway(client=httpx.AsyncClient())


def test_setting_a_key_deletes_the_temporary_file_of_an_interrupted_write(budget, monkeypatch):
    def fail(*_arguments, **_options):
        raise OSError

    installation = budget.installation
    with monkeypatch.context() as patch, pytest.raises(Refused, match="state_unavailable"):
        # Neither the rename nor the cleanup happens, as after a crash.
        patch.setattr(os, "replace", fail)
        patch.setattr(os, "unlink", fail)
        installation.keys.set("openai", "sk-interrupted-0123456789")
    (temporary_path,) = installation.path.glob(".*")
    installation.keys.set("openai", "sk-replacement-0123456789")
    assert not temporary_path.exists()


def test_deleted_project_directory_is_named_in_the_refusal(budget, home):
    with pytest.raises(Refused, match=r"project directory .*/deleted cannot be used"):
        budget.installation.get_policy_for_sending(project=home / "deleted")


def test_launch_is_running_only_while_registered(budget):
    launches = budget.installation.runs
    with launches.register_launch() as launch:
        assert launches.list_running() == [launch.id]
        assert launches.stop_all(timeout_seconds=0).running_ids == (launch.id,)
        assert os.read(launch.stop_descriptor, 1)
    assert (launches.list_registered(), launch.scratch_directory.exists()) == ([], False)


def test_register_launch_removes_the_directory_of_a_dead_launch(budget):
    launches, dead_directory = budget.installation.runs, budget.installation.path / "runs/run_dead"
    dead_directory.mkdir(parents=True)
    (dead_directory / "launch.lock").touch()
    assert (launches.list_registered(), launches.list_running()) == (["run_dead"], [])
    with launches.register_launch() as launch:
        assert launches.list_registered() == [launch.id]


def test_review_strips_byte_order_mark_from_text_and_stores_source_unchanged(budget, home):
    text, policy_store = build_policy_text(daily_tokens=7), budget.installation.policy
    (home / "policy.toml").write_text(text, encoding="utf-8-sig")
    review = policy_store.review(home / "policy.toml")
    policy_store.apply(review, digest=f" {review.digest.upper()}\n")
    assert (review.text, policy_store.path.read_bytes()) == (text, text.encode("utf-8-sig"))


def test_coordinator_rejects_wrong_digest_before_changing_the_team_policy(team_fixture):
    policy_store, revision = team_fixture.owner.installation.policy, team_fixture.team.report().revision
    with pytest.raises(PolicyError, match="review_required"):
        policy_store.apply(policy_store.review(build_policy_text(daily_tokens=7)), digest="0" * 64)
    assert team_fixture.team.report().revision == revision


def test_find_masked_paths_includes_files_inside_a_masked_directory(budget, project):
    projects = budget.installation.projects
    (project / "private").mkdir()
    paths = [project / name for name in ("private/notes.txt", ".env", "readme.txt")]
    for path in paths:
        path.write_text("text")
    projects.mask_path(project, project / "private")
    assert projects.find_masked_paths(project, paths) == paths[:2]


def test_setting_a_key_keeps_the_temporary_file_of_another_write(budget):
    path = budget.installation.path / "member.json"
    with replace_atomically(path):
        budget.installation.keys.set("openai", "sk-replacement-0123456789")
    assert path.exists()
