"""Recovery from the codes that a team's members and owner receive."""

import re

import pytest

from codexbudget import Code
from codexbudget.team import Coordinator, Invitation, join
from gateway_requests import post_request
from processes import run_codex_api
from recovery import assert_command_fails, assert_raises_code, assert_refused, assert_succeeded, run_next_step
from team_fixtures import start_coordinator_process


@pytest.fixture
def member_environment(home):
    """The variables with which a command runs as the member `dev`."""
    return {"CODEX_API_HOME": str(home / "dev")}


def rotate_member(team_fixture):
    """Invalidate the token of the member `dev`, and return the path of the new invitation."""
    invitation_path = team_fixture.home / "rotated.invite"
    team_fixture.team.rotate("dev", url=team_fixture.coordinator.url, invite=invitation_path)
    return invitation_path


@pytest.mark.subprocess
def test_allocation_exhausted_is_resolved_by_approved_request(team_fixture, member_environment):
    gateway = team_fixture.open_member_gateway("dev", 500)
    assert_refused(post_request(gateway), Code.ALLOCATION_EXHAUSTED)
    run_next_step(Code.ALLOCATION_EXHAUSTED, "team request", "--tokens", 5_000, env=member_environment)
    (allocation_request,) = team_fixture.team.report().petitions
    team_fixture.team.approve(allocation_request.id)
    assert_succeeded(post_request(gateway))


@pytest.mark.subprocess
def test_coordinator_unreachable_is_resolved_by_restarting_coordinator(team_fixture):
    gateway = team_fixture.open_member_gateway("dev")
    team_fixture.coordinator.__exit__()
    assert_refused(post_request(gateway), Code.COORDINATOR_UNREACHABLE)
    with start_coordinator_process(team_fixture.home / "state", port=team_fixture.coordinator.port):
        assert_succeeded(post_request(gateway))


def test_wrong_certificate_is_resolved_by_new_invitation(team_fixture):
    member_budget = team_fixture.add_member("dev")
    team_fixture.coordinator.__exit__()
    team_fixture.team.replace_certificate()
    with Coordinator(team_fixture.owner.installation, port=team_fixture.coordinator.port):
        with assert_raises_code(Code.WRONG_CERTIFICATE):
            member_budget.usage()
        join(member_budget.installation, Invitation.read(rotate_member(team_fixture)))
        assert member_budget.usage().pools[0].remaining == 5_000


@pytest.mark.subprocess
def test_invitation_invalid_is_resolved_by_rotating_member(team_fixture):
    member_budget, invitation_path = team_fixture.add_member("dev"), team_fixture.home / "dev.invite"
    with assert_raises_code(Code.INVITATION_INVALID):
        join(member_budget.installation, Invitation.read(invitation_path))
    options = ("--url", team_fixture.coordinator.url, "--invite", invitation_path)
    run_next_step(Code.INVITATION_INVALID, "team member rotate", "dev", *options)
    join(member_budget.installation, Invitation.read(invitation_path))


@pytest.mark.subprocess
def test_not_a_member_is_resolved_by_joining_again(team_fixture, member_environment):
    member_budget = team_fixture.add_member("dev")
    team_fixture.team.revoke("dev")
    with assert_raises_code(Code.NOT_A_MEMBER):
        member_budget.usage()
    run_next_step(
        Code.NOT_A_MEMBER, "team join", rotate_member(team_fixture), "--yes", env=member_environment
    )
    assert member_budget.usage().pools[0].remaining == 5_000


@pytest.mark.subprocess
def test_owner_only_is_resolved_by_running_as_owner(team_fixture, member_environment):
    team_fixture.add_member("dev")
    assert_command_fails(Code.OWNER_ONLY, "grant", "--tokens", 1, env=member_environment)
    run_codex_api("grant", "--tokens", 1, status=0)


@pytest.mark.subprocess
def test_stale_edit_is_resolved_by_current_revision(team_fixture):
    team_fixture.invite("dev")
    assert_command_fails(Code.STALE_EDIT, "team", "member", "revoke", "dev", "--revision", 1)
    revision = re.search(r"revision (\d+)", run_next_step(Code.STALE_EDIT, "team report").stdout)[1]
    run_codex_api("team", "member", "revoke", "dev", "--revision", revision, status=0)
