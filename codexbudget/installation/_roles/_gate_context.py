"""The argument and the result of `Role.open_gate`."""

from collections.abc import Callable

import attrs
import httpx

from ccxray_core.relay import Gate

from ...budget import Run
from ...gate import JsonRedactor
from ...policy import Policy


@attrs.frozen(kw_only=True)
class GateOptions:
    """The settings of one launch's gate.

    Attributes:
        run: The requested run, whose id is the launch id.
        get_policy: Returns the policy in force for an optional model name, or raises `Refused`.
        get_api_key: Returns the API key for a provider name.
        redact_secrets: Removes secret values from a request's JSON, or is `None` for no redaction.
        on_warning: Called with each warning.
        client: The caller's HTTP client for provider requests, or `None` for the relay's own.
    """

    run: Run
    get_policy: Callable[..., Policy]
    get_api_key: Callable[[str], str]
    redact_secrets: JsonRedactor | None
    on_warning: Callable[[str], None]
    client: httpx.AsyncClient | None


@attrs.frozen(kw_only=True)
class RunningGate:
    """An open gate, ready to be served by a relay.

    Attributes:
        gate: The relay's admission control.
        client: The HTTP client with which the relay must send the admitted requests, or `None` for its own.
        get_run_id: Returns the id of the launch's run, which changes if a request resumes an earlier run.
    """

    gate: Gate
    client: httpx.AsyncClient | None
    get_run_id: Callable[[], str]
