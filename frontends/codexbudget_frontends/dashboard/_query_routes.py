"""The GET routes that query the history through its public API, and the worker loop that runs them."""

import gc
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from operator import attrgetter
from typing import Any, Final, cast

from ccxray_core import History
from ccxray_core.analysis import Totals, attention, plain
from ccxray_core.history import Filters
lazy from ccxray_core.observation import Bodies
lazy from codexbudget import Budget, BudgetError, Code

from ._responses import ApiError, build_json_response, run_route_handler

_FILTER_PARAMETERS: Final = ("since", "until", "cwd", "session", "agent", "model")
_MAX_CHART_SERIES: Final = 7
_TURN_ROW_FIELDS: Final = (
    *("id", "started_at", "duration_seconds", "context_tokens", "purpose", "status", "responses", "label"),
    *("has_error", "is_subagent", "has_mcp_call", "has_skill_call", "is_starred", "is_edited", "broke_cache"),
)


class QueryParameters(dict[str, str]):
    """The query string parameters of a request. Indexing a missing name raises a 400 `ApiError`."""

    def __missing__(self, name: str) -> str:
        raise ApiError(400, f"The required query parameter {name!r} is missing.")

    @property
    def filters(self) -> Filters:
        """The history filters that the query specifies."""
        return cast(Filters, {name: self[name] for name in _FILTER_PARAMETERS if name in self})

    @property
    def pagination(self) -> dict[str, Any]:
        """The `after` and `limit` keyword arguments for a paginated history query."""
        pagination: dict[str, Any] = {"after": self.get("after")}
        if "limit" in self:
            try:
                pagination["limit"] = int(self["limit"])
            except ValueError as error:
                raise ApiError(
                    400, f"Query parameter 'limit' must be an integer, got {self['limit']!r}."
                ) from error
        return pagination


def _list_sessions(history: History, query: QueryParameters) -> object:
    return history.summaries(
        project=query.get("project"),
        title=query.get("title"),
        starred=query.get("starred") == "true",
        order=query.get("order", "latest"),
        **query.pagination,
        **query.filters,
    )


def _get_session(history: History, query: QueryParameters) -> object:
    """Return a session's summary with its `attention`, or None if the history has no such session."""
    summary = history.summary(query["session"])
    return summary and {**plain(summary), "attention": attention(summary)}


def _list_turns(history: History, query: QueryParameters) -> object:
    """Return a page of turns with only the fields of a list row, as a session can have thousands."""
    page = history.briefs(query["session"], only=query.get("only"), **query.pagination)
    get_row_values = attrgetter(*_TURN_ROW_FIELDS)
    rows = [
        dict(zip(_TURN_ROW_FIELDS, get_row_values(turn_summary), strict=True))
        | {
            "cost": {"usd": turn_summary.cost.usd, "is_estimate": turn_summary.cost.is_estimate},
            "calls": [
                {"names": call.names, "skill": call.skill, "arguments": call.arguments}
                for call in turn_summary.calls
            ],
        }
        for turn_summary in page.items
    ]
    return build_json_response({"items": rows, "next": page.next})


def _get_context_composition(history: History, query: QueryParameters) -> object:
    """Return a session's context composition. Its thousands of points need no conversion by `plain`."""
    composition = history.makeup(query["session"])
    return build_json_response({"points": composition.points, "largest": plain(composition.largest)})


def _get_cost_series(history: History, query: QueryParameters) -> object:
    """Return the cost per period of the first `_MAX_CHART_SERIES` groups, and the sum of the others."""
    series = history.series(query["by"], query.get("period", "day"), **query.filters)
    chart_series: list[dict[str, object]] = [
        {"name": line.name, "totals": line.totals, "points": [point.cost for point in line.points]}
        for line in series.lines[:_MAX_CHART_SERIES]
    ]
    if remaining_lines := series.lines[_MAX_CHART_SERIES:]:
        remaining_points_by_period = zip(*(line.points for line in remaining_lines), strict=True)
        chart_series.append(
            {
                "name": None,
                "others": len(remaining_lines),
                "totals": Totals.aggregate([line.totals for line in remaining_lines]),
                "points": [Totals.aggregate(points).cost for points in remaining_points_by_period],
            }
        )
    return {"periods": series.periods, "lines": chart_series}


