"""Renders the team's report and the coordinator's counters in the Prometheus text format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Final

from ._report import TeamReport

CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"

_HELP_BY_FIELD: Final = {
    "allowance": "The limit, with today's transfers",
    "remaining": "The remaining part of the limit",
    "used": "Settled, baseline and carried use",
    "reserved": "Held for requests in flight",
    "uncertain": "Held for requests whose usage was lost",
}

_Samples = Iterable[tuple[Mapping[str, str], float]]


def render_metrics(report: TeamReport, in_flight_count: int, outcome_counts: Mapping[str, int]) -> str:
    """Return the body of the `/metrics` response.

    `requests_total` and `requests_in_flight` describe this process. The other families come from `report`, so
    they are the same on every coordinator.
    """
    outcome_samples = [({"outcome": outcome}, count) for outcome, count in outcome_counts.items()]
    lines = [
        *_render_family(
            "requests_total", "counter", "Members' requests, as admitted or by refusal code", outcome_samples
        ),
        *_render_family(
            "requests_in_flight", "gauge", "Members' requests in flight", [({}, in_flight_count)]
        ),
    ]
    pending_count = sum(allocation_request.state == "pending" for allocation_request in report.petitions)
    lines += _render_family(
        "pending_requests_for_more",
        "gauge",
        "Allocation requests that await the owner's decision",
        [({}, pending_count)],
    )
    for field_name, help_text in _HELP_BY_FIELD.items():
        for unit, suffix in (("tokens", "tokens"), ("micro_usd", "usd")):
            samples = [
                (
                    {
                        "level": usage.level,
                        "name": usage.name,
                        "project": usage.project or "",
                        "limit": usage.limit,
                    },
                    value if unit == "tokens" else value / 10**6,
                )
                for usage in report.lines
                if usage.unit == unit and (value := getattr(usage, field_name)) is not None
            ]
            lines += _render_family(f"{field_name}_{suffix}", "gauge", help_text, samples)
    return "\n".join([*lines, ""])


def _render_family(name: str, metric_type: str, help_text: str, samples: _Samples) -> Iterator[str]:
    """Yield the HELP line, the TYPE line and the sample lines of one metric family."""
    yield f"# HELP codexbudget_{name} {help_text}."
    yield f"# TYPE codexbudget_{name} {metric_type}"
    for labels, value in samples:
        # Label values have no control characters, so JSON escaping is the same as Prometheus escaping.
        formatted_labels = ",".join(
            f"{label}={json.dumps(text, ensure_ascii=False)}" for label, text in labels.items()
        )
        yield f"codexbudget_{name}{f'{{{formatted_labels}}}' if formatted_labels else ''} {value}"
