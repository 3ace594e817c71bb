"""The tool calls that run inside the sandbox: file search, and the client for the host's tools."""

import json
import os
import socket
import subprocess
from itertools import islice
from typing import Final

from ..errors import Code, Refused
from ..protection import is_secret_file
from ..sandbox import TIMEOUT_EXIT_STATUS, layout

_MAX_LINES: Final = 100
_MAX_QUERY_CHARS: Final = 1000
_HOST_TIMEOUT_SECONDS: Final = 120
_RIPGREP_ARGV: Final = (
    *("timeout", "20", f"{layout.CODEX}/codex-path/rg", "--no-config", "--fixed-strings", "--smart-case"),
    *("--line-number", "--null", "--max-filesize=2M", "--max-columns=400", "--max-columns-preview"),
)


def search_files(query: str) -> str:
    """Search the project's files for literal text.

    The sandbox's masks hide the secret files that existed at launch. Matches in newer secret files are
    filtered out by path.

    Args:
        query: One line of 1 to 1,000 characters. Case is ignored unless it has an uppercase letter.

    Returns:
        Up to 100 matches as `path:line:text`, with a marker if there may be more, or `No match.`

    Raises:
        Refused: `query` is invalid.
    """
    if not 0 < len(query) <= _MAX_QUERY_CHARS:
        message = f"`query` must have 1 to {_MAX_QUERY_CHARS:,} characters, got {len(query):,}."
        raise Refused(Code.BAD_ARGUMENT, message, "Change the query.")
    if "\0" in query or "\n" in query:
        raise Refused(
            Code.BAD_ARGUMENT, "`query` contains a newline or a NUL.", "Search for one line of text."
        )
    argv, project_directory = [*_RIPGREP_ARGV, "--", query, "."], os.environ[layout.PROJECT_VARIABLE]
    with subprocess.Popen(
        argv, cwd=project_directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        matches = (line.decode(errors="replace").partition("\0") for line in process.stdout or ())
        allowed_matches = (
            (path, text) for path, separator, text in matches if separator and not is_secret_file(path)
        )
        lines = [
            f"{path.removeprefix('./')}:{text}" for path, text in islice(allowed_matches, _MAX_LINES + 1)
        ]
    is_truncated = len(lines) > _MAX_LINES or process.returncode == TIMEOUT_EXIT_STATUS
    return "".join(lines[:_MAX_LINES]) + ("[there may be more]" if is_truncated else "") or "No match."


def call_host_tool(tool: str, argument: str = "") -> str:
    """Call a tool that runs on the host, through the sandbox's tools port.

    Args:
        tool: `fetch`, `search`, `extract` or `status`.
        argument: The URL or query, if the tool takes one.

    Returns:
        The tool's text result.

    Raises:
        Refused: The host refused the call, the tool failed, or there was no valid response.
    """
    try:
        with socket.create_connection(("127.0.0.1", layout.TOOLS_PORT), _HOST_TIMEOUT_SECONDS) as connection:
            connection.sendall(json.dumps([tool, argument]).encode())
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile() as response_file:
                response = json.load(response_file)
    except (OSError, ValueError) as error:
        raise Refused(Code.TOOL_FAILED, "The tool service on the host did not respond.") from error
    if "error" in response:
        raise Refused.from_json(response["error"])
    return str(response["text"])
