"""The value classes of analysis and history, and their `FrozenValue` base class."""

import copy
import json
import pickle

import pytest

from ccxray_core import analysis, history
from ccxray_core.analysis import Totals, plain
from ccxray_core.frozen_value import FrozenValue


class Interval(FrozenValue):
    start: int
    end: int = 10

    @property
    def length(self):
        return self.end - self.start


class OtherInterval(FrozenValue):
    start: int
    end: int


@pytest.mark.parametrize("package", [analysis, history])
def test_no_exported_class_is_a_tuple(package):
    classes = [value for name in package.__all__ if isinstance(value := getattr(package, name), type)]
    assert classes
    assert [cls for cls in classes if issubclass(cls, tuple)] == []


def test_adding_totals_sums_each_field():
    assert Totals(turns=1, nano_usd=5) + Totals(turns=2, output_tokens=7) == Totals(
        turns=3, output_tokens=7, nano_usd=5
    )
    with pytest.raises(TypeError):
        Totals() + (1,)  # noqa: RUF005


def test_json_encoder_rejects_totals_instead_of_dropping_keys():
    with pytest.raises(TypeError):
        json.dumps(Totals())


def test_positional_keyword_and_default_arguments_give_equal_values():
    values = [Interval(1, 10), Interval(1), Interval(1, end=10), Interval(end=10, start=1)]
    assert len(set(values)) == 1
    assert {repr(value) for value in values} == {"Interval(start=1, end=10)"}


@pytest.mark.parametrize("other", [Interval(1, 11), OtherInterval(1, 10), (1, 10)])
def test_value_differs_from_other_fields_class_or_tuple(other):
    assert Interval(1, 10) != other


@pytest.mark.parametrize(
    ("create_value", "message"),
    [
        (lambda: Interval(), "missing the argument 'start'"),
        (lambda: Interval(1, 2, 3), "has 2 fields, got 3"),
        (lambda: Interval(1, start=1), "repeated argument 'start'"),
        (lambda: Interval(1, 2, step=1), "unknown or repeated argument 'step'"),
        (lambda: copy.replace(Interval(1), step=1), "has no field 'step'"),
    ],
)
def test_wrong_arguments_raise_type_error(create_value, message):
    with pytest.raises(TypeError, match=message):
        create_value()


def test_value_cannot_be_modified():
    value = Interval(1)
    with pytest.raises(AttributeError, match="immutable"):
        value.start = 2
    with pytest.raises(AttributeError, match="immutable"):
        del value.start
    value.to_dict()["start"] = 2
    assert copy.replace(value, start=3) == Interval(3)
    assert value == Interval(1)


def test_value_survives_pickling_and_copying():
    value = Interval(1, 2)
    assert {pickle.loads(pickle.dumps(value)), copy.deepcopy(value)} == {value}


def test_plain_returns_fields_then_properties():
    assert json.dumps(plain([Interval(end=4, start=1)])) == '[{"start": 1, "end": 4, "length": 3}]'
