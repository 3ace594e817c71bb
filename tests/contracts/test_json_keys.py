"""Every key that a release printed as JSON or served to the dashboard keeps its path and its kind."""

import json
import re

import pytest

from docs_parser import get_options, list_commands
from json_outputs import PINNED_KEYS, collect_shapes
from json_shapes import compute_shape, decode_shape, find_shape_changes
from processes import ROOT

RELEASED_SHAPES = {name: decode_shape(groups) for name, groups in json.loads(PINNED_KEYS.read_text()).items()}
TIME_DEPENDENT_KEYS = ("per_hour", "seconds_left", "exhausted_at")
"""A burn rate's keys, which are null near the daily reset."""


@pytest.mark.subprocess
def test_json_outputs_on_populated_state_keep_every_released_key_and_kind(tmp_path):
    shapes = collect_shapes(tmp_path)
    changes = [
        f"{name}: {change}"
        for name, released in RELEASED_SHAPES.items()
        for change in find_shape_changes(released, shapes.get(name, {}), TIME_DEPENDENT_KEYS)
    ]
    assert not changes, "\n".join(changes)


def test_pinned_keys_have_an_entry_for_every_json_command():
    commands = {name for name, command in list_commands().items() if "--json" in get_options(command)}
    assert commands
    assert commands - RELEASED_SHAPES.keys() == set()


def test_pinned_keys_have_an_entry_for_every_documented_get_route():
    routes = set(re.findall(r"`(GET /api/[\w-]+)`", (ROOT / "docs/dashboard-api.md").read_text()))
    assert routes
    assert routes - RELEASED_SHAPES.keys() == set()


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        pytest.param({"rows": [{"id": 2.5, "new": 1}], "note": "text"}, True, id="added key"),
        pytest.param({"rows": [{"key": 1}], "note": None}, False, id="renamed key"),
        pytest.param({"rows": [{"id": 1}]}, False, id="removed null key"),
        pytest.param({"rows": [{"id": "1"}], "note": None}, False, id="number to string"),
        pytest.param({"rows": [{"id": None}], "note": None}, False, id="number to null"),
        pytest.param({"rows": {"id": 1}, "note": None}, False, id="array to object"),
    ],
)
def test_find_shape_changes_accepts_only_additions(current, is_compatible):
    released = compute_shape({"rows": [{"id": 1}], "note": None})
    assert (find_shape_changes(released, compute_shape(current)) == []) is is_compatible
