"""Links the plugin that ships in this package into Herdr, and unlinks it."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Final

from ccxray_core.agents import AGENTS

from ._actions import find_own_executable
from ._client import (
    PLUGIN_ID,
    HerdrClient,
    HerdrError,
    HerdrUnavailableError,
    find_herdr_executable,
    run_herdr,
)
from ._refresh import clear_badges
from ._state_file import PluginDirectory

_PLUGIN_FILES: Final = ("herdr-plugin.toml", "run", "build")
_DIRECTORY_VARIABLES: Final = ("CODEX_API_HOME", *(spec.home_variable for spec in AGENTS.values()))


def build_environment_script(history_directory: Path) -> str:
    """Return a shell script that restores the user's `PATH`, `ccxray` path and state directories.

    The plugin's `run` script sources it, because Herdr's server may have started without those variables.
    """
    path_directories = [directory for directory in os.get_exec_path() if os.path.isabs(directory)]
    lines = [
        f"ccxray={shlex.quote(find_own_executable('ccxray'))}",
        f"user_path={shlex.quote(':'.join(path_directories))}",
    ]
    directories_by_variable = {
        name: os.path.abspath(os.path.expanduser(os.environ[name]))
        for name in _DIRECTORY_VARIABLES
        if os.environ.get(name)
    }
    for name, directory in {"CCXRAY_HOME": str(history_directory), **directories_by_variable}.items():
        lines.append(f'[ -n "${name}" ] || export {name}={shlex.quote(directory)}')
    return "\n".join(lines)


def link_plugin(client: HerdrClient, history_directory: Path) -> Path:
    """Copy the plugin under `history_directory`, link the copy into Herdr and return its path.

    Herdr links a copy because an upgrade may replace the package's directory.
    """
    package_directory = Path(__file__).parent
    source_directory = (
        package_directory / "plugin"
        if (package_directory / "plugin").is_dir()
        else package_directory.parent.parent / "herdr-plugin"
    )
    plugin_directory = PluginDirectory(history_directory)
    contents = {name: (source_directory / name).read_bytes() for name in _PLUGIN_FILES}
    contents["environment"] = os.fsencode(build_environment_script(history_directory) + "\n")
    for name, content in contents.items():
        plugin_directory.write_file(f"plugin/{name}", content)
    installed_directory = plugin_directory.path / "plugin"
    _run_plugin_command(client, "link", path=str(installed_directory))
    return installed_directory


def unlink_plugin(client: HerdrClient) -> None:
    """Unlink the plugin from Herdr and, if the server is running, clear its badges."""
    _run_plugin_command(client, "unlink", plugin_id=PLUGIN_ID)
    with suppress(HerdrError):
        clear_badges(client)


def _run_plugin_command(client: HerdrClient, subcommand: str, **params: str) -> None:
    """Run `herdr plugin <subcommand>`, which needs no server, or else send it over the socket."""
    if executable := find_herdr_executable():
        succeeded, output = run_herdr(executable, "plugin", subcommand, *params.values())
        if not succeeded:
            raise HerdrError(
                f"`herdr plugin {subcommand}` failed: {output[:1000]}\n`herdr plugin list` lists the plugins."
            )
        return
    try:
        client.call(f"plugin.{subcommand}", **params)
    except HerdrUnavailableError as error:
        raise HerdrUnavailableError(
            "`herdr` is not on PATH, and is not running. Install Herdr 0.8 or newer."
        ) from error
