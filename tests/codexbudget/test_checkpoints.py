"""Restoring checkpoints, and recovering from an interrupted restore."""

import signal
import subprocess
import sys

import pytest

from processes import build_user_environment


def read_contents(project):
    return {path.name: path.read_text().strip() for path in project.iterdir()}


@pytest.mark.subprocess
def test_restore_applies_preview_and_can_be_undone(run_checkpoint, project, home):
    preview = run_checkpoint("preview", "one").stdout
    assert "-new\n+old" in preview
    run_checkpoint("restore", "one", status=2)
    (project / "a").write_text("newer")
    assert "conflict" in run_checkpoint("restore", "one", "--digest", preview.split()[-1], status=1).stderr
    run_checkpoint("restore", "one", "--yes")
    assert read_contents(project) == {"a": "old", "b": "old"}
    run_checkpoint("restore", "before-restore", "--yes")
    assert read_contents(project) == {"a": "newer", "b": "new", "c": "new"}
    (project / "c").unlink()
    (project / "c").symlink_to(home / "outside")
    assert "symbolic link" in run_checkpoint("restore", "one", "--yes", status=2).stderr


@pytest.mark.parametrize(
    ("options", "expected_contents"),
    [([], {"a": "old", "b": "old"}), (["--keep"], {"a": "old", "b": "new", "c": "new"})],
)
@pytest.mark.subprocess
def test_recover_after_killed_restore_leaves_no_temporary_file(
    run_checkpoint, project, options, expected_contents
):
    program = """
import os
from codexbudget import Installation
replace = os.replace
os.replace = lambda old, new, **fds: os.kill(os.getpid(), 9) if str(new) == "b" else replace(old, new, **fds)
projects = Installation().projects
store = projects.get_checkpoint_store(projects.find_enclosing_project("."))
store.restore("one", store.preview_restore("one").digest)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=project, env=build_user_environment())
    assert (result.returncode, read_contents(project)["a"], read_contents(project)["b"]) == (
        -signal.SIGKILL,
        "old",
        "new",
    )
    assert "restore_interrupted" in run_checkpoint("restore", "one", "--yes", status=1).stderr
    assert len(read_contents(project)) == 4
    run_checkpoint("recover", *options)
    assert read_contents(project) == expected_contents
