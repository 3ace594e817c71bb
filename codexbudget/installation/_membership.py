"""A team member's token, and the member's calls to the coordinator."""

import json
from typing import Any, Final

from ..budget import Unit, parse_micro_usd
from ..errors import BudgetError, Code, Refused
from ..gate import OptionalUsd
from ..ledger import AllocationRequest
from ..state_directory import StateDirectory
from ..team_client import CoordinatorClient, Invitation, PathPseudonymizer, compute_certificate_fingerprint
from ._credentials import CredentialStore
from ._paths import MEMBER_FILE
from ._policy._team_sync import MemberPolicyStore

_TOKEN_FILE: Final = "member.key"


class Membership:
    """A team member's credentials, and the calls that the member makes to the coordinator.

    Args:
        state_directory: The member's state directory.

    Attributes:
        path_pseudonymizer: Replaces project paths with keyed digests before they go to the coordinator.
        policy: The member's local copy of the team policy.
    """

    path_pseudonymizer: PathPseudonymizer
    policy: MemberPolicyStore

    def __init__(self, state_directory: StateDirectory) -> None:
        self._state_directory = state_directory
        self.path_pseudonymizer, self.policy = (
            PathPseudonymizer(state_directory),
            MemberPolicyStore(state_directory),
        )

    @property
    def client(self) -> CoordinatorClient:
        """A coordinator client. Access raises `Refused` if the token or the address is missing."""
        fields, token = self._state_directory.read_json(MEMBER_FILE), self._state_directory.read(_TOKEN_FILE)
        if token is None or not fields.keys() >= {"url", "certificate"}:
            raise Refused(
                Code.NOT_A_MEMBER,
                f"The member's token or address is missing from {self._state_directory.path}.",
            )
        return CoordinatorClient(
            fields["url"], fields["certificate"], CredentialStore.parse_key(token, "The member's token")
        )

    def join(self, invitation: Invitation) -> None:
        """Redeem an invitation, and store the member token, the coordinator's address and the policy.

        Args:
            invitation: The invitation from the team's owner.

        Raises:
            Refused: The state directory is not writable, or the coordinator is unreachable or rejects the
                invitation.
        """
        # The invitation's secret is single-use, so check that the directory is writable before sending it.
        self._state_directory.write("joining", b"")
        (self._state_directory.path / "joining").unlink()
        response = CoordinatorClient(invitation.url, invitation.certificate, invitation.secret).call_rpc(
            "join"
        )
        self._state_directory.write(_TOKEN_FILE, response["token"].encode())
        address = {"url": invitation.url, "certificate": invitation.certificate}
        self._state_directory.write(MEMBER_FILE, json.dumps(address, indent=2).encode())
        self.policy.sync_from_coordinator(response["policy"])

    def refresh_policy(self) -> dict[str, Any]:
        """Fetch the current team policy, and update the local copy.

        The local copy is not updated while its active file has unapproved edits.

        Returns:
            The member's name under `"member"`, and the project's name under `"project"`.

        Raises:
            Refused: The coordinator is unreachable or rejects the member token.
        """
        response: dict[str, Any] = self.client.call_rpc("hello")
        self.policy.sync_from_coordinator(response.pop("policy"))
        return response

    def check_ready(self, model: str | None = None) -> None:
        """Check that the coordinator would accept a request, and update the local policy.

        Args:
            model: The model to check. By default, it is the policy's default model.

        Raises:
            Refused: The coordinator is unreachable or would refuse the request.
        """
        self.policy.sync_from_coordinator(self.client.call_rpc("ready", model=model)["policy"])

    def describe_connection(self) -> str:
        """Check that the coordinator would accept a request, and describe the connection.

        Returns:
            One line with the member, the project, the coordinator's URL and its certificate fingerprint.

        Raises:
            Refused: The coordinator is unreachable or would refuse the request.
        """
        identity, client = self.refresh_policy(), self.client
        self.check_ready()
        fingerprint_prefix = compute_certificate_fingerprint(client.certificate)[:16]
        return (
            f"{identity['member']} of project {identity['project']}, "
            f"at {client.url} (certificate {fingerprint_prefix})"
        )

    def request_allocation(
        self, *, tokens: int | None = None, usd: OptionalUsd = None, pool: str | None = None, reason: str = ""
    ) -> AllocationRequest:
        """Request an additional allocation for today from the team's owner.

        Args:
            tokens: The number of tokens to request. Pass either this or `usd`.
            usd: The dollar amount to request.
            pool: The pool for `tokens`.
            reason: An explanation for the owner.

        Returns:
            The new request or, if one for the same pool is pending, that request unchanged.

        Raises:
            BudgetError: Both or neither of `tokens` and `usd` are given, or `pool` is given with `usd`.
            Refused: The coordinator is unreachable or rejects the request.
        """
        if tokens is None and usd is None:
            raise BudgetError(Code.BAD_ARGUMENT, "No amount was requested.", "Pass `tokens` or `usd`.")
        if tokens is not None and usd is not None:
            message = "`tokens` and `usd` cannot be combined."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Make a separate request for each.")
        if pool and tokens is None:
            message = f"`pool={pool!r}` requires `tokens`."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Omit `pool` to request `usd`.")
        unit: Unit = "micro_usd" if tokens is None else "tokens"
        amount = parse_micro_usd(usd) if tokens is None else tokens
        return AllocationRequest(
            **self.client.call_rpc("request", unit=unit, amount=amount, pool=pool, reason=reason)
        )

    def list_allocation_requests(self) -> list[AllocationRequest]:
        """Fetch this member's allocation requests.

        Returns:
            The requests that were made today.

        Raises:
            Refused: The coordinator is unreachable or rejects the member token.
        """
        return [AllocationRequest(**fields) for fields in self.client.call_rpc("requests")]
