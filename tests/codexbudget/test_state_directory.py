"""JSON files in the state directory."""

import pytest

from codexbudget import Refused
from codexbudget.state_directory import StateDirectory


@pytest.fixture
def state_directory(home):
    return StateDirectory(home / "state")


@pytest.mark.parametrize("content", [b"[]", b'[["key", 1]]', b'""', b"null", b"5"])
def test_read_json_rejects_value_that_is_not_an_object(state_directory, content):
    state_directory.write("settings.json", content)
    with pytest.raises(
        Refused, match=r"settings\.json is corrupt: it is not a JSON object.*state_unavailable"
    ):
        state_directory.read_json("settings.json")


@pytest.mark.parametrize("content", [b"{", b"\xff", pytest.param(b"[" * 1_000_000, id="deep nesting")])
def test_read_json_rejects_invalid_json(state_directory, content):
    state_directory.write("settings.json", content)
    with pytest.raises(Refused, match=r"settings\.json is corrupt: it is not valid JSON.*state_unavailable"):
        state_directory.read_json("settings.json")


def test_edit_json_creates_only_an_owner_only_file(state_directory):
    with state_directory.edit_json("settings.json") as fields:
        fields["key"] = 1
    assert state_directory.read_json("settings.json") == {"key": 1}
    (path,) = state_directory.path.iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
