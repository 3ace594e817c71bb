"""The invitation file, with which a member joins a team."""

import hashlib
import json
import re
import ssl
from pathlib import Path
from typing import Final, Self

import attrs

from ccxray_core.filesystem import write_atomically
from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code, Refused

_FORMAT: Final = "codexbudget invitation 1"
_MAX_FILE_BYTES: Final = 64 * 1024
_COORDINATOR_URL_PATTERN: Final = re.compile(
    r"https://([a-z0-9._-]{1,253}|\[[0-9a-f:]{2,45}\])(:(?P<port>\d{1,5}))?", re.IGNORECASE
)
_require_str: Final = attrs.validators.instance_of(str)


@attrs.frozen(kw_only=True)
class Invitation:
    """The information that a new member needs to join a team. `Team.add_member` writes it to a file.

    Attributes:
        url: The coordinator's origin, as `https://HOST:PORT`.
        member: The member's name.
        project: The name of the member's project.
        certificate: The coordinator's certificate in PEM format, which the member pins.
        secret: The single-use secret that is exchanged for the member's token, within 7 days.
    """

    url: str = attrs.field(validator=_require_str)
    member: str = attrs.field(validator=_require_str)
    project: str = attrs.field(validator=_require_str)
    certificate: str = attrs.field(validator=_require_str, repr=False)
    secret: str = attrs.field(validator=_require_str, repr=False)

    @classmethod
    def read(cls, path: Path | str) -> Self:
        """Read and validate an invitation file.

        Args:
            path: The path of the file.

        Returns:
            The invitation.

        Raises:
            Refused: The file cannot be read or is not a valid invitation.
        """
        try:
            with open(path, "rb") as file:
                fields = json.loads(file.read(_MAX_FILE_BYTES))
            if fields.pop("format") != _FORMAT:
                raise ValueError
            invitation = cls(**fields)
            normalize_coordinator_url(invitation.url)
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=invitation.certificate)
            compute_certificate_fingerprint(invitation.certificate)
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            BudgetError,
            ssl.SSLError,
        ):
            raise Refused(Code.INVITATION_INVALID, f"{path} is not an invitation, or is damaged.") from None
        except OSError as error:
            message = f"{path} cannot be read: {error.strerror}."
            raise Refused(Code.INVITATION_INVALID, message, "Check the path.") from error
        return invitation

    def write(self, path: Path | str) -> None:
        """Write the invitation atomically to an owner-only file.

        Args:
            path: The destination. An existing file is replaced only if it is empty or is an invitation for
                the same member.

        Raises:
            BudgetError: Anything else exists at `path`, or the file cannot be written.
        """
        path = Path(path)
        text = json.dumps({"format": _FORMAT, **attrs.asdict(self)}, indent=2)
        try:
            if path.exists() and not (
                path.is_file() and (not path.stat().st_size or self._is_same_member(path))
            ):
                raise BudgetError(
                    Code.BAD_ARGUMENT, f"{path} exists already.", "Pass another path for the invitation."
                )
            write_atomically(path, f"{text}\n".encode())
        except OSError as error:
            message = f"{path} cannot be written: {error.strerror}."
            raise BudgetError(Code.BAD_ARGUMENT, message, "Pass another path for the invitation.") from error

    def _is_same_member(self, path: Path) -> bool:
        """Return whether `path` contains a valid invitation for the same member."""
        try:
            return self.read(path).member == self.member
        except Refused:
            return False


def normalize_coordinator_url(url: str) -> str:
    """Validate and normalize a coordinator's URL.

    Args:
        url: The URL, as `https://HOST` or `https://HOST:PORT`.

    Returns:
        The URL in lowercase, without surrounding whitespace or a trailing slash.

    Raises:
        BudgetError: `url` has another form or an invalid port.
    """
    match = _COORDINATOR_URL_PATTERN.fullmatch(url.strip().rstrip("/"))
    if not match or not 0 < int(match["port"] or 443) < 65536:
        message = f"`url` must have the form https://HOST:PORT, got {escape_for_display(url)!r}."
        raise BudgetError(Code.BAD_ARGUMENT, message, "Pass the URL at which members reach the coordinator.")
    return match[0].lower()


def compute_certificate_fingerprint(certificate: str) -> str:
    """Compute the fingerprint with which the owner and a member can compare their certificates.

    Args:
        certificate: The certificate, in PEM format.

    Returns:
        The SHA-256 of the DER encoding, in hexadecimal.

    Raises:
        ValueError: `certificate` is not in PEM format.
    """
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()
