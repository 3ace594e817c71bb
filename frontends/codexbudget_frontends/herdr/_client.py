"""The client for Herdr's socket, which serves one request per connection, and its executable."""

import json
import os
import re
import socket
from pathlib import Path
from typing import Any, Final, NamedTuple
lazy import shutil
lazy import subprocess

from ccxray_core import RecordError, escape_for_display

PLUGIN_ID: Final = "ccxray.herdr"

_SOCKET_TIMEOUT_SECONDS: Final = 3
_COMMAND_TIMEOUT_SECONDS: Final = 30
_MAX_RESPONSE_BYTES: Final = 32 * 1024 * 1024


class HerdrError(RecordError):
    """Herdr rejected a request, returned an invalid response or could not be run."""


class HerdrUnavailableError(HerdrError):
    """Herdr's socket cannot be reached, or the server did not respond before the timeout."""


class Pane(NamedTuple):
    """One terminal pane, as Herdr reports it.

    Attributes:
        id: The pane id, which changes when the pane moves.
        terminal_id: The id of the pane's terminal, which is stable across moves.
        workspace_id: The id of the workspace that contains the pane.
        name: The display name, as `workspace/pane`.
        agent: The agent that Herdr detected in the pane, or None.
        status: Herdr's agent status, such as "working", "blocked" or "done".
        is_focused: Whether the pane has focus.
        cwd: The working directory of the foreground process or else the pane, or None if unknown.
        native_session: Herdr's reference to the agent's session (`agent`, `kind` and `value`), or None.
        tokens: The metadata tokens that are set on the pane, by name.
    """

    id: str
    terminal_id: str
    workspace_id: str
    name: str
    agent: str | None
    status: str
    is_focused: bool
    cwd: str | None
    native_session: dict[str, str] | None
    tokens: dict[str, str]


class ServerSnapshot(NamedTuple):
    """The state of a Herdr server at one time.

    Attributes:
        version: The server's version string.
        panes: The panes of every workspace.
        sidebar_width: The sidebar's width in terminal columns, or None if Herdr reports no layout.
    """

    version: str
    panes: list[Pane]
    sidebar_width: int | None


