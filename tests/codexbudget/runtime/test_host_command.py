"""The environment of a command that runs on the host with no sandbox."""

import pytest

from codexbudget.runtime import HostCommand
from policies import KEY

pytestmark = pytest.mark.subprocess

SEARCH_KEY = "tvly-0123456789abcdef"


def read_child_environment(budget, home):
    """Run `env` under `budget`, and return its output."""
    with HostCommand(["sh", "-c", 'env > "$0"', str(home / "environment")], budget=budget) as command:
        assert command.attach() == 0
    return (home / "environment").read_text()


@pytest.mark.parametrize(
    "key_file_content",
    [
        f'TAVILY_API_KEY="{SEARCH_KEY}"\r\n'.encode(),
        f"{SEARCH_KEY}\nanother-0123456789\n".encode(),
        SEARCH_KEY.encode("utf-16"),
    ],
    ids=["assignment", "two keys", "UTF-16"],
)
def test_malformed_key_of_another_provider_is_removed_from_environment(
    budget, home, monkeypatch, key_file_content
):
    (budget.installation.path / "tavily.key").write_bytes(key_file_content)
    monkeypatch.setenv("SEARCH_HEADER", f"Bearer {SEARCH_KEY}")
    monkeypatch.setenv("MODEL_HEADER", f"Bearer {KEY}")
    monkeypatch.setenv("UNRELATED", "kept")
    environment = read_child_environment(budget, home)
    assert [text in environment for text in (SEARCH_KEY, KEY, "UNRELATED=kept")] == [False, False, True]


@pytest.mark.parametrize("key_file_content", [b"", b"k e", b"see /usr/bin/env"])
def test_key_file_without_a_key_removes_no_variable(budget, home, monkeypatch, key_file_content):
    (budget.installation.path / "tavily.key").write_bytes(key_file_content)
    monkeypatch.setenv("UNRELATED", "kept:/usr/bin/env")
    assert "UNRELATED=kept" in read_child_environment(budget, home)
