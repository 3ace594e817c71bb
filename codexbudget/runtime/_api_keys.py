"""The provider API keys of one `Budget`: those passed to its constructor, and the stored ones."""

from collections.abc import Mapping

from ..installation import Installation


class ApiKeys:
    """Looks up provider keys in memory first, and then in the installation. It is `Budget.api_keys`.

    Args:
        installation: The installation that stores the other keys.
        keys_by_provider: The keys that are kept in memory only.

    Raises:
        Refused: A key in `keys_by_provider` is malformed.
    """

    def __init__(self, installation: Installation, keys_by_provider: Mapping[str, str]) -> None:
        self._installation = installation
        self._keys_by_provider = {
            provider.lower(): installation.keys.parse_key(key) for provider, key in keys_by_provider.items()
        }

    def get_key(self, provider: str) -> str:
        """Get the key to send to a provider.

        Args:
            provider: The provider's name.

        Returns:
            The in-memory key, or else the stored key.

        Raises:
            Refused: There is no in-memory key, and the stored key is missing or malformed.
        """
        return self._keys_by_provider.get(provider) or self._installation.keys.get(provider)

    def list_secret_values(self) -> list[str]:
        """Return every key, and each fragment of a malformed key file that could be a key."""
        return [*self._keys_by_provider.values(), *self._installation.keys.list_secret_values()]
