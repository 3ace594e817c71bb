"""The `export` command, which writes turns as JSON Lines or sends them as OpenTelemetry spans."""

import json
import sys
from typing import Any

import click

from ccxray_core import pluralize
lazy from ccxray_core.history import send_spans

from .._cli._history_import import open_updated_history
from .._cli._lazy_group import json_option
from .._cli._output import print_result
from ._filter_options import add_filter_options, build_filters


@click.command()
@add_filter_options
@click.option("--otel", "endpoint", metavar="URL", help="Send spans to this OTLP/HTTP collector instead.")
@json_option
def export(endpoint: str | None, as_json: bool, **options: Any) -> None:
    """Print a line of JSON for each turn."""
    filters = build_filters(options)
    turns = open_updated_history(options["no_import"]).turns(**filters)
    if endpoint is None:
        encode_json = json.JSONEncoder(
            default=lambda timestamp: timestamp.isoformat(timespec="milliseconds")
        ).encode
        sys.stdout.writelines(encode_json(turn) + "\n" for turn in turns)
        return
    span_count = send_spans(turns, endpoint)
    print_result({"spans": span_count}, f"Sent {pluralize(span_count, 'span')}.", as_json=as_json)
