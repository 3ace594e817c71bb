"""A member's HTTP client of the coordinator: TLS with one pinned certificate, a bearer token, no proxy."""

from typing import Any, Final

import attrs
import httpx

from ccxray_core.relay import create_blocking_client
from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code, Refused

RPC_PATH_PREFIX: Final = "/team/v1/"
"""The URL prefix of the RPC methods that a member's host calls. No sandbox can reach these routes."""
LAUNCH_HEADER: Final = "x-codex-api-launch"
"""The header of a forwarded request that carries its launch's `Run`, as hex-encoded JSON."""

_TIMEOUT: Final = httpx.Timeout(45, connect=10)


@attrs.frozen
class CoordinatorClient:
    """An authenticated client of one coordinator.

    Attributes:
        url: The coordinator's origin, as `https://HOST:PORT`.
        certificate: The pinned certificate, in PEM format.
        token: The member's token, or an invitation's secret for the `join` method.
    """

    url: str
    certificate: str = attrs.field(repr=False)
    token: str = attrs.field(repr=False)

    @property
    def auth_headers(self) -> dict[str, str]:
        """The `authorization` header that carries `token`."""
        return {"authorization": f"Bearer {self.token}"}

    def call_rpc(self, rpc_method: str, **parameters: object) -> Any:
        """Call one of the coordinator's RPC methods, and block until it responds.

        Args:
            rpc_method: The method's name, such as `usage`.
            **parameters: The method's parameters, which are sent as a JSON object.

        Returns:
            The decoded JSON result.

        Raises:
            BudgetError: The coordinator reports an invalid argument.
            Refused: The coordinator reports any other error, is unreachable or sends a malformed response.
        """
        try:
            with create_blocking_client(pinned_certificate=self.certificate, timeout=_TIMEOUT) as client:
                response = client.post(
                    self.url + RPC_PATH_PREFIX + rpc_method, headers=self.auth_headers, json=parameters
                )
        except httpx.HTTPError as error:
            raise self.build_connection_error(str(error) or type(error).__name__) from error
        try:
            payload = response.json()
            if response.status_code == 200:
                return payload["answer"]
            fields = [escape_for_display(text, 2000) for text in payload["error"]]
            argument_error = BudgetError.from_json(fields)
            raise argument_error if argument_error.code is Code.BAD_ARGUMENT else Refused.from_json(fields)
        except (ValueError, LookupError, TypeError) as error:
            raise self.build_connection_error(
                f"its response (status {response.status_code}) is malformed"
            ) from error

    def build_connection_error(self, detail: str) -> Refused:
        """Build the error for a failed connection to the coordinator.

        Args:
            detail: The text of the underlying error.

        Returns:
            A `wrong_certificate` error if TLS verification failed, otherwise `coordinator_unreachable`.
        """
        if "CERTIFICATE_VERIFY_FAILED" in detail:
            certificate_error = (
                "has an expired certificate"
                if "expired" in detail
                else "does not have the team's certificate"
            )
            return Refused(
                Code.WRONG_CERTIFICATE, f"{self.url} {certificate_error}, so nothing was sent to it."
            )
        reason = escape_for_display(detail).rstrip(".")
        message = f"The team's coordinator at {self.url} cannot be reached: {reason}."
        return Refused(Code.COORDINATOR_UNREACHABLE, message)
