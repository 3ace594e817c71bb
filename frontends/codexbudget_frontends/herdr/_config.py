"""Adds the plugin's sidebar rows and key bindings to Herdr's config file, and removes them.

Herdr validates each addition. The text before and after it is saved, so that removal can restore the original
bytes, including the line endings and byte order mark.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, Literal

from tomlkit.exceptions import TOMLKitError

from ccxray_core import RecordError, escape_for_display
from ccxray_core.filesystem import replace_user_file

from . import _config_edits
from ._client import (
    HerdrClient,
    HerdrError,
    HerdrUnavailableError,
    find_herdr_executable,
    get_config_directory,
    parse_version,
    run_herdr,
)
from ._state_file import StateFile

ConfigSection = Literal["sidebar", "keys"]

_BOM: Final = "\ufeff"
_MAX_CONFIG_BYTES: Final = 1024 * 1024


class HerdrConfigFile:
    """Herdr's config file, with the operations that add and remove the plugin's entries.

    Args:
        client: The client that reloads the running server's config.
        history_directory: The history directory, under which a record of each edit is stored.

    Attributes:
        path: The absolute path of the file: `HERDR_CONFIG_PATH`, or else `config.toml` in Herdr's config
            directory.
    """

    def __init__(self, client: HerdrClient, history_directory: Path) -> None:
        self.path = Path(
            os.environ.get("HERDR_CONFIG_PATH") or get_config_directory() / "config.toml"
        ).absolute()
        self._client = client
        self._edit_log = StateFile(history_directory, "config-edits")

    def has_section(self, section: ConfigSection) -> bool:
        """Check whether the file contains the plugin's entries for `section`.

        Args:
            section: "sidebar" for the badge rows, or "keys" for the key bindings.

        Returns:
            True if any such entry is present.

        Raises:
            RecordError: The file cannot be read or parsed.
        """
        with self._translate_errors():
            return _contains_section(section, self._read_normalized_text())

    def read_bound_keys(self) -> dict[str, str]:
        """Read the keys that are bound to the plugin's actions, by the plugin or by the user.

        Returns:
            The bound keys, by action id.

        Raises:
            RecordError: The file cannot be read or parsed.
        """
        with self._translate_errors():
            return _config_edits.find_bound_keys(self._read_normalized_text())

    def has_toasts_enabled(self) -> bool:
        """Check whether the file lets Herdr display notifications.

        Returns:
            True if `ui.toast.delivery` is set to anything but "off".

        Raises:
            RecordError: The file cannot be read or parsed.
        """
        with self._translate_errors():
            return _config_edits.has_toasts_enabled(self._read_normalized_text())

    def install_section(self, section: ConfigSection) -> str:
        """Add the plugin's entries for `section`, skipping any key that is already in use.

        Args:
            section: "sidebar" for the badge rows, or "keys" for the key bindings.

        Returns:
            A message that describes the change.

        Raises:
            HerdrError: Herdr cannot validate the file, or reports an error that the file did not have before.
                The previous content is restored.
            RecordError: The file cannot be read, parsed or written.
        """
        with self._edit_log.edit() as edits, self._translate_errors():
            raw_text = self._read_raw_text()
            text_before = _normalize_text(raw_text)
            text_after = (
                _config_edits.add_key_bindings(text_before)
                if section == "keys"
                else _config_edits.add_badge_rows(text_before, self._detect_herdr_version())
            )
            conflicting_keys = _config_edits.find_conflicting_keys(text_before) if section == "keys" else []
            conflict_note = "".join(f" {key} is in use, so it was left alone." for key in conflicting_keys)
            if text_after == text_before:
                return (
                    f"Nothing was added to {self.path}.{conflict_note or ' The entries are there already.'}"
                )
            self._write_validated(raw_text, _restore_text_format(raw_text, text_after))
            edit_record = edits.setdefault(str(self.path), {})
            edit_record[section] = [text_before, text_after]
            # These keys are a stored format. `is_our_file` says whether the plugin created the file, and
            # `open_line` is the original last line if it had no newline.
            edit_record.setdefault("is_our_file", raw_text is None)
            edit_record.setdefault("open_line", text_before.rpartition("\n")[2])
        description = (
            "the badge rows"
            if section == "sidebar"
            else " and ".join(_config_edits.find_installed_keys(text_after))
        )
        return f"Added {description} to {self.path}.{conflict_note}"

    def remove_section(self, section: ConfigSection) -> str:
        """Remove the plugin's entries for `section`, preserving the user's edits.

        A file that the plugin created is deleted once it is empty.

        Args:
            section: "sidebar" for the badge rows, or "keys" for the key bindings.

        Returns:
            A message that describes the change.

        Raises:
            RecordError: The file cannot be read, parsed or written, or the entries cannot be removed safely.
        """
        description = "badge rows" if section == "sidebar" else "keys"
        if not self.has_section(section):
            return f"{self.path} has no {description} from this plugin."
        with self._edit_log.edit() as edits, self._translate_errors():
            raw_text, edit_record = self._read_raw_text(), edits.get(str(self.path), {})
            remove_entries: Callable[..., str] = (
                _config_edits.remove_badge_rows if section == "sidebar" else _config_edits.remove_key_bindings
            )
            text = remove_entries(_normalize_text(raw_text), *edit_record.get(section, (None, None)))
            if _contains_section(section, text):
                raise RecordError(
                    f"The {description} in {self.path} could not be removed safely. Delete them manually."
                )
            is_last_section = not _contains_section("keys" if section == "sidebar" else "sidebar", text)
            # The original file had no final newline. Remove the one that was added before the plugin's lines.
            if (
                is_last_section
                and (unterminated_line := edit_record.get("open_line"))
                and text.endswith(f"{unterminated_line}\n")
            ):
                text = text.removesuffix("\n")
            self._write_raw_text(
                None
                if edit_record.get("is_our_file") and not text.strip()
                else _restore_text_format(raw_text, text)
            )
            edit_record.pop(section, None)
            if is_last_section:
                edits.pop(str(self.path), None)
        with suppress(HerdrError):
            self._client.call("server.reload_config")
        return f"Removed the {description} from {self.path}."

    def _write_validated(self, raw_text: str | None, text: str) -> None:
        """Write `text` and reload Herdr. On a new error or a failed reload, restore `raw_text` and raise."""
        existing_diagnostics = {_strip_numbers(diagnostic) for diagnostic in self._fetch_diagnostics()}
        self._write_raw_text(text)
        try:
            new_diagnostics = [
                diagnostic
                for diagnostic in self._fetch_diagnostics()
                if _strip_numbers(diagnostic) not in existing_diagnostics
            ] or self._reload_server()
            if new_diagnostics:
                raise HerdrError(
                    f"Herdr did not accept the change, so {self.path} was restored. "
                    f"Herdr reported: {escape_for_display(' '.join(new_diagnostics), 1000)}"
                )
        except BaseException:
            self._write_raw_text(raw_text)
            with suppress(HerdrError):
                self._client.call("server.reload_config")
            raise

    def _fetch_diagnostics(self) -> list[str]:
        """Return the file's errors from `herdr config check` or else by reloading the server's config."""
        if executable := find_herdr_executable():
            is_valid, output = run_herdr(executable, "config", "check")
            return [] if is_valid else output.splitlines() or ["The check failed."]
        return list(map(str, self._client.call("server.reload_config").get("diagnostics", [])))

    def _reload_server(self) -> list[str]:
        """Reload the running server's config, if there is a server, and return any failures."""
        with suppress(HerdrUnavailableError):
            response = self._client.call("server.reload_config")
            if response.get("status") == "failed":
                return list(map(str, response.get("diagnostics", []))) or ["The reload failed."]
        return []

    def _detect_herdr_version(self) -> tuple[int, ...]:
        """Return the version of the server or else the executable, or `()` if there is neither."""
        with suppress(HerdrError):
            return parse_version(self._client.fetch_version())
        if executable := find_herdr_executable():
            _, output = run_herdr(executable, "--version")
            return parse_version(output)
        return ()

    def _read_normalized_text(self) -> str:
        return _normalize_text(self._read_raw_text())

    def _read_raw_text(self) -> str | None:
        """Return the file's exact text, or None if the file does not exist."""
        with suppress(FileNotFoundError):
            if self.path.stat().st_size > _MAX_CONFIG_BYTES:
                raise ValueError("it is larger than 1 MiB")
            return self.path.read_bytes().decode()
        return None

    def _write_raw_text(self, text: str | None) -> None:
        """Replace the file's content with `text`, or delete the file if `text` is None."""
        if text is None:
            self.path.resolve().unlink(missing_ok=True)
        else:
            replace_user_file(self.path, text.encode())

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Translate I/O, parsing and structure errors to a `RecordError` that names the file."""
        try:
            yield
        except (OSError, ValueError, TypeError, AttributeError, RecursionError, TOMLKitError) as error:
            raise RecordError(
                f"{self.path} is not usable as Herdr's config ({escape_for_display(error)}). "
                "Correct the file first; `herdr config check` lists its errors."
            ) from error


def _contains_section(section: ConfigSection, text: str) -> bool:
    return (
        _config_edits.has_badge_rows(text)
        if section == "sidebar"
        else bool(_config_edits.find_installed_keys(text))
    )


def _strip_numbers(diagnostic: str) -> str:
    """Remove the digits from `diagnostic`, because inserted lines shift its line numbers."""
    return re.sub(r"\d+", "", diagnostic).strip()


def _uses_crlf(raw_text: str) -> bool:
    """Return whether `raw_text` has line endings and all of them are CRLF."""
    return 0 < raw_text.count("\r\n") == raw_text.count("\n")


def _normalize_text(raw_text: str | None) -> str:
    """Strip the byte order mark from `raw_text`, and convert uniform CRLF line endings to LF."""
    text = (raw_text or "").removeprefix(_BOM)
    return text.replace("\r\n", "\n") if _uses_crlf(text) else text


def _restore_text_format(raw_text: str | None, text: str) -> str:
    """Return `text` with the line endings and byte order mark of `raw_text`."""
    raw_text = raw_text or ""
    return _BOM * raw_text.startswith(_BOM) + (text.replace("\n", "\r\n") if _uses_crlf(raw_text) else text)
