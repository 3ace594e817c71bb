"""The team owner's controls. They operate directly on the ledger, so no network route exposes them."""

import json
import secrets
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Final, Literal

import attrs

from ccxray_core.text import escape_for_display

from ..budget import DEFAULTS_HOLDER, Unit, format_holder, get_utc_day, parse_micro_usd, resolve_report_day
from ..errors import BudgetError, Code, Refused
from ..gate import OptionalUsd, estimate_provider_time, resolve_pool_name
from ..installation import Installation
from ..ledger import AllocationRequest, LedgerTransaction, Member
from ..policy import Policy, digest
from ..team_client import Invitation, compute_certificate_fingerprint, normalize_coordinator_url
from . import _tls
from ._allocations import Limits, apply_limits, transfer_allowance
from ._report import TeamReport, build_team_report
from ._snapshot import TeamSnapshot, hash_token, validate_name


@attrs.frozen
class Edit:
    """The concurrency and retry guards of one change to a team.

    Attributes:
        revision: The expected `TeamReport.revision`. The change is refused if the team is at any other
            revision. None skips the check.
        operation: An idempotency key. Repeating the same change with the same key changes nothing, writes no
            invitation and returns the current revision. Using the key for a different change is an error.
            None applies every repeat.
    """

    revision: int | None = None
    operation: str | None = None


@attrs.frozen
class _EditContext:
    """The transaction, snapshot, policy and time with which one change is applied."""

    transaction: LedgerTransaction
    team_snapshot: TeamSnapshot
    policy: Policy
    timestamp: float


_MAX_REASON_LENGTH: Final = 1000
_DEFAULT_EDIT: Final = Edit()
_UNCHANGED_LIMITS: Final = Limits()


