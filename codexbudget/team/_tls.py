"""The coordinators' TLS certificate and private key.

The key of a generated certificate is stored in the ledger, so that another machine needs only the database.
The key of a certificate that the owner supplies stays in each machine's state directory.
"""

import re
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Final

import attrs

from ..certificates import encode_private_key, generate_private_key, load_server_context
from ..errors import BudgetError, Code, Refused
from ..installation import MISSING_TEAM_EXTRA, Installation
from ..ledger import TeamConfig
from ..state_directory import StateDirectory

_SUPPLIED_PEM_FILE: Final = "tls.key"
_MAX_PEM_BYTES: Final = 64 * 1024
_CERTIFICATE_PATTERN: Final = re.compile(
    r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"
)


@attrs.frozen
class TlsCredentials:
    """A certificate chain and its private key.

    Attributes:
        chain: The PEM certificate chain, starting with the server's certificate.
        private_key: The PEM text that contains the private key.
        is_owner_supplied: Whether they came from the owner's files, as opposed to being generated.
    """

    chain: str
    private_key: str = attrs.field(repr=False)
    is_owner_supplied: bool

    @property
    def certificate(self) -> str:
        """The first certificate of `chain`, which members pin."""
        return _extract_first_certificate(self.chain)

    def store_credentials(self, installation: Installation) -> tuple[str, str | None]:
        """Write owner-supplied credentials to the state directory, and return the values for the ledger.

        Returns:
            The certificate, and the private key or None if it stays on this machine.
        """
        if self.is_owner_supplied:
            StateDirectory(installation.path).write(
                _SUPPLIED_PEM_FILE, f"{self.chain}\n{self.private_key}".encode()
            )
        return self.certificate, None if self.is_owner_supplied else self.private_key


def load_or_generate_credentials(certificate_path: Path | None, key_path: Path | None) -> TlsCredentials:
    """Load and validate the owner's PEM files, or generate credentials if `certificate_path` is None.

    If `key_path` is None, the key must be in the certificate's file.
    """
    if certificate_path is None:
        if key_path is not None:
            raise BudgetError(Code.BAD_ARGUMENT, "`key` requires `certificate`.", "Pass both, or neither.")
        return _generate_credentials()
    try:
        credentials = TlsCredentials(
            _read_pem(certificate_path), _read_pem(key_path or certificate_path), is_owner_supplied=True
        )
        load_server_context(f"{credentials.chain}\n{credentials.private_key}")
        ssl.PEM_cert_to_DER_cert(credentials.certificate)
    except (OSError, ValueError) as error:
        next_step = "Pass a PEM certificate and its matching key, with no passphrase."
        raise BudgetError(
            Code.BAD_ARGUMENT, f"The certificate cannot be used: {error}.", next_step
        ) from error
    return credentials


def create_server_context(installation: Installation, team_config: TeamConfig) -> ssl.SSLContext:
    """Create the TLS context of the team's certificate, or raise `Refused` if its key is missing here."""
    if team_config.private_key:
        return load_server_context(f"{team_config.certificate}\n{team_config.private_key}")
    supplied_pem = (StateDirectory(installation.path).read(_SUPPLIED_PEM_FILE) or b"").decode(
        errors="replace"
    )
    if _extract_first_certificate(supplied_pem) != team_config.certificate:
        raise Refused(
            Code.WRONG_CERTIFICATE,
            "This machine does not have the certificate that the team's invitations pin.",
            "Supply it with `codex-api team init --certificate FILE --key FILE`.",
        )
    return load_server_context(supplied_pem)


def _read_pem(path: Path) -> str:
    """Return the text of `path` without a BOM, truncated to `_MAX_PEM_BYTES` characters."""
    with path.open(encoding="utf-8-sig") as file:
        return file.read(_MAX_PEM_BYTES)


def _extract_first_certificate(text: str) -> str:
    """Return the first PEM certificate in `text`, or an empty string if it has none."""
    return f"{match[0]}\n" if (match := _CERTIFICATE_PATTERN.search(text)) else ""


def _generate_credentials() -> TlsCredentials:
    """Generate a self-signed certificate for `coordinator.invalid` that is valid for 30 years."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
    except ImportError as error:
        raise Refused(
            Code.NOT_SET_UP, "Generating a certificate requires `cryptography`.", MISSING_TEAM_EXTRA
        ) from error

    key, now = generate_private_key(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=codexbudget coordinator")
    # Members pin the certificate, so a short validity period would only lock them out.
    validity_period = now - timedelta(days=366), now + timedelta(days=30 * 366)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity_period)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("coordinator.invalid")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    certificate_pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
    return TlsCredentials(certificate_pem, encode_private_key(key), is_owner_supplied=False)