def _list_quotas(history: History, query: QueryParameters) -> object:
    now = time.time()
    return [
        {**plain(quota), "has_reset": quota.has_reset(now), "is_low": quota.is_low(now)}
        for quota in history.quotas()
    ]


def _get_raw_request(history: History, query: QueryParameters) -> object:
    bodies = _require_bodies(history, query)
    return {
        "headers": bodies.request_headers,
        "body": bodies.request.decode(errors="replace"),
        "original": bodies.original_request and bodies.original_request.decode(errors="replace"),
    }


def _get_raw_response(history: History, query: QueryParameters) -> object:
    bodies = _require_bodies(history, query)
    body = bodies.response.decode(errors="replace")
    return {"headers": bodies.response_headers, "body": body, "timeline": bodies.timeline}


def _require_bodies(history: History, query: QueryParameters) -> Bodies:
    """Return the recorded bodies of the turn in `query`, or raise a 404 `ApiError`."""
    if (bodies := history.bodies(query["turn"])) is None:
        raise ApiError(404, f"The bodies of turn {query['turn']!r} were not recorded, or have been pruned.")
    return bodies


def _get_budget_status(history: History, query: QueryParameters) -> object:
    """Return the budget's balances and reconciliation counts, or None if `codex-api` is not set up.

    Any other `BudgetError` is raised as an `ApiError` with status 503.
    """
    try:
        with closing(Budget.open()) as budget:
            report = budget.report(0)
    except BudgetError as error:
        if error.code is Code.NOT_SET_UP:
            return None
        raise ApiError(503, str(error)) from error
    return {
        "resets_at": report.usage.resets_at.timestamp(),
        "limits": report.usage.limits,
        "uncertain_holds": len(report.uncertain),
        "overruns": len(report.overruns),
    }


QUERY_ROUTES: Final[dict[str, Callable[[History, QueryParameters], object]]] = {
    "live": lambda history, query: history.live(),
    "budget": _get_budget_status,
    "quotas": _list_quotas,
    "totals": lambda history, query: history.totals(**query.filters),
    "series": _get_cost_series,
    "projects": lambda history, query: history.projects(**query.pagination, **query.filters),
    "sessions": _list_sessions,
    "session": _get_session,
    "turns": _list_turns,
    "lanes": lambda history, query: history.lanes(query["session"]),
    "makeup": _get_context_composition,
    "prompts": lambda history, query: history.prompt_versions(query["session"]),
    "prompt": lambda history, query: history.system_prompt(query["hash"]),
    "prompt-diff": lambda history, query: history.prompt_diff(query["old"], query["new"]),
    "turn": lambda history, query: history.turn(query["turn"]),
    "request": _get_raw_request,
    "response": _get_raw_response,
    "why": lambda history, query: history.why(**query.filters),
    "footprint": lambda history, query: history.footprint(**query.filters),
    "tools": lambda history, query: history.tools(**query.filters),
    "search": lambda history, query: history.search(
        query["q"], kind=query.get("kind"), **query.pagination, **query.filters
    ),
    "stars": lambda history, query: history.stars(),
}


def _execute_query(history: History, route: str, query: dict[str, str]) -> object:
    if route not in QUERY_ROUTES:
        raise ApiError(404, f"There is no route /api/{route}.")
    return QUERY_ROUTES[route](history, QueryParameters(query))


def run_worker(history_directory: str) -> None:
    """Execute pickled queries from stdin and write pickled responses to stdout, until stdin closes."""
    # A response has many objects and no cycles. At the default threshold, GC takes a third of the time.
    gc.set_threshold(100_000)
    with History.open(history_directory) as history, suppress(EOFError, BrokenPipeError):
        while True:
            response = run_route_handler(partial(_execute_query, history, *pickle.load(sys.stdin.buffer)))
            pickle.dump(response, sys.stdout.buffer)
            sys.stdout.buffer.flush()
