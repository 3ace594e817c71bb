"""Failure modes of the Docker image build."""

import subprocess
import sys

import pytest

from codexbudget import SandboxError
from codexbudget.policy import SandboxSettings
from codexbudget.sandbox import choose_backend
from codexbudget.sandbox._backends import _image
from policies import get_image_settings

# The real rattler aborts in about one shutdown in a hundred, on a busy machine.
FAKE_RATTLER_SOURCE = """
import atexit, os
from unittest.mock import AsyncMock, Mock
Channel = ChannelConfig = VirtualPackage = Mock()
solve, install = AsyncMock(), AsyncMock(side_effect=lambda records, prefix, **_: os.mkdir(prefix))
atexit.register(os.abort)
"""


@pytest.mark.subprocess
def test_runtime_installer_exits_before_interpreter_shutdown(home):
    (home / "rattler.py").write_text(FAKE_RATTLER_SOURCE)
    (home / "runtimes.py").write_bytes(_image.build_image_spec(SandboxSettings()).files["runtimes.py"])
    result = subprocess.run([sys.executable, "runtimes.py", "installed"], cwd=home)
    assert (result.returncode, (home / "installed").is_dir()) == (0, True)


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_failed_build_step_output_is_quoted_without_escape_codes(backend, monkeypatch):
    monkeypatch.setattr(_image, "_DOCKERFILE", "FROM {base_image}\nRUN echo No $((1 + 1)) ways >&2; false")
    with pytest.raises(SandboxError, match=r"did not build.* \| No 2 ways \| "):
        choose_backend(backend, SandboxSettings(**get_image_settings())).prepare(print)
