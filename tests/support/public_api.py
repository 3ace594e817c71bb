"""The public API: which modules, names and class members are documented, and therefore promised to users.

A name is public if it is in the `__all__` of one of `PUBLIC_MODULES`. A name that only other packages of this
distribution use is re-exported by its package as `name as name`, and is not in `__all__`.
"""

import re
from functools import cache

import griffe

from processes import ROOT

PUBLIC_MODULES = (
    "codexbudget",
    "codexbudget.runtime",
    "codexbudget.installation",
    "codexbudget.gate",
    "codexbudget.team",
    "codexbudget.policy",
    "codexbudget.budget",
    "codexbudget.checkpoints",
    "codexbudget.skills",
    "codexbudget.tools",
    "codexbudget.sandbox",
    "ccxray_core",
    "ccxray_core.history",
    "ccxray_core.analysis",
    "ccxray_core.prices",
    "ccxray_core.wire",
    "ccxray_core.agents",
    "ccxray_core.hub",
    "ccxray_core.statusline",
    "ccxray_core.observation",
    "ccxray_core.turn",
    "ccxray_core.clock",
    "ccxray_core.launch_registry",
    "ccxray_core.filesystem",
    "ccxray_core.python_worker",
    "ccxray_core.testing",
    "codexbudget_frontends.dashboard",
)
INTERNAL_MEMBERS = {
    "Accounts": "__init__ check_not_paused",
    "Ask": "required_output_tokens",
    "Audit": "run_in_background",
    "Budget": "__init__ api_keys create_reservation_manager",
    "BudgetError": "to_json from_json",
    "Capture": "size_bytes decode_request",
    "CheckpointStore": "__init__ require_no_interrupted_restore",
    "Coordinator": "admit_request build_rejection",
    "Cost": "from_turn",
    "CredentialStore": "__init__ list_secret_values list_source_files",
    "FreeUseEvidenceStore": "__init__ check_no_paid_use record_free_use record_paid_use",
    "History": "__init__ add_quotas",
    "Hold": "__init__",
    "Installation": "role store ledger sync_team_policy create_postgres_store reopen price_catalog "
    "get_policy_for_sending check_disk_space",
    "Intercepts": "__init__ hold_request",
    "Invitation": "write",
    "Membership": "__init__ client join refresh_policy check_ready describe_connection policy "
    "path_pseudonymizer",
    "MaxRates": "compute_cost",
    "Policy": "get_default_effort get_min_output_tokens get_service_tier",
    "PolicyFiles": "__init__ add_download_hosts",
    "PolicyReview": "check_digest",
    "Projects": "__init__ list_private_directories get_agent_home get_shadow_store create_secret_registry",
    "Protection": "case_variants dependency_symlinks masked_identities",
    "Pruning": "selection",
    "Record": "holders",
    "Report": "from_json",
    "Run": "build_limits",
    "RunLimits": "get_ceilings",
    "RunReport": "to_rpc from_rpc",
    "Runs": "__init__ register_launch list_registered",
    "SearchQuota": "__init__ record_credit has_recent_credit debit_call",
    "Skills": "__init__",
    "Table": "__init__",
    "UsageReport": "from_json",
    "UsageRow": "match_model",
}
"""By class, the members without an underscore that only this distribution's own packages may use."""
ERROR_CODE_CLASS = "codexbudget.errors._codes.Code"
"""Its members are described in docs/refusals.md."""
INTERNAL_PARAMETERS = ("launch_options",)
_INTERNAL_BASES = {"StoppableService": ("port", "wait"), "FrozenValue": ("to_dict",)}
"""The base classes that are not documented, with the members that their subclasses' entries show."""


@cache
def load_source():
    """Parse the three top-level packages without importing them, and return their modules by path."""
    loader = griffe.GriffeLoader(
        search_paths=[ROOT, ROOT / "frontends"],
        docstring_parser="google",
        docstring_options={"warnings": False, "returns_multiple_items": False, "returns_named_value": False},
        allow_inspection=False,
    )
    for package in ("codexbudget", "ccxray_core", "codexbudget_frontends"):
        loader.load(package)
    return loader.modules_collection


