"""Describes the Python names and the commands that the user documentation promises.

Run this file to add today's names to `python-api.json` and `commands.json`.
An entry that exists is never changed.
"""

import annotationlib
import inspect
import json
import pkgutil
import typing
from functools import cached_property

import click

from codexbudget import Code
from docs_parser import list_commands
from processes import ROOT
from public_api import PUBLIC_MODULES, is_property, list_exports, list_public_members

PINNED_NAMES = ROOT / "tests/fixtures/released/python-api.json"
PINNED_COMMANDS = ROOT / "tests/fixtures/released/commands.json"

_OTHER_NAMES = {
    "codexbudget": "Usage Policy parse_policy Installation.keys Installation.billing "
    "Sandbox.protection->Protection",
    "codexbudget:Installation.billing->FreeUseEvidenceStore": "by_model",
    "codexbudget:Installation.policy->PolicyFiles": "approved",
    "ccxray_core": "wire agents hub analysis prices testing",
    "ccxray_core.hub": "EVERY_SESSION",
    "ccxray_core.prices": "Card",
    "ccxray_core.wire": "encode_event MAX_EVENT_BYTES",
}
"""What the other pages and the examples use, by the module or class that has it."""
_VALUE_CLASSES = {
    "codexbudget.budget": "Record Run",
    "codexbudget.gate": "RunReport",
    "codexbudget.installation": "Reading Evidence Check Membership",
    "codexbudget.policy": "Change",
    "codexbudget": "Installation.projects->Projects Installation.runs->Runs Installation.skills->Skills "
    "Installation.policy->PolicyFiles Sandbox.hazards->Hazard "
    "explain->Explanation",
    "ccxray_core.analysis": "Ranked Makeup Brief Footprint Lane Step Attribution DiffLine ContextWindow "
    "ContextUse Attention",
    "ccxray_core.history": "Pruning Imported Health Hit Session Project Series ToolUse PromptVersion "
    "TurnDetail Star Settings",
    "ccxray_core.hub": "Check Site Visit HubStatus",
    "ccxray_core.observation": "Observation Bodies Quota Title",
    "ccxray_core.prices": "Price",
    "ccxray_core.turn": "ToolResult Prompt ToolSchema",
    "ccxray_core.wire": "TooLarge ModelRequest SSEEvent",
}
"""Classes that the pages name outside the reference's own entries. Their fields are pinned too."""
CONSTRUCTED_CLASSES = {
    "codexbudget": "RunLimits",
    "codexbudget.budget": "Limit Charge Balance Ask Admit Deny",
    "codexbudget.team": "Limits Edit Invitation",
    "ccxray_core": "Turn Usage ToolCall",
    "ccxray_core.observation": "Observation",
    "ccxray_core.testing": "Step",
    "ccxray_core.turn": "ToolResult",
    "ccxray_core.wire": "Capture",
}
"""Value classes that users instantiate, so that their generated constructors are pinned."""
_COMPUTED_DEFAULT = "..."
_AS_STRINGS = annotationlib.Format.STRING


def resolve_name(name):
    """Return the object for `module:attribute.path`. `callable->Class` is that class in its return type."""
    source, _, rest = name.partition("->")
    value = pkgutil.resolve_name(source)
    if not rest:
        return value
    class_name, *members = rest.split(".")
    function = value.func if isinstance(value, cached_property) else getattr(value, "fget", value)
    return_type = inspect.get_annotations(function, eval_str=True)["return"]
    classes = {candidate.__name__: candidate for candidate in (return_type, *typing.get_args(return_type))}
    return getattr(classes[class_name], members[0]) if members else classes[class_name]


def list_fields(cls):
    """Return the public annotated attributes of `cls` and its bases, without evaluating their types."""
    names = (name for base in cls.__mro__ for name in annotationlib.get_annotations(base, format=_AS_STRINGS))
    return sorted({name for name in names if not name.startswith("_")})


def describe_parameters(function):
    """Return each parameter as `name` or `name=default`, with `/`, `*` and `**` as in a signature."""
    signature = inspect.signature(function, annotation_format=_AS_STRINGS)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_simplify_default(parameter.default))
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters))[1:-1].replace("Ellipsis", _COMPUTED_DEFAULT)
    return text.split(", ") if text else []


def _simplify_default(default):
    is_simple = type(default) in (type(None), bool, int, float, str, bytes) or default == ()
    return default if is_simple or default is inspect.Parameter.empty else ...


def describe_name(name):
    """Return the kind of object that `name` is and, for a function, its parameters."""
    value = resolve_name(name)
    if inspect.isclass(value):
        return "class"
    if inspect.ismodule(value):
        return "module"
    if isinstance(value, property | cached_property):
        return "attribute"
    if inspect.isroutine(value):
        prefix = "async " * inspect.iscoroutinefunction(value)
        return f"{prefix}def({', '.join(describe_parameters(value))})"
    return repr(value) if type(value) in (str, int) else "attribute"


def describe_command(command):
    """Return a command's arguments and options: `!` marks a required one, `=` a value, `...` repetition."""
    entries = []
    for index, parameter in enumerate(command.params):
        is_option = isinstance(parameter, click.Option)
        names = (*parameter.opts, *parameter.secondary_opts) if is_option else [f"argument{index}"]
        suffix = "=" * (is_option and not parameter.is_flag)
        suffix += "..." * (parameter.multiple or parameter.nargs == -1) + "!" * parameter.required
        entries += [name + suffix for name in names]
        entries += [f"{names[0]}:{choice}" for choice in getattr(parameter.type, "choices", ())]
    return entries


def _qualify_names(table):
    return [
        f"{owner}{'.' if ':' in owner else ':'}{name}" for owner in table for name in table[owner].split()
    ]


def _read_reference():
    """Yield each name in the API reference, and whether the reference shows a constructor for it."""
    for module in PUBLIC_MODULES:
        for name, definition in list_exports(module).items():
            members = list_public_members(definition) if definition.is_class else {}
            yield f"{module}:{name}", members.pop("__init__", None) is not None
            for member in members.values():
                if member.is_function or is_property(member):
                    yield f"{module}:{name}.{member.name}", False


def _describe_api():
    reference = dict(_read_reference())
    constructed = [*filter(reference.get, reference), *_qualify_names(CONSTRUCTED_CLASSES)]
    names = sorted({*reference, *_qualify_names(_OTHER_NAMES), *_qualify_names(_VALUE_CLASSES)})
    descriptions = {name: describe_name(name) for name in names}
    classes = [
        name for name in (*reference, *_qualify_names(_VALUE_CLASSES)) if descriptions[name] == "class"
    ]
    return {
        "names": descriptions,
        "constructors": {name: ", ".join(describe_parameters(resolve_name(name))) for name in constructed},
        "fields": {name: " ".join(fields) for name in classes if (fields := list_fields(resolve_name(name)))},
        "codes": {code.name: code.value for code in Code},
    }


def _add_entries(path, sections):
    pinned = json.loads(path.read_text()) if path.exists() else {}
    merged = {title: entries | pinned.get(title, {}) for title, entries in sections.items()}
    path.write_text(json.dumps(merged, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    _add_entries(PINNED_NAMES, _describe_api())
    commands = {name: " ".join(describe_command(command)) for name, command in list_commands().items()}
    _add_entries(PINNED_COMMANDS, {"commands": commands})
