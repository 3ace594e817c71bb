"""Tests of the command line of a Python worker process."""

import subprocess

import pytest

from ccxray_core.python_worker import build_worker_argv

pytestmark = pytest.mark.subprocess


def test_worker_imports_from_parent_path_and_ignores_working_directory_and_pythonpath(tmp_path, monkeypatch):
    (library_directory := tmp_path / "library").mkdir()
    (library_directory / "worker.py").write_text("def run(*arguments): print(arguments)")
    (tmp_path / "worker.py").write_text("raise SystemExit('imported from the wrong directory')")
    monkeypatch.syspath_prepend(library_directory)
    argv = build_worker_argv("worker", "run", "-x", "two words")
    output = subprocess.check_output(argv, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}, text=True)
    assert output == "('-x', 'two words')\n"
