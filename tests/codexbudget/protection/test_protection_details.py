"""Masks, shadow directories and redaction, in real projects and sandboxes."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from codexbudget import BudgetError, Installation, Refused, Sandbox
from codexbudget.downloads import _package_manager_config
from codexbudget.protection import (
    Redactor,
    SecretRegistry,
    _dependency_directories,
    _scan,
    _secret_registry,
    extract_secret_values,
    scan_project,
)
from policies import get_image_settings
from processes import run_codex_api
from sandbox_commands import check_shell_output, fetch_from_sandbox, run_git, run_shell_script, write_files

use_bubblewrap = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)


@pytest.fixture
def make_sandbox(make_budget, project, backend):
    def create_sandbox(directory=project, **settings):
        return Sandbox(
            directory, budget=make_budget(sandbox=get_image_settings() | settings), backend=backend
        )

    return create_sandbox


@pytest.fixture
def projects(project):
    (projects := Installation().projects).approve(project)
    return projects


@pytest.fixture(params=["linux", "darwin"])
def start_registry(request, projects, project, monkeypatch):
    """Yield a function that starts a `SecretRegistry` as a launch does, with each platform's watcher."""
    registries = []

    def create_and_start():
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", request.param)
            registries.append(registry := projects.create_secret_registry(project))
        registry.start(projects.scan_project(project, on_directory=registry.watch_directory))
        return registry

    yield create_and_start
    for registry in registries:
        registry.close()


@pytest.fixture
def repository(project):
    names = (".env", ".aws/config", "node_modules/vendored.js", "conf/a b.pem", "code.py")
    write_files(project, dict.fromkeys(names, "tracked\n"))
    for argv in (["init"], ["add", "."], ["commit", "-m", "first"]):
        run_git(project, *argv)
    write_files(project, {".env.local": "untracked\n"})


def test_sandbox_git_never_commits_masked_or_shadowed_paths(make_sandbox, project, repository):
    with make_sandbox(git_commits=True) as sandbox:
        assert check_shell_output(sandbox, "git status --short; git diff") == ""
        check_shell_output(sandbox, "echo 1 >> code.py; git stash; git stash pop; git commit -am all")
        check_shell_output(
            sandbox,
            "echo 2 > new; git add -A; git add -f .env.local; cd conf; git -C .. commit -m added -- .",
        )
        check_shell_output(
            sandbox,
            "git switch -c b HEAD~; git commit --allow-empty -m b; git rebase -; git switch -; git stash -u",
        )
        check_shell_output(sandbox, "git mv conf moved; echo 3 > new; git commit -am moved || true")
        check_shell_output(
            sandbox, 'git reset --hard; git clone -q . /tmp/copy; test -z "$(git -C /tmp/copy status -s)"'
        )
    assert run_git(project, "diff", "--name-only", "HEAD~3", "HEAD~1").split() == ["code.py", "new"]
    assert run_git(project, "grep", "-L", ".", "HEAD") == ""
    assert "e69de29" not in run_git(project, "ls-tree", "-r", "HEAD")
    assert {line[0] for line in run_git(project, "ls-files", "-v").splitlines()} == {"H"}
    assert run_git(project, "status", "--short") == "?? .env.local\n"


def test_read_only_sandbox_git_reports_only_real_changes(make_sandbox, project, repository):
    with make_sandbox() as sandbox:
        write_files(project, {"code.py": "changed\n", "staged": ""})
        run_git(project, "add", "staged")
        assert check_shell_output(sandbox, "git status --short") == " M code.py\nA  staged\n"
        assert "Read-only" in run_shell_script(sandbox, "git rm --cached code.py").stderr


@use_bubblewrap
def test_sandbox_warns_of_missing_git_in_repository_subdirectory(make_sandbox, project):
    write_files(project, {"sub/file": ""})
    run_git(project, "init")
    with make_sandbox(project / "sub") as sandbox:
        assert [f"no git, as the repository in {project} " in line for line in sandbox.warnings()] == [True]


