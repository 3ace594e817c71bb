"""`Gateway`: the relay with the budget gate, registered as a launch that `codex-api stop` can stop."""

import errno
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Final

import attrs
import httpx
import msgspec

from ccxray_core.history import History
from ccxray_core.hub import HubInterceptor
from ccxray_core.launch_registry import register_launch
from ccxray_core.observation import Observation
from ccxray_core.relay import serve_relay
from ccxray_core.wire import parse_json_object

from ..budget import Run, RunLimits
from ..errors import BudgetError, Code
from ..gate import REFUSAL_HEADER, UsageReport
from ..installation import GateOptions, LaunchHandle, RunningGate
from ._launch_options import LaunchOptions
from ._stoppable_service import StoppableService

if TYPE_CHECKING:
    from ._budget import Budget

_log: Final = logging.getLogger("codexbudget")


class Gateway(StoppableService):
    """A loopback server that serves the providers' APIs and enforces a budget.

    Enter it with `with` or `async with`, then configure a client with `base_url`, and with `token` as its API
    key. Entering raises `BudgetError` if `port` cannot be bound. Until it has started, `port`, `token`,
    `url`, `base_url`, `run_id` and `usage` raise `RuntimeError`.

    It does not redact a project's secrets from requests; only its subclass `Sandbox` does.

    Args:
        budget: The budget to enforce.
        port: The TCP port to listen on, or 0 for any free port.
        client: The HTTP client for provider requests. It must not have been used on another event loop. By
            default, the gateway creates one.
        record: Whether the budget's history also stores the text of requests and responses.
        limits: Additional limits for this gateway's run.
        launch_options: The project, agent and services of a subclass that also runs the client.

    Attributes:
        budget: The budget that is enforced.

    Raises:
        ValueError: `record` is true but the budget has no history, or a team member passed `client`.
    """

    def __init__(
        self,
        budget: Budget,
        *,
        port: int = 0,
        client: httpx.AsyncClient | None = None,
        record: bool = False,
        limits: RunLimits | None = None,
        launch_options: LaunchOptions | None = None,
    ) -> None:
        if record and not budget.history:
            raise ValueError(
                "record=True requires a budget with a history; open it with history=True or a directory"
            )
        budget.installation.role.validate_client(client)
        super().__init__(budget.installation)
        self.budget = budget
        self._requested_port, self._client, self._should_record_text = port, client, record
        self._limits, self._launch_options = limits or RunLimits(), launch_options or LaunchOptions()
        self._token: str | None = None
        self._running_gate: RunningGate | None = None

    @property
    def token(self) -> str:
        """The API key that clients must send. A new one is generated each time that the gateway starts."""
        return self._require_started(self._token)

    @property
    def url(self) -> str:
        """The gateway's origin, `http://127.0.0.1:PORT`, which Anthropic clients use as their base URL."""
        return f"http://127.0.0.1:{self.port}"

    @property
    def base_url(self) -> str:
        """The base URL for OpenAI-compatible clients: `url` followed by `/v1`."""
        return f"{self.url}/v1"

    @property
    def run_id(self) -> str:
        """The id of this gateway's run in the ledger.

        If the first request resumes a session of an earlier run, this becomes the id of that run. For a team
        member it remains the launch id, which the coordinator maps to the same run.
        """
        return self._require_started(self._running_gate).get_run_id()

    def usage(self) -> UsageReport:
        """Get the current balances.

        Returns:
            The budget's balances, including the limits of this gateway's run.
        """
        return self.budget.usage(run=self.run_id)

    @asynccontextmanager
    async def _open_server(self, launch: LaunchHandle) -> AsyncIterator[int]:
        """Start the gate, the history, the relay and the launch's services; stop them in reverse order."""
        self._token = f"cb-{secrets.token_urlsafe(32)}"
        async with AsyncExitStack() as stack:
            self._running_gate = await stack.enter_async_context(
                self.budget.installation.role.open_gate(self._build_gate_options(launch))
            )
            history = self._open_history(stack, launch)
            relay = serve_relay(
                self._running_gate.gate,
                token=self._token,
                port=self._requested_port,
                client=self._running_gate.client,
                interceptor=HubInterceptor(history.path, is_budgeted=True) if history else None,
                on_observation=partial(self._record_observation, history, launch.id) if history else None,
                on_warning=self.budget.on_notice,
            )
            try:
                port = await stack.enter_async_context(relay)
            except* OSError as errors:
                reason = os.strerror(getattr(errors.exceptions[0], "errno", None) or errno.EINVAL)
                message = f"Port {self._requested_port} cannot be used: {reason}."
                raise BudgetError(
                    Code.BAD_ARGUMENT, message, "Choose another port, or 0 for any free port."
                ) from errors
            await stack.enter_async_context(self._launch_options.open_services(launch))
            yield port

    def _build_gate_options(self, launch: LaunchHandle) -> GateOptions:
        """Return the gate's settings, with a new run whose id is that of `launch`."""
        installation, project_directory = self.budget.installation, self._launch_options.project_directory
        return GateOptions(
            run=Run(
                id=launch.id,
                started_at=installation.clock.now(),
                folder=str(project_directory) if project_directory else None,
                agent=self._launch_options.agent_name,
                ceilings=self._limits.get_ceilings(),
            ),
            get_policy=partial(installation.get_policy_for_sending, project=project_directory),
            get_api_key=self.budget.api_keys.get_key,
            redact_secrets=self._launch_options.redact_secrets,
            on_warning=self.budget.on_notice or _log.warning,
            client=self._client,
        )

    def _open_history(self, stack: AsyncExitStack, launch: LaunchHandle) -> History | None:
        """Open the budget's history, if it has one, and list `launch` there until `stack` exits."""
        if not (history_setting := self.budget.history):
            return None
        history = stack.enter_context(History.open(None if history_setting is True else history_setting))
        stack.enter_context(
            register_launch(history.path, launch.id, state_directory=self.budget.installation.path)
        )
        return history

    def _record_observation(self, history: History, launch_id: str, observation: Observation) -> None:
        """Add `observation` to `history` under `launch_id`, unless the coordinator refused the request."""
        options, bodies = self._launch_options, observation.bodies
        refusal_code = bodies and bodies.response_headers.get(REFUSAL_HEADER)
        if refusal_code and refusal_code not in (Code.OUTCOME_UNCERTAIN, Code.PROVIDER_REJECTED):
            # The team's coordinator refused the request before it reached the provider, so there is no turn.
            return
        turns = [
            attrs.evolve(turn, launch_id=launch_id, cwd=options.resolve_cwd(turn.cwd), is_subscription=False)
            for turn in observation.turns
        ]
        if options.redact_secrets and bodies and bodies.original_request:
            # The original of an intercepted and edited request bypassed the gate, so it is not yet redacted.
            redacted_request = options.redact_secrets(parse_json_object(bodies.original_request))
            bodies = attrs.evolve(bodies, original_request=msgspec.json.encode(redacted_request))
        history.add(attrs.evolve(observation, turns=turns, bodies=bodies), keep_text=self._should_record_text)
