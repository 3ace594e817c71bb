"""Private keys and TLS server contexts, for the download proxy and the team's coordinator.

`cryptography` is an optional dependency, which only `generate_private_key` and `encode_private_key` import.
"""

import ssl
import tempfile

lazy from cryptography.hazmat.primitives.asymmetric.ec import (
    SECP256R1,
    EllipticCurvePrivateKey,
    generate_private_key as generate_ec_key,
)
lazy from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def generate_private_key() -> EllipticCurvePrivateKey:
    """Generate an ECDSA key on the P-256 curve."""
    return generate_ec_key(SECP256R1())


def encode_private_key(key: EllipticCurvePrivateKey) -> str:
    """Return `key` as unencrypted PKCS #8 in PEM format."""
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def load_server_context(chain_and_key_pem: str) -> ssl.SSLContext:
    """Create a TLS server context from PEM text that contains a certificate chain and its private key.

    Raises:
        OSError: The text is invalid, or the key is encrypted or does not match the certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # `ssl` loads keys only from files. Without `password`, an encrypted key would prompt on the terminal.
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(chain_and_key_pem.encode())
        context.load_cert_chain(file.name, password="")
    return context
