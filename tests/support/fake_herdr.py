"""A fake Herdr 0.8 with its socket protocol, limits, terminals and plugin execution.

It does not detect agents from screen content, so a test sets each pane's agent and status.
With TEST_HERDR_SCHEMA set, every request, reply and event is validated against Herdr's schema.
"""

import itertools
import json
import os
import re
import shutil
import signal
import socketserver
import subprocess
import sys
import tempfile
import termios
import threading
import time
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyte

from ccxray_core.filesystem import is_locked
from polling import wait_until
from processes import ROOT

PLUGIN = ROOT / "frontends/herdr-plugin"
HOOK_EVENTS = {
    f"pane.{name}" for name in ("created", "closed", "moved", "agent_detected", "agent_status_changed")
}
BUILT_IN_TOKENS = {"state_icon", "state_text", "workspace", "tab", "pane", "agent", "terminal_title"}

# The `herdr` executable uses a separate socket, so that it works while the API server is stopped.
_EXECUTABLE_SCRIPT = """#!/bin/sh
exec '{python}' -IS -c '
import json, socket, sys
connection = socket.socket(socket.AF_UNIX)
connection.connect("{socket}")
connection.sendall(json.dumps(sys.argv[1:]).encode() + b"\\n")
status, output = json.load(connection.makefile())
print(output)
sys.exit(status)' "$@"
"""


class RequestError(Exception):
    """A rejected API request. The message is Herdr's error code."""


def require(condition, code):
    if not condition:
        raise RequestError(code)


@cache
def _load_validator(path, kind):
    from jsonschema import Draft202012Validator

    return Draft202012Validator({**json.loads(Path(path).read_text()), "$ref": f"#/schemas/{kind}"})


