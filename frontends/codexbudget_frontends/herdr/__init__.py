"""The Herdr plugin's commands and Mission Control. The manifest is in `frontends/herdr-plugin`."""

lazy from ._agent_monitor import AgentMonitor
lazy from ._badge import render_badge
lazy from ._client import HerdrClient
lazy from ._commands import herdr, top
lazy from ._config import HerdrConfigFile
lazy from ._mission_control import MissionControl
lazy from ._refresh import refresh_badges
lazy from ._watcher import BadgeUpdater

__all__ = [
    "AgentMonitor",
    "BadgeUpdater",
    "HerdrClient",
    "HerdrConfigFile",
    "MissionControl",
    "herdr",
    "refresh_badges",
    "render_badge",
    "top",
]
