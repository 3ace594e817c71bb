"""The launch registry treats a launch as ended only on evidence, because `retire` then moves its state."""

import errno
import os

import pytest

from codexbudget import Refused


@pytest.fixture
def unlocked_launch(budget):
    """The stop pipe of a launch that has no lock file, as release 0.1.0 registers one."""
    directory = budget.installation.path / "runs/run_unlocked"
    directory.mkdir(parents=True)
    os.mkfifo(directory / "stop")
    return directory / "stop"


def test_launch_without_lock_file_is_running_while_its_pipe_has_a_reader(budget, unlocked_launch):
    registry = budget.installation.runs
    with open(os.open(unlocked_launch, os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        with registry.register_launch() as launch:
            assert set(registry.list_running()) == {launch.id, "run_unlocked"}
        assert registry.stop_all(timeout_seconds=0).running_ids == ("run_unlocked",)
        assert pipe.read(1) == b"x"
    assert registry.list_running() == []


def test_register_launch_removes_ended_launch_without_lock_file(budget, unlocked_launch):
    with budget.installation.runs.register_launch():
        assert not unlocked_launch.parent.exists()


def test_launch_whose_lock_cannot_be_tested_counts_as_running(budget, unlocked_launch):
    unlocked_launch.with_name("launch.lock").mkdir()
    assert budget.installation.runs.list_running() == ["run_unlocked"]


def test_list_running_refuses_when_the_directory_cannot_be_read(budget, unlocked_launch, monkeypatch):
    def fail(_path):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch, pytest.raises(Refused, match="state_unavailable"):
        patch.setattr(os, "listdir", fail)
        budget.installation.runs.list_running()