class Team:
    """The owner's controls for a team's members, limits and credentials.

    Each change is one transaction and applies to every coordinator immediately. Every method raises `Refused`
    if the installation has no team. A method that takes `edit` returns the new revision.

    Args:
        installation: The owner's installation. The default is the user's.

    Attributes:
        installation: The installation whose ledger has the team.

    Raises:
        Refused: `installation` is a member's.
    """

    installation: Installation

    def __init__(self, installation: Installation | None = None) -> None:
        self.installation = installation or Installation()
        self.installation.require_owner()

    def report(self, day: date | None = None) -> TeamReport:
        """Report the usage and limits of the organisation, each project and each member.

        Args:
            day: The UTC day, by default today. Other days are shown against the current allocations.

        Returns:
            The report for `day`.

        Raises:
            BudgetError: `day` is outside the range that a ledger supports.
        """
        policy = self._sync_and_get_policy()
        with self.installation.ledger.open_transaction() as transaction:
            return build_team_report(
                transaction,
                TeamSnapshot(transaction),
                policy,
                resolve_report_day(day, self._get_provider_timestamp(transaction)),
            )

    @property
    def fingerprint(self) -> str:
        """The SHA-256 fingerprint, in hexadecimal, of the certificate that invitations pin."""
        with self.installation.ledger.open_transaction() as transaction:
            return compute_certificate_fingerprint(TeamSnapshot(transaction).team_config.certificate)

    def add_member(
        self,
        name: str,
        *,
        project: str,
        url: str,
        invite: Path | str,
        limits: Limits = _UNCHANGED_LIMITS,
        edit: Edit = _DEFAULT_EDIT,
    ) -> int:
        """Add a member and write their invitation. Until they join, a repeat replaces the invitation.

        Args:
            name: The member's name. Names are case-insensitive.
            project: The member's project, which is created if it is new.
            url: The `https://HOST:PORT` URL at which the member reaches the coordinator.
            invite: The path of the invitation file to write.
            limits: The member's own limits. The team's defaults apply to the others.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: An argument is invalid, the member is already active or revoked, or `invite`
                cannot be written.
            Refused: `edit.revision` is stale.
        """

        def apply_change(context: _EditContext) -> None:
            existing_member = context.team_snapshot.find_member(name)
            if existing_member and existing_member.state != "invited":
                next_step = (
                    "Change them with `codex-api team member set`, or invite them again with `rotate`."
                )
                raise BudgetError(
                    Code.BAD_ARGUMENT,
                    f"{existing_member.name} is {existing_member.state} already.",
                    next_step,
                )
            member = Member(
                existing_member.name if existing_member else validate_name(name),
                context.team_snapshot.resolve_project_name(project),
            )
            apply_limits(context.transaction, context.policy, format_holder("member", member.name), limits)
            _invite_member(context, member, url, invite)

        return self._apply_edit(apply_change, edit, "add", name, project, url, limits)

    def rotate(self, name: str, *, url: str, invite: Path | str, edit: Edit = _DEFAULT_EDIT) -> int:
        """Invalidate a member's token now and write a new invitation. This also reinstates a revoked member.

        Args:
            name: The member's name.
            url: The `https://HOST:PORT` URL at which the member reaches the coordinator.
            invite: The path of the invitation file to write.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: There is no such member, `url` is invalid or `invite` cannot be written.
            Refused: `edit.revision` is stale.
        """

        def apply_change(context: _EditContext) -> None:
            member = context.team_snapshot.require_member(name)
            _invite_member(context, Member(member.name, member.project), url, invite)

        return self._apply_edit(apply_change, edit, "rotate", name, url)

    def revoke(self, name: str, *, edit: Edit = _DEFAULT_EDIT) -> int:
        """Invalidate a member's token and any invitation. Their past usage still counts.

        Args:
            name: The member's name.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: There is no such member.
            Refused: `edit.revision` is stale.
        """

        def apply_change(context: _EditContext) -> None:
            member = context.team_snapshot.require_member(name)
            context.transaction.team.save_member(
                Member(member.name, member.project, revoked_at=context.timestamp)
            )

        return self._apply_edit(apply_change, edit, "revoke", name)

    def set_member(
        self,
        name: str,
        limits: Limits = _UNCHANGED_LIMITS,
        *,
        project: str | None = None,
        edit: Edit = _DEFAULT_EDIT,
    ) -> int:
        """Change a member's limits or project.

        Args:
            name: The member's name.
            limits: The limits to set or remove.
            project: The member's new project, or None to keep it. Past usage stays with the old project.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: There is no such member, or `limits` or `project` is invalid.
            Refused: `edit.revision` is stale.
        """

        def apply_change(context: _EditContext) -> None:
            member = context.team_snapshot.require_member(name)
            apply_limits(context.transaction, context.policy, format_holder("member", member.name), limits)
            if project is not None:
                context.transaction.team.save_member(
                    attrs.evolve(member, project=context.team_snapshot.resolve_project_name(project))
                )

        return self._apply_edit(apply_change, edit, "set member", name, project, limits)

    def set_project(self, name: str, limits: Limits, *, edit: Edit = _DEFAULT_EDIT) -> int:
        """Limit the combined usage of a project's members.

        Args:
            name: The project's name. The project is created if it is new and `limits` sets a limit.
            limits: The limits to set or remove.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: `name` or `limits` is invalid.
            Refused: `edit.revision` is stale.
        """

        def apply_change(context: _EditContext) -> None:
            apply_limits(
                context.transaction,
                context.policy,
                format_holder("project", context.team_snapshot.resolve_project_name(name)),
                limits,
            )

        return self._apply_edit(apply_change, edit, "set project", name, limits)

    def set_defaults(self, limits: Limits, *, edit: Edit = _DEFAULT_EDIT) -> int:
        """Set the default limits, each of which applies to the members who have no such limit of their own.

        Args:
            limits: The default limits to set or remove.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: `limits` is invalid.
            Refused: `edit.revision` is stale.
        """
        return self._apply_edit(
            lambda context: apply_limits(context.transaction, context.policy, DEFAULTS_HOLDER, limits),
            edit,
            "defaults",
            limits,
        )

    def transfer(
        self,
        *,
        to: str,
        source: str | None = None,
        tokens: Mapping[str, int] | None = None,
        usd: OptionalUsd = None,
        reason: str = "",
        edit: Edit = _DEFAULT_EDIT,
    ) -> int:
        """Transfer allowance to a member until 00:00 UTC. Either all of the amounts move, or none does.

        Args:
            to: The name of the member who receives the allowance.
            source: The name of the member who gives it up, or None to allocate from the organisation's
                remaining balance.
            tokens: The tokens to transfer, by pool name.
            usd: The dollars to transfer. Each member involved must have a dollar limit.
            reason: Text to store with the transfer in the ledger.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: There is no amount, or a member, pool or amount is invalid.
            Refused: The source has too little that is neither used nor held, or `edit.revision` is stale.
        """
        if not tokens and usd is None:
            raise BudgetError(
                Code.BAD_ARGUMENT, "The transfer has no amount.", "Pass `tokens` for a pool, or `usd`."
            )

        def apply_change(context: _EditContext) -> None:
            for pool, amount in (tokens or {}).items():
                _transfer_by_name(context, source, to, pool, "tokens", amount, reason)
            if usd is not None:
                _transfer_by_name(context, source, to, None, "micro_usd", parse_micro_usd(usd), reason)

        return self._apply_edit(apply_change, edit, "transfer", source, to, dict(tokens or {}), usd)

    def approve(self, petition_id: str, *, source: str | None = None, edit: Edit = _DEFAULT_EDIT) -> int:
        """Approve one of today's allocation requests and transfer its amount. A repeat transfers nothing.

        Args:
            petition_id: The id of the allocation request, from `TeamReport.petitions`.
            source: The name of the member who gives up the allowance, or None for the organisation.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: The request is not one of today's or was declined, or the transfer is invalid.
            Refused: The source has too little that is neither used nor held, or `edit.revision` is stale.
        """

        def apply_change(context: _EditContext) -> None:
            if allocation_request := _decide_allocation_request(context, petition_id, "approved"):
                _transfer_by_name(
                    context,
                    source,
                    allocation_request.member,
                    allocation_request.pool,
                    allocation_request.unit,
                    allocation_request.amount,
                    allocation_request.id,
                )

        return self._apply_edit(apply_change, edit, "approve", petition_id, source)

    def decline(self, petition_id: str, *, edit: Edit = _DEFAULT_EDIT) -> int:
        """Decline one of today's allocation requests.

        Args:
            petition_id: The id of the allocation request, from `TeamReport.petitions`.
            edit: The revision and idempotency guards.

        Returns:
            The team's new revision.

        Raises:
            BudgetError: The request is not one of today's, or was approved.
            Refused: `edit.revision` is stale.
        """
        return self._apply_edit(
            lambda context: _decide_allocation_request(context, petition_id, "declined"),
            edit,
            "decline",
            petition_id,
        )

    def new_metrics_token(self) -> str:
        """Generate the bearer token for `/metrics`, and invalidate the previous one.

        Returns:
            The token, which authorizes no other route. The ledger stores only its hash.
        """
        token = f"cbx-{secrets.token_urlsafe(32)}"
        with self.installation.ledger.open_transaction() as transaction:
            transaction.team.save_config(
                attrs.evolve(TeamSnapshot(transaction).team_config, metrics_hash=hash_token(token))
            )
        return token

    def replace_certificate(self, certificate: Path | None = None, key: Path | None = None) -> None:
        """Replace the team's TLS certificate. Restart the coordinators and `rotate` each member afterwards.

        Args:
            certificate: A PEM file with the new certificate, or None to generate one.
            key: A PEM file with the certificate's private key, or None if the key is in `certificate`.

        Raises:
            BudgetError: `certificate` or `key` cannot be used.
        """
        tls_credentials = _tls.load_or_generate_credentials(certificate, key)
        with self.installation.ledger.open_transaction() as transaction:
            team_config = TeamSnapshot(transaction).team_config
            certificate_pem, private_key_pem = tls_credentials.store_credentials(self.installation)
            transaction.team.save_config(
                attrs.evolve(team_config, certificate=certificate_pem, private_key=private_key_pem)
            )

    def _sync_and_get_policy(self) -> Policy:
        self.installation.sync_team_policy()
        return self.installation.policy.approved()

    def _get_provider_timestamp(self, transaction: LedgerTransaction) -> float:
        return estimate_provider_time(transaction, self.installation.clock).timestamp

    def _apply_edit(
        self,
        apply_change: Callable[[_EditContext], object],
        edit: Edit,
        change_name: str,
        *change_arguments: object,
    ) -> int:
        """Check the guards in `edit`, call `apply_change` in one transaction, and return the new revision.

        `change_name` and `change_arguments` are stored in the ledger, and compared to recognize a repeat of
        `edit.operation`. A repeat skips `apply_change` and returns the current revision.
        """
        policy = self._sync_and_get_policy()
        operation_id = escape_for_display(edit.operation or "")
        serialized_change = _serialize_change((change_name, *change_arguments))
        with self.installation.ledger.open_transaction() as transaction:
            team_snapshot, timestamp = TeamSnapshot(transaction), self._get_provider_timestamp(transaction)
            revision = team_snapshot.team_config.revision
            if operation_id and (previous_change := transaction.team.get_operation(operation_id)):
                if previous_change != serialized_change:
                    message = f"The operation id {operation_id!r} was already used for another change."
                    raise BudgetError(Code.BAD_ARGUMENT, message, "Pass a new operation id.")
                return revision
            if (
                edit.revision not in (None, revision)
                or digest(policy) != team_snapshot.team_config.policy_digest
            ):
                raise Refused(
                    Code.STALE_EDIT, f"The team is now at revision {revision}, so nothing was changed."
                )
            apply_change(_EditContext(transaction, team_snapshot, policy, timestamp))
            transaction.team.save_config(attrs.evolve(team_snapshot.team_config, revision=revision + 1))
            transaction.append_event("edited", timestamp, change_name, revision + 1, reason=serialized_change)
            if operation_id:
                transaction.team.save_operation(operation_id, serialized_change)
        return revision + 1


