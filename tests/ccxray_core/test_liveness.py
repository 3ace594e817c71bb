"""The liveness registry, and the registry of running launches that is built on it."""

import json
import os
import subprocess
import sys

import pytest

from ccxray_core.launch_registry import list_running_launches, register_launch
from ccxray_core.liveness import LivenessRegistry


@pytest.fixture(params=[None, "lock"])
def registry(request, tmp_path):
    return LivenessRegistry(tmp_path / "entries", lock_name=request.param)


def test_entry_is_alive_until_its_descriptor_is_closed(registry):
    assert (registry.list_names(), registry.is_alive("a")) == ([], False)
    descriptor = registry.register("a", b"content")
    assert (registry.list_alive(), registry.get_lock_path("a").read_bytes()) == (["a"], b"content")
    os.close(descriptor)
    assert (registry.list_names(), registry.list_alive()) == (["a"], [])


def test_register_returns_read_only_descriptor(registry):
    with open(registry.register("a"), "rb") as file, pytest.raises(OSError, match="Bad file descriptor"):
        os.write(file.fileno(), b"x")


def test_register_leaves_no_entry_when_writing_fails(registry):
    with pytest.raises(TypeError):
        registry.register("a", "text instead of bytes")
    assert list(registry.directory.iterdir()) == []


def test_remove_dead_keeps_live_entries(registry):
    os.close(registry.register("dead"))
    with open(registry.register("live"), "rb"):
        registry.remove_dead()
    assert registry.list_names() == ["live"]


def test_remove_dead_keeps_entry_whose_state_is_unknown(tmp_path):
    registry = LivenessRegistry(tmp_path / "entries", lock_name="lock")
    (registry.directory / "registering").mkdir(parents=True)
    (registry.directory / "unreadable/lock").mkdir(parents=True)
    registry.remove_dead()
    assert (registry.list_names(), registry.list_alive()) == (["registering", "unreadable"], [])


@pytest.mark.subprocess
def test_entry_is_alive_until_inheriting_process_is_killed(registry):
    descriptor = registry.register("a")
    with subprocess.Popen(
        [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[descriptor]
    ) as child:
        os.close(descriptor)
        assert registry.is_alive("a")
        child.kill()
    assert not registry.is_alive("a")


def test_register_launch_writes_json_file_and_removes_it_on_exit(tmp_path):
    (directory := tmp_path / "running").mkdir()
    (directory / "ended").write_text("{}")
    with register_launch(tmp_path, "launch-1", agent="codex"):
        (launch,) = list_running_launches(tmp_path)
        assert (launch.id, launch.agent, launch.process_group) == ("launch-1", "codex", os.getpgrp())
        assert list(json.loads((directory / "launch-1").read_text())) == [
            *("id", "agent", "budget", "cwd", "started_at", "process_group", "has_terminal", "pane")
        ]
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("content", [b"", b"{}", b"[]", b"\xff"])
def test_list_running_launches_skips_invalid_file(tmp_path, content):
    with open(LivenessRegistry(tmp_path / "running").register("invalid", content), "rb"):
        assert list_running_launches(tmp_path) == []


def test_register_launch_ignores_unusable_history_directory(tmp_path):
    (history_directory := tmp_path / "file").touch()
    with register_launch(history_directory, "launch-1"):
        assert list_running_launches(history_directory) == []