@use_bubblewrap
def test_concurrent_git_commands_keep_all_staged_changes(make_sandbox, project, repository):
    with make_sandbox(git_commits=True) as sandbox:
        check_shell_output(sandbox, "for n in 1 2 3 4; do touch f$n; git add f$n & done; wait")
    assert run_git(project, "diff", "--cached", "--name-only").split() == ["f1", "f2", "f3", "f4"]
    assert list(project.glob(".git/index.*")) == []


@use_bubblewrap
def test_host_does_not_run_pip_from_project_directory(make_sandbox, project, home, monkeypatch):
    write_files(project, {"venv/bin/pip3": f"#!/bin/sh\ntouch '{home}/ran'"})
    (project / "venv/bin/pip3").chmod(0o755)
    # The project's path contains a colon, which a PATH entry cannot contain.
    (home / "link").symlink_to(project)
    monkeypatch.setenv("PATH", f"{home}/link/venv/bin:{os.environ['PATH']}")
    monkeypatch.setattr(_package_manager_config, "_PIP_COMMANDS", [("pip3",)])
    with make_sandbox() as sandbox:
        assert run_shell_script(sandbox, "touch venv/bin/git || mv venv other").returncode
        assert "not approved" in fetch_from_sandbox(sandbox, "https://other.test/")
    assert not (home / "ran").exists()


@use_bubblewrap
def test_path_directories_in_project_are_read_only(make_sandbox, project, home, monkeypatch):
    write_files(project, {"tools/bin/tool": ""})
    (home / "link").symlink_to(project)
    monkeypatch.setenv("PATH", f"./tools/bin:bin:~/link/later:{os.environ['PATH']}")
    with make_sandbox() as sandbox:
        assert "These are read-only, as they are on your PATH: bin, later, tools/bin" in sandbox.warnings()
        for directory in ("tools/bin", "bin", "later"):
            assert (
                "Read-only"
                in run_shell_script(sandbox, f"mkdir -p {directory}; touch {directory}/git").stderr
            )
        assert run_shell_script(sandbox, "mv tools aside").returncode
    assert os.listdir(project) == ["tools"]


@use_bubblewrap
def test_new_executables_on_path_are_reported_as_hazards(make_sandbox, project, monkeypatch):
    write_files(project, {"scripts/old": "", "build": ""})
    for name in ("scripts/old", "build"):
        (project / name).chmod(0o755)
    (project / "bin").symlink_to("scripts")
    monkeypatch.setenv("PATH", f".:bin:venv/bin:{os.environ['PATH']}")
    with make_sandbox() as sandbox:
        check_shell_output(
            sandbox,
            "rm bin; mkdir -p bin venv/bin; touch notes; for d in . bin venv/bin; do cp build $d/git; done",
        )
        hazards = [(str(hazard.path.relative_to(project)), hazard.kind) for hazard in sandbox.hazards()]
    assert hazards == [(name, "program on your PATH") for name in ("bin/git", "git", "venv/bin/git")]


@use_bubblewrap
def test_malformed_path_entries_do_not_block_launch_or_modify_project(make_sandbox, project, monkeypatch):
    write_files(project, {".env": "A=1", ".venv": "name"})
    for empty_directory in ("bin", "tools/bin"):
        (project / empty_directory).mkdir(parents=True)
    paths_before = set(project.rglob("*"))
    malformed_entries = '.env/bin:.venv/bin:bin:tools/bin:$HOME/bin:$GOBIN:~no-such-user:"::..'
    monkeypatch.setenv("PATH", f"{malformed_entries}:{os.environ['PATH']}")
    with make_sandbox():
        assert set(project.rglob("*")) - paths_before == {project / ".git", project / "HEAD"}
    assert set(project.rglob("*")) == paths_before


@use_bubblewrap
@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_install_of_unknown_origin_stays_in_project(make_sandbox, project, monkeypatch, platform):
    monkeypatch.setattr(_dependency_directories, "sys", SimpleNamespace(platform=platform))
    with make_sandbox():
        write_files(project / "a/b/node_modules", {".package-lock.json": "", "tiny/index.js": "mine"})
    assert (project / "a/b/node_modules/tiny/index.js").read_text() == "mine"
    with make_sandbox() as sandbox:
        assert check_shell_output(sandbox, "cd a/b/node_modules; cat tiny/index.js; rm -r tiny") == "mine"
    assert (project / "a/b/node_modules/tiny").exists()


