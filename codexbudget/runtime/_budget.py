"""`Budget`, the entry point of the SDK."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Final, Self
lazy import socket

lazy import httpx

from ccxray_core.clock import SYSTEM_CLOCK, Clock
lazy from ccxray_core.agents import AGENTS

from ..errors import Code, Refused
from ..gate import UsageReport
from ..installation import Installation
from ..policy import Policy
from ._api_keys import ApiKeys
lazy from ..agent_config import list_agent_models
lazy from ..budget import Run, RunLimits
lazy from ..gate import Report, ReservationManager
lazy from ..sandbox import layout
lazy from ._gateway import Gateway
lazy from ._hold import Hold

_USAGE_TIMEOUT_SECONDS: Final = 30


class Budget:
    """A policy and a ledger in one state directory, which any number of threads and processes may share.

    Use `Budget.open` or `Budget.create` to get one. In a `with` block, it is closed when the block exits.

    Args:
        installation: The installation that stores the policy and the ledger.
        api_key: The key for the default model's provider, or a key for each provider name. It is kept in
            memory only. Other providers use the installation's stored keys.
        on_notice: Called with each warning, such as a low pool, an overrun or a response truncated by its
            output cap. By default, warnings go to the `codexbudget` logger.
        history: Where gateways record their turns: a history directory, `True` for the user's `ccxray`
            history, or `False` to record nothing.

    Attributes:
        installation: The owner's controls: policy, keys, billing, projects, skills and accounts.
        api_keys: The provider keys, from `api_key` and from the installation.
        on_notice: The warning callback, or `None` to use the logger.
        history: The `history` argument.

    Raises:
        Refused: The installation has no approved policy, or `api_key` is malformed.
    """

    api_keys: ApiKeys

    def __init__(
        self,
        installation: Installation,
        *,
        api_key: str | Mapping[str, str] | None = None,
        on_notice: Callable[[str], None] | None = None,
        history: Path | str | bool = True,
    ) -> None:
        policy = installation.policy.approved()
        self.installation, self.on_notice, self.history = installation, on_notice, history
        if isinstance(api_key, str):
            api_key = {policy.get_model(policy.defaults.model).provider: api_key}
        self.api_keys = ApiKeys(installation, api_key or {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @classmethod
    def open(
        cls,
        path: Path | str | None = None,
        *,
        api_key: str | Mapping[str, str] | None = None,
        on_notice: Callable[[str], None] | None = None,
        history: Path | str | bool | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> Self:
        """Open an existing budget.

        Args:
            path: The state directory. By default, it is the one that `codex-api setup` created.
            api_key: The key for the default model's provider, or a key for each provider name. It is kept in
                memory only. Other providers use the stored keys.
            on_notice: Called with each warning. By default, warnings go to the `codexbudget` logger.
            history: A history directory, `True` for the user's `ccxray` history, or `False` to record
                nothing. By default, it is `True` only if `path` is omitted.
            clock: The time source.

        Returns:
            The budget.

        Raises:
            Refused: The directory has no approved policy, or `api_key` is malformed.
        """
        history = path is None if history is None else history
        return cls(Installation(path, clock=clock), api_key=api_key, on_notice=on_notice, history=history)

    @classmethod
    def create(
        cls,
        path: Path | str,
        policy: Path | str,
        *,
        api_key: str | Mapping[str, str] | None = None,
        on_notice: Callable[[str], None] | None = None,
        history: Path | str | bool = False,
        clock: Clock = SYSTEM_CLOCK,
    ) -> Self:
        """Create a budget in its own state directory, and approve `policy` for it.

        Calling this again with the same `path` applies `policy` and preserves the recorded usage, so
        restarting a program does not reset its budget.

        `codexbudget.policy.template(billing="metered")` returns a policy to start from.

        Args:
            path: The state directory. It is created if it does not exist.
            policy: The path of a policy file, or TOML text. A string is TOML text if it has a line break
                and names no file.
            api_key: The key for the default model's provider, or a key for each provider name. It is kept in
                memory only.
            on_notice: Called with each warning. By default, warnings go to the `codexbudget` logger.
            history: A history directory, `True` for the user's `ccxray` history, or `False` to record
                nothing.
            clock: The time source.

        Returns:
            The budget.

        Raises:
            PolicyError: `policy` is unreadable or invalid.
            Refused: The state directory is unusable, or `api_key` is malformed.
        """
        installation = Installation(path, clock=clock)
        # A valid policy has several top-level keys, so it always has more than one line.
        is_toml_text = isinstance(policy, str) and "\n" in policy and not os.path.isfile(policy)
        source = policy if is_toml_text else Path(policy)
        installation.policy.apply(installation.policy.review(source))
        return cls(installation, api_key=api_key, on_notice=on_notice, history=history)

    @property
    def policy(self) -> Policy:
        """The currently approved policy."""
        return self.installation.policy.approved()

    def usage(self, day: date | None = None, *, run: str | None = None, pace: bool = False) -> UsageReport:
        """Get the balance of every limit.

        Args:
            day: The UTC day to report. By default, it is today.
            run: The id of a run whose limits are also reported. An unknown id, or a run that has made no
                request, reports no run limits.
            pace: Whether to include burn rates and projected exhaustion times.

        Returns:
            The balances of the pools, the dollar limits and the run's limits.

        Raises:
            Refused: The ledger, or a team member's coordinator, is unavailable.
        """
        return self.installation.accounts.get_usage(day, run=run, pace=pace)

    def report(self, recent: int = 20) -> Report:
        """Get today's balances with a breakdown of the usage.

        Args:
            recent: The maximum number of recent requests to include.

        Returns:
            The balances, the usage by model and by run, and the recent, uncertain and overrun requests.

        Raises:
            Refused: The ledger, or a team member's coordinator, is unavailable.
        """
        return self.installation.accounts.get_report(recent)

    def gateway(
        self,
        *,
        port: int = 0,
        client: httpx.AsyncClient | None = None,
        record: bool = False,
        limits: RunLimits | None = None,
    ) -> Gateway:
        """Create a loopback server that serves the providers' APIs under this budget.

        All of the gateway's requests belong to one run. It does not redact a project's secrets from them;
        only a `Sandbox` does.

        Args:
            port: The TCP port to listen on, or 0 for any free port.
            client: The HTTP client for provider requests. It must not have been used on another event loop.
                By default, the gateway creates one.
            record: Whether the history also stores the text of requests and responses. Otherwise it stores
                only each turn's token counts, tool names and sizes.
            limits: Additional limits for the gateway's run.

        Returns:
            The gateway, which starts when it is entered with `with` or `async with`.

        Raises:
            ValueError: `record` is true but the budget has no history, or a team member passed `client`.
        """
        return Gateway(self, port=port, client=client, record=record, limits=limits)

    def hold(
        self,
        model: str,
        *,
        input_tokens: int,
        max_output_tokens: int | None = None,
        min_output_tokens: int | None = None,
    ) -> Hold:
        """Create a hold (a budget reservation) for a request that you send yourself.

        Entering the hold reserves the tokens, and raises `Refused` if they do not fit, if `model` is not in
        the policy, or if `max_output_tokens` exceeds the policy's cap. Send the request with
        `hold.max_output_tokens` as its output cap. A hold is recorded in the ledger, never in the history.

        Args:
            model: The name of a model in the policy.
            input_tokens: The number of input tokens in the request.
            max_output_tokens: The output cap. It is reserved in full unless `min_output_tokens` is given. By
                default, the policy's cap applies, and it may be lowered to the policy's minimum.
            min_output_tokens: The lowest value to which the cap may be reduced to fit the budget. A value
                above the cap does not raise the cap.

        Returns:
            The hold, for `with` or `async with`.

        Raises:
            ValueError: A token count is not an integer from 0 to 10**15.
            Refused: The installation belongs to a team member, who has no local ledger.
        """
        return Hold(
            self.create_reservation_manager(), model, input_tokens, max_output_tokens, min_output_tokens
        )

    def create_reservation_manager(self, run: Run | None = None) -> ReservationManager:
        """Create the low-level reservation manager on which `hold` is built.

        Args:
            run: The run that the reservations belong to, or `None` for no run.

        Returns:
            A reservation manager for this budget's ledger and policy.

        Raises:
            Refused: The installation belongs to a team member, who has no local ledger.
        """
        project_directory = Path(run.folder) if run and run.folder else None
        get_policy = partial(self.installation.get_policy_for_sending, project=project_directory)
        return self.installation.role.create_reservation_manager(get_policy, run, self.on_notice)

    def check_ready(self, model: str | None = None) -> None:
        """Check that a request could be sent, regardless of the remaining balance.

        Args:
            model: The model to check. By default, it is the policy's default model.

        Raises:
            Refused: Something blocks every request to the model, such as a missing key, an unapproved policy
                edit or missing free-use evidence.
        """
        self.installation.role.check_ready(model, self.api_keys.get_key)

    def select_initial_model(self, argv: Sequence[str]) -> str:
        """Select the model that a command starts with, and check that requests can be sent to it.

        On a team member's or coordinator's installation, this first syncs the local policy with the team's.

        Args:
            argv: The program and its arguments.

        Returns:
            For an agent, the default model if it is from the agent's provider, or else that provider's first
                model. For any other program, the default model or, if that is not ready, the first that is.

        Raises:
            Refused: No applicable model is ready.
        """
        self.installation.sync_team_policy()
        policy, agent_spec = self.policy, AGENTS.get(os.path.basename(argv[0]))
        provider = agent_spec.provider if agent_spec else None
        preferred_model = list_agent_models(policy, provider)[0] if provider else policy.defaults.model
        try:
            self.check_ready(preferred_model)
        except Refused:
            for fallback_model in () if provider else policy.models:
                with suppress(Refused):
                    self.check_ready(fallback_model)
                    return fallback_model
            raise
        return preferred_model

    def close(self) -> None:
        """Close the ledger, which makes open holds uncertain. A later call that needs it reopens it."""
        self.installation.close()


def is_inside_sandbox() -> bool:
    """Return whether this process is running inside a codexbudget sandbox."""
    return layout.INSIDE_VARIABLE in os.environ


def current_usage() -> UsageReport:
    """Get the balances of the budget that this process runs under.

    Returns:
        Inside a sandbox, the balances of the sandbox's budget. Otherwise, those of the default installation.

    Raises:
        Refused: There is no installation, its ledger is unavailable, or the sandbox's host did not respond.
    """
    if not is_inside_sandbox():
        return Budget.open().usage()
    try:
        with (
            socket.create_connection(("127.0.0.1", layout.USAGE_PORT), _USAGE_TIMEOUT_SECONDS) as connection,
            connection.makefile() as response_file,
        ):
            response = json.load(response_file)
    except (OSError, ValueError) as error:
        raise Refused(
            Code.SANDBOX_FAILED, "The host did not respond to the sandbox's usage request."
        ) from error
    if "error" in response:
        raise Refused.from_json(response["error"])
    return UsageReport.from_json(response)
