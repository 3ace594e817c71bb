"""Tests of adding the plugin's sidebar rows and key bindings to Herdr's config, and removing them."""

import itertools
import tomllib

import pytest

from ccxray_core import RecordError
from codexbudget_frontends.herdr import HerdrClient, HerdrConfigFile
from herdr_fixtures import record_conversation

pytestmark = pytest.mark.slow

USER_ROWS = """\
[ui.sidebar.agents]
row_gap = 1  # spacing
rows = [
  ["state_icon", "tab"],   # mine
  [{ token = "$other_plugin", fg = "#abc" }]
]

[ui.sidebar.agents.rows_by_agent]
claude = [ ["agent"] ]

[theme]
name = 'né'
"""
USER_KEY_BINDING = (
    '[[keys.command]]\nkey = "prefix+g"\ntype = "shell"\ncommand = "lazygit"\n\n[theme]\nname = "x"\n'
)
CONFIG_TEXTS = {
    "missing": None,
    "empty": "",
    "comments": "# mine\n\n\n",
    "no final newline": "[ui]\nsidebar_width = 30",
    "rows with no final newline": '[ui.sidebar.agents]\nrows = [["agent"]] # mine',
    "user rows": USER_ROWS,
    "bom and crlf": "\ufeff" + USER_ROWS.replace("\n", "\r\n"),
    "mixed endings": "[ui]\r\nsidebar_width = 30\n",
    "table without rows": "[ui.sidebar.agents]\nrow_gap = 1\n\n# next\n[theme]\nname = 'x'\n",
    "only overrides": '[ui.sidebar.agents.rows_by_agent]\ncodex = [["agent"]]\n',
    "out-of-order tables": "[ui.toast]\ndelivery = 'herdr'\n[theme]\nname = 'x'\n"
    "[ui.sidebar.agents]\nrow_gap = 1\n[keys]\nprefix = 'ctrl+a'\n",
    "dotted": "[ui]\nsidebar.agents.row_gap = 1\n",
    "dotted rows": 'ui.sidebar.agents.rows = [["agent"]]\nui.sidebar_width = 30\n',
    "inline": 'ui = { sidebar = { agents = { row_gap = 1 } } }\nkeys = { prefix = "ctrl+a" }\n',
    "inline keys": '[keys]\ncommand = [{ key = "prefix+g", type = "shell", command = "x" }]\n',
    "user key binding": USER_KEY_BINDING,
    "existing error": "misspelt = 1\n",
}


@pytest.fixture
def config(herdr, history):
    herdr.config.parent.mkdir(parents=True)
    return HerdrConfigFile(HerdrClient(), history.path)


def read_text_or_none(path):
    return path.read_bytes().decode() if path.exists() else None


@pytest.mark.parametrize("name", CONFIG_TEXTS)
def test_remove_section_restores_original_bytes_in_any_order(config, monkeypatch, name):
    # Without the executable, the server validates the file, so no process is started.
    monkeypatch.setenv("HERDR_BIN_PATH", ""), monkeypatch.setenv("PATH", "/nowhere")
    if (original := CONFIG_TEXTS[name]) is not None:
        config.path.write_bytes(original.encode())
    orders = [("sidebar", "keys"), ("keys", "sidebar")]
    for install_order, removal_order in itertools.product(orders, orders):
        for section in install_order:
            assert config.install_section(section).startswith("Added")
        installed_text = read_text_or_none(config.path)
        assert config.has_section("sidebar") and len(config.read_bound_keys()) == 2
        assert all("there already" in config.install_section(section) for section in install_order)
        assert read_text_or_none(config.path) == installed_text
        assert name != "bom and crlf" or installed_text.count("\n") == installed_text.count("\r\n")
        for section in removal_order:
            config.remove_section(section)
            assert not config.has_section(section)
        assert read_text_or_none(config.path) == original


@pytest.mark.parametrize("original", ["[theme]\nname = 'x'\n", USER_ROWS, USER_KEY_BINDING])
@pytest.mark.subprocess
def test_remove_section_preserves_user_edits_elsewhere_in_file(config, original):
    def apply_user_edits(text):
        return "# new\n" + text.replace("name =", "name  =") + "\n# last\n[ui.toast]\ndelivery = 'herdr'\n"

    config.path.write_text(original)
    config.install_section("sidebar"), config.install_section("keys")
    config.path.write_text(apply_user_edits(config.path.read_text()))
    config.remove_section("sidebar"), config.remove_section("keys")
    assert config.path.read_text() == apply_user_edits(original)


