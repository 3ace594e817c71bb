"""Every invalid argument of a history query raises the same exception type."""

import pytest

from ccxray_core import RecordError
from ccxray_core.errors import InvalidArgumentError
from ccxray_core.history import send_spans
from ccxray_core.observation import Title
from turns import build_turn, record_turns


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("groups", {"by": "x"}, '`by` must be one of .*, got "x"'),
        ("series", {"by": "x"}, '`by` must be one of .*, got "x"'),
        ("series", {"by": "model", "period": "x"}, "`period` must be"),
        ("totals", {"since": "soon"}, "is not a time"),
        ("totals", {"since": "1d", "until": "2d"}, "time range is empty"),
        ("totals", {"cwd": ""}, "path is empty"),
        ("summaries", {"after": "[1]"}, "cursor"),
        ("summaries", {"after": "{"}, "cursor"),
        ("summaries", {"order": "x"}, "`order` must be"),
        ("summaries", {"limit": 0}, "`limit` must be"),
        ("summaries", {"limit": 10**30}, "`limit` must be"),
        ("summaries", {"limit": -(10**30)}, "`limit` must be"),
        ("projects", {"limit": -1}, "`limit` must be"),
        ("briefs", {"session_id": "s1", "limit": 0}, "`limit` must be"),
        ("briefs", {"session_id": "s1", "only": "x"}, "`only` must be"),
        ("search", {"text": "a", "limit": -(10**30)}, "`limit` must be"),
        ("search", {"text": "a", "kind": "x"}, "`kind` must be"),
        ("star", {"kind": "x", "name": "s1"}, "`kind` must be"),
        ("plan_prune", {}, "requires a condition"),
        ("plan_prune", {"older_than": "3m"}, "minutes or months"),
        ("plan_prune", {"session": "Fix"}, "not its title"),
        ("update_exclusions", {"add": [" "]}, "path is empty"),
    ],
)
def test_invalid_argument_raises_both_record_error_and_value_error(history, method, arguments, message):
    record_turns(history, build_turn(), titles=[Title(session_id="s1", text="Fix the bug")])
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        getattr(history, method)(**arguments)
    assert isinstance(raised.value, RecordError)
    assert isinstance(raised.value, ValueError)


def test_send_spans_rejects_endpoint_that_is_not_http_url():
    with pytest.raises(InvalidArgumentError, match="not an HTTP URL"):
        send_spans([], "localhost:4318")


def test_unknown_session_is_not_an_invalid_argument(history):
    with pytest.raises(RecordError, match="No session matches") as raised:
        history.totals(session="s1")
    assert not isinstance(raised.value, InvalidArgumentError)
