"""The `herdr` fixture, and helpers that create launches and sessions for its panes."""

import shutil
import sys
import time
from pathlib import Path

import pytest

from fake_herdr import PLUGIN, FakeHerdr
from processes import build_user_environment, run_ccxray
from turns import START, build_turn, build_usage, record_turns

COMMAND_DIRECTORY = str(Path(sys.executable).parent)
# A script that registers a launch, as `ccxray AGENT` and `codex-api` do, and waits for input.
LAUNCHER = """
import sys
from ccxray_core.history import get_default_history_directory
from ccxray_core.launch_registry import register_launch
launch_id, agent, state_directory = (argument or None for argument in sys.argv[1:])
history_directory = get_default_history_directory()
with register_launch(history_directory, launch_id, agent=agent, state_directory=state_directory):
    print("up:", launch_id, flush=True)
    input()
"""


@pytest.fixture
def herdr(home, monkeypatch):
    """A `FakeHerdr` with an unbuilt plugin linked. Stub scripts on `PATH` replace the agent CLIs."""
    (agent_directory := home / "bin").mkdir()
    for name in ("claude", "codex", "grok"):
        (agent_directory / name).write_text(f'#!/bin/sh\necho "{name} is in $PWD."\nread -r _\n')
        (agent_directory / name).chmod(0o700)
    (home / "launcher.py").write_text(LAUNCHER)
    path = f"{agent_directory}:{COMMAND_DIRECTORY}:/usr/bin:/bin"
    with FakeHerdr(build_user_environment(PATH=path, BROWSER="none")) as fake_herdr:
        fake_herdr.link(shutil.copytree(PLUGIN, home / "plügin copy"))
        for name in ("HERDR_SOCKET_PATH", "HERDR_BIN_PATH"):
            monkeypatch.setenv(name, fake_herdr.environment[name])
        for name in ("HERDR_CONFIG_PATH", "CCXRAY_HERDR_NOTIFICATIONS", "CCXRAY_HERDR_SIDEBAR_COLS"):
            monkeypatch.delenv(name, raising=False)
        yield fake_herdr


def run_herdr_command(herdr, *arguments, status=0, **variables):
    """Run `ccxray herdr` with `arguments` in the environment of a shell inside `herdr`."""
    return run_ccxray("herdr", *arguments, status=status, env=herdr.environment | variables)


def start_launch(pane, launch_id, agent="claude", budget=""):
    """Register `launch_id` from the shell of `pane`, and return `pane`. `budget` is a state directory."""
    pane.press(f"python ~/launcher.py {launch_id} '{agent}' '{budget}'\r")
    pane.wait_for(f"up: {launch_id}")
    return pane


def record_conversation(history, session, *percents, minutes_ago=0, observation_fields=None, **fields):
    """Record one turn for each of `percents`, the used percentage of a 200,000-token context window."""
    default_fields = {"session_id": session, "context_window": 200_000, "account": "default"}
    first_offset = time.time() - START - minutes_ago * 60 - len(percents)
    turns = [
        build_turn(
            f"{session} {first_offset + number}",
            first_offset + number,
            usage=None if percent is None else build_usage(int(percent * 2_000)),
            **default_fields | fields,
        )
        for number, percent in enumerate(percents)
    ]
    record_turns(history, *turns, **observation_fields or {})