def test_linux_installs_move_to_shadow_directories_on_macos(
    make_sandbox, project, home, notices, monkeypatch
):
    monkeypatch.setattr(_dependency_directories, "sys", SimpleNamespace(platform="darwin"))
    write_files(home, {"envs/mac/pyvenv.cfg": "the host's"})
    write_files(project, {"web/package.json": "{}", "api/env/pyvenv.cfg": "the host's", "linked/x": ""})
    links = {".venv": home / "envs/mac", "api/.venv": "env", "linked/node_modules": home / "envs/node"}
    for name, target in links.items():
        (project / name).symlink_to(target)
    directories = "web/node_modules .venv api/.venv linked/node_modules new/app/node_modules"
    with make_sandbox() as sandbox:
        check_shell_output(
            sandbox,
            f"rm linked/node_modules; for path in {directories}; "
            "do mkdir -p $path/@a/linux; touch $path/.modules.yaml; done",
        )
        assert os.listdir(project / "web/node_modules") == []
        write_files(project, {"fixture/node_modules/a.js": "", "mac/node_modules/fsevents/a.js": ""})
        write_files(project, {"mac/node_modules/.package-lock.json": ""})
    assert [*project.rglob(".modules.yaml"), *home.glob("envs/*/.modules.yaml")] == []
    assert {name: os.readlink(project / name) for name in links} == {
        name: str(target) for name, target in links.items()
    }
    assert (len(list(project.glob("*/node_modules/**/a.js"))), len(notices)) == (2, 2)
    with make_sandbox() as sandbox:
        check_shell_output(sandbox, f"for path in {directories}; do test -e $path/.modules.yaml; done")


@use_bubblewrap
def test_dependency_directory_with_masked_file_is_not_adopted(make_sandbox, project, notices):
    write_files(project, {"config/.env": "TOKEN=mine"})
    with make_sandbox() as sandbox:
        check_shell_output(
            sandbox,
            "mkdir -p a/b/node_modules; touch a/b/node_modules/.modules.yaml; mv config a/b/node_modules",
        )
    assert (project / "a/b/node_modules/config/.env").read_text() == "TOKEN=mine"
    assert notices == []


def test_dependency_symlink_cannot_shadow_system_or_source_directory(project):
    write_files(project, {"src/code.py": ""})
    for number, target in enumerate(["/usr/bin", "/", "//etc/codex", project.parent, "../src", ".."]):
        (project / str(number)).mkdir()
        (project / f"{number}/.venv").symlink_to(target)
    assert (scan_project(project).dependency_symlinks, scan_project(project).shadowed) == ({}, ())


@use_bubblewrap
def test_placeholder_parent_directories_are_removed_on_exit(make_sandbox, project):
    run_git(project, "init")
    run_git(project, "config", "core.hooksPath", "kept/tools/git/hooks")
    (project / "kept").mkdir()
    with make_sandbox():
        assert (project / "kept/tools/git/hooks").is_dir()
    assert os.listdir(project / "kept") == []


def test_checkpoint_refuses_masked_files(projects, project):
    write_files(project, dict.fromkeys(("notes", "private/a", "later", "real", "locales/de/auth.json"), "x"))
    (project / ".env").symlink_to("real")
    checkpoint_store = projects.get_checkpoint_store(project)
    checkpoint_store.create("early", ["later", "locales/de/auth.json"])
    for name in ("notes", "private", "later"):
        projects.mask_path(project, project / name)
    for name in ("notes", "private/a", "private/missing", "real", "missing.pem"):
        with pytest.raises(BudgetError, match="is a secret"):
            checkpoint_store.create("one", [name])
    with pytest.raises(BudgetError, match="later is a secret"):
        checkpoint_store.preview_restore("early")


