"""The `serve` and `stop` commands."""

import click

from codexbudget import Budget, Installation, Refused, RunLimits

from .._cli._lazy_group import json_option
from .._cli._output import print_json, print_result, print_warning
from .._cli._signals import catch_shutdown_signals
from ._options import add_run_limit_options, record_option


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1. Default: any free port."
)
@record_option
@add_run_limit_options
@json_option
def serve(port: int, record: bool, limits: RunLimits, as_json: bool) -> None:
    """Run the gateway alone, for any OpenAI, Anthropic or xAI client."""
    budget = Budget.open(on_notice=print_warning)
    with (
        catch_shutdown_signals() as shutdown_signals,
        budget.gateway(port=port, record=record, limits=limits) as gateway,
    ):
        if as_json:
            print_json({"url": gateway.url, "token": gateway.token})
        else:
            print(f"OPENAI_BASE_URL={gateway.base_url}\nOPENAI_API_KEY={gateway.token}", flush=True)
            print_warning("Serving. Ctrl+C or `codex-api stop` stops the gateway.")
        try:
            budget.check_ready()
        except Refused as refusal:
            print_warning(f"Requests will be refused for now. {refusal}")
        shutdown_signals.wait(gateway.wait)


@click.command()
@json_option
def stop(as_json: bool) -> None:
    """Stop every gateway and sandbox of this installation."""
    result = Installation().runs.stop_all()
    was_anything_running = result.stopped_ids or result.running_ids
    text = f"Stopped {len(result.stopped_ids)} launch(es)." if was_anything_running else "Nothing is running."
    print_result({"stopped": result.stopped_ids, "running": result.running_ids}, text, as_json=as_json)
    if result.running_ids:
        raise click.ClickException(
            f"{len(result.running_ids)} launch(es) did not respond. A suspended launch stops when resumed."
        )
