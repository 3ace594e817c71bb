"""A program that follows a release's user documentation keeps working. Additions pass and removals fail."""

import json
import shutil
import tomllib
from decimal import Decimal
from itertools import takewhile

import pytest

import codexbudget
from api_surface import (
    PINNED_COMMANDS,
    PINNED_NAMES,
    describe_command,
    describe_name,
    describe_parameters,
    list_fields,
    resolve_name,
)
from ccxray_core import Turn, Usage
from ccxray_core.observation import Observation
from codexbudget.policy import parse_policy
from codexbudget.team import start_team
from docs_parser import list_commands
from processes import ROOT, run_ccxray

FIXTURES = ROOT / "tests/fixtures/released"
RELEASED_API = json.loads(PINNED_NAMES.read_text())
RELEASED_COMMANDS = json.loads(PINNED_COMMANDS.read_text())["commands"]


def is_compatible_signature(released, current):
    """Whether `current` keeps the order, kinds and defaults of `released`, and adds only optional parameters.

    Both are parameter lists as text. Keyword-only parameters are in no order that a caller can rely on.
    """

    def split_parameters(text):
        parameters = text.split(", ") if text else []
        positional = list(takewhile(lambda parameter: not parameter.startswith("*"), parameters))
        return positional, set(parameters[len(positional) :]) - {"*"}

    (old_positional, old_keywords), (positional, keywords) = map(split_parameters, (released, current))
    added = [*positional[len(old_positional) :], *(keywords - old_keywords)]
    return (
        positional[: len(old_positional)] == old_positional
        and keywords >= old_keywords
        and all("=" in parameter or parameter.startswith("*") for parameter in added)
    )


def is_compatible_description(released, current):
    (old_kind, _, old_parameters), (kind, _, parameters) = released.partition("("), current.partition("(")
    return kind == old_kind and is_compatible_signature(old_parameters[:-1], parameters[:-1])


def assert_compatible(section, describe, is_compatible):
    """Assert that `describe(name)` is compatible with each entry of `section`, and list all that are not."""
    changes = []
    for name, released in RELEASED_API[section].items():
        try:
            current = describe(name)
        except (ImportError, AttributeError, KeyError) as error:
            changes.append(f"{name} is missing: {error!r}")
        else:
            if not is_compatible(released, current):
                changes.append(f"{name} was {released!r} and is {current!r}")
    assert not changes, "\n".join(changes)


def flatten_tables(table, path=()):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_tables(value, (*path, key))
        else:
            yield (*path, key), list(value) if isinstance(value, tuple) else value


def test_released_names_keep_their_import_path_kind_and_signature():
    def describe_member(name):
        # A property may become a field, which is no attribute of the class itself.
        owner, _, member = name.rpartition(".")
        is_attribute = RELEASED_API["names"][name] == "attribute" and ":" in owner
        return (
            "attribute"
            if is_attribute and member in list_fields(resolve_name(owner))
            else describe_name(name)
        )

    assert_compatible("names", describe_member, is_compatible_description)


def test_released_constructors_keep_their_signature():
    assert_compatible(
        "constructors",
        lambda name: ", ".join(describe_parameters(resolve_name(name))),
        is_compatible_signature,
    )


def test_released_classes_keep_their_fields_as_fields_or_properties():
    def list_attributes(name):
        cls = resolve_name(name)
        return {*list_fields(cls), *(key for key in dir(cls) if isinstance(getattr(cls, key), property))}

    assert_compatible("fields", list_attributes, lambda released, current: current >= set(released.split()))


def test_released_error_codes_keep_their_name_and_value():
    assert_compatible("codes", lambda name: codexbudget.Code[name], str.__eq__)


def test_instances_have_the_attributes_that_the_guides_use(budget, provider):
    for name in ("received", "bill", "date", "clock", "input_tokens", "count_status"):
        assert hasattr(provider, name), name
    assert start_team(budget.installation).installation is budget.installation
    for error_class in (codexbudget.Refused, codexbudget.PolicyError, codexbudget.SandboxError):
        error = error_class(codexbudget.Code.BAD_ARGUMENT, "Message.", "Next step.")
        assert isinstance(error, codexbudget.BudgetError)
        assert (error.code, error.message, error.next_step) == ("bad_argument", "Message.", "Next step.")


@pytest.mark.parametrize(
    "name",
    [
        *("codexbudget:Gateway", "codexbudget:Sandbox", "codexbudget:Hold"),
        *("codexbudget.team:Coordinator", "ccxray_core.hub:Hub"),
    ],
)
def test_context_manager_supports_with_and_async_with(name):
    assert {"__enter__", "__exit__", "__aenter__", "__aexit__"} <= set(dir(resolve_name(name)))


def test_released_commands_keep_their_options_and_require_no_new_one():
    commands, changes = list_commands(), []
    for name, entries in RELEASED_COMMANDS.items():
        released = set(entries.split())
        current = set(describe_command(commands[name])) if name in commands else None
        if current is None:
            changes.append(f"{name} is missing")
        else:
            changes += [f"{name} lacks {entry}" for entry in released - current]
            changes += [f"{name} requires {entry}" for entry in current - released if entry.endswith("!")]
    assert not changes, "\n".join(changes)


@pytest.mark.subprocess
def test_ccxray_launch_with_every_released_option_runs_the_agent(home):
    (home / "claude").write_text("#!/bin/sh\nexit 7\n")
    (home / "claude").chmod(0o700)
    run_ccxray("--port", "0", "--no-browser", "--no-bodies", "claude", env={"PATH": str(home)}, status=7)


def test_parse_policy_with_every_released_key_returns_each_value():
    source = (FIXTURES / "policy.toml").read_text()
    expected = dict(flatten_tables(tomllib.loads(source, parse_float=Decimal)))
    actual = dict(flatten_tables(parse_policy(source).to_json()))
    assert {path: actual.get(path) for path in expected} == expected


def test_history_with_every_released_settings_key_applies_each_value(history, home):
    (home / "ccxray").mkdir()
    shutil.copy(FIXTURES / "ccxray.toml", home / "ccxray")
    settings = history.settings
    assert (settings.bodies, list(settings.exclude), settings.retention_days) == (
        True,
        ["/code/private"],
        36_500,
    )
    # Each kind of token has its own decimal digit of the cost, which is then its price.
    standard = Usage(
        input_tokens=10**6,
        output_tokens=10**5,
        cache_read_tokens=10**4,
        cache_write_tokens=10**3 + 10**2,
        cache_write_1h_tokens=10**2,
    )
    usages = {"standard": standard, "flex": Usage(input_tokens=10**6, output_tokens=10**5)}
    for tier, usage in usages.items():
        turn = Turn(response_id=tier, session_id=tier, model="own-model", service_tier=tier, usage=usage)
        history.add(Observation(turns=[turn]))
    assert [history.totals(session=tier).cost.usd for tier in usages] == [Decimal("1.2345"), Decimal("6.7")]


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        pytest.param("a, b=1, c=2, *, new=None, key=None", True, id="added optional parameters"),
        pytest.param("a, b=1, *, key=None, new", False, id="added required parameter"),
        pytest.param("renamed, b=1, *, key=None", False, id="renamed parameter"),
        pytest.param("a, b=2, *, key=None", False, id="changed default"),
        pytest.param("a, *, b=1, key=None", False, id="changed kind"),
        pytest.param("a, b=1", False, id="removed keyword"),
    ],
)
def test_is_compatible_signature_accepts_only_optional_additions(current, expected):
    assert is_compatible_signature("a, b=1, *, key=None", current) is expected
