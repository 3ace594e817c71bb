"""The SQLite store of live and imported turns, which any number of processes can share."""

lazy from ._history import History as History
lazy from ._ingest._importer import Imported, ProgressCallback
lazy from ._otel import send_spans
lazy from ._pruning import Pruning
lazy from ._queries._active_sessions import ActiveSession
lazy from ._queries._aggregates import GROUPINGS, Session, ToolUse
lazy from ._queries._filters import Filters, TimeSpec
lazy from ._queries._listings import Page, Project, Series, SeriesLine
lazy from ._queries._search import Hit
lazy from ._queries._stars import Star
lazy from ._queries._table import Table
lazy from ._queries._turn_detail import PromptVersion, TimelineEntry, TurnDetail
lazy from ._settings import Settings
lazy from ._statistics import Health
lazy from ._storage._database import get_default_history_directory

__all__ = [
    "GROUPINGS",
    "ActiveSession",
    "Filters",
    "Health",
    "Hit",
    "Imported",
    "Page",
    "ProgressCallback",
    "Project",
    "PromptVersion",
    "Pruning",
    "Series",
    "SeriesLine",
    "Session",
    "Settings",
    "Star",
    "Table",
    "TimeSpec",
    "TimelineEntry",
    "ToolUse",
    "TurnDetail",
    "get_default_history_directory",
    "send_spans",
]
