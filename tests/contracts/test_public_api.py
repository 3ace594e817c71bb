"""The public API is fully documented, and the front ends and examples use nothing else of the library."""

import ast

import pytest

from processes import ROOT
from public_api import (
    INTERNAL_MEMBERS,
    PUBLIC_MODULES,
    get_descriptions,
    get_sections,
    iter_public_definitions,
    list_exports,
    list_fields,
    list_parameters,
    list_public_members,
    list_referenced_types,
    load_source,
)

# griffe runs git to find the repository of each package that it loads.
pytestmark = pytest.mark.subprocess

LIBRARY_PACKAGES = ("codexbudget", "ccxray_core")
CLIENT_FILES = sorted([*ROOT.glob("frontends/**/*.py"), *ROOT.glob("examples/*.py")])


def find_undocumented_imports(source):
    """Return the library's names that `source` imports, or reads from a module, and that are not public."""
    tree, references, modules = ast.parse(source), [], {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            references += [(node.module, alias.name) for alias in node.names]
            modules |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            references += [(alias.name, None) for alias in node.names]
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and modules.get(ast.unparse(node.value)) in PUBLIC_MODULES:
            references.append((modules[ast.unparse(node.value)], node.attr))
    return [
        f"{module}.{name}" if name else module
        for module, name in references
        if module.partition(".")[0] in LIBRARY_PACKAGES
        if module not in PUBLIC_MODULES or (name and name not in load_source()[module].exports)
    ]


def find_docstring_gaps(definition):
    """Yield a description of each part of the contract of `definition` that its docstring omits."""
    # A constructor is described by its class.
    documented = definition.parent if definition.name == "__init__" else definition
    if not documented.docstring:
        yield "a docstring"
    elif definition.is_class:
        yield from (f"field {name}" for name, _, text in list_fields(definition) if not text)
    elif definition.is_function:
        descriptions = get_descriptions(documented, "parameters")
        names = [parameter.name for parameter in list_parameters(definition)]
        yield from (f"parameter {name}" for name in names if name not in descriptions)
        has_result = get_sections(documented, "returns") or get_sections(documented, "yields")
        has_result = has_result or documented.docstring.value.startswith("Return ")
        if str(definition.returns) not in ("None", "NoReturn", "Iterator[None]") and not has_result:
            yield "the return value"


def test_front_ends_and_examples_import_only_documented_names():
    assert len(CLIENT_FILES) > 50
    names_by_file = {path.name: find_undocumented_imports(path.read_text()) for path in CLIENT_FILES}
    assert {file: names for file, names in names_by_file.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from codexbudget import Budget", []),
        ("lazy from codexbudget.gate import BudgetGate", ["codexbudget.gate.BudgetGate"]),
        ("from codexbudget.ledger import Ledger", ["codexbudget.ledger.Ledger"]),
        ("import ccxray_core.text", ["ccxray_core.text"]),
        ("from ccxray_core import hub\nhub.HubInterceptor", ["ccxray_core.hub.HubInterceptor"]),
    ],
)
def test_find_undocumented_imports_reports_internal_names(source, expected):
    assert find_undocumented_imports(source) == expected


def test_front_ends_read_no_member_that_is_only_internal():
    classes = [definition for definition in iter_public_definitions() if definition.is_class]
    public_names = {name for cls in classes for name in list_public_members(cls)}
    nodes = [node for path in CLIENT_FILES for node in ast.walk(ast.parse(path.read_text()))]
    # A front end's own class may have a member of the same name.
    own_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own_names |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and node.simple}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own_names |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    internal_names = set(" ".join(INTERNAL_MEMBERS.values()).split()) - public_names - own_names
    # `str.join` and `TextIO.write` share their names with internal members.
    assert {node.attr for node in attributes} & internal_names - {"join", "write"} == set()


def test_only_documented_library_modules_declare_all():
    paths = [path for package in LIBRARY_PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in paths
        if "\n__all__ = " in path.read_text()
    }
    assert modules == {name for name in PUBLIC_MODULES if name.partition(".")[0] in LIBRARY_PACKAGES}


def test_public_docstrings_describe_every_parameter_field_and_return_value():
    gaps = [
        f"{definition.path} lacks {gap}"
        for definition in iter_public_definitions()
        for gap in find_docstring_gaps(definition)
    ]
    assert not gaps, "\n".join(sorted(gaps))


def test_types_in_public_signatures_are_public():
    exported = {definition for name in PUBLIC_MODULES for definition in list_exports(name).values()}
    referenced = {
        referenced_type
        for definition in iter_public_definitions()
        for referenced_type in list_referenced_types(definition)
    }
    assert sorted(definition.path for definition in referenced - exported) == []


def test_internal_members_table_names_existing_members():
    classes = {item.name: item for item in iter_public_definitions() if item.is_class}
    names = [(owner, name) for owner, members in INTERNAL_MEMBERS.items() for name in members.split()]
    assert [(owner, name) for owner, name in names if name not in classes[owner].source] == []


def test_test_modules_do_not_import_each_other():
    imports = [
        f"{path.name}: {ast.unparse(node)}"
        for path in ROOT.glob("tests/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        if any(part.startswith("test_") for part in ast.unparse(node).replace(".", " ").split())
    ]
    assert imports == []