@pytest.mark.subprocess
def test_file_with_secret_name_can_be_unmasked(projects, project, start_registry):
    names = (".env.ts", ".env.d.ts", "auth.json", "public/locales/de/auth.json")
    write_files(project, dict.fromkeys(names, "TOKEN=schema-value-1"))

    def list_masked_paths():
        return json.loads(run_codex_api("protect", "list", "--json", cwd=project).stdout)["masked"]

    assert list_masked_paths() == [".env.ts", "auth.json"]
    assert "Readable" in run_codex_api("protect", "remove", ".env.ts", "auth.json", cwd=project).stdout
    registry = start_registry()
    write_files(project, {".env.ts": "TOKEN=schema-value-2"})
    assert (list_masked_paths(), registry.redact("schema-value-1 schema-value-2").count("schema")) == ([], 2)
    projects.mask_path(project, project / ".env.ts")
    assert projects.scan_project(project).masked_files == (project / ".env.ts",)


def test_renamed_secret_file_can_be_unmasked(projects, project):
    write_files(project, {".env": "TOKEN="})
    projects.scan_project(project)
    renamed = (project / ".env").rename(project / ".env.example")
    assert projects.scan_project(project).masked_files == (renamed,)
    projects.unmask_path(project, renamed)
    assert projects.scan_project(project).masked_files == ()


def test_normalize_path_spelling_returns_listed_name(project, monkeypatch):
    """Files that `listdir` omits simulate the case variants that macOS resolves."""
    write_files(project, {"Notes/é.txt": "x", "Notes/e\u0301.TXT": "x"})
    (project / "NOTES").symlink_to("Notes")
    listdir = os.listdir
    monkeypatch.setattr(
        os, "listdir", lambda directory: [name for name in listdir(directory) if not name[-1].isupper()]
    )
    monkeypatch.setattr(_scan, "is_case_insensitive", lambda path: True)
    assert _scan.normalize_path_spelling(project, project / "NOTES/e\u0301.TXT") == project / "Notes/é.txt"


@pytest.fixture
def add_case_variants(project, monkeypatch):
    """Return a function that adds files with unlisted hard links, to simulate a case-insensitive disk."""
    walk_tree = _scan.walk_tree
    monkeypatch.setattr(
        _scan,
        "walk_tree",
        lambda *arguments: (entry for entry in walk_tree(*arguments) if not entry.name.isupper()),
    )

    def add_files(*names):
        for name in names:
            write_files(project, {name: "x"})
            (project / name.upper()).parent.mkdir(exist_ok=True)
            for variant in {project / name.upper(), (project / name).with_name(Path(name).name.upper())}:
                os.link(project / name, variant)

    return add_files


@use_bubblewrap
def test_case_variants_of_short_names_are_mounted_and_others_are_reported(make_sandbox, add_case_variants):
    add_case_variants(".git", ".mcp.json", ".env.local", ".devcontainer.json")
    with make_sandbox() as sandbox:
        assert run_shell_script(
            sandbox, "echo y > .GIT || echo y > .MCP.JSON || grep x .ENV.LOCAL"
        ).returncode
        assert "can open protected paths as .DEVCONTAINER.JSON." in sandbox.warnings()[-1]
    add_case_variants("sub/.git")
    with pytest.raises(BudgetError, match=r"SUB/\.GIT is unprotected"), make_sandbox():
        pass


@use_bubblewrap
def test_case_variants_of_critical_paths_are_protected_or_block_launch(
    make_sandbox, project, projects, add_case_variants
):
    run_git(project, "init")
    add_case_variants("1/clean-notebooks.sh", "customer-list.csv")
    run_git(project, "config", "filter.notebooks.clean", "1/clean-notebooks.sh")
    with make_sandbox() as sandbox:
        assert run_shell_script(sandbox, "echo y > 1/CLEAN-NOTEBOOKS.SH").returncode
    projects.mask_path(project, project / "customer-list.csv")
    with pytest.raises(BudgetError, match=r"CUSTOMER-LIST\.CSV is unprotected"), make_sandbox():
        pass


@use_bubblewrap
def test_git_config_change_through_case_variant_is_reported_as_hazard(make_sandbox, project):
    run_git(project, "init")
    write_files(project, {".git/config.worktree": "# mine\n"})
    os.link(project / ".git/config.worktree", project / ".git/CONFIG.WORKTREE")
    with make_sandbox(git_commits=True) as sandbox:
        assert sandbox.hazards() == []
        check_shell_output(sandbox, "echo '[core]' >> .git/CONFIG.WORKTREE")
        assert [hazard.path.name for hazard in sandbox.hazards()] == ["config.worktree"]


