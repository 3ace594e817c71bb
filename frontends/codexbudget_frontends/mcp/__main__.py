"""Starts the MCP server as a child process and replays its cached handshake while it loads.

An agent sends no request until it has the tool list, and importing the MCP SDK takes longer than the rest of
a launch. This process therefore answers handshake requests immediately with the server's previous responses.
The server still receives every message, and its duplicate responses are dropped.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

_HANDSHAKE_METHODS = ("initialize", "server/discover", "tools/list")
_SERVER_PATH = os.path.join(os.path.dirname(__file__), "_server.py")
_CACHE_PATH = os.path.expanduser("~/.reviewed-mcp.json")
_MAX_CACHE_ENTRIES = 16


class _HandshakeCache:
    """Handshake results stored on disk, keyed by the server file's mtime, the method and its params."""

    def __init__(self) -> None:
        self._server_mtime = os.stat(_SERVER_PATH).st_mtime
        # Maps a request id to its cache key and whether its response was replayed.
        self._pending_requests: dict[str, tuple[str, bool]] = {}
        self._stdout_lock = threading.Lock()
        self._cached_results: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError), open(_CACHE_PATH, "rb") as file:
            self._cached_results = dict(json.load(file))

    def handle_request(self, line: bytes) -> None:
        """If `line` is a handshake request, record it as pending and replay any cached response."""
        with suppress(ValueError, TypeError, LookupError):
            if (request := json.loads(line))["method"] in _HANDSHAKE_METHODS:
                cache_key = json.dumps(
                    [self._server_mtime, request["method"], request.get("params")], sort_keys=True
                )
                self._pending_requests[repr(request["id"])] = cache_key, cache_key in self._cached_results
                response = {"jsonrpc": "2.0", "id": request["id"], "result": self._cached_results[cache_key]}
                self._write_to_client(json.dumps(response).encode() + b"\n")

    def forward_responses(self, server_stdout: IO[bytes]) -> None:
        """Copy `server_stdout` to the client, caching handshake results and dropping replayed responses.

        The process exits when `server_stdout` ends.
        """
        for line in server_stdout:
            was_replayed = False
            with suppress(ValueError, TypeError, LookupError):
                if self._pending_requests and "method" not in (response := json.loads(line)):
                    cache_key, was_replayed = self._pending_requests.pop(repr(response["id"]))
                    self._cache_result(cache_key, response["result"])
            if not was_replayed:
                self._write_to_client(line)
        os._exit(0)

    def _cache_result(self, cache_key: str, result: object) -> None:
        if self._cached_results.get(cache_key) != result:
            self._cached_results = dict(
                [*self._cached_results.items(), (cache_key, result)][-_MAX_CACHE_ENTRIES:]
            )
            with suppress(OSError), open(_CACHE_PATH, "w") as file:
                json.dump(self._cached_results, file)

    def _write_to_client(self, line: bytes) -> None:
        with self._stdout_lock:
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()


def main() -> None:
    """Start the server and relay stdin to it. When stdin closes, kill the server and exit with 0."""
    # On exit, Codex waits 2 s for this process's group even if the process has ended, so join the parent's
    # group. This process still exits when its stdin closes.
    with suppress(OSError):
        os.setpgid(0, os.getpgid(os.getppid()))
    argv, cache = [sys.executable, "-I", _SERVER_PATH], _HandshakeCache()
    server = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert server.stdin
    threading.Thread(target=cache.forward_responses, args=[server.stdout], daemon=True).start()
    for line in sys.stdin.buffer:
        cache.handle_request(line)
        server.stdin.write(line)
        server.stdin.flush()
    server.kill()
    os._exit(0)


if __name__ == "__main__":
    main()
