"""The `setup-statusline` command, which records Claude's quota through its status line."""

from pathlib import Path

import click

from ccxray_core import History
from ccxray_core.statusline import get_settings_path, install_wrapper, remove_wrapper


@click.command("setup-statusline")
@click.option(
    "--claude-home", type=click.Path(path_type=Path), help="Default: CLAUDE_CONFIG_DIR or ~/.claude."
)
@click.option("--remove", is_flag=True, help="Restore the previous status line.")
def setup_statusline(claude_home: Path | None, remove: bool) -> None:
    """Record Claude's quota through its status line, preserving your existing one."""
    settings_path, history = get_settings_path(claude_home), History.open()
    if remove:
        print(
            f"Restored {settings_path}"
            if remove_wrapper(settings_path)
            else "The status line was not set up."
        )
    else:
        install_wrapper(settings_path, history)
        print(f"Set up in {settings_path}\n`ccxray setup-statusline --remove` undoes it.")
