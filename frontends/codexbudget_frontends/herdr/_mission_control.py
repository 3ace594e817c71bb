"""Mission Control, the Textual application that lists agents by urgency."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import ClassVar, Final

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, Input, OptionList, Static

from ccxray_core import RecordError, escape_for_display
from ccxray_core.history import ToolUse

from .. import dashboard
from ._agent_monitor import AgentMonitor, Scope
from ._agent_status import AgentStatus
from ._badge import COLOURS
from ._table import LEVEL_ICONS, Line, StatusTable, get_display_name, get_display_state, render_details

_REFRESH_INTERVAL_SECONDS: Final = 5
_STYLES: Final = {**COLOURS, "ready": "#5aa9e6", "neutral": "#9097a1", "strong": "bold", "plain": ""}
_SCOPE_LABELS: Final = {
    "workspace": "this workspace",
    "herdr": "all workspaces",
    "sessions": "recent sessions",
}
_LEVEL_LABELS: Final = {"red": "urgent", "yellow": "to watch", "ready": "done", "green": "fine"}
_EMPTY_MESSAGES: Final = {
    "workspace": "No agent is running in this workspace. Quick Start launches one; w widens the scope.",
    "herdr": "No agent is running in Herdr. Quick Start launches one; w shows recent sessions.",
    "sessions": "No session has been active in the last 30 minutes. Start one, as with `ccxray claude`.",
}
_HELP: Final = """\
j k ↑ ↓  move                   Enter  go to the pane     d  dashboard
f        filter; Esc clears     w      widen or narrow    r  refresh
Context  ░ unknown · ? the window is assumed · ✗ it is contradicted
Cost     ~ estimated · + some turns are unpriced · — none is priced
Left     of the budget, or else of the fullest quota window
Fail     turns with a failed tool call, of the last six"""


class MissionControl(App[None]):
    """A full-screen list of agents, most urgent first, that refreshes every 5 seconds.

    Args:
        monitor: The source of agent statuses.
        scope: The initial scope, or None for the narrowest scope of `monitor`.
    """

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Screen { background: $background; }
    #summary { height: 1; padding: 0 1; background: $panel; }
    #heading { height: 1; padding: 0 1; color: $text-muted; text-style: bold; }
    #notice { padding: 0 1; height: auto; max-height: 4; }
    OptionList, OptionList:focus {
        height: 1fr; max-height: 100%; border: none; padding: 0 0 0 1; background: $background;
        background-tint: $background 0%; scrollbar-size-vertical: 1; scrollbar-gutter: stable;
        scrollbar-background: $background; text-wrap: nowrap; text-overflow: clip;
    }
    OptionList > .option-list--option-highlighted, OptionList:focus > .option-list--option-highlighted {
        background: $primary 25%; color: $foreground; text-style: none;
    }
    #details { height: 8; padding: 0 1; border-top: solid $panel-lighten-2; }
    Input, Input:focus { height: 1; padding: 0 1; border: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "step(1)", show=False),
        Binding("k", "step(-1)", show=False),
        Binding("enter", "go", "pane", key_display="Enter", priority=True),
        Binding("d", "dashboard", "dashboard"),
        # A priority binding runs before the next key is processed, so text typed right after it is not lost.
        Binding("f,slash", "filter", "filter", key_display="f", priority=True),
        Binding("w", "widen", "scope"),
        Binding("r", "reload", "refresh"),
        Binding("question_mark", "help", "help"),
        Binding("escape", "dismiss", show=False),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, monitor: AgentMonitor, scope: Scope | None = None) -> None:
        super().__init__()
        self._monitor, self._scope = monitor, scope or monitor.scopes[0]
        self._agent_statuses: list[AgentStatus] | None = None
        self._visible_statuses: list[AgentStatus] = []
        self._tool_usage_cache: dict[tuple[str, int] | None, list[ToolUse]] = {}
        self._error_message = self._info_message = ""
        self._is_loading = self._is_help_visible = False

    def compose(self) -> ComposeResult:
        yield Static(id="summary")
        yield Static(id="heading")
        yield OptionList()
        yield Static(id="notice")
        yield Input(placeholder="Filter by name, agent, state, model, project or concern")
        yield Static(id="details")
        yield Footer()

    def on_mount(self) -> None:
        self.query_one(Input).display = False
        self.query_one(OptionList).focus()
        self.set_interval(_REFRESH_INTERVAL_SECONDS, self._start_reload)
        self._start_reload()
        self._draw_table()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw_table)

    def on_input_changed(self) -> None:
        self._draw_table()

    def on_option_list_option_highlighted(self) -> None:
        self._draw_details()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable "filter" while the filter field has focus, and "widen" without Herdr."""
        if action == "filter":
            return not isinstance(self.focused, Input)
        return action != "widen" or self._monitor.client is not None

    @property
    def selected_status(self) -> AgentStatus | None:
        """The highlighted agent's status, or None if the list is empty."""
        index = self.query_one(OptionList).highlighted
        return (
            self._visible_statuses[index]
            if index is not None and index < len(self._visible_statuses)
            else None
        )

    def action_step(self, direction: int) -> None:
        """Move the highlight one row: down if `direction` is positive, and otherwise up."""
        option_list = self.query_one(OptionList)
        (option_list.action_cursor_down if direction > 0 else option_list.action_cursor_up)()

    def action_go(self) -> None:
        """Leave the filter field, focus the selected agent's pane, or show its resume command."""
        agent_status, client = self.selected_status, self._monitor.client
        if isinstance(self.focused, Input):
            self.query_one(OptionList).focus()
        elif agent_status and agent_status.pane and client:
            self._run_in_thread(partial(client.focus_pane, agent_status.pane))
        elif agent_status:
            resume_command = (
                agent_status.summary and not agent_status.launch and agent_status.summary.resume_command
            )
            self._show_message(
                f"To resume it: {resume_command}"
                if resume_command
                else "This view has no pane for that agent."
            )

    def action_dashboard(self) -> None:
        """Open the dashboard at the selected session."""
        summary = self.selected_status.summary if self.selected_status else None

        def open_dashboard() -> None:
            url = dashboard.open_dashboard(summary.id if summary else None)
            self._schedule_on_event_loop(
                self._show_message, "Opened in your browser." if dashboard.has_browser() else f"Open {url}"
            )

        self._show_message("Opening the dashboard…")
        self._run_in_thread(open_dashboard)

    def action_filter(self) -> None:
        """Show and focus the filter field."""
        self.query_one(Input).display = True
        self.set_focus(self.query_one(Input))

    def action_dismiss(self) -> None:
        """Clear the filter, the help text and the message."""
        filter_input = self.query_one(Input)
        filter_input.value, filter_input.display, self._is_help_visible = "", False, False
        self.query_one(OptionList).focus()
        self._show_message("")

    def action_widen(self) -> None:
        """Switch to the next wider scope, wrapping around to the narrowest."""
        scopes = self._monitor.scopes
        self._scope, self._agent_statuses = scopes[(scopes.index(self._scope) + 1) % len(scopes)], None
        self._error_message = ""
        self.action_reload()

    def action_reload(self) -> None:
        """Reload the statuses and clear the message."""
        self._start_reload()
        self._show_message("")

    def action_help(self) -> None:
        """Toggle the help text."""
        self._is_help_visible = not self._is_help_visible
        self._draw_details()

    def _start_reload(self) -> None:
        """Start collecting statuses in a thread, unless that is already in progress."""
        if not self._is_loading:
            self._is_loading = True
            self._run_in_thread(partial(self._collect_statuses, self._scope))

    def _collect_statuses(self, scope: Scope) -> None:
        """Collect the statuses and tool usage of `scope` in a worker thread, and schedule their display."""
        agent_statuses, error_message = None, ""
        try:
            agent_statuses = self._monitor.collect_statuses(scope)
            cache_keys = filter(None, map(_get_tool_usage_key, agent_statuses))
            self._tool_usage_cache = {
                (session_id, turn_count): self._tool_usage_cache.get((session_id, turn_count))
                or self._monitor.history.tools(session=session_id)
                for session_id, turn_count in cache_keys
            }
        except RecordError as error:
            error_message = str(error)
        self._schedule_on_event_loop(self._apply_statuses, scope, agent_statuses, error_message)

    def _apply_statuses(
        self, scope: Scope, agent_statuses: list[AgentStatus] | None, error_message: str
    ) -> None:
        """Display the collected statuses, or reload if the scope changed in the meantime."""
        self._is_loading = False
        if scope != self._scope:
            self._start_reload()
            return
        # After an error, clear the old statuses so that they are not mistaken for current ones.
        self._agent_statuses, self._error_message = agent_statuses or [], error_message
        self._draw_table()

    def _run_in_thread(self, function: Callable[[], object]) -> None:
        """Call `function` in a thread. A `RecordError` is displayed; any other error ends the app."""

        def call_and_report_errors() -> None:
            try:
                function()
            except RecordError as error:
                self._schedule_on_event_loop(self._show_message, str(error))
            except Exception as error:
                self._schedule_on_event_loop(_raise_error, error)

        # Use a daemon thread, so that quitting never waits for the initial import of every transcript.
        threading.Thread(target=call_and_report_errors, daemon=True).start()

    def _schedule_on_event_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        """Schedule `callback` on the app's event loop, unless that loop has closed."""
        with suppress(RuntimeError):
            self.call_later(callback, *arguments)

    def _show_message(self, message: str) -> None:
        self._info_message = message
        self._draw_table()

    def _draw_table(self) -> None:
        """Redraw the summary line, the filtered table and the details."""
        option_list, filter_terms = self.query_one(OptionList), self.query_one(Input).value.casefold().split()
        previous_selection, agent_statuses = self.selected_status, self._agent_statuses or []
        self._visible_statuses = [
            agent_status
            for agent_status in agent_statuses
            if all(term in _build_search_text(agent_status) for term in filter_terms)
        ]
        table = StatusTable(self.size.width - 2, agent_statuses)
        self.query_one("#summary", Static).update(_render_lines([self._build_summary_line(agent_statuses)]))
        self.query_one("#heading", Static).update(Text(table.format_heading(), no_wrap=True))
        option_list.set_options(
            [_render_lines(table.render_row(agent_status)) for agent_status in self._visible_statuses]
        )
        # Keep the same agent selected when the order changes, so that Enter focuses the intended pane.
        keys = [agent_status.key for agent_status in self._visible_statuses]
        if previous_selection and previous_selection.key in keys:
            option_list.highlighted = keys.index(previous_selection.key)
        else:
            option_list.highlighted = 0 if keys else None
        self._draw_details()

    def _build_summary_line(self, agent_statuses: list[AgentStatus]) -> Line:
        """Return the title line, with the scope and the number of agents at each attention level."""
        level_counts = Counter[str](agent_status.attention.level for agent_status in agent_statuses)
        line = [("Mission Control", "strong"), (f"  {_SCOPE_LABELS[self._scope]} ", "neutral")]
        return line + [
            (f"  {LEVEL_ICONS[level]} {level_counts[level]} {label}", level)
            for level, label in _LEVEL_LABELS.items()
            if level_counts[level]
        ]

    def _draw_details(self) -> None:
        """Redraw the message line and the panel for details, help or the empty state."""
        message_widget, agent_status = self.query_one("#notice", Static), self.selected_status
        message_widget.display = bool(message := self._error_message or self._info_message)
        message_widget.update(
            Text(escape_for_display(message, 2000), _STYLES["red" if self._error_message else "ready"])
        )
        if self._is_help_visible:
            content = Text(_HELP)
        elif agent_status:
            tool_usage = self._tool_usage_cache.get(_get_tool_usage_key(agent_status), [])
            content = _render_lines(render_details(agent_status, tool_usage, self.size.width - 2))
        elif self._agent_statuses is None:
            content = Text("Reading…")
        elif self._error_message:
            content = Text()
        elif self._agent_statuses:
            content = Text("Nothing matches. Esc clears the filter.")
        else:
            content = Text(_EMPTY_MESSAGES[self._scope])
        self.query_one("#details", Static).update(content)