class Pane:
    """A Herdr pane. If `command` is given, it runs on a pseudoterminal whose screen is emulated."""

    def __init__(self, ids, label, cwd, command=None, env=None, size=(80, 24)):
        self.ids, self.label, self.cwd = ids, label, str(cwd)
        self.fields, self.tokens, self.process = {"agent_status": "unknown"}, {}, None
        if command:
            self.screen, (self._master, slave) = pyte.Screen(*size), os.openpty()
            termios.tcsetwinsize(self._master, size[::-1])
            streams = {"stdin": slave, "stdout": slave, "stderr": slave}
            # Opening the pseudoterminal in a new session makes it the controlling terminal.
            argv = ["/bin/sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(slave), *command]
            self.process = subprocess.Popen(argv, cwd=cwd, env=env, start_new_session=True, **streams)
            os.close(slave)
            self._reader = threading.Thread(target=self._read_output, daemon=True)
            self._reader.start()

    @property
    def id(self):
        return self.ids["pane_id"]

    @property
    def text(self):
        rows = (
            "".join(self.screen.buffer[y][x].data for x in range(self.screen.columns))
            for y in range(self.screen.lines)
        )
        return "\n".join(row.rstrip() for row in rows).rstrip()

    def press(self, keys):
        os.write(self._master, keys.encode())

    def wait_for(self, expected_text):
        with suppress(AssertionError):
            return wait_until(lambda: "".join(expected_text.split()) in "".join(self.text.split()), 60)
        raise AssertionError(f"{expected_text!r} never appeared:\n{self.text}")

    def get_foreground_group(self):
        with suppress(OSError):
            return os.tcgetpgrp(self._master) or None if self.process else None

    def close(self):
        if self.process:
            if self.process.poll() is None:
                for group in filter(None, {self.get_foreground_group(), self.process.pid}):
                    with suppress(ProcessLookupError):
                        os.killpg(group, signal.SIGKILL)
            self.process.wait()
            self._reader.join(5)
            os.close(self._master)
            self.process = None

    def _read_output(self):
        stream = pyte.ByteStream(self.screen)
        with suppress(OSError):
            while data := os.read(self._master, 65536):
                with suppress(TypeError):
                    stream.feed(re.sub(rb"\x1b\[[<>=][\d;]*[a-z]|\x1b\[\?[\d;]*(u|\$p)", b"", data))
                for query, response in ((b"\x1b[6n", "\x1b[1;1R"), (b"\x1b[c", "\x1b[?62c")):
                    if query in data:
                        self.press(response)


class FakeHerdr:
    """The fake server and `herdr` executable. On exit, it asserts that no message violated the protocol."""

    def __init__(self, environment, *, schema=None, version="0.8.2"):
        self.version, self.schema = version, schema or os.environ.get("TEST_HERDR_SCHEMA")
        # The path of a Unix socket is limited to about 100 bytes, which `tmp_path` can exceed.
        self.directory = Path(tempfile.mkdtemp(prefix="herdr", dir="/tmp"))
        self.socket_path, self.program = str(self.directory / "api"), self.directory / "herdr"
        self.program.write_text(
            _EXECUTABLE_SCRIPT.format(python=sys.executable, socket=self.directory / "cli")
        )
        self.program.chmod(0o700)
        herdr_variables = {
            "HERDR_ENV": "1",
            "HERDR_SOCKET_PATH": self.socket_path,
            "HERDR_BIN_PATH": str(self.program),
        }
        self.environment = environment | herdr_variables
        self.config = Path(environment["HOME"], ".config/herdr/config.toml")
        self.panes, self.focused, self.sidebar_width, self.screen_size = [], None, 26, (80, 24)
        self.manifest, self.root, self.is_enabled = None, None, True
        self.requests, self.notifications, self.violations = [], [], []
        self.replies = {}
        """Scripted replies by method name, or `*` for all: an error code, or the raw response bytes."""
        self.reports_jobs, self.toast_reason, self.config_error, self.clock_offset_seconds = (
            True,
            "shown",
            None,
            0,
        )
        self._id_counter, self._lock = itertools.count(1), threading.RLock()
        self._servers = {"cli": self._start_server("cli", self._handle_command)}
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        self.stop()
        self._stop_server("cli")
        for pane in self.panes:
            pane.close()
        wait_until(lambda: not self.is_watched())
        shutil.rmtree(self.directory)
        assert self.violations == []

    def start(self):
        self._servers["api"] = self._start_server("api", self._handle_api_request)

    def stop(self):
        """Stop the API server and drop every token, as a restart of Herdr does."""
        self._stop_server("api")
        for pane in self.panes:
            pane.tokens.clear()

    def is_watched(self):
        """Return whether a badge updater holds its lock."""
        return any(map(is_locked, Path(self.environment["CCXRAY_HOME"]).glob("herdr/*-watcher")))

    # Operations of a user or an agent.

    def add_pane(self, label="main", *, workspace="w1", cwd="/", command=None, env=None, **fields):
        number = next(self._id_counter)
        ids = {
            "pane_id": f"{workspace}:p{number}",
            "tab_id": f"{workspace}:t{number}",
            "workspace_id": workspace,
        }
        variables = {f"HERDR_{name.upper()}": value for name, value in ids.items()}
        variables = {"TERM": "xterm-256color", **self.environment, **variables, **(env or {})}
        pane = Pane(ids | {"terminal_id": f"term_{number}"}, label, cwd, command, variables, self.screen_size)
        self.update_pane(pane, **fields)
        self.panes.append(pane)
        return pane

    def add_shell(self, label="shell", **options):
        return self.add_pane(label, command=["/bin/bash", "--norc", "-i"], **options)

    def update_pane(self, pane, *, session=None, status=None, **fields):
        """Change the fields of `pane` without emitting an event."""
        pane.fields = pane.fields | fields | ({"agent_status": status} if status else {})
        if session:
            agent, kind = pane.fields["agent"], "path" if "/" in session else "id"
            pane.fields["agent_session"] = {
                "source": f"herdr:{agent}",
                "agent": agent,
                "kind": kind,
                "value": session,
            }

    def detect_agent(self, pane, agent, **fields):
        self.update_pane(pane, agent=agent, **{"status": "idle", **fields})
        return self._emit_event("pane.agent_detected", pane, **_get_pane_ids(pane), agent=agent)

    def change(self, pane, status):
        """Set the agent status of `pane`, emit the event and return the completed hook processes."""
        self.update_pane(pane, status=status)
        return self._emit_event("pane.agent_status_changed", pane, **_get_pane_ids(pane), agent_status=status)

    def move_pane(self, pane, workspace):
        previous = {f"previous_{name}": value for name, value in pane.ids.items() if name != "terminal_id"}
        number = next(self._id_counter)
        pane.ids = pane.ids | {
            "pane_id": f"{workspace}:p{number}",
            "tab_id": f"{workspace}:t{number}",
            "workspace_id": workspace,
        }
        return self._emit_event("pane.moved", pane, **previous, pane=self._build_pane_info(pane))

    def invoke(self, action, status=0):
        """Run `action`, wait for it (which Herdr does not) and assert that it exits with `status`."""
        (command,) = (entry["command"] for entry in self.manifest["actions"] if entry["id"] == action)
        process = self._run_command(command, self.focused, HERDR_PLUGIN_ACTION_ID=action)
        assert process.returncode == status and "Traceback" not in process.stderr, (
            process.stdout + process.stderr
        )
        return process

    def run_startup_hooks(self):
        return [
            self._run_command(entry["command"], None, HERDR_PLUGIN_EVENT="startup")
            for entry in self.manifest["startup"]
        ]

    def link(self, root):
        manifest = tomllib.loads((Path(root) / "herdr-plugin.toml").read_text())
        assert {"id", "name", "version", "min_herdr_version", "platforms"} <= manifest.keys()
        assert re.fullmatch(r"[A-Za-z0-9.:_-]{1,120}", manifest["id"])
        for kind in ("actions", "panes"):
            ids = [entry["id"] for entry in manifest[kind] if entry["title"] and entry["command"]]
            assert len(set(ids)) == len(ids) and not any("." in name for name in ids)
        assert {entry["on"] for entry in manifest["events"]} <= HOOK_EVENTS
        assert {entry["placement"] for entry in manifest["panes"]} <= {
            "overlay",
            "popup",
            "split",
            "tab",
            "zoomed",
        }
        self.manifest, self.root = manifest, Path(root)

    def install(self, user_environment, checkout):
        """Build the plugin in a temporary directory and move it to `checkout`, as `plugin install` does."""
        shutil.copytree(PLUGIN, build_directory := self.directory / "temporary")
        self.link(build_directory)
        for step in self.manifest["build"]:
            subprocess.run(
                step["command"], cwd=build_directory, env=user_environment, check=True, timeout=120
            )
        self.link(shutil.move(build_directory, checkout))

    def get_tokens(self, pane):
        now = time.monotonic() + self.clock_offset_seconds
        return {name: text for name, (text, expires_at) in dict(pane.tokens).items() if now < expires_at}

    def get_badge(self, pane):
        """Return the text and colour of each badge line of `pane`, by line name."""
        return {
            name.split("_")[1]: (text, name.split("_")[2]) for name, text in self.get_tokens(pane).items()
        }

    def render_sidebar(self, pane):
        """Return the lines that the config's sidebar rows display for the tokens of `pane`."""
        rows, tokens = (
            tomllib.loads(self.config.read_text())["ui"]["sidebar"]["agents"]["rows"],
            self.get_tokens(pane),
        )
        names = ([entry["token"][1:] for entry in row if isinstance(entry, dict)] for row in rows)
        return [line for row in names if (line := " · ".join(tokens[name] for name in row if name in tokens))]

    def get_calls(self, method):
        return [request["params"] for request in self.requests if request["method"] == method]

    # Plugin execution.

    def _build_plugin_variables(self, pane):
        context = {}
        if pane:
            context = {
                "workspace_id": pane.ids["workspace_id"],
                "focused_pane_id": pane.id,
                "focused_pane_cwd": pane.cwd,
            }
        return {
            "HERDR_PLUGIN_ID": self.manifest["id"],
            "HERDR_PLUGIN_ROOT": str(self.root),
            "HERDR_PLUGIN_CONTEXT_JSON": json.dumps(context),
        }

    def _run_command(self, command, pane, **variables):
        """Run `command` and, as Herdr does, read its output until every writer has closed it."""
        ids = {f"HERDR_{name.upper()}": value for name, value in _get_pane_ids(pane).items()} if pane else {}
        env = self.environment | self._build_plugin_variables(pane) | ids | variables
        return subprocess.run(
            command,
            cwd=self.root,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def _emit_event(self, name, subject, /, **data):
        kind = name.replace(".", "_")
        self._validate_message("event", event := {"event": kind, "data": {"type": kind, **data}})
        variables = {"HERDR_PLUGIN_EVENT": name, "HERDR_PLUGIN_EVENT_JSON": json.dumps(event)}
        hooks = [entry for entry in (self.manifest or {}).get("events", ()) if entry["on"] == name]
        return [self._run_command(hook["command"], subject, **variables) for hook in hooks]

    # Socket protocol.

    def _start_server(self, name, handle_line):
        class Handler(socketserver.StreamRequestHandler):
            timeout = 5

            def handle(self):
                with suppress(OSError):
                    self.wfile.write(handle_line(self.rfile.readline(1024 * 1024)))

        server = socketserver.ThreadingUnixStreamServer(str(self.directory / name), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def _stop_server(self, name):
        if server := self._servers.pop(name, None):
            server.shutdown()
            server.server_close()
            (self.directory / name).unlink()

    def _validate_message(self, kind, message):
        if self.schema and not _load_validator(self.schema, kind).is_valid(message):
            self.violations.append((kind, message))

    def _handle_api_request(self, line):
        request = json.loads(line)
        self._validate_message("request", request)
        method, scripted_reply = (
            request["method"],
            self.replies.get(request["method"]) or self.replies.get("*"),
        )
        try:
            if isinstance(scripted_reply, bytes):
                return scripted_reply
            require(not scripted_reply, scripted_reply)
            with self._lock:
                result = getattr(self, f"_handle_{method.replace('.', '_')}")(**request["params"])
            self._validate_message("success_response", reply := {"id": request["id"], "result": result})
        except RequestError as request_error:
            error = {"code": str(request_error), "message": str(request_error).replace("_", " ")}
            self._validate_message("error_response", reply := {"id": request["id"], "error": error})
        except Exception as error:
            self.violations.append((request, error))
            raise
        finally:
            self.requests.append(request)
        return json.dumps(reply).encode() + b"\n"

    def _handle_command(self, line):
        match json.loads(line):
            case ["--version"]:
                result = 0, f"herdr {self.version}"
            case ["config", "check"]:
                result = int(bool(errors := self._find_config_errors())), "\n".join(errors) or "config: ok"
            case ["plugin", "link", path]:
                result = 0, self._handle_plugin_link(path)["type"]
            case ["plugin", "unlink", plugin_id]:
                result = 0, self._handle_plugin_unlink(plugin_id)["type"]
            case _:
                result = 2, "usage"
        return json.dumps(result).encode()

    def _find_config_errors(self):
        text = self.config.read_text(encoding="utf-8-sig") if self.config.exists() else ""
        settings = tomllib.loads(text)
        errors = [
            f"line {len(text.splitlines())}: unknown key {key}"
            for key in settings
            if key not in ("ui", "keys", "theme")
        ]
        sidebar = settings.get("ui", {}).get("sidebar", {}).get("agents", {})
        built_in_tokens = BUILT_IN_TOKENS | ({"machine"} if self.version >= "0.9" else set())
        for rows in (sidebar.get("rows", []), *sidebar.get("rows_by_agent", {}).values()):
            errors += ["too many rows or tokens"] * (max(map(len, [rows, *rows])) > 16)
            for entry in (
                token if isinstance(token, dict) else {"token": token} for row in rows for token in row
            ):
                is_token = entry["token"] in built_in_tokens or re.fullmatch(r"\$[\w-]{1,32}", entry["token"])
                is_style = entry.keys() <= {"token", "fg", "bold", "dim"}
                if not (
                    is_token and is_style and re.fullmatch("#([0-9a-f]{3}){1,2}", entry.get("fg", "#fff"))
                ):
                    errors.append(f"bad token {entry}")
        return errors + (
            [f"{self.config_error} is not allowed"] if self.config_error and self.config_error in text else []
        )

    # API methods. An unknown parameter raises a `TypeError`, which is recorded as a violation.

    def _find_pane(self, pane_id):
        require(matches := [pane for pane in self.panes if pane.id == pane_id], "pane_not_found")
        return matches[0]

    def _build_pane_info(self, pane):
        fields = {name: value for name, value in pane.fields.items() if value is not None}
        return (
            pane.ids
            | fields
            | {
                "focused": pane is self.focused,
                "revision": 1,
                "cwd": pane.cwd,
                "tokens": self.get_tokens(pane),
            }
        )

    def _build_tab_info(self, pane):
        ids = {name: pane.ids[name] for name in ("tab_id", "workspace_id")}
        return ids | {
            "number": 1,
            "label": pane.label,
            "focused": pane is self.focused,
            "pane_count": 1,
            "agent_status": pane.fields["agent_status"],
        }

    def _handle_ping(self):
        return {"type": "pong", "version": self.version, "protocol": 20}

    def _handle_session_snapshot(self):
        panes, tabs = (
            [self._build_pane_info(pane) for pane in self.panes],
            [self._build_tab_info(pane) for pane in self.panes],
        )
        area = {"x": self.sidebar_width, "y": 1, "width": 100, "height": 40}
        layout = {"area": area, "zoomed": False, "panes": [], "splits": []}
        tabs_by_workspace = {tab["workspace_id"]: tab for tab in tabs}
        snapshot = {
            "version": self.version,
            "protocol": 20,
            "workspaces": [
                tab
                | {"label": {"w1": "shop"}.get(name, "docs"), "tab_count": 1, "active_tab_id": tab["tab_id"]}
                for name, tab in tabs_by_workspace.items()
            ],
            "tabs": tabs,
            "panes": panes,
            "layouts": [layout | pane.ids | {"focused_pane_id": pane.id} for pane in self.panes],
            "agents": [pane for pane in panes if "agent" in pane],
        }
        return {"type": "session_snapshot", "snapshot": snapshot}

    def _handle_pane_process_info(self, pane_id):
        group = self._find_pane(pane_id).get_foreground_group() if self.reports_jobs else None
        return {
            "type": "pane_process_info",
            "process_info": {"pane_id": pane_id, "foreground_process_group_id": group},
        }

    def _handle_pane_report_metadata(self, pane_id, source, tokens, ttl_ms):
        pane = self._find_pane(pane_id)
        require(re.fullmatch(r"[A-Za-z0-9:._-]{1,80}", source), "invalid_metadata_source")
        require(
            len(tokens) <= 16 and all(re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name) for name in tokens),
            "invalid_metadata_token",
        )
        require(1 <= ttl_ms <= 86_400_000, "invalid_metadata_ttl")
        expires_at = time.monotonic() + self.clock_offset_seconds + ttl_ms / 1000
        cleaned = {
            name: re.sub(r"[\x00-\x1f\x7f-\x9f]", "", text or "").strip()[:80]
            for name, text in tokens.items()
        }
        stored = pane.tokens | {name: (text, expires_at) for name, text in cleaned.items()}
        require(
            len(stored := {name: entry for name, entry in stored.items() if entry[0]}) <= 32,
            "metadata_token_limit",
        )
        pane.tokens = stored
        return {"type": "ok"}

    def _handle_tab_create(self, label, env, focus, workspace_id="w1", cwd=None):
        pane = self.add_shell(label, workspace=workspace_id, cwd=cwd or self.environment["HOME"], env=env)
        self.focused = pane if focus else self.focused
        return {
            "type": "tab_created",
            "tab": self._build_tab_info(pane),
            "root_pane": self._build_pane_info(pane),
        }

    def _handle_pane_send_input(self, pane_id, text, keys):
        self._find_pane(pane_id).press(text + "".join({"Enter": "\r"}[key] for key in keys))
        return {"type": "ok"}

    def _handle_agent_focus(self, target):
        require((pane := self._find_pane(target)).fields.get("agent"), "agent_not_found")
        self.focused = pane
        return {"type": "agent_info", "agent": self._build_pane_info(pane)}

    def _handle_pane_focus(self, pane_id):
        self.focused = self._find_pane(pane_id)
        return {"type": "pane_info", "pane": self._build_pane_info(self.focused)}

    def _handle_plugin_pane_open(self, plugin_id, entrypoint, placement, env, focus, workspace_id="w1"):
        require(self.manifest and plugin_id == self.manifest["id"], "plugin_not_found")
        (entry,) = (candidate for candidate in self.manifest["panes"] if candidate["id"] == entrypoint)
        env = env | self._build_plugin_variables(self.focused) | {"HERDR_PLUGIN_ENTRYPOINT_ID": entrypoint}
        pane = self.add_pane(
            entry["title"], workspace=workspace_id, cwd=self.root, command=entry["command"], env=env
        )
        self.focused = pane if focus else self.focused
        plugin_pane = {"plugin_id": plugin_id, "entrypoint": entrypoint, "pane": self._build_pane_info(pane)}
        return {"type": "plugin_pane_opened", "plugin_pane": plugin_pane}

    def _handle_notification_show(self, title, body, sound):
        assert 0 < len(title) <= 80 and len(body) <= 240
        if is_shown := self.toast_reason == "shown":
            self.notifications.append((title, body))
        return {"type": "notification_show", "shown": is_shown, "reason": self.toast_reason}

    def _handle_server_reload_config(self):
        errors = self._find_config_errors()
        return {"type": "config_reload", "status": "partial" if errors else "applied", "diagnostics": errors}

    def _build_plugin_info(self):
        fields = {
            name: self.manifest[name] for name in ("name", "version", "actions", "panes", "events", "startup")
        }
        paths = {"plugin_root": str(self.root), "manifest_path": str(self.root / "herdr-plugin.toml")}
        return fields | paths | {"plugin_id": self.manifest["id"], "enabled": self.is_enabled}

    def _handle_plugin_list(self):
        return {"type": "plugin_list", "plugins": [self._build_plugin_info()] if self.manifest else []}

    def _handle_plugin_link(self, path):
        self.link(path)
        return {"type": "plugin_linked", "plugin": self._build_plugin_info()}

    def _handle_plugin_unlink(self, plugin_id):
        was_linked, self.manifest = self.manifest is not None, None
        return {"type": "plugin_unlinked", "plugin_id": plugin_id, "removed": was_linked}


def _get_pane_ids(pane):
    return {name: pane.ids[name] for name in ("pane_id", "workspace_id")}
