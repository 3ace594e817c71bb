"""The dashboard credentials that a browser receives for the read token: a cookie and a key.

A browser sends a cookie to every port of 127.0.0.1, including an agent's development server. The cookie
therefore authorizes only the page, and data routes also require the key, which the page stores and no other
origin can read. Both are signed with a secret that outlives the hub, so an open page stays logged in when a
hub restarts on the same port.
"""

import hmac
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal

import attrs

from ..filesystem import write_atomically
from ..relay import compare_tokens

LOGIN_LIFETIME_SECONDS: Final = 7 * 86_400
_SECRET_BYTES: Final = 32

CredentialKind = Literal["cookie", "key"]


@attrs.frozen
class SessionSigner:
    """Issues and verifies the signed dashboard credentials of one port, as `EXPIRY.SIGNATURE`."""

    _secret: bytes = attrs.field(repr=False)
    _port: int

    @classmethod
    def open(cls, history_directory: Path, port: int) -> SessionSigner:
        """Load or create the signing secret. If it cannot be saved, credentials expire with this hub."""
        path, secret = history_directory / "login-secret", secrets.token_bytes(_SECRET_BYTES)
        with suppress(OSError):
            if len(stored_secret := path.read_bytes()) == _SECRET_BYTES:
                return cls(stored_secret, port)
        with suppress(OSError):
            write_atomically(path, secret)
        return cls(secret, port)

    def issue_credential(self, kind: CredentialKind) -> str:
        """Return a new credential of this `kind`, which expires after `LOGIN_LIFETIME_SECONDS`."""
        return self._build_credential(kind, str(int(time.time()) + LOGIN_LIFETIME_SECONDS))

    def is_valid_credential(self, kind: CredentialKind, credential: str) -> bool:
        """Return whether `credential` is a correctly signed, unexpired credential of this `kind`."""
        expiry = credential.partition(".")[0]
        return compare_tokens(credential, self._build_credential(kind, expiry)) and time.time() < int(expiry)

    def sign_challenge(self, expiry: str, challenge: str) -> str:
        """Return the HMAC of `challenge` under the key that expires at `expiry`.

        This proves to a page that the server has its key. After a hub exits, any process may bind its port.
        """
        return _compute_hmac(self._build_credential("key", expiry).encode(errors="replace"), challenge)

    def _build_credential(self, kind: CredentialKind, expiry: str) -> str:
        return f"{expiry}.{_compute_hmac(self._secret, f'{kind} {self._port} {expiry}')}"


def _compute_hmac(secret: bytes, message: str) -> str:
    return hmac.new(secret, message.encode(errors="replace"), "sha256").hexdigest()
