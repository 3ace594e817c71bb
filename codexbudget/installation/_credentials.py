"""Storage of provider API keys.

Keys stay on the host in owner-only files, and no error message contains one.
"""

import os
import re
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from typing import BinaryIO, Final

from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code, Refused
from ..state_directory import StateDirectory

ADMIN_PROVIDER: Final = "openai-admin"
"""The provider name of the optional key for OpenAI's Usage API, which is never sent with a model request."""
PROVIDERS: Final = ("openai", "anthropic", "xai", ADMIN_PROVIDER, "tavily", "exa", "brave")

_MAX_KEY_FILE_BYTES: Final = 4096
_KEY_CHARACTERS: Final = "[A-Za-z0-9._~+/-]"
# A shorter fragment of a malformed key file is not a usable key, and would match unrelated text.
_MIN_KEY_FRAGMENT_LENGTH: Final = 8
# The names that `write_atomically` gives to the temporary files of keys.
_TEMPORARY_FILE_PATTERN: Final = f".*.key.{'[0-9a-f]' * 8}"
_SOURCE_PATHS_FILE: Final = "key-files.json"
_PROVIDER_BY_KEY_PREFIX: Final = {"sk-admin-": ADMIN_PROVIDER, "sk-ant-": "anthropic", "xai-": "xai"}
_MAX_KEY_CHARS: Final = 2048


