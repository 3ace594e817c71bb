"""Every error code has a test in this directory that causes it, takes its next step and then succeeds."""

import re
from pathlib import Path

from codexbudget import Code


def test_every_code_has_a_recovery_test():
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert set(re.findall(r"^def test_(\w+?)_is_resolved_", source, re.MULTILINE)) == set(Code)
