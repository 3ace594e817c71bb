"""Quick Start, a single-key terminal menu with installation diagnostics. It needs no extra."""

import os
import re
import shutil
import sys
import termios
import textwrap
import tty
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, NamedTuple

import click

from ccxray_core import History, RecordError, escape_for_display
from ccxray_core.agents import AGENTS
from codexbudget import Installation

from .._cli._diagnostics import STATUS_COLORS
from .._cli._formatting import abbreviate_home_directory, fit_to_width
from ._actions import get_user_working_directory, is_textual_installed, launch_agent, open_pane
from ._client import HerdrClient
from ._config import ConfigSection, HerdrConfigFile
from ._doctor import check_installation
from ._notifications import MODES, read_notification_mode, set_notification_mode

_SELECTION_OFFSETS_BY_KEY: Final = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
_STATUS_ICONS: Final = {"ok": "✓", "note": "!", "problem": "✗"}
_LABEL_WIDTH: Final = 24
_MAX_MENU_WIDTH: Final = 110


class MenuItem(NamedTuple):
    """One entry of the Quick Start menu.

    Attributes:
        key: The shortcut key.
        label: The entry's name.
        detail: The description or current state, shown beside `label`.
        action: Runs the entry. It returns a message to display, or None if the focus moved to another pane
            and Quick Start should exit.
        is_ready: Whether the entry's requirements are installed. If not, it is dimmed but can still be run.
    """

    key: str
    label: str
    detail: str
    action: Callable[[], str | None]
    is_ready: bool = True


def _iter_key_presses() -> Iterator[str]:
    """Yield each character or terminal escape sequence from stdin, until end of file."""
    while input_bytes := os.read(sys.stdin.fileno(), 1024):
        yield from re.findall(r"(?s)\x1b[\[O][\d;]*.|.", input_bytes.decode(errors="replace"))


