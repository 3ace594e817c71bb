"""The serialized form of an error."""

import json

import pytest

from codexbudget import BudgetError, Code, Refused


def test_error_round_trips_through_json_list():
    fields = json.loads(json.dumps(BudgetError(Code.RUN_LIMIT, "Message.", "Next step.").to_json()))
    assert fields == ["run_limit", "Message.", "Next step."]
    error = Refused.from_json(fields)
    assert (type(error), str(error)) == (Refused, "Message. Next step. [run_limit]")
    assert error.code is Code.RUN_LIMIT


@pytest.mark.parametrize("fields", [[], ["run_limit", "Message."], ["unknown", "Message.", "Next step."]])
def test_from_json_rejects_malformed_list(fields):
    with pytest.raises(ValueError):
        BudgetError.from_json(fields)
