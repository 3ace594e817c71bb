"""A click group that imports its commands on demand, and the `--json` option."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Final

import click
lazy from click.shell_completion import CompletionItem

BUILT_IN_ARGUMENTS: Final = ("-h", "--help", "help", "--version", "-V")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class LazyGroup(click.Group):
    """A click group that imports a command's module only when that command is used.

    Args:
        program: The program name shown in help and errors.
        package: The package that the module names are relative to.
        command_modules: For each command name, the relative name of a module that provides it.
        help: The program's help text.
        extra_completions: First arguments that never reach this group but that the shell should complete.
    """

    def __init__(
        self,
        program: str,
        package: str,
        command_modules: Mapping[str, str],
        help: str,
        extra_completions: Sequence[str] = (),
    ) -> None:
        super().__init__(program, help=help, context_settings={"help_option_names": ["-h", "--help"]})
        self._package, self._command_modules, self._extra_completions = (
            package,
            command_modules,
            extra_completions,
        )
        click.version_option(None, "-V", "--version", package_name="codexbudget")(self)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._command_modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._command_modules:
            return None
        module = import_module(self._command_modules[cmd_name], self._package)
        # Look the name up first: `vars` would return a package's lazy export unresolved.
        command = next(
            attribute
            for attribute in (getattr(module, cmd_name, None), *vars(module).values())
            if isinstance(attribute, click.Command) and attribute.name == cmd_name
        )
        _disable_summary_truncation(command)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        extra_items = [
            CompletionItem(name) for name in self._extra_completions if name.startswith(incomplete)
        ]
        return extra_items + super().shell_complete(ctx, incomplete)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse `args`, treating `help COMMAND` as `COMMAND --help`."""
        return super().parse_args(ctx, [*args[1:], "--help"] if args[:1] == ["help"] else args)


def _disable_summary_truncation(command: click.Command) -> None:
    """Stop click from truncating the summaries of `command` and its subcommands in help."""
    command.short_help = command.get_short_help_str(limit=200)
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _disable_summary_truncation(subcommand)
