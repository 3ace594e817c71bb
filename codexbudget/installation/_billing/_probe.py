"""The billing probe: one small real request, whose Usage API row shows whether such requests are free."""

import secrets
import time
from contextlib import suppress
from typing import Final

import anyio
import msgspec
from anyio.from_thread import start_blocking_portal

from ccxray_core.relay import Request, Response, UpstreamError, open_upstream_client, serve_relay
from ccxray_core.text import escape_for_display
from ccxray_core.wire import parse_error_message, parse_json_object

from ...budget import Record, Run
from ...errors import BudgetError, Code, Refused, explain
from ...gate import REFUSAL_HEADER, BudgetGate
from ...policy import Policy
from .._installation import Installation
from .._launch_registry import LaunchHandle
from ._evidence import Evidence, list_free_eligible_models
from ._usage_audit import Audit

PROBE_OUTPUT_TOKENS: Final = 64
"""The output cap of the request that `send_probe` sends."""

_POLL_INTERVAL_SECONDS: Final = 15
_MAX_RECENT_REQUESTS: Final = 100
# The probe declares a tool because agents always do, and OpenAI's terms do not say whether that is billed.
_PROBE_REQUEST: Final = {
    "input": "Call the function `ok`.",
    "tools": [{"type": "function", "name": "ok", "parameters": {"type": "object", "properties": {}}}],
    "max_output_tokens": PROBE_OUTPUT_TOKENS,
}


def select_probe_model(policy: Policy, model: str | None = None) -> str:
    """Select the model for a billing probe.

    Args:
        policy: The policy in force.
        model: The requested model, or `None` to select one.

    Returns:
        `model` if it is given. Otherwise, the default model if it can be free, or else the first that can.

    Raises:
        BudgetError: Billing is metered.
        Refused: `model`, or every model if it is omitted, is ineligible for free usage.
    """
    if policy.billing == "metered":
        next_step = "Run `codex-api billing free-only` first."
        raise BudgetError(Code.BAD_ARGUMENT, "Billing is metered, so no probe is needed.", next_step)
    eligible_models = list_free_eligible_models(policy, model)
    return policy.defaults.model if policy.defaults.model in eligible_models else eligible_models[0]


def send_probe(installation: Installation, model: str | None = None) -> Record:
    """Send one small request through the gate and the ledger, without free-use evidence.

    The provider may charge for the request, so get the owner's consent first. The probe is registered as a
    launch, so `codex-api stop` ends it.

    Args:
        installation: The installation whose key and ledger are used.
        model: The model to probe. By default, it is the default model if that can be free, or else the first
            model that can.

    Returns:
        The request's record in the ledger.

    Raises:
        BudgetError: Billing is metered.
        Refused: The model cannot be free, the gate refused the request, or the request failed or was stopped.
    """
    model = select_probe_model(installation.policy.get_effective(), model)

    def get_policy_without_evidence(model: str | None = None) -> Policy:
        """Apply every check of `Installation.get_policy_for_sending` except the one for evidence."""
        policy = installation.policy.get_effective()
        list_free_eligible_models(policy, model)
        installation.billing.check_no_paid_use()
        installation.check_disk_space(policy)
        return policy

    gate_errors: list[BudgetError] = []
    with installation.runs.register_launch() as launch, start_blocking_portal() as portal:
        reservations = installation.role.create_reservation_manager(
            get_policy_without_evidence,
            Run(id=launch.id, started_at=installation.clock.now()),
            lambda _warning: None,
        )
        # Check first, because the gate would count the request at the provider before it checks the ledger.
        reservations.check_ready(model)
        gate = BudgetGate(reservations, installation.keys.get, on_error=gate_errors.append)
        response = portal.call(_send_through_gate, gate, model, launch)
    if gate_errors:
        error = gate_errors[-1]
        raise Refused(error.code, f"The probe failed. {error.message}", error.next_step)
    if response is None:
        raise Refused(Code.OUTCOME_UNCERTAIN, "The probe ended before its response arrived.")
    response_id = parse_json_object(response.body).get("id")
    for record in installation.accounts.get_report(_MAX_RECENT_REQUESTS).recent:
        if record.usage is not None and record.response_id == response_id:
            return record
    raise _build_provider_error(response)


async def _send_through_gate(gate: BudgetGate, model: str, launch: LaunchHandle) -> Response | None:
    """Serve `gate` on loopback, and send it the probe.

    Returns:
        The response, or `None` if `launch` was stopped or the connection was lost first.
    """
    token, response = secrets.token_urlsafe(32), None

    async def cancel_on_stop(scope: anyio.CancelScope) -> None:
        await anyio.wait_readable(launch.stop_descriptor)
        scope.cancel()

    async with (
        serve_relay(gate, token=token) as port,
        open_upstream_client() as client,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(cancel_on_stop, tasks.cancel_scope)
        request = Request(
            "POST",
            f"http://127.0.0.1:{port}/v1/responses",
            {"authorization": f"Bearer {token}", "content-type": "application/json"},
            msgspec.json.encode({"model": model, **_PROBE_REQUEST}),
        )
        with suppress(UpstreamError):
            response = await client.fetch_response(request)
        tasks.cancel_scope.cancel()
    return response


def _build_provider_error(response: Response) -> Refused:
    """Return the error for a provider's `response` that settled no hold."""
    default_code = Code.OUTCOME_UNCERTAIN if 200 <= response.status < 300 else Code.PROVIDER_REJECTED
    code = Code(response.headers.get(REFUSAL_HEADER, default_code))
    reason = escape_for_display(parse_error_message(response.body) or explain(code).meaning, 500)
    return Refused(code, f"The probe failed: {reason}")


def await_evidence(installation: Installation, probe: Record, seconds: float) -> Evidence | None:
    """Poll the Usage API until it shows that a probe was free. This function blocks.

    Each poll is an `Audit.read`, which also updates the baselines and the stored evidence.

    Args:
        installation: The installation that sent the probe.
        probe: The record that `send_probe` returned.
        seconds: The timeout. The API is read at least once.

    Returns:
        The evidence, or `None` if the timeout expired first.

    Raises:
        Refused: The API reports paid usage, there is no admin key, or the API request failed.
    """
    deadline = time.monotonic() + seconds
    while True:
        Audit(installation).read()
        installation.billing.check_no_paid_use()
        with suppress(Refused):
            evidence = installation.billing.get_evidence(
                installation.policy.approved(), probe.model, usage_api_only=True
            )
            if probe.id in evidence.reference:
                return evidence
        if (remaining_seconds := deadline - time.monotonic()) <= 0:
            return None
        time.sleep(min(_POLL_INTERVAL_SECONDS, remaining_seconds))
