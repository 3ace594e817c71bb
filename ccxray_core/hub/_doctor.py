"""Diagnostic checks of the recording setup. No check contacts a provider."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

from ..agents import LAUNCHABLE_AGENTS, LaunchableAgent, LaunchRequest
from ..diagnostics import Check
from ..errors import RecordError
from ..history import History, get_default_history_directory
from ..wire import as_count, parse_json_object
from ._launcher import build_launch_request
from ._network_config import validate_routes
from ._status_client import running_hubs

_MIN_FREE_DISK_BYTES: Final = 200 * 1024 * 1024
_MAX_LISTED_FILES: Final = 5
_CLAUDE_DEFAULT_RETENTION_DAYS: Final = 30


def diagnose(home: Path | None = None) -> list[Check]:
    """Check the history directory, the history, the hubs and each agent's routes, with no provider call.

    Args:
        home: The history directory. The default is the user's.

    Returns:
        The diagnostic results, in display order.
    """
    home, launch_request = home or get_default_history_directory(), build_launch_request()
    agent_checks = (_check_agent(agent, launch_request) for agent in LAUNCHABLE_AGENTS.values())
    return [
        _check_history_directory(home),
        *_check_history(home),
        *_check_hubs(home),
        *agent_checks,
        *_check_transcript_retention(launch_request),
    ]


def _check_history_directory(history_directory: Path) -> Check:
    """Check that `history_directory` is writable or can be created, and has enough free space."""
    existing_ancestor = next(
        path for path in (history_directory, *history_directory.parents) if os.path.exists(path)
    )
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)):
        return Check(
            "folder",
            "problem",
            f"{existing_ancestor} is not a writable directory. Set CCXRAY_HOME to one that is.",
        )
    if (free_bytes := shutil.disk_usage(existing_ancestor).free) < _MIN_FREE_DISK_BYTES:
        return Check(
            "folder",
            "problem",
            f"{history_directory} has {free_bytes // 2**20} MB free. "
            "Free disk space, for example with `ccxray prune`.",
        )
    return Check("folder", "ok", str(history_directory))


def _check_history(history_directory: Path) -> Iterator[Check]:
    """Yield the history's size, its import errors and its counts of unknown records and events."""
    try:
        with closing(History.open(history_directory)) as history:
            stats = history.health()
    except RecordError as error:
        yield Check("history", "problem", str(error))
        return
    formatted_size = f"{stats.size_bytes / 1e6:,.1f} MB"
    yield Check("history", "ok", f"{stats.turns:,} turns in {stats.sessions:,} sessions, {formatted_size}")
    for path, error_message in list(stats.problems.items())[:_MAX_LISTED_FILES]:
        yield Check("import", "note", f"{path}: {error_message}")
    if (unlisted_count := len(stats.problems) - _MAX_LISTED_FILES) > 0:
        yield Check("import", "note", f"Parts of {unlisted_count:,} more files were skipped.")
    if stats.unknown_records:
        formatted_counts = ", ".join(
            f"{kind} ({count:,})" for kind, count in sorted(stats.unknown_records.items())
        )
        yield Check("import", "note", f"Records of unknown kinds were ignored: {formatted_counts}")
    if stats.unknown_events:
        yield Check(
            "wire", "note", f"{stats.unknown_events:,} events of unknown kinds were forwarded unparsed."
        )


def _check_hubs(history_directory: Path) -> Iterator[Check]:
    """Yield each running hub's first recording failure or port, or one result if none is running."""
    hubs = running_hubs(history_directory)
    if not hubs:
        yield Check("hub", "ok", "not running; a launch starts it")
    for hub in hubs:
        error_message = next((launch.problem for launch in hub.launches if launch.problem), None)
        yield Check(
            "hub", "problem" if error_message else "ok", error_message or f"{hub.kind}, on port {hub.port}"
        )


def _check_agent(agent: LaunchableAgent, launch_request: LaunchRequest) -> Check:
    """Check that `agent` is on PATH and that a launch in the current directory would be recorded."""
    if (executable := shutil.which(agent.name)) is None:
        return Check(agent.name, "note", "not on PATH")
    plan = agent.plan_launch(launch_request, "http://127.0.0.1", "")
    if plan.failure_reason:
        return Check(
            agent.name, "problem", f"A launch here is not recorded live, because {plan.failure_reason}."
        )
    try:
        validate_routes(plan.routes, hub_port=0)
    except RecordError as error:
        return Check(agent.name, "problem", str(error))
    urls = (url for route in plan.routes.values() for url in (route.url, route.subscription_url) if url)
    # Report only the hosts, because the other parts of a URL may contain a credential.
    hosts = dict.fromkeys(urlsplit(url).netloc.rpartition("@")[2] for url in urls)
    return Check(agent.name, "ok", f"{executable}, to {' or '.join(hosts)}")


def _check_transcript_retention(launch_request: LaunchRequest) -> Iterator[Check]:
    """Yield a note on how many days Claude Code retains its transcripts."""
    path = os.path.join(LAUNCHABLE_AGENTS["claude"].resolve_agent_home(launch_request), "settings.json")
    retention_days = as_count(parse_json_object(launch_request.read_file(path)).get("cleanupPeriodDays"))
    if retention_days is None:
        retention_days = _CLAUDE_DEFAULT_RETENTION_DAYS
    yield Check(
        "cleanup",
        "note",
        f"Claude Code deletes transcripts after {retention_days} days "
        f"(cleanupPeriodDays in {path}). What has been imported stays, "
        "so run `ccxray import` more often than that.",
    )