def get_config_directory() -> Path:
    """Return Herdr's config directory, which contains `config.toml` and the default socket."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "herdr")


def parse_version(text: str) -> tuple[int, ...]:
    """Return the first three integers in `text` as a comparable version tuple."""
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


class HerdrClient:
    """A client for the JSON API on a Herdr server's Unix socket.

    Args:
        socket_path: The socket's path. The default is `HERDR_SOCKET_PATH`, or else `herdr.sock` in Herdr's
            config directory.

    Attributes:
        socket_path: The path that each request connects to.
    """

    def __init__(self, socket_path: str | None = None) -> None:
        self.socket_path = (
            socket_path or os.environ.get("HERDR_SOCKET_PATH") or str(get_config_directory() / "herdr.sock")
        )

    def call(self, method: str, **params: object) -> dict[str, Any]:
        """Send one request on a new connection.

        Args:
            method: The API method, such as "pane.focus".
            **params: The method's parameters. Those that are None are omitted.

        Returns:
            The `result` object of the response.

        Raises:
            HerdrUnavailableError: The connection failed or timed out.
            HerdrError: Herdr rejected the request or returned an invalid response.
        """
        non_null_params = {name: value for name, value in params.items() if value is not None}
        request = json.dumps({"id": "ccxray", "method": method, "params": non_null_params})
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_SOCKET_TIMEOUT_SECONDS)
                connection.connect(self.socket_path)
                connection.sendall(f"{request}\n".encode())
                with connection.makefile("rb") as stream:
                    line = stream.readline(_MAX_RESPONSE_BYTES)
        except OSError as error:
            display_path = escape_for_display(self.socket_path, 1000)
            raise HerdrUnavailableError(
                f"Herdr does not respond at {display_path} ({error.strerror or error}). "
                "Start it with `herdr`."
            ) from error
        try:
            response = json.loads(line)
            if "error" in response:
                reason = escape_for_display(
                    response["error"].get("message") or response["error"]["code"], 500
                )
                raise HerdrError(f"Herdr refused {method}: {reason}. `ccxray herdr doctor` checks the setup.")
            return dict(response["result"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise build_protocol_error(method) from error

    def fetch_version(self) -> str:
        """Fetch the server's version.

        Returns:
            The version string, such as "0.8.0".

        Raises:
            HerdrError: The request failed.
        """
        return str(self.call("ping").get("version"))

    def fetch_snapshot(self) -> ServerSnapshot:
        """Fetch the server's current state.

        Returns:
            The version, all panes and the sidebar width.

        Raises:
            HerdrError: The request failed, or the response lacks a required field.
        """
        response = self.call("session.snapshot")
        try:
            snapshot = response["snapshot"]
            labels = {tab["tab_id"]: tab["label"] for tab in snapshot["tabs"]}
            labels |= {workspace["workspace_id"]: workspace["label"] for workspace in snapshot["workspaces"]}
            # Merge the two records of each pane: the agent record has `name` and the pane record has `label`.
            records: dict[str, dict[str, Any]] = {}
            for record in (*snapshot["panes"], *snapshot["agents"]):
                records.setdefault(record["pane_id"], {}).update(record)
            # The pane area starts where the sidebar ends, so its x offset is the sidebar's width.
            sidebar_width = next((layout["area"]["x"] for layout in snapshot["layouts"]), None)
            return ServerSnapshot(
                snapshot["version"],
                [_parse_pane(record, labels) for record in records.values()],
                sidebar_width,
            )
        except (LookupError, TypeError) as error:
            raise build_protocol_error("session.snapshot") from error

    def focus_pane(self, pane: Pane) -> None:
        """Move the focus to `pane`.

        Args:
            pane: The pane to focus.

        Raises:
            HerdrError: The request failed.
        """
        if pane.agent:
            self.call("agent.focus", target=pane.id)
        else:
            self.call("pane.focus", pane_id=pane.id)

    def fetch_plugin_info(self) -> dict[str, Any] | None:
        """Fetch this plugin's entry in Herdr's plugin list.

        Returns:
            The entry, or None if the plugin is not installed.

        Raises:
            HerdrError: The request failed, or the response has no plugin list.
        """
        plugins = self.call("plugin.list").get("plugins")
        if not isinstance(plugins, list):
            raise build_protocol_error("plugin.list")
        return next((plugin for plugin in plugins if plugin.get("plugin_id") == PLUGIN_ID), None)

    def fetch_foreground_process_group(self, pane: Pane) -> int | None:
        """Fetch the id of the foreground process group in `pane`.

        Args:
            pane: The pane to inspect.

        Returns:
            The process group id, or None if Herdr does not report one or rejects the request.

        Raises:
            HerdrUnavailableError: The connection failed or timed out.
        """
        try:
            process_info = self.call("pane.process_info", pane_id=pane.id).get("process_info") or {}
        except HerdrUnavailableError:
            raise
        except HerdrError:
            return None
        return process_info.get("foreground_process_group_id")


def _parse_pane(record: dict[str, Any], labels: dict[str, str]) -> Pane:
    """Build a `Pane` from a snapshot `record`. `labels` maps tab and workspace ids to labels."""
    pane_name = record.get("name") or record.get("label") or labels.get(record["tab_id"])
    return Pane(
        record["pane_id"],
        record["terminal_id"],
        record["workspace_id"],
        "/".join(filter(None, (labels.get(record["workspace_id"]), pane_name))) or record["pane_id"],
        record.get("agent"),
        record["agent_status"],
        record["focused"],
        record.get("foreground_cwd") or record.get("cwd"),
        record.get("agent_session"),
        record.get("tokens") or {},
    )


def build_protocol_error(method: str) -> HerdrError:
    """Build the error for a malformed response to `method`."""
    return HerdrError(f"Herdr's response to {method} is invalid. Use Herdr 0.8 or newer.")


def find_herdr_executable() -> str | None:
    """Return the path of the `herdr` executable from `HERDR_BIN_PATH` or `PATH`, or None."""
    return shutil.which(os.environ.get("HERDR_BIN_PATH") or "herdr") or shutil.which("herdr")


def run_herdr(executable: str, *arguments: str) -> tuple[bool, str]:
    """Run `executable` and return whether it succeeded, and its combined stdout and stderr.

    Raises:
        HerdrError: `executable` cannot be started, or runs for longer than `_COMMAND_TIMEOUT_SECONDS`.
    """
    try:
        completed_process = subprocess.run(
            [executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HerdrError(f"{executable} cannot be run: {error}. Install Herdr again.") from error
    return completed_process.returncode == 0, completed_process.stdout.strip()
