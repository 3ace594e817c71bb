"""The coordinator's member service, independent of HTTP: authentication, reservations and RPC methods.

Nothing in this module changes a limit. A member can only record an allocation request.
"""

import os
import re
import secrets
from collections.abc import Callable
from datetime import date
from functools import lru_cache, partial
from typing import Annotated, Any, Final, Literal

import attrs
import msgspec

from ccxray_core.text import escape_for_display
lazy from ccxray_core.serialization import unstructure_value

from ..budget import MAX_RUN_CEILING, Run, get_utc_day
from ..errors import BudgetError, Code, Refused
from ..gate import (
    Accounts,
    MemberLimits,
    ReservationManager,
    estimate_provider_time,
    require_count,
    resolve_pool_name,
)
from ..installation import Installation, build_member_policy
from ..ledger import AllocationRequest, LedgerTransaction, Member
from ..policy import Policy
from ._report import TeamReport, build_team_report
from ._snapshot import TeamSnapshot, hash_token

INVITATION_LIFETIME_SECONDS: Final = 7 * 86_400
_MAX_LISTED_ROWS: Final = 1000
_MAX_ALLOCATION_REQUESTS_PER_DAY: Final = 20
_LAUNCH_ID_PATTERN: Final = re.compile(r"run_[0-9a-f]{12}")
_PATH_DIGEST_PATTERN: Final = re.compile(r"[0-9a-f]{16}")

_ShortString = Annotated[str, msgspec.Meta(max_length=200, pattern=r"^[^\x00-\x1f]*\Z")]


class _RpcParameters(msgspec.Struct):
    """The union of the parameters of all RPC methods. Each method reads those that it needs."""

    day: date | None = None
    run: _ShortString | None = None
    folder: _ShortString | None = None
    model: _ShortString | None = None
    pool: _ShortString | None = None
    pace: bool = False
    count: int = 20
    unit: Literal["tokens", "micro_usd"] = "tokens"
    amount: int = 0
    reason: str = ""


_build_member_policy: Final = lru_cache(maxsize=1)(build_member_policy)