class QuickStart:
    """The interactive menu that launches agents, opens plugin panes and changes plugin settings."""

    def __init__(self, client: HerdrClient, history: History) -> None:
        self._client, self._history_directory = client, history.path
        self._config_file = HerdrConfigFile(client, history.path)
        self._selected_index, self._message, self._key_presses = 0, "", _iter_key_presses()

    def run(self) -> None:
        """Show the menu on the alternate screen until the user quits or opens another pane."""
        terminal_attributes = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin)
            click.echo("\x1b[?1049h\x1b[?25l", nl=False, color=True)
            self._rebuild_menu()
            self._selected_index = next(index for index, item in enumerate(self._items) if item.is_ready)
            while self._handle_key(self._draw_and_read_key()):
                pass
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, terminal_attributes)
            click.echo("\x1b[?25h\x1b[?1049l", nl=False, color=True)

    def _rebuild_menu(self) -> None:
        """Rerun the installation diagnostics and rebuild the menu items."""
        self._diagnostics = list(check_installation(self._client))
        working_directory = abbreviate_home_directory(get_user_working_directory() or "~")
        self._items_by_heading = {
            f"Launch in a new tab, in {working_directory}": list(self._build_launch_items()),
            "Look": list(self._build_view_items()),
            "Set up": list(self._build_setting_items()),
        }
        self._items = [item for group in self._items_by_heading.values() for item in group]

    def _handle_key(self, key: str) -> bool:
        """Move the selection or run an item for `key`, and return whether the menu stays open."""
        if key in ("q", "\x1b", "\x04"):
            return False
        shortcuts = [item.key for item in self._items]
        self._selected_index = (
            shortcuts.index(key)
            if key in shortcuts
            else (self._selected_index + _SELECTION_OFFSETS_BY_KEY.get(key, 0)) % len(shortcuts)
        )
        if key in (*shortcuts, "\r", "\n"):
            try:
                if (message := self._items[self._selected_index].action()) is None:
                    return False
                self._message = message
            except RecordError as error:
                self._message = str(error)
            self._rebuild_menu()
        return True

    def _build_launch_items(self) -> Iterator[MenuItem]:
        for number, (agent, spec) in enumerate(AGENTS.items(), 1):
            # The user's shell may find an agent that Herdr's server does not, so the item stays usable.
            executable = shutil.which(agent)
            detail = (
                abbreviate_home_directory(executable)
                if executable
                else f"not found: npm install -g {spec.npm_package}"
            )
            yield MenuItem(
                str(number),
                spec.display_name,
                detail,
                partial(launch_agent, self._client, agent),
                bool(executable),
            )
        is_set_up = Installation().policy.exists()
        detail = "on your API key, under your budget" if is_set_up else "not set up: it asks a few questions"
        yield MenuItem(
            str(len(AGENTS) + 1), "Sandboxed Codex", detail, partial(launch_agent, self._client, "codex-api")
        )

    def _build_view_items(self) -> Iterator[MenuItem]:
        for key, label, detail in (
            ("m", "Mission Control", "which agent needs you first"),
            ("u", "Usage summary", "tokens, cost and quota"),
            ("c", "Capability Footprint", "what MCP servers cost, against their use"),
            ("d", "Doctor", "check everything"),
        ):
            open_view = partial(open_pane, self._client, label.lower().replace(" ", "-"))
            yield MenuItem(key, label, detail, open_view, key != "m" or is_textual_installed())

    def _build_setting_items(self) -> Iterator[MenuItem]:
        sections: tuple[tuple[str, ConfigSection, str, str], ...] = (
            ("s", "sidebar", "Sidebar badges", "off: context, cost and budget under each agent"),
            ("b", "keys", "Keys", "off: prefix+m and prefix+shift+m"),
        )
        for key, section, label, disabled_detail in sections:
            try:
                detail = "on" if self._config_file.has_section(section) else disabled_detail
            except RecordError:
                detail = "Herdr's config cannot be read"
            yield MenuItem(key, label, detail, partial(self._toggle_config_section, section))
        yield MenuItem(
            "n",
            "Notifications",
            read_notification_mode(self._history_directory),
            self._advance_notification_mode,
        )

    def _toggle_config_section(self, section: ConfigSection) -> str:
        """After confirmation, install or remove `section` of Herdr's config. Return a message."""
        is_installed = self._config_file.has_section(section)
        prompt_prefix = "Remove them from" if is_installed else "Add them to"
        self._message = f"{prompt_prefix} {abbreviate_home_directory(str(self._config_file.path))}? y or n"
        if self._draw_and_read_key().lower() != "y":
            return "Nothing was changed."
        return (
            self._config_file.remove_section(section)
            if is_installed
            else self._config_file.install_section(section)
        )

    def _advance_notification_mode(self) -> str:
        """Switch to the next notification mode, and return an empty message to keep the menu open."""
        set_notification_mode(
            self._history_directory,
            MODES[(MODES.index(read_notification_mode(self._history_directory)) + 1) % len(MODES)],
        )
        return ""

    def _draw_and_read_key(self) -> str:
        """Redraw the menu and return the next key press, or "q" at end of file."""
        width = min(shutil.get_terminal_size().columns, _MAX_MENU_WIDTH) - 2
        click.echo(
            "\x1b[H\x1b[J" + "\n".join(f" {line}" for line in self._render_lines(width)), nl=False, color=True
        )
        return next(self._key_presses, "q")

    def _render_lines(self, width: int) -> Iterator[str]:
        diagnostic_icons = [
            (diagnostic, click.style(_STATUS_ICONS[diagnostic.status], STATUS_COLORS[diagnostic.status]))
            for diagnostic in self._diagnostics
        ]
        passed_text = "  ".join(
            f"{icon} {diagnostic.name}" for diagnostic, icon in diagnostic_icons if diagnostic.status == "ok"
        )
        yield f"{click.style('ccxray Quick Start', bold=True)}   {passed_text}"
        for diagnostic, icon in diagnostic_icons:
            if diagnostic.status != "ok":
                yield from textwrap.wrap(
                    escape_for_display(diagnostic.detail, 500), width, initial_indent=f"{icon} "
                )
        for heading, items in self._items_by_heading.items():
            yield ""
            yield click.style(fit_to_width(heading, width).rstrip(), bold=True)
            for item in items:
                is_selected = item is self._items[self._selected_index]
                label = fit_to_width(f" {item.label}", _LABEL_WIDTH)
                detail = fit_to_width(item.detail, max(1, width - _LABEL_WIDTH - 5)).rstrip()
                yield (
                    f"{'▸' if is_selected else ' '} {click.style(item.key, 'cyan', bold=True)} "
                    f"{click.style(label, reverse=is_selected, dim=not item.is_ready)} "
                    + (click.style(detail, dim=True) if item.is_ready else click.style(detail, "yellow"))
                )
        yield ""
        yield click.style("Press a key, or ↑ ↓ and Enter. q closes.", dim=True)
        for line in textwrap.wrap(escape_for_display(self._message, 1500), width):
            yield click.style(line, bold=True)
