"""The conversion of a process's return code to a shell's exit status."""

import signal

import pytest

from ccxray_core.process import get_exit_status


@pytest.mark.parametrize(("returncode", "expected_status"), [(0, 0), (7, 7), (-signal.SIGKILL, 137)])
def test_get_exit_status_adds_128_only_to_signal_numbers(returncode, expected_status):
    assert get_exit_status(returncode) == expected_status
