"""Read and edit `ccxray.toml`.

Validation imports cattrs, which would double the running time of the Herdr badge. The validated values are
therefore cached in a JSON file with the text that they came from, and are used only while that text is
unchanged. The cache can be deleted at any time.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

lazy import tomlkit

from ..errors import InvalidArgumentError, RecordError
from ..filesystem import write_atomically
from ..prices import deserialize_rate_card, serialize_rate_card
from ..text import escape_for_display
from ._settings import Settings, get_path_aliases
lazy from ._settings_schema import parse_settings

# Increment the number when the cache's layout or the meaning of a setting changes.
_CACHE_FILE_NAME: Final = "settings-cache-1.json"


class SettingsFile:
    """The settings file of the history in `directory`. Callers serialize the methods that write it."""

    def __init__(self, directory: Path) -> None:
        self.path, self._cache_path = directory / "ccxray.toml", directory / _CACHE_FILE_NAME
        self._last_loaded = "", Settings()

    def load(self) -> Settings:
        """Return the current settings, with each excluded directory expanded to its aliases."""
        text, (loaded_text, settings) = self._read_text(), self._last_loaded
        if text != loaded_text:
            settings = self._parse_text(text)
            aliases = tuple(alias for directory in settings.exclude for alias in get_path_aliases(directory))
            settings = Settings(settings.bodies, aliases, settings.retention_days, settings.prices)
            self._last_loaded = text, settings
        return settings

    def update(self, changes: Mapping[str, object]) -> None:
        """Apply `changes`, preserving comments. A None value removes its key."""
        text = self._read_text()
        # Report a mistake in the existing file as the file's, and not as one in `changes`.
        self._parse_text(text)
        document = tomlkit.parse(text)
        try:
            for key, value in changes.items():
                if value is None:
                    document.pop(key, None)
                else:
                    document[key] = value
            text = tomlkit.dumps(document)
            content, settings = text.encode(), parse_settings(text)
        except ValueError as error:
            raise InvalidArgumentError(
                f"The new settings are invalid: {escape_for_display(error, 300)}. Nothing was changed."
            ) from error
        write_atomically(self.path, content, durable=True)
        self._write_cache(text, settings)

    def update_exclusions(
        self,
        added_paths: Iterable[str | Path],
        removed_paths: Iterable[str | Path],
        changes: Mapping[str, object],
    ) -> None:
        """In one write, stop excluding `removed_paths`, exclude `added_paths` and apply `changes`."""
        removed_aliases = {alias for path in removed_paths for alias in get_path_aliases(path)}
        # Entries are keyed by absolute path, so that one written with `~` is neither rewritten nor repeated.
        entries = {
            aliases[0]: entry
            for entry in self._parse_text(self._read_text()).exclude
            if removed_aliases.isdisjoint(aliases := get_path_aliases(entry))
        }
        for path in added_paths:
            absolute_path = get_path_aliases(path)[0]
            entries.setdefault(absolute_path, absolute_path)
        self.update({**changes, "exclude": list(entries.values())})

    def _read_text(self) -> str:
        """Return the file's text, which is empty if the file does not exist."""
        try:
            return self.path.read_bytes().decode("utf-8-sig")
        except FileNotFoundError, NotADirectoryError:
            return ""
        except UnicodeDecodeError as error:
            raise RecordError(f"{self.path} is not valid UTF-8. Save it in that encoding.") from error
        except OSError as error:
            raise RecordError(
                f"{self.path} cannot be read: {error.strerror}. Check its permissions."
            ) from error

    def _parse_text(self, text: str) -> Settings:
        """Return the settings in `text`, from the cache if it matches, with `exclude` as it is written."""
        if not text:
            return Settings()
        if (settings := self._read_cache(text)) is None:
            try:
                settings = parse_settings(text)
            except ValueError as error:
                raise RecordError(
                    f"{self.path}: {escape_for_display(error, 300)}. "
                    "Correct the file; docs/history.md has its keys."
                ) from error
            self._write_cache(text, settings)
        return settings

    def _read_cache(self, text: str) -> Settings | None:
        """Return the cached settings of `text`, or None if the cache is missing, damaged or outdated."""
        with suppress(OSError, ValueError, TypeError):
            cached_text, bodies, exclude, retention_days, price_keys, rate_card = json.loads(
                self._cache_path.read_bytes()
            )
            if cached_text == text:
                prices = frozendict(
                    zip(map(tuple, price_keys), deserialize_rate_card(rate_card), strict=True)
                )
                return Settings(bodies, tuple(exclude), retention_days, prices)
        return None

    def _write_cache(self, text: str, settings: Settings) -> None:
        """Cache `settings` as the parsed form of `text`, ignoring a failure to write."""
        price_keys, rate_card = list(settings.prices), serialize_rate_card(list(settings.prices.values()))
        fields = text, settings.bodies, settings.exclude, settings.retention_days, price_keys, rate_card
        # If the cache cannot be written, the next process parses the file again.
        with suppress(OSError):
            write_atomically(self._cache_path, json.dumps(fields).encode())