@pytest.mark.parametrize(
    ("line", "leaked_texts"),
    [
        (
            "DB_PASSWORD=sunshine # prod",
            ["DB_PASSWORD=sunshine", "{'DB_PASSWORD': 'sunshine'}", "a:sunshine@b"],
        ),
        ('password = "tiger"', ['password = "tiger"', '{"password":"tiger"}', 'password = \\"tiger\\"']),
        ("URL=mysql://me:tiger@db", ["mysql://me:tiger@db"]),
        ("db:5432:app:me:tiger", ["db:5432:app:me:tiger"]),
        ("machine db login me password tiger", ["login me password tiger"]),
        ("PASS=hunter2", ["it is hunter2"]),
    ],
)
def test_weak_password_is_redacted_only_with_its_context(line, leaked_texts):
    redactor = Redactor(extract_secret_values(f"{line}\nPG_PASSWORD=postgres\nPASSWORD_LENGTH=12".encode()))
    for text in leaked_texts:
        assert not any(word in redactor.redact_text(text) for word in ("sunshine", "tiger", "hunter2")), text
    ordinary_text = "A tiger in the sunshine. PG_PASSWORD=postgres PASSWORD_LENGTH=12"
    assert redactor.redact_text(ordinary_text) == ordinary_text


def test_template_value_is_not_redacted_unless_it_was_secret_first(project, start_registry):
    key = "sk-Ab1" + "cD2e" * 8
    example = f"JWT_SECRET=dev-only-secret-1\nAPI_KEY={key}\n"
    write_files(project, {".env.example": example, ".env": f"{example}TOKEN=real-token-1"})
    registry = start_registry()
    write_files(project, {"sub/.env.sample": "TOKEN=dev-only-2"})
    write_files(project, {"sub/.env": "TOKEN=dev-only-2\nKEY=real-token-2"})
    text, markers = f"dev-only-secret-1 dev-only-2 real-token-1 real-token-2 {key}", " [redacted]" * 3
    assert registry.redact(text) == f"dev-only-secret-1 dev-only-2{markers}"
    write_files(project, {"sub/.env.sample": "TOKEN=dev-only-2\nKEY=real-token-2"})
    assert start_registry().redact(text) == f"dev-only-secret-1 dev-only-2{markers}"


def test_oversized_secret_file_pauses_requests_until_removed(project, start_registry, monkeypatch):
    monkeypatch.setattr(_secret_registry, "MAX_FILE_BYTES", 1000)
    registry = start_registry()
    write_files(project, {"talk.key": "\0" * 2_000_000, "huge.env": "TOKEN=first-value-1\n" + "#" * 1000})
    with pytest.raises(Refused, match=r"huge\.env is not masked"):
        registry.redact("anything")
    (project / "huge.env").unlink()
    assert registry.redact("first-value-1") == "[redacted]"


def test_exposed_value_is_redacted_later_from_stored_fingerprint(project, start_registry, home):
    registry, value = start_registry(), 'gone "välue" 12/3'
    write_files(project, {".env": f"TOKEN='{value}'\nPASSWORD=sunshine"})
    registry.get_redactor()
    (project / ".env").unlink()
    (stored_text,) = map(Path.read_text, home.glob("state/exposed-*.json"))
    assert [word for word in ("gone", "sunshine", b"gone".hex()) if word in stored_text] == []
    text = f"a{value}b {json.dumps(value)} PASSWORD=sunshine 12/3"
    assert start_registry().redact(text) == 'a[redacted]b "[redacted]" [redacted] 12/3'


def test_registry_redacts_new_secret_file_in_subdirectory_before_start(project):
    with closing(SecretRegistry(project)) as registry:
        registry.watch_directory(str(project))
        write_files(project, {"sub/.env": "TOKEN=early-value-1"})
        assert registry.redact("early-value-1") == "[redacted]"