def _serialize_change(change_fields: tuple[object, ...]) -> str:
    """Serialize a change's name and arguments as canonical JSON, which the ledger stores."""

    def to_json_value(value: object) -> object:
        return attrs.asdict(value) if isinstance(value, Limits) else str(value)

    return json.dumps(change_fields, default=to_json_value, sort_keys=True)


def _invite_member(context: _EditContext, member: Member, url: str, path: Path | str) -> None:
    """Save `member` with the hash of a new invitation secret, and write the invitation to `path`."""
    secret = f"cbi-{secrets.token_urlsafe(32)}"
    context.transaction.team.save_member(
        attrs.evolve(member, invitation_hash=hash_token(secret), invited_at=context.timestamp)
    )
    Invitation(
        url=normalize_coordinator_url(url),
        member=member.name,
        project=member.project,
        certificate=context.team_snapshot.team_config.certificate,
        secret=secret,
    ).write(path)


def _transfer_by_name(
    context: _EditContext,
    source_name: str | None,
    target_name: str,
    pool: str | None,
    unit: Unit,
    amount: int,
    reason: str,
) -> None:
    """Resolve the names of the members and the pool, and transfer `amount`."""
    transfer_allowance(
        context.transaction,
        context.team_snapshot,
        context.policy,
        context.timestamp,
        source_member=None if source_name is None else context.team_snapshot.require_member(source_name),
        target_member=context.team_snapshot.require_member(target_name),
        pool=resolve_pool_name(context.policy, pool or "") if unit == "tokens" else None,
        unit=unit,
        amount=amount,
        reason=escape_for_display(reason, _MAX_REASON_LENGTH),
    )


def _decide_allocation_request(
    context: _EditContext, request_id: str, state: Literal["approved", "declined"]
) -> AllocationRequest | None:
    """Set today's request `request_id` to `state` and return it, or None if it already has `state`.

    Raises:
        BudgetError: The request is not one of today's, or has the opposite decision.
    """
    todays_requests = context.transaction.team.list_allocation_requests(
        get_utc_day(context.timestamp).isoformat()
    )
    allocation_request = next(
        (request for request in todays_requests if request.id == request_id.strip().lower()), None
    )
    if allocation_request is None or allocation_request.state not in ("pending", state):
        cause = f"was {allocation_request.state}" if allocation_request else "is not one of today's"
        next_step = "`codex-api team requests` lists them."
        raise BudgetError(
            Code.BAD_ARGUMENT, f"The request {escape_for_display(request_id, 80)} {cause}.", next_step
        )
    if allocation_request.state == state:
        return None
    context.transaction.team.save_allocation_request(attrs.evolve(allocation_request, state=state))
    return allocation_request
