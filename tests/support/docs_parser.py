"""Parsers for the docs pages, and the click commands that the pages are checked against."""

import re

import attrs
import click

from codexbudget_frontends.ccxray._commands import COMMAND_GROUP as CCXRAY_GROUP
from codexbudget_frontends.codex_api._commands import COMMAND_GROUP as CODEX_API_GROUP
from processes import ROOT

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
PROGRAMS = {group.name: group for group in (CODEX_API_GROUP, CCXRAY_GROUP)}
_CODE_BLOCK_PATTERN = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


@attrs.frozen
class CodeBlock:
    language: str
    text: str

    @property
    def commands(self):
        return [command for line in self.text.splitlines() if (command := re.sub(r"(^|\s+)#.*", "", line))]


def parse_code_blocks(page):
    return [
        CodeBlock(language, text) for language, text in _CODE_BLOCK_PATTERN.findall(PAGES[page].read_text())
    ]


def read_prose(page):
    return _CODE_BLOCK_PATTERN.sub("", PAGES[page].read_text())


def find_code_spans(page):
    return [" ".join(span.replace("\\|", "|").split()) for span in re.findall("`([^`]+)`", read_prose(page))]


def get_subcommands(group):
    return {name: group.get_command(None, name) for name in group.list_commands(None)}


def list_commands(commands=PROGRAMS):
    """Return the visible leaf commands of `commands` by full name, such as `codex-api policy show`."""
    leaf_commands = {}
    for name, command in commands.items():
        if isinstance(command, click.Group):
            leaf_commands |= {
                f"{name} {subcommand_name}": leaf
                for subcommand_name, leaf in list_commands(get_subcommands(command)).items()
            }
        elif not command.hidden:
            leaf_commands[name] = command
    return leaf_commands


def get_options(*commands):
    options = [
        option for command in commands for option in command.params if isinstance(option, click.Option)
    ]
    return {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