class CredentialStore:
    """Stores one API key for each provider. It is `Installation.keys`.

    Provider names are case-insensitive: `openai`, `anthropic`, `xai`, `openai-admin`, `tavily`, `exa` and
    `brave`. Any other name raises `BudgetError`.

    Args:
        state_directory: The directory that contains the key files.
    """

    def __init__(self, state_directory: StateDirectory) -> None:
        self._state_directory = state_directory

    def has(self, provider: str) -> bool:
        """Check whether a key is stored.

        Args:
            provider: The provider's name.

        Returns:
            Whether the provider's key file exists.
        """
        return self._state_directory.read(_get_key_file_name(provider)) is not None

    def get(self, provider: str) -> str:
        """Read a stored key.

        Args:
            provider: The provider's name.

        Returns:
            The key.

        Raises:
            Refused: The key is missing or malformed.
        """
        raw_key = self._state_directory.read(_get_key_file_name(provider))
        if raw_key is None:
            raise Refused(
                Code.KEY_MISSING,
                f"No {provider} key is stored.",
                f"Run `codex-api credentials set {provider}`.",
            )
        return self.parse_key(raw_key, f"The stored {provider} key")

    def set(self, provider: str, key: str | bytes) -> None:
        """Store a key, which takes effect on the next request. No copy of the previous key is kept.

        Args:
            provider: The provider's name.
            key: The new key.

        Raises:
            Refused: `key` is malformed, or its prefix belongs to another provider.
        """
        file_name, key = _get_key_file_name(provider), self.parse_key(key, provider=provider)
        with self._state_directory.hold_lock():
            self._remove_temporary_files()
            self._state_directory.write(file_name, key.encode())

    def remove(self, provider: str) -> None:
        """Delete a stored key, if it exists. The key remains valid until it is revoked at the provider.

        Args:
            provider: The provider's name.
        """
        if self.has(provider):
            with self._state_directory.hold_lock(), self._state_directory.translate_errors():
                self._remove_temporary_files()
                (self._state_directory.path / _get_key_file_name(provider)).unlink(missing_ok=True)

    def list_providers(self) -> list[str]:
        """Return the names of the providers that have a stored key."""
        return [provider for provider in PROVIDERS if self.has(provider)]

    def list_secret_values(self, providers: Iterable[str] = PROVIDERS) -> list[str]:
        """List the stored keys, so that a caller can remove them from an environment or a report.

        Args:
            providers: The providers whose keys to list.

        Returns:
            Each valid key, and each fragment of a malformed key file that could be a key.

        Raises:
            Refused: A key file cannot be read.
        """
        secret_values = []
        for provider in providers:
            if (raw_key := self._state_directory.read(_get_key_file_name(provider))) is None:
                continue
            try:
                secret_values.append(self.parse_key(raw_key))
            except Refused:
                # Remove NUL bytes, which would split the key in a UTF-16 file into single characters.
                text = raw_key.replace(b"\0", b"").decode(errors="replace")
                fragments = re.findall(f"{_KEY_CHARACTERS}{{{_MIN_KEY_FRAGMENT_LENGTH},}}", text)
                # An existing path is not a key, and treating it as one would remove variables such as `HOME`.
                secret_values += filterfalse(os.path.exists, fragments)
        return secret_values

    def _remove_temporary_files(self) -> None:
        """Delete the temporary files that interrupted writes left, because they may contain a key."""
        with self._state_directory.translate_errors():
            for temporary_path in list_temporary_files(self._state_directory.path):
                temporary_path.unlink(missing_ok=True)

    @staticmethod
    def read_key_stream(stream: BinaryIO) -> bytes:
        """Read the text of a key from `stream`, without validating it.

        Args:
            stream: The source, such as standard input.

        Returns:
            At most 4,097 bytes, which is longer than any valid key, so that `set` rejects oversized input.
        """
        return stream.read(_MAX_KEY_FILE_BYTES + 1)

    def read_key_file(self, path: Path, provider: str | None = None) -> str:
        """Read a key from a user's file, and record the path so that sandboxes mask the file.

        Args:
            path: The file that contains the key.
            provider: The provider that the key must belong to, or `None` to skip that check.

        Returns:
            The key. It is not stored.

        Raises:
            BudgetError: The file cannot be read.
            Refused: The key is malformed, or its prefix belongs to another provider.
        """
        try:
            with path.open("rb") as file:
                key = self.parse_key(self.read_key_stream(file), str(path), provider=provider)
        except OSError as error:
            # Omit `path` and the exception chain: the user may have passed the key itself as the path.
            message = f"The key file cannot be read: {error.strerror}."
            raise BudgetError(
                Code.KEY_MISSING, message, "Pass the path of a file that contains the key."
            ) from None
        if path.is_file():
            with self._state_directory.edit_json(_SOURCE_PATHS_FILE) as sources:
                sources["paths"] = sorted({*sources.get("paths", ()), str(path.resolve())})
        return key

    def list_source_files(self) -> list[Path]:
        """Return the real paths of the files that `read_key_file` has read."""
        return [Path(path) for path in self._state_directory.read_json(_SOURCE_PATHS_FILE).get("paths", ())]

    @staticmethod
    def parse_key(raw_key: str | bytes, description: str = "The key", *, provider: str | None = None) -> str:
        """Validate a key, and strip a byte order mark and surrounding whitespace.

        Args:
            raw_key: The text that should contain exactly one key.
            description: How error messages refer to the key.
            provider: The provider that will receive the key. If it is given, a key with another provider's
                prefix is rejected.

        Returns:
            The key.

        Raises:
            Refused: The key is malformed, or its prefix belongs to another provider.
        """
        key_bytes = raw_key.encode(errors="replace") if isinstance(raw_key, str) else raw_key
        key = key_bytes.decode("utf-8-sig", errors="replace").strip()
        if not re.fullmatch(f"{_KEY_CHARACTERS}{{1,{_MAX_KEY_CHARS}}}=*", key):
            reason = "is empty" if not key else "contains text other than a single key"
            next_step = "Provide only the key, as plain text, with no name, quotes or spaces."
            raise Refused(Code.KEY_MISSING, f"{description} {reason}.", next_step)
        for prefix, key_provider in _PROVIDER_BY_KEY_PREFIX.items():
            if provider and key.startswith(prefix) and provider.lower() != key_provider:
                next_step = f"Store it with `codex-api credentials set {key_provider}`."
                raise Refused(
                    Code.KEY_MISSING, f"{description} is for {key_provider}, not {provider}.", next_step
                )
        return key


def list_temporary_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that an interrupted write of a key may have left."""
    return list(directory.glob(_TEMPORARY_FILE_PATTERN))


def _get_key_file_name(provider: str) -> str:
    """Return the name of the key file of `provider`. Raise `BudgetError` if `provider` is unknown."""
    if provider.lower() not in PROVIDERS:
        raise BudgetError(
            Code.BAD_ARGUMENT,
            f"Unknown provider {escape_for_display(provider, 12)}.",
            f"Use {', '.join(PROVIDERS)}.",
        )
    return f"{provider.lower()}.key"
