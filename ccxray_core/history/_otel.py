"""Export turns as OpenTelemetry spans, with one trace for each session.

No conversation text is exported, and no title.
"""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Final
from urllib.parse import urlsplit

from ..errors import InvalidArgumentError, RecordError
from ..text import escape_for_display

# The `gen_ai` semantic conventions are not stable yet, so their names are confined to this module.
_ATTRIBUTES_BY_COLUMN: Final = {
    "model": "gen_ai.response.model",
    "response_id": "gen_ai.response.id",
    "session_id": "gen_ai.conversation.id",
    "agent": "gen_ai.agent.name",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    **{name: f"ccxray.{name}" for name in ("cost_usd", "role", "project", "git_branch", "tool_failures")},
}
_SPANS_PER_EXPORT: Final = 512
_TRACE_ID_BYTES: Final = 16
_SPAN_ID_BYTES: Final = 8


def send_spans(turns: Iterable[Mapping[str, Any]], endpoint: str) -> int:
    """Send turns to an OTLP/HTTP collector as spans. A turn always gets the same span id.

    Args:
        turns: Rows of `History.turns`. A row without `started_at` is skipped.
        endpoint: The collector's URL. If it has no path, `/v1/traces` is appended.

    Returns:
        The number of spans sent.

    Raises:
        InvalidArgumentError: `endpoint` is not an HTTP URL.
        RecordError: The `otel` extra is not installed, or an export failed.
    """
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.trace.export import SpanExportResult
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, TraceFlags
    except ImportError as error:
        raise RecordError(
            "OpenTelemetry export requires the `otel` extra. In the checkout, run: pip install '.[otel]'"
        ) from error
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidArgumentError(
            f'The endpoint "{escape_for_display(endpoint)}" is not an HTTP URL. '
            "Use one like http://localhost:4318."
        )
    url = endpoint if urlsplit(endpoint).path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
    resource, scope = Resource({"service.name": "ccxray"}), InstrumentationScope("ccxray")

    def build_span(turn: Mapping[str, Any]) -> ReadableSpan:
        start_nanoseconds = round(turn["started_at"].timestamp() * 1e6) * 1_000
        trace_id = _derive_id(turn["session_id"] or turn["id"], _TRACE_ID_BYTES)
        span_id = _derive_id(turn["id"], _SPAN_ID_BYTES)
        return ReadableSpan(
            name=f"chat {turn['model'] or ''}".strip(),
            context=SpanContext(
                trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED)
            ),
            kind=SpanKind.CLIENT,
            resource=resource,
            instrumentation_scope=scope,
            attributes=_build_attributes(turn),
            start_time=start_nanoseconds,
            end_time=start_nanoseconds + round((turn["duration_seconds"] or 0) * 1e9),
        )

    exporter, sent_count = OTLPSpanExporter(url), 0
    spans = (build_span(turn) for turn in turns if turn["started_at"] is not None)
    try:
        while batch := list(islice(spans, _SPANS_PER_EXPORT)):
            if exporter.export(batch) is not SpanExportResult.SUCCESS:
                raise RecordError(
                    f"The export failed after {sent_count:,} spans. Check the collector, and retry."
                )
            sent_count += len(batch)
    finally:
        exporter.shutdown()  # type: ignore[no-untyped-call]
    return sent_count


def _build_attributes(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Return the span attributes of the export row `turn`, omitting unknown values."""
    attributes = {name: turn[column] for column, name in _ATTRIBUTES_BY_COLUMN.items()}
    attributes |= {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": {"xai": "x_ai"}.get(turn["provider"], turn["provider"]),
    }
    if turn["input_tokens"] is not None:
        # In the `gen_ai` conventions, input tokens include cached tokens.
        cached_tokens = (turn["cache_read_tokens"] or 0) + (turn["cache_write_tokens"] or 0)
        attributes["gen_ai.usage.input_tokens"] = turn["input_tokens"] + cached_tokens
    return {name: value for name, value in attributes.items() if value is not None}


def _derive_id(text: str, size_bytes: int) -> int:
    """Derive a deterministic trace or span id of `size_bytes` bytes from `text`."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size_bytes])
