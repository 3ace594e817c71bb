"""Secret file names, the project scan and project approval."""

import os

import pytest

from codexbudget import Installation, SandboxError
from codexbudget.protection import MAX_PROTECTED_PATHS, is_secret_name, scan_project
from processes import ROOT


@pytest.mark.parametrize(
    "name", [".env", ".ENV", ".env.local", "prod.env", "id_rsa", "a.PEM", ".npmrc", "auth.json"]
)
def test_is_secret_name_accepts_conventional_secret_names(name):
    assert is_secret_name(name, is_directory=False)


@pytest.mark.parametrize(
    "name", [".env.example", ".env.local.sample", "cacert.pem", "id_rsa.pub", "env.py", "key"]
)
def test_is_secret_name_rejects_templates_and_public_files(name):
    assert not is_secret_name(name, is_directory=False)


def test_scan_masks_links_to_secrets_and_follows_no_link_outside_project(project, home):
    for name in (
        "a/b/.env",
        "real/values",
        ".ssh/id_rsa",
        "sub/.git/config",
        ".env/bin/python",
        "../outside/.env",
    ):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("x")
    (project / ".env.local").symlink_to("real/values")
    (project / ".env.far").symlink_to(home / "outside/.env")
    (project / "elsewhere").symlink_to(home / "outside")
    os.link(project / "a/b/.env", project / "copy.txt")
    os.mkfifo(project / "pipe")
    protection = scan_project(project)
    assert protection.masked_files == tuple(
        project / name for name in ("a/b/.env", "copy.txt", "pipe", "real/values")
    )
    assert protection.masked_folders == (project / ".ssh",)
    assert protection.read_only == (project / ".git", project / "HEAD", project / "sub/.git")


def test_scan_refuses_project_with_too_many_protected_paths(project):
    for number in range(MAX_PROTECTED_PATHS + 1):
        (project / f"{number}.pem").touch()
    with pytest.raises(SandboxError, match="at most 2,000"):
        scan_project(project)


@pytest.mark.parametrize(
    "directory",
    ["/", "~", "~/..", "~/state", "~/state/homes", "~/link", "~/.ssh", "~/.codex/sessions", "/usr", "~/none"],
)
def test_approve_refuses_home_system_and_state_directories(home, directory):
    (home / "state/homes").mkdir(parents=True)
    (home / ".ssh").mkdir()
    (home / ".codex/sessions").mkdir(parents=True)
    (home / "link").symlink_to(home)
    with pytest.raises(SandboxError, match="project_unsafe"):
        Installation().projects.approve(directory)


def test_validate_path_refuses_directory_that_contains_state_directory(project):
    with pytest.raises(SandboxError, match="overlaps codexbudget's state directory"):
        Installation(project / "deep/state").projects.validate_path(project)


def test_approval_covers_subdirectories_but_not_nested_repositories(project):
    (project / "src").mkdir()
    (project / "other/.git").mkdir(parents=True)
    projects = Installation().projects
    projects.approve(project)
    assert projects.find_enclosing_project(project / "src") == project
    with pytest.raises(SandboxError, match="project_not_approved"):
        projects.find_enclosing_project(project / "other")


def test_masked_file_stays_masked_after_move(project):
    for name in ("keys/mine.txt", "config/.env", "deploy/prod"):
        (project / name).parent.mkdir()
        (project / name).write_text("x")
    (project / ".env").symlink_to("deploy/prod")
    key_files = [project / "keys/mine.txt"]
    Installation().projects.scan_project(project, key_files)
    (project / "keys").rename(project / "k2")
    (project / "config").rename(project / ".git")
    (project / ".env").unlink()
    for _ in range(2):
        masked = Installation().projects.scan_project(project, key_files).masked_files
        assert masked == tuple(project / name for name in (".git/.env", "deploy/prod", "k2/mine.txt"))


def test_scan_masks_unlistable_directory_and_refuses_unlistable_project(project, monkeypatch):
    """The permission error is simulated, because root can list any directory."""
    unlistable_directory, scandir = project / "closed", os.scandir
    unlistable_directory.mkdir()

    def scan_directory_or_fail(path):
        if path == str(unlistable_directory):
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory_or_fail)
    assert scan_project(project).masked_folders == (unlistable_directory,)
    with pytest.raises(SandboxError, match="cannot be listed"):
        scan_project(unlistable_directory)


def test_validate_path_refuses_own_source_checkout():
    with pytest.raises(SandboxError, match="codexbudget is imported from it"):
        Installation().projects.validate_path(ROOT)
