"""The dashboard: a single-page web application and the JSON API that supplies its data."""

lazy from ._browser import (
    HUB_COMMAND as HUB_COMMAND,
    has_browser as has_browser,
    launch_browser as launch_browser,
    open_dashboard as open_dashboard,
)
lazy from ._handler import Dashboard

__all__ = ["Dashboard"]