def _get_tool_usage_key(agent_status: AgentStatus) -> tuple[str, int] | None:
    """Return the session id and turn count, so that a new turn invalidates the cached tool usage."""
    summary = agent_status.summary
    return (summary.id, summary.totals.turns) if summary else None


def _raise_error(error: Exception) -> None:
    """Raise a worker thread's `error` on the event loop, where Textual reports it."""
    raise error


def _build_search_text(agent_status: AgentStatus) -> str:
    """Return the case-folded text of `agent_status` that filter terms are matched against."""
    session_fields = (
        (agent_status.summary.model, agent_status.summary.project, agent_status.summary.title)
        if agent_status.summary
        else ()
    )
    attention = agent_status.attention
    fields = (
        get_display_name(agent_status),
        agent_status.agent,
        get_display_state(agent_status),
        attention.level,
        _LEVEL_LABELS[attention.level],
        attention.reason,
        *session_fields,
    )
    return " ".join(filter(None, fields)).casefold()


def _render_lines(lines: Iterable[Line]) -> Text:
    """Convert `lines` of styled cells to Rich text, without interpreting markup."""
    styled_lines = (Text.assemble(*((text, _STYLES[style]) for text, style in line)) for line in lines)
    return Text("\n", no_wrap=True).join(styled_lines)
