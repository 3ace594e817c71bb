"""Validation, caching and editing of `ccxray.toml`."""

import re
import tomllib

import pytest

from ccxray_core import History, RecordError
from ccxray_core.errors import InvalidArgumentError
from ccxray_core.history import Settings

SETTINGS_TEXT = """\
bodies = false
exclude = ["~/private"]
retention_days = 30
[prices.M]
input = 2.5
output = 10
cache_read = 0
[prices.M.flex]
input = 1
output = 5
"""


def write_settings(history, content):
    history.path.mkdir(exist_ok=True)
    history.settings_path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_written_exclusions(history):
    return tomllib.loads(history.settings_path.read_text())["exclude"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("retention_day = 3", "retention_day is not a known key; use bodies, exclude"),
        ("retention_days = 0", "retention_days must be an integer from 1 to 36,500, got 0"),
        ("retention_days = true", "retention_days must be an integer"),
        ('bodies = "false"', "bodies must be true or false, got 'false'"),
        ('exclude = "/a"', "exclude must be an array of directory paths"),
        ('exclude = ["a"]', "start with / or ~, got 'a'"),
        ("prices = 1", "prices must be a table"),
        ("prices.m = 1", 'prices."m" must be a table'),
        ("[prices.gpt-6.1]\ninput = 1\noutput = 1", "quote a model name"),
        ("[prices.m]\ninput = 1", 'prices."m".input and prices."m".output are both required'),
        ("[prices.m.flex]\ninput = nan", 'prices."m".flex.input must be dollars per million tokens'),
        ("bodies =", "Invalid value"),
        (b"# caf\xe9", "is not valid UTF-8"),
    ],
)
def test_invalid_settings_file_raises_error_that_names_file_and_cause(history, content, message):
    write_settings(history, content)
    for operation in (history.totals, lambda: history.configure(bodies=True)):
        with pytest.raises(RecordError, match=re.escape(message)) as raised:
            operation()
        assert str(history.settings_path) in str(raised.value)
        assert not isinstance(raised.value, InvalidArgumentError)


def test_configure_leaves_file_unchanged_when_new_value_is_invalid(history):
    write_settings(history, SETTINGS_TEXT)
    with pytest.raises(InvalidArgumentError, match="retention_days must be"):
        history.configure(retention_days=-1)
    assert history.settings_path.read_text() == SETTINGS_TEXT


@pytest.mark.parametrize("cache_content", [None, b"", b"[1]", b"7", b"\xff"])
def test_settings_are_same_with_valid_or_damaged_cache(history, home, cache_content):
    write_settings(history, SETTINGS_TEXT)
    parsed_settings = history.settings
    (cache_path,) = history.path.glob("settings-cache*")
    if cache_content is not None:
        cache_path.write_bytes(cache_content)
    assert History.open().settings == parsed_settings
    assert (parsed_settings.bodies, parsed_settings.retention_days) == (False, 30)
    assert str(home / "private") in parsed_settings.exclude
    assert {key: (rates.input, rates.cache_read) for key, rates in parsed_settings.prices.items()} == {
        ("m", "standard"): (2_500_000, 0),
        ("m", "flex"): (1_000_000, 1_000_000),
    }


def test_cache_is_ignored_after_settings_file_is_edited_or_deleted(history):
    history.configure(retention_days=30)
    write_settings(history, "retention_days = 31\n")
    assert History.open().settings.retention_days == history.settings.retention_days == 31
    history.settings_path.unlink()
    assert History.open().settings == history.settings == Settings()


def test_default_prices_are_immutable():
    with pytest.raises(TypeError):
        Settings().prices["model", "standard"] = None


def test_update_exclusions_adds_absolute_path_once_and_keeps_written_entries(history, home, monkeypatch):
    write_settings(history, '# A comment.\nexclude = ["~/a"]\n')
    monkeypatch.chdir(home)
    history.update_exclusions(add=[home / "a", "b", "./b"])
    assert read_written_exclusions(history) == ["~/a", str(home.resolve() / "b")]
    assert "# A comment." in history.settings_path.read_text()
    assert not history.settings.allows_text(str(home.resolve() / "b/src"))


def test_update_exclusions_removes_directory_by_any_alias(history, home):
    (target := home / "target").mkdir()
    (link := home / "link").symlink_to(target)
    history.update_exclusions(add=[link, "/other"])
    history.update_exclusions(remove=[target, "/never-excluded"])
    assert read_written_exclusions(history) == ["/other"]


def test_update_exclusions_rejects_string_instead_of_collection(history):
    with pytest.raises(TypeError, match="collections of paths"):
        history.update_exclusions(add="/code")
    assert not history.settings_path.exists()


def test_update_exclusions_with_invalid_other_change_keeps_exclusion(history):
    history.update_exclusions(add=["/a"], retention_days=30)
    with pytest.raises(ValueError, match="Nothing was changed"):
        history.update_exclusions(remove=["/a"], retention_days=99_999)
    assert (read_written_exclusions(history), history.settings.retention_days) == (["/a"], 30)


@pytest.mark.parametrize("tiers", [("fast", "priority"), ("priority", "fast")])
def test_later_price_table_wins_when_two_name_the_same_tier(history, tiers):
    tables = (f"[prices.m.{tier}]\ninput = {rate}\noutput = 1\n" for rate, tier in enumerate(tiers, 1))
    write_settings(history, "".join(tables))
    assert history.settings.prices["m", "fast"].input == 2_000_000
