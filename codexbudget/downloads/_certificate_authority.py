"""A certificate authority for one launch. Its key stays in memory, and only the guest trusts it."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ..certificates import encode_private_key, generate_private_key, load_server_context

_PEM = serialization.Encoding.PEM
_CA_NAME = x509.Name.from_rfc4514_string("CN=codexbudget downloads")


class CertificateAuthority:
    """A new CA that is name-constrained to the approved hosts, with one server certificate for them all.

    Args:
        host_names: The DNS names that the CA may certify.

    Attributes:
        certificate: The CA's certificate in PEM format, for the guest to trust.
        ssl_context: The TLS server context that presents the server certificate.
    """

    def __init__(self, host_names: Collection[str]) -> None:
        ca_key, leaf_key = generate_private_key(), generate_private_key()
        dns_names = [x509.DNSName(name) for name in host_names or ["none.invalid"]]
        ca_key_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        ca_builder = (
            _create_certificate_builder(_CA_NAME, ca_key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(ca_key_usage, critical=True)
            .add_extension(x509.NameConstraints(dns_names, None), critical=True)
        )
        leaf_builder = (
            _create_certificate_builder(x509.Name.from_rfc4514_string("O=codexbudget"), leaf_key)
            .add_extension(x509.SubjectAlternativeName(dns_names), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
            )
        )
        self.certificate = ca_builder.sign(ca_key, hashes.SHA256()).public_bytes(_PEM).decode()
        leaf_certificate = leaf_builder.sign(ca_key, hashes.SHA256()).public_bytes(_PEM).decode()
        self.ssl_context = load_server_context(leaf_certificate + encode_private_key(leaf_key))


def _create_certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    """Start a certificate for `subject` and `key`, issued by the CA and valid for 90 days."""
    now, public_key = datetime.now(UTC), key.public_key()
    validity_period = now - timedelta(days=1), now + timedelta(days=90)
    builder = x509.CertificateBuilder(
        _CA_NAME, subject, public_key, x509.random_serial_number(), *validity_period
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
