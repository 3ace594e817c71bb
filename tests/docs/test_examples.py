"""The programs in `examples/` run, and the documentation agrees with the code."""

import inspect
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import takewhile

import attrs
import click
import pytest

from codexbudget import policy
from codexbudget_frontends.ccxray._hub import launch_agent
from docs_parser import (
    PAGES,
    PROGRAMS,
    find_code_spans,
    get_options,
    get_subcommands,
    list_commands,
    read_prose,
)
from generate_reference import GENERATED_PAGES
from processes import ROOT, build_user_environment

COMMANDS = list_commands()
LAUNCH_ARGUMENTS = {"codex-api": ("exec", "resume"), "ccxray": ("claude", "codex", "grok")}
THIRD_PARTY_PREFIXES = (
    "claude ",
    "codex ",
    "grok ",
    "herdr ",
    "sbx ",
    "git ",
    "npm ",
    "pip ",
    "prettier ",
    "tools failing",
)
THIRD_PARTY_OPTIONS = ("--help", "--settings", "--watch", "--force")
EXPECTED_OUTPUT = {
    "wire_parsing.py": [
        "1000 in, 50 out; calls mcp__notes__search",
        "claude, 'Find my notes on caching': first token after 0.5 s",
        "MCP server notes; 42% of the plan used",
    ],
    "context_window.py": ["40%? of 200,000 (default)", "8% of 1,000,000 (declared)", "130%✗"],
    "openai_client.py": [
        "Stopped with 402 pool_exhausted: codex-api: Pool Daily has 750",
        "Refused attempts: 1",
    ],
    "hold.py": ["6 done, 4 refused", "9,000 of 9,500"],
    "pure_functions.py": [
        "25,000 left",
        "15000 Admit 10000",
        "24000 Deny",
        "100 fresh, 900 cached; calls search",
    ],
    "sandbox.py": ["sees .env as ''", "Written from inside."],
}


def check_example(name):
    command = [sys.executable, ROOT / "examples" / name]
    completed_process = subprocess.run(
        command, env=build_user_environment(), capture_output=True, text=True, timeout=120
    )
    assert completed_process.returncode == 0, completed_process.stderr
    for text in EXPECTED_OUTPUT[name]:
        assert text in completed_process.stdout


@pytest.mark.subprocess
@pytest.mark.parametrize("name", sorted({path.name for path in ROOT.glob("examples/*.py")} - {"sandbox.py"}))
def test_example_prints_expected_output(name):
    check_example(name)


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_sandbox_example_prints_expected_output(backend):
    check_example("sandbox.py")


def test_policy_page_names_every_key():
    page = (ROOT / "docs/policy.md").read_text()
    schema = vars(inspect.getmodule(policy.Policy)).values()
    tables = [value for value in schema if isinstance(value, type) and attrs.has(value)]
    assert len(tables) >= 10
    assert [key for table in tables for key in attrs.fields_dict(table) if key not in page] == []


@pytest.mark.subprocess
@pytest.mark.parametrize("path", GENERATED_PAGES)
def test_generated_page_matches_source(path):
    assert (ROOT / path).read_text() == GENERATED_PAGES[path](), "Run `make docs`."


def test_commands_page_names_every_command():
    spans = find_code_spans("commands.md")
    documented_names = {
        argument for span in spans for argument in span.replace("codex-api ", "").split()[0].split("|")
    }
    assert [
        command_name
        for group in PROGRAMS.values()
        for command_name in get_subcommands(group)
        if command_name not in documented_names
    ] == []


def matches_parser(command, arguments):
    """Return whether `command` accepts the subcommands, options and choices in `arguments`, such as `a|b`."""
    if not arguments:
        return True
    argument, *rest = arguments
    if isinstance(command, click.Group) and argument[0].islower():
        subcommands = get_subcommands(command)
        return all(
            name in subcommands and matches_parser(subcommands[name], rest) for name in argument.split("|")
        )
    if argument == "--" or isinstance(command, click.Group):
        return True
    options = get_options(command)
    flags = [flag.rstrip("…*") for flag in argument.split("|") if flag.startswith("--") and flag != "--help"]
    if not all(
        flag in options or (flag[-1] == "-" and any(o.startswith(flag) for o in options)) for flag in flags
    ):
        return False
    choices = getattr(options[argument].type, "choices", None) if argument in options else None
    if choices and rest and rest[0].islower() and not set(rest[0].split("|")) <= set(choices):
        return False
    return matches_parser(command, rest)


def is_valid_span(span):
    """Return whether the code span `span` names only commands and options that exist."""
    first, *rest = arguments = re.sub(r"[\[\]]", "", span).lstrip("!").split() or [""]
    if first in PROGRAMS:
        launcher = launch_agent if first == "ccxray" else COMMANDS["codex-api run"]
        launcher_arguments = list(
            takewhile(lambda argument: argument.split("|")[0] not in LAUNCH_ARGUMENTS[first], rest)
        )
        is_launch = rest[:1] and (rest[0].startswith("--") or not launcher_arguments)
        return (
            matches_parser(launcher, launcher_arguments)
            if is_launch
            else matches_parser(PROGRAMS[first], rest)
        )
    if (script := ROOT / "tests/benchmarks" / first).is_file():
        return all(f'"{argument}"' in script.read_text() for argument in rest if argument.startswith("--"))
    if span.startswith(THIRD_PARTY_PREFIXES):
        return True
    if groups := [group for group in PROGRAMS.values() if first in group.list_commands(None)]:
        return any(matches_parser(group, arguments) for group in groups)
    flags = {
        flag for argument in arguments for flag in argument.split("|") if re.fullmatch("--[a-z-]+", flag)
    }
    return flags <= {*get_options(*COMMANDS.values()), *THIRD_PARTY_OPTIONS}


@pytest.mark.parametrize("page", PAGES)
def test_quoted_commands_and_options_exist(page):
    assert [span for span in find_code_spans(page) if not is_valid_span(span)] == []


@pytest.mark.parametrize(
    "span", ["codex-api usge", "team member drop", "ccxray why --deep", "setup --sandbox jail", "--no-cap"]
)
def test_is_valid_span_rejects_unknown_command_or_option(span):
    assert not is_valid_span(span)


def list_anchors(path):
    headings = re.findall("^#+ (.*)", read_prose(path.name), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"


def test_readme_links_every_page():
    table = read_prose("README.md").partition("## Documentation")[2]
    assert [name for name, path in PAGES.items() if path.parent != ROOT and f"docs/{name}" not in table] == []


def test_history_pages_name_every_table_and_export_column(history):
    page = (ROOT / "docs/history.md").read_text()
    history.totals()
    with closing(sqlite3.connect(history.path / "history.sqlite3")) as db:
        tables = db.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')").fetchall()
    assert [name for (name,) in tables if f"`{name}`" not in page and not name.startswith("words_")] == []
    reports = (ROOT / "docs/reports.md").read_text()
    assert [name for name in history.turns().to_columns() if f"`{name}`" not in reports] == []
