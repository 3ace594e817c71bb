"""Records the traffic between agents and their providers, and analyzes it. It enforces no budget."""

lazy from . import agents, analysis, hub, prices, relay as relay, statusline, testing, wire
lazy from .diagnostics import Check
lazy from .errors import InvalidArgumentError, RecordError
lazy from .history import History
lazy from .quota import Quota
lazy from .relay import Relay
lazy from .service import unwrap_exception_group
lazy from .text import escape_for_display, pluralize
lazy from .turn import ToolCall, Turn, Usage

__all__ = [
    "Check",
    "History",
    "InvalidArgumentError",
    "Quota",
    "RecordError",
    "Relay",
    "ToolCall",
    "Turn",
    "Usage",
    "agents",
    "analysis",
    "escape_for_display",
    "hub",
    "pluralize",
    "prices",
    "statusline",
    "testing",
    "unwrap_exception_group",
    "wire",
]
