"""A fixture that puts the fake `sbx` on `PATH`."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from codexbudget.sandbox._backends import _bubblewrap
from sandbox_commands import write_files


@pytest.fixture
def fake_sbx(home, monkeypatch):
    """Yield a function that applies its keyword arguments to the fake's state and returns that state."""

    def update_state(**changes):
        (home / "sbx.json").write_text(
            json.dumps(fake_state := json.loads((home / "sbx.json").read_text()) | changes)
        )
        return fake_state

    script = f'#!/bin/sh\nexec "{sys.executable}" -S "{Path(__file__).with_name("fake_sbx.py")}" "$@"\n'
    write_files(home, {"bin/sbx": script, "sbx.json": "{}"})
    (home / "bin/sbx").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "no-agent"))
    update_state(
        settings={"ssh.agentForwardingEnabled": "false"}, servers=[], sandboxes={"theirs": None}, templates={}
    )
    update_state(bubblewrap=_bubblewrap._list_bwrap_candidates()[0])
    yield update_state
    shutil.rmtree(home / "sbx-disks", ignore_errors=True)
