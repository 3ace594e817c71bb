"""Generates the API reference and the table of error codes from the source. `make docs` runs it."""

import pkgutil
import re
from functools import partial

from api_surface import CONSTRUCTED_CLASSES, describe_parameters
from codexbudget import Code, explain
from processes import ROOT
from public_api import (
    ERROR_CODE_CLASS,
    PUBLIC_MODULES,
    get_descriptions,
    get_sections,
    is_property,
    list_exports,
    list_fields,
    list_parameters,
    list_public_members,
    load_source,
)

_INTRODUCTION = """# API reference

These pages are generated from the source by `make docs`. [SDK](sdk.md) is the guide, with examples.

The names on these pages, and those that the other user pages show, keep working in later releases. Everything
else may change, including the internals that [Architecture](architecture.md) describes. The two commands, the
dashboard and the Herdr plugin import only these names.

A signature shows a default as `...` where the default is an object that the description explains.
"""
_CONSTRUCTED_TYPES = [
    pkgutil.resolve_name(f"{module}:{name}")
    for module, names in CONSTRUCTED_CLASSES.items()
    for name in names.split()
]
_PARAMETER_PREFIXES = {"variadic positional": "*", "variadic keyword": "**"}
_SIMPLE_DEFAULT = re.compile(r"None|True|False|\(\)|-?[\d.]+|b?'[^']*'|[A-Z][A-Z_]+")


def join_lines(text):
    return " ".join(text.split())


def format_type(annotation):
    return str(annotation).replace("Final[", "[").strip("'") if annotation else None


def format_item(name, annotation, description):
    """Return the list item of one parameter or field."""
    type_text = f" (`{format_type(annotation)}`)" if annotation else ""
    return f"- `{name}`{type_text}" + (f": {join_lines(description)}" if description else "")


def format_parameters(function):
    """Return the parameter list of `function` with its defaults, and without its types."""
    parts = []
    for parameter in list_parameters(function):
        prefix = _PARAMETER_PREFIXES.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = ""
        if parameter.default is not None and not prefix:
            default = f"={parameter.default}" if _SIMPLE_DEFAULT.fullmatch(str(parameter.default)) else "=..."
        parts.append(prefix + parameter.name + default)
    return ", ".join(parts)


def render_list(title, items):
    return [f"{title}:", "\n".join(items)] if items else []


def render_contract(definition, function):
    """Return the paragraphs of `definition`'s docstring, with the parameter types of `function`, if any."""
    descriptions = get_descriptions(definition, "parameters")
    parameters = [
        format_item(parameter.name, parameter.annotation, descriptions.get(parameter.name))
        for parameter in (list_parameters(function) if function else ())
    ]
    paragraphs = [*get_sections(definition, "text"), *render_list("Parameters", parameters)]
    for kind in ("returns", "yields"):
        for section in get_sections(definition, kind):
            paragraphs += [f"{kind.title()}: {join_lines(item.description)}" for item in section]
    errors = [item for section in get_sections(definition, "raises") for item in section]
    return paragraphs + render_list(
        "Raises", [format_item(e.annotation, None, e.description) for e in errors]
    )


def render_function(function, heading):
    prefix = "await " if "async" in function.labels else ""
    return_type = format_type(function.returns)
    suffix = "" if return_type == "None" else f" -> {return_type}"
    signature = f"`{prefix}{function.name}({format_parameters(function)}){suffix}`"
    return [heading, signature, *render_contract(function, function)]


def render_class(name, cls):
    members = list_public_members(cls)
    constructor = members.pop("__init__", None)
    paragraphs = [f"## `{name}`"]
    if constructor:
        paragraphs.append(f"`{name}({format_parameters(constructor)})`")
    elif (value_class := pkgutil.resolve_name(cls.path)) in _CONSTRUCTED_TYPES:
        # attrs generates this constructor, so it is not in the source.
        paragraphs.append(f"`{name}({', '.join(describe_parameters(value_class))})`")
    paragraphs += render_contract(cls, constructor)
    if cls.path == ERROR_CODE_CLASS:
        return [*paragraphs, "[Error codes](../refusals.md) lists the members."]
    attributes = [format_item(*field) for field in list_fields(cls)]
    properties = [
        format_item(member.name, member.annotation, " ".join(get_sections(member, "text")))
        for member in members.values()
        if is_property(member)
    ]
    paragraphs += render_list("Attributes", attributes) + render_list("Properties", properties)
    for member in members.values():
        if member.is_function:
            paragraphs += render_function(member, f"### `{name}.{member.name}`")
    return paragraphs


def render_definition(name, definition):
    if definition.is_class:
        return render_class(name, definition)
    if definition.is_function:
        return render_function(definition, f"## `{name}`")
    is_alias = definition.is_type_alias or not name.isupper()
    type_line = [f"An alias of `{definition.value}`."] if is_alias else []
    return [f"## `{name}`", *type_line, *get_sections(definition, "text")]


def find_home_module(definition):
    """Return the first public module that exports `definition`, whose page describes it."""
    return next(module for module in PUBLIC_MODULES if definition in list_exports(module).values())


def render_module_page(module_name):
    paragraphs = [f"# `{module_name}`", *get_sections(load_source()[module_name], "text")]
    links, entries = [], []
    for name, definition in sorted(list_exports(module_name).items(), key=lambda item: item[0].lower()):
        home_module = find_home_module(definition)
        page = "" if home_module == module_name else f"{home_module}.md"
        links.append(f"[`{name}`]({page}#{name.lower()})")
        if not page:
            entries += render_definition(name, definition)
    return "\n\n".join([*paragraphs, f"Names: {', '.join(links)}.", *entries]) + "\n"


def render_index_page():
    rows = [
        f"| [`{name}`](api/{name}.md) | {load_source()[name].docstring.lines[0]} |\n"
        for name in PUBLIC_MODULES
    ]
    return f"{_INTRODUCTION}\n| Module | Contents |\n|---|---|\n{''.join(rows)}"


def render_refusals_page():
    rows = "".join(f"| `{code}` | {explain(code).meaning} | {explain(code).next_step} |\n" for code in Code)
    page = (ROOT / "docs/refusals.md").read_text()
    return re.sub(r"(^\| `.*\n)+", lambda _: rows, page, count=1, flags=re.MULTILINE)


GENERATED_PAGES = {
    "docs/api.md": render_index_page,
    **{f"docs/api/{name}.md": partial(render_module_page, name) for name in PUBLIC_MODULES},
    "docs/refusals.md": render_refusals_page,
}

if __name__ == "__main__":
    for path, render_page in GENERATED_PAGES.items():
        (ROOT / path).write_text(render_page())