class MemberService:
    """Authenticates members and performs their operations on the ledger. It is thread-safe.

    Each request reads the ledger, so every coordinator refuses a revoked token immediately.

    Attributes:
        team_snapshot: The most recently read snapshot of the team.
    """

    def __init__(self, installation: Installation, on_warning: Callable[[str], None]) -> None:
        self._installation, self._on_warning = installation, on_warning
        self.team_snapshot = installation.ledger.run_in_group_commit(TeamSnapshot)
        self._synced_version: str | None = None

    def refresh_snapshot(self) -> TeamSnapshot:
        """Return the team's current snapshot, after synchronizing this machine's policy with it."""
        team_snapshot = self._installation.ledger.run_in_group_commit(self._read_snapshot)
        self._sync_policy()
        return team_snapshot

    def build_report(self) -> TeamReport:
        """Build the team's report for today."""
        self.refresh_snapshot()
        policy = self._installation.policy.approved()
        with self._installation.ledger.open_transaction() as transaction:
            return build_team_report(
                transaction,
                self._read_snapshot(transaction),
                policy,
                get_utc_day(self._get_provider_timestamp(transaction)),
            )

    def create_reservation_manager(
        self, token_hash: str, launch_header: str | None = None
    ) -> ReservationManager:
        """Create a `ReservationManager` that enforces the limits of the member who has `token_hash`.

        `launch_header` is the encoded run that the member's host sent, or None for no run.
        """
        installation, member = self._installation, self.team_snapshot.authenticate_member(token_hash)
        return ReservationManager(
            installation.ledger,
            self._get_active_policy,
            installation.clock,
            installation.price_catalog,
            on_warning=lambda warning: self._on_warning(f"{member.name}: {warning}"),
            run=None if launch_header is None else _parse_launch_header(launch_header, member),
            member_limits_provider=partial(self._read_member_limits, token_hash),
        )

    def redeem_invitation(self, secret: str) -> dict[str, Any]:
        """Consume the invitation's `secret`, and return a new token and the members' policy."""
        token, secret_hash = f"cbm-{secrets.token_urlsafe(32)}", hash_token(secret)
        with self._installation.ledger.open_transaction() as transaction:
            team_snapshot = self._read_snapshot(transaction)
            member = next(
                (member for member in team_snapshot.members if member.invitation_hash == secret_hash), None
            )
            if member is None:
                raise Refused(Code.INVITATION_INVALID, "The invitation has been used, replaced or withdrawn.")
            if (
                self._get_provider_timestamp(transaction)
                > (member.invited_at or 0) + INVITATION_LIFETIME_SECONDS
            ):
                raise Refused(Code.INVITATION_INVALID, "The invitation is over 7 days old.")
            transaction.team.save_member(
                attrs.evolve(member, token_hash=hash_token(token), invitation_hash=None)
            )
            transaction.append_event("joined", self._get_provider_timestamp(transaction), member.name, 0)
        self._on_warning(f"{member.name} has joined.")
        return {"token": token, "policy": _build_member_policy(team_snapshot.team_config.policy)}

    def handle_rpc(self, token_hash: str, rpc_method: str, body: bytes) -> object:
        """Run `rpc_method` with the JSON parameters in `body` for a member, and return its result."""
        team_snapshot = self.refresh_snapshot()
        member, installation = team_snapshot.authenticate_member(token_hash), self._installation
        try:
            parameters = msgspec.json.decode(body or b"{}", type=_RpcParameters)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Refused(
                Code.BAD_REQUEST, f"The RPC parameters are invalid: {escape_for_display(error)}."
            ) from error
        if not 0 <= parameters.count <= _MAX_LISTED_ROWS:
            message = (
                f"A member can list {_MAX_LISTED_ROWS:,} rows at most, but `count` is {parameters.count:,}."
            )
            raise BudgetError(Code.BAD_ARGUMENT, message, f"Pass a count from 0 to {_MAX_LISTED_ROWS:,}.")
        policy = installation.policy.approved()
        accounts = Accounts(
            installation.ledger, policy, installation.clock, partial(self._read_member_limits, token_hash)
        )
        match rpc_method:
            case "hello" | "ready":
                if rpc_method == "ready":
                    self.create_reservation_manager(token_hash).check_ready(parameters.model)
                    installation.keys.get(
                        policy.get_model(parameters.model or policy.defaults.model).provider
                    )
                policy_source = _build_member_policy(team_snapshot.team_config.policy)
                return {"member": member.name, "project": member.project, "policy": policy_source}
            case "usage":
                return accounts.get_usage(parameters.day, run=parameters.run, pace=parameters.pace).to_json()
            case "report":
                return accounts.get_report(parameters.count).to_json()
            case "runs":
                return [
                    report.to_rpc() for report in accounts.runs(parameters.count, folder=parameters.folder)
                ]
            case "run":
                run_id = self._resolve_run_id(parameters.run, member)
                return accounts.run(run_id, folder=parameters.folder).to_rpc()
            case "continue":
                run_id = self._resolve_run_id(parameters.run, member)
                return unstructure_value(accounts.continue_run(run_id, folder=parameters.folder))
            case "request":
                return unstructure_value(self._create_allocation_request(member, policy, parameters))
            case "requests":
                with installation.ledger.open_transaction() as transaction:
                    return unstructure_value(self._list_allocation_requests(transaction, member))
        raise Refused(
            Code.ROUTE_NOT_ALLOWED, f"The coordinator has no RPC method {escape_for_display(rpc_method, 40)}."
        )

    def _read_snapshot(self, transaction: LedgerTransaction) -> TeamSnapshot:
        """Return the cached snapshot, reloaded from `transaction` if the team has changed."""
        if (team_snapshot := self.team_snapshot).version != transaction.team.get_version():
            team_snapshot = self.team_snapshot = TeamSnapshot(transaction)
        return team_snapshot

    def _sync_policy(self) -> None:
        """Adopt the team's policy from the ledger, if the snapshot has changed since the last call."""
        if (version := self.team_snapshot.version) != self._synced_version:
            self._installation.sync_team_policy()
            self._synced_version = version

    def _get_active_policy(self, model: str | None = None) -> Policy:
        self._sync_policy()
        return self._installation.get_policy_for_sending(model)

    def _read_member_limits(
        self, token_hash: str, transaction: LedgerTransaction, policy: Policy
    ) -> MemberLimits:
        """Authenticate `token_hash` within `transaction`, and return its member's limits."""
        team_snapshot = self._read_snapshot(transaction)
        return team_snapshot.get_effective_limits(team_snapshot.authenticate_member(token_hash), policy)

    def _get_provider_timestamp(self, transaction: LedgerTransaction) -> float:
        return estimate_provider_time(transaction, self._installation.clock).timestamp

    def _resolve_run_id(self, requested_id: str | None, member: Member) -> str:
        """Map the id of one of `member`'s launches to its run id, because a host has only the launch id.

        Any other `requested_id` is returned unchanged, and a missing one becomes `last`.
        """
        with self._installation.ledger.open_transaction() as transaction:
            run = transaction.runs.find_by_launch(requested_id or "")
        return run.id if run and run.member == member.name else requested_id or "last"

    def _list_allocation_requests(
        self, transaction: LedgerTransaction, member: Member
    ) -> list[AllocationRequest]:
        """Return the allocation requests that `member` has made today."""
        todays_requests = transaction.team.list_allocation_requests(
            get_utc_day(self._get_provider_timestamp(transaction)).isoformat()
        )
        return [
            allocation_request
            for allocation_request in todays_requests
            if allocation_request.member == member.name
        ]

    def _create_allocation_request(
        self, member: Member, policy: Policy, parameters: _RpcParameters
    ) -> AllocationRequest:
        """Save a new allocation request, notify the owner and return the request.

        If the member has a pending request for the same pool, that one is returned with its amount unchanged.
        """
        require_count(parameters.amount)
        pool = (
            resolve_pool_name(policy, parameters.pool)
            if parameters.pool
            else policy.get_model(policy.defaults.model).pool
        )
        pool = pool if parameters.unit == "tokens" else ""
        with self._installation.ledger.open_transaction() as transaction:
            limits = self._read_snapshot(transaction).build_member_limits(member.name, policy)
            if not parameters.amount:
                message = "The requested amount is 0."
                raise BudgetError(Code.BAD_ARGUMENT, message, "Request an amount greater than 0.")
            if parameters.unit not in {limit.unit for limit in limits}:
                message = "You have no limit of your own in dollars."
                raise BudgetError(Code.BAD_ARGUMENT, message, "Request tokens instead.")
            todays_requests = self._list_allocation_requests(transaction, member)
            now = self._get_provider_timestamp(transaction)
            if pending_request := next(
                (
                    request
                    for request in todays_requests
                    if (request.pool, request.state) == (pool, "pending")
                ),
                None,
            ):
                return pending_request
            if len(todays_requests) >= _MAX_ALLOCATION_REQUESTS_PER_DAY:
                message = f"You have made today's maximum of {_MAX_ALLOCATION_REQUESTS_PER_DAY} requests."
                raise Refused(Code.ALLOCATION_EXHAUSTED, message, "Contact the team's owner.")
            allocation_request = AllocationRequest(
                f"ask_{os.urandom(5).hex()}",
                get_utc_day(now).isoformat(),
                member.name,
                pool,
                parameters.unit,
                parameters.amount,
                escape_for_display(parameters.reason, 300),
                now,
            )
            transaction.team.save_allocation_request(allocation_request)
        self._on_warning(f"{member.name} asks for more. See `codex-api team requests`.")
        return allocation_request


def _parse_launch_header(header: str, member: Member) -> Run:
    """Decode and validate the run in the launch `header`, and assign it to `member`.

    The run's ceilings come from the member, but the policy's `[controls]` still bound them.
    """
    try:
        run = msgspec.json.decode(bytes.fromhex(header), type=Run)
        if not (
            _LAUNCH_ID_PATTERN.fullmatch(run.id)
            and (run.folder is None or _PATH_DIGEST_PATTERN.fullmatch(run.folder))
            and all(0 <= ceiling <= MAX_RUN_CEILING for ceiling in run.ceilings.values())
        ):
            raise ValueError
    except ValueError, RecursionError, msgspec.DecodeError:
        next_step = "Send it through `codex-api`, `codex-api run` or `codex-api serve`."
        raise Refused(
            Code.BAD_REQUEST, "The request's launch header is missing or invalid.", next_step
        ) from None
    agent = run.agent and escape_for_display(run.agent, 40)
    return attrs.evolve(run, agent=agent, member=member.name, pause_code=None, pause_message=None)
