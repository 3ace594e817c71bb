"""The text that the `doctor` commands print."""

import pytest

from ccxray_core import Check
from in_process import invoke_ccxray, invoke_codex_api

UNSAFE_DIAGNOSTIC = Check("state", "note", "/tmp/a\x07\rb\nok      forged")


@pytest.mark.parametrize(
    ("invoke", "diagnose_function"),
    [
        (invoke_codex_api, "codexbudget_frontends.codex_api._doctor.diagnose_installation"),
        (invoke_ccxray, "codexbudget_frontends.ccxray._hub.diagnose"),
    ],
    ids=["codex-api", "ccxray"],
)
def test_doctor_escapes_control_characters_in_detail(invoke, diagnose_function, monkeypatch):
    monkeypatch.setattr(diagnose_function, lambda *_: [UNSAFE_DIAGNOSTIC])
    assert invoke("doctor").stdout == "note    state     /tmp/a\\x07\\rb\\nok      forged\n"