@pytest.mark.subprocess
def test_remove_section_preserves_user_edits_within_plugin_lines(config, history):
    config.install_section("sidebar"), config.install_section("keys")
    text = (
        config.path.read_text().replace('["agent"],', '["agent"], ["pane"],').replace("prefix+m", "prefix+y")
    )
    config.path.write_text(text.replace('[{token = "$ccxray_budget', '["tab", {token = "$ccxray_budget'))
    config.remove_section("sidebar")
    (history.path / "herdr/config-edits.json").write_text("damaged")
    config.path.write_text(config.path.read_text() + "# about what follows\n")
    config.remove_section("keys")
    assert config.path.read_text().endswith("# about what follows\n")
    rows = [["state_icon", "workspace", "tab"], ["agent"], ["pane"], ["tab"]]
    assert tomllib.loads(config.path.read_text()) == {"ui": {"sidebar": {"agents": {"rows": rows}}}}


@pytest.mark.subprocess
def test_actions_install_and_remove_rows_that_display_badge(herdr, history):
    record_conversation(history, "s1", 50, minutes_ago=5)
    pane = herdr.add_pane(agent="claude", session="s1")
    for action in ("refresh-badges", "install-sidebar-summary", "install-keybindings"):
        herdr.invoke(action)
    assert herdr.render_sidebar(pane) == ["░░░░░░░░░░░░░░▅    50%", "$0.30 · 5m"]
    actions = {f"ccxray.herdr.{action['id']}" for action in herdr.manifest["actions"]}
    bindings = tomllib.loads(herdr.config.read_text())["keys"]["command"]
    assert len({binding["command"] for binding in bindings} & actions) == 2
    herdr.invoke("remove-sidebar-summary"), herdr.invoke("remove-keybindings")
    assert not herdr.config.exists() and len(herdr.get_calls("server.reload_config")) == 4


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.subprocess
def test_install_section_writes_default_rows_of_herdr_version(herdr, config, is_running):
    herdr.version = "0.9.1"
    if not is_running:
        herdr.stop()
    config.install_section("sidebar")
    assert '["state_icon", "machine", "workspace", "tab"]' in config.path.read_text()


@pytest.mark.subprocess
def test_install_section_adds_badge_to_rows_by_agent(config):
    config.path.write_text(USER_ROWS)
    config.install_section("sidebar")
    sidebar = tomllib.loads(config.path.read_text())["ui"]["sidebar"]["agents"]
    assert sidebar["rows_by_agent"]["claude"][1:] == sidebar["rows"][2:] != []


@pytest.mark.parametrize("original", [None, "misspelt = 1\n"])
@pytest.mark.subprocess
def test_install_action_rolls_back_when_herdr_rejects_config(herdr, config, original):
    if original:
        config.path.write_text(original)
    herdr.config_error = "ccxray_note"
    herdr.invoke("install-sidebar-summary", status=1)
    herdr.focused.wait_for("was restored. Herdr reported: ccxray_note is not allowed")
    assert read_text_or_none(config.path) == original


@pytest.mark.parametrize("action", ["launch-claude", "mission-control"])
@pytest.mark.subprocess
def test_user_binding_for_plugin_action_is_preserved(config, action):
    user_binding = (
        f'[[keys.command]]\nkey = "prefix+z"\ntype = "plugin_action"\ncommand = "ccxray.herdr.{action}"\n'
    )
    config.path.write_text(user_binding)
    assert not config.has_section("keys")
    assert "prefix+z" not in config.install_section("keys")
    assert config.read_bound_keys()[action] == "prefix+z"
    config.remove_section("keys"), config.remove_section("keys")
    assert config.path.read_text() == user_binding


@pytest.mark.subprocess
def test_install_section_skips_key_in_use(config):
    config.path.write_text('[keys]\nzoom = ["prefix+z", "Prefix+M"]\n')
    assert "prefix+m is in use" in config.install_section("keys")
    assert config.read_bound_keys() == {"quick-start": "prefix+shift+m"}


@pytest.mark.parametrize(
    "source", [b"[ui\n", b"ui = 3\n", b"\xff\xfe[\x00", b"a = " + b"[" * 5000, b"#" * 2**21], ids=len
)
def test_install_section_rejects_unparsable_file_without_changing_it(config, source):
    config.path.write_bytes(source)
    with pytest.raises(RecordError, match="not usable as Herdr's config"):
        config.install_section("sidebar")
    assert config.path.read_bytes() == source


@pytest.mark.subprocess
def test_install_section_preserves_symlink_and_file_mode(config, home):
    (target := home / "dotfile.toml").write_text("# mine\n")
    target.chmod(0o664)
    config.path.symlink_to(target)
    config.install_section("keys")
    assert (
        config.path.is_symlink()
        and "prefix+m" in target.read_text()
        and target.stat().st_mode & 0o777 == 0o664
    )
