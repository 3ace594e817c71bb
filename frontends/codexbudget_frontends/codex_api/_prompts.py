"""Interactive prompts.

Without a terminal, a required prompt raises `click.UsageError`, which names the flag to pass instead.
"""

import sys
from collections.abc import Callable
from typing import Any

import click


def can_prompt() -> bool:
    """Return whether stdin is a terminal."""
    return sys.stdin is not None and sys.stdin.isatty()


def prompt_user(prompt: str, flag: str, **options: Any) -> Any:
    """Prompt on stderr and return the input. `flag` is the non-interactive alternative."""
    _require_terminal(prompt, flag)
    return click.prompt(prompt, err=True, **options)


def prompt_optional(prompt: str, validate: Callable[[str], str], *, hide_input: bool = False) -> str | None:
    """Return the user's input as converted by `validate`, or None if the input is empty."""
    options = {"default": "", "show_default": False, "hide_input": hide_input}
    return prompt_user(prompt, "--yes", value_proc=lambda text: text and validate(text), **options) or None


def require_confirmation(prompt: str, flag: str) -> None:
    """Raise `click.Abort` unless the user confirms. `flag` is the non-interactive alternative."""
    _require_terminal(prompt, flag)
    click.confirm(prompt, abort=True, err=True)


def confirm_optional(prompt: str) -> bool:
    """Return whether the user confirms `prompt`. Without a terminal, return False."""
    return can_prompt() and click.confirm(prompt, err=True)


def _require_terminal(prompt: str, flag: str) -> None:
    if not can_prompt():
        raise click.UsageError(f'There is no terminal for the prompt "{prompt}". Pass {flag}.')