def list_exports(module_name):
    """Return the definition of each name in the `__all__` of `module_name`, by name, without submodules."""
    module = load_source()[module_name]
    members = {name: module[name] for name in module.exports or ()}
    definitions = {
        name: member.final_target if member.is_alias else member for name, member in members.items()
    }
    return {name: definition for name, definition in definitions.items() if not definition.is_module}


def list_public_members(cls):
    """Return the documented members of the class definition `cls`, including `__init__`, by name."""
    if cls.name == "AccountService":
        # `Accounts` has the same methods, with their full docstrings.
        return {}
    internal_names = INTERNAL_MEMBERS.get(cls.name, "").split()
    members = dict(cls.members)
    for base in cls.mro():
        if base.name in _INTERNAL_BASES:
            members |= {name: base[name] for name in _INTERNAL_BASES[base.name] if name not in members}
    return {
        name: member
        for name, member in members.items()
        if (name == "__init__" or not name.startswith("_")) and name not in internal_names
    }


def is_property(member):
    return "property" in member.labels


def get_sections(definition, kind):
    """Return the values of the sections of `definition`'s docstring that are of `kind`, such as `raises`."""
    sections = definition.docstring.parsed if definition.docstring else ()
    return [section.value for section in sections if section.kind.value == kind]


def get_descriptions(definition, kind):
    """Return the descriptions in the `parameters` or `attributes` sections of a docstring, by name."""
    items = [item for section in get_sections(definition, kind) for item in section]
    return {item.name.lstrip("*"): item.description for item in items}


def list_parameters(function):
    hidden_names = ("self", "cls", *INTERNAL_PARAMETERS)
    return [parameter for parameter in function.parameters if parameter.name not in hidden_names]


def list_fields(cls):
    """Return the name, annotation and description of each public data attribute of `cls`.

    An attribute that only the constructor assigns is public if the class docstring describes it.
    """
    if cls.path == ERROR_CODE_CLASS:
        return []
    members, descriptions = list_public_members(cls), get_descriptions(cls, "attributes")
    declared_names = [
        name
        for name, member in members.items()
        if member.is_attribute and ("class-attribute" in member.labels or member.value is None)
    ]
    parameter_types = {parameter.name: parameter.annotation for parameter in cls.parameters}
    fields = []
    for name in dict.fromkeys([*declared_names, *descriptions]):
        member = members.get(name)
        if name in INTERNAL_MEMBERS.get(cls.name, "").split() or (member is not None and is_property(member)):
            continue
        annotation = getattr(member, "annotation", None) or parameter_types.get(name)
        description = descriptions.get(name) or (member.docstring and member.docstring.value)
        fields.append((name, annotation, description))
    return fields


def iter_public_definitions():
    """Yield the definition of every public name and of each of its public methods and properties."""
    for definition in {value for name in PUBLIC_MODULES for value in list_exports(name).values()}:
        yield definition
        if definition.is_class:
            members = list_public_members(definition).values()
            yield from (member for member in members if member.is_function or is_property(member))


def list_referenced_types(definition):
    """Return this distribution's classes and type aliases that the annotations of `definition` name."""
    if definition.is_class:
        annotations = [annotation for _, annotation, _ in list_fields(definition)]
    elif definition.is_function:
        parameters = list_parameters(definition)
        annotations = [definition.returns, *(parameter.annotation for parameter in parameters)]
    else:
        is_alias = not (is_property(definition) or definition.name.isupper())
        annotations = [definition.value if is_alias else definition.annotation]
    expressions = [annotation for annotation in annotations if isinstance(annotation, griffe.Expr)]
    names = [part for value in expressions for part in value.iterate() if isinstance(part, griffe.ExprName)]
    paths = {name.canonical_path for name in names}
    targets = [
        load_source()[path] for path in paths if re.fullmatch(r"(codexbudget|ccxray_core)[\w.]+", path)
    ]
    targets = [target.final_target if target.is_alias else target for target in targets]
    # A field named `date` shadows the type `date` in its class, so keep module-level definitions only.
    targets = [target for target in targets if not target.is_module and target.parent.is_module]
    return [target for target in targets if not target.name.isupper()]
