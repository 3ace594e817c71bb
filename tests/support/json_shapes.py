"""The shape of a JSON value: each key path, with the kinds of value found there."""

import re
from collections import defaultdict

_KINDS = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}
_DATA_KEY = re.compile(r"[/\s:]|^\d|^$")
"""Matches an object key that is data, such as a file's path or a date. Its path segment is `*`."""


def compute_shape(*values):
    """Map each path in `values` to its set of kinds. `$` is the root, and `[]` any item of an array."""
    shape = defaultdict(set)

    def visit_value(path, value):
        shape[path].add("null" if value is None else _KINDS[type(value)])
        if isinstance(value, dict):
            for key, child in value.items():
                visit_value(f"{path}/{'*' if _DATA_KEY.search(key) else key}", child)
        elif isinstance(value, list):
            for child in value:
                visit_value(f"{path}/[]", child)

    for value in values:
        visit_value("$", value)
    return dict(shape)


def find_shape_changes(released, current, nullable_keys=()):
    """Describe each path of `released` that `current` lacks or has with other kinds. New paths pass.

    A path that was only ever null may have any kind. A key in `nullable_keys` may be null throughout.
    """
    changes = []
    for path, kinds in released.items():
        if path not in current:
            changes.append(f"{path} is missing")
            continue
        expected, actual = kinds - {"null"}, current[path] - {"null"}
        if expected and actual != expected and (actual or path.rpartition("/")[2] not in nullable_keys):
            changes.append(f"{path} was {sorted(kinds)} and is {sorted(current[path])}")
    return changes


def encode_shape(shape):
    """Group a shape by parent path, as `{parent: "key:kind key:kind|kind"}`."""
    groups = defaultdict(list)
    for path, kinds in sorted(shape.items()):
        parent, _, key = path.rpartition("/")
        groups[parent].append(f"{key}:{'|'.join(sorted(kinds))}")
    return {parent: " ".join(entries) for parent, entries in groups.items()}


def decode_shape(groups):
    """Invert `encode_shape`."""
    return {
        f"{parent}/{key}".removeprefix("/"): set(kinds.split("|"))
        for parent, entries in groups.items()
        for key, kinds in (entry.split(":") for entry in entries.split())
    }
