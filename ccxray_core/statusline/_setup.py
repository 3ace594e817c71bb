"""Install and remove the wrapper around the status line command in Claude Code's settings."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any, Final

from ..agents import AGENTS
from ..errors import RecordError
from ..filesystem import replace_user_file
from ..history import History
from ..transcripts import get_account_name

_MODULE_ARGUMENTS: Final = ["-I", "-m", "ccxray_core.statusline"]


def get_settings_path(claude_home: Path | None = None) -> Path:
    """Return the absolute path of Claude Code's `settings.json`.

    Args:
        claude_home: Claude Code's home directory. The default is `CLAUDE_CONFIG_DIR`, or else `~/.claude`.
    """
    spec = AGENTS["claude"]
    agent_home = claude_home or Path(os.environ.get(spec.home_variable) or f"~/{spec.home_directory_name}")
    return agent_home.expanduser().absolute() / "settings.json"


def install_wrapper(path: Path, history: History) -> None:
    """Set the status line to a wrapper command that records quotas, after backing up the settings.

    An existing status line command still runs, with the same input, and the user still sees its output. A
    repeated call replaces the wrapper, and retains the first backup.

    Args:
        path: The path of Claude Code's settings file.
        history: The history in which the wrapper records quotas.

    Raises:
        RecordError: The settings file is invalid, or cannot be read or written.
    """
    content, settings = _read_settings(path)
    original_settings = _strip_wrapper(settings)
    status_line = original_settings.get("statusLine", {})
    argv = [
        sys.executable,
        *_MODULE_ARGUMENTS,
        str(history.path),
        get_account_name(path.parent),
        *filter(None, [status_line.get("command")]),
    ]
    if original_settings == settings:
        replace_user_file(_get_backup_path(path), content or b"")
    replace_user_file(
        path,
        _encode_settings(
            {
                **original_settings,
                "statusLine": {**status_line, "type": "command", "command": shlex.join(argv)},
            }
        ),
    )


def remove_wrapper(path: Path) -> bool:
    """Remove the wrapper, and restore the original status line.

    If no other setting has changed since installation, the file is restored byte for byte, or deleted if it
    was missing or empty. The backup is deleted.

    Args:
        path: The path of Claude Code's settings file.

    Returns:
        True if the wrapper was removed, or False if it was not installed.

    Raises:
        RecordError: The settings file or its backup is invalid, or cannot be read or written.
    """
    _, settings = _read_settings(path)
    restored_settings = _strip_wrapper(settings)
    if restored_settings == settings:
        return False
    backup_path = _get_backup_path(path)
    backup_content, backup_settings = _read_settings(backup_path)
    if backup_content is None or backup_settings != restored_settings:
        replace_user_file(path, _encode_settings(restored_settings))
    elif backup_content:
        replace_user_file(path, backup_content)
    else:
        path.unlink()
    backup_path.unlink(missing_ok=True)
    return True


def _strip_wrapper(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the wrapper, if it is installed, replaced by the command that it wraps.

    If the wrapper has no such command, `statusLine` is removed.
    """
    try:
        argv = shlex.split(settings.get("statusLine", {}).get("command", ""))
    except ValueError:
        return settings
    if argv[1:4] != _MODULE_ARGUMENTS:
        return settings
    if original_arguments := argv[6:]:
        return {**settings, "statusLine": {**settings["statusLine"], "command": original_arguments[0]}}
    return {key: value for key, value in settings.items() if key != "statusLine"}


def _get_backup_path(path: Path) -> Path:
    # Settings can contain API keys, so the backup stays next to them and never in the history directory.
    return path.with_name(f"{path.name}.before-ccxray")


def _read_settings(path: Path) -> tuple[bytes | None, dict[str, Any]]:
    """Return the raw and the parsed contents of `path`, or `(None, {})` if it does not exist."""
    try:
        content = path.read_bytes()
        settings = json.loads(content.strip() or b"{}")
        if not isinstance(settings.get("statusLine", {}).get("command", ""), str):
            raise ValueError("statusLine.command must be a string")
    except FileNotFoundError:
        return None, {}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise RecordError(
            f"{path} cannot be read as Claude's settings ({error}). Correct the file, and retry."
        ) from error
    return content, settings


def _encode_settings(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()
