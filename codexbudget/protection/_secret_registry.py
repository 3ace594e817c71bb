"""Tracks the secret values in a project's protected files while a sandbox runs.

A mask covers only the file that existed at launch. The agent can read a secret file that is created, replaced
or copied later, so every outbound channel redacts its data through this registry. The registry fails closed:
if it cannot read an unmasked secret file, it raises `Refused`.
"""

import errno
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from ccxray_core.redact import redact_text
from ccxray_core.text import escape_for_display

from ..errors import Code, Refused
from ._file_signatures import FileSignature, get_file_signature
from ._filename_patterns import is_secret_file, is_secret_name, is_secret_template
from ._redactor import Redactor, compute_fingerprints
from ._safe_open import describe_os_error, read_regular_file
from ._scan import Protection, walk_tree
from ._secret_extraction import extract_secret_values
from ._watcher import InotifyWatcher, PollingWatcher, Watcher, WatcherOverflowError

MAX_FILE_BYTES: Final = 4 * 1024 * 1024
MAX_SECRET_VALUES: Final = 200_000
MAX_SECRET_FILES: Final = 10_000

# Masked files are read only to detect copies of their values, and reading them delays every launch.
_MAX_MASKED_FILE_BYTES: Final = 1024 * 1024
# Fingerprint matching is slow. For a file with more values, only those seen in a request are fingerprinted.
_MAX_EAGER_FINGERPRINT_VALUES: Final = 2000
_NOT_A_FILE_ERRNOS: Final = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)
_GIT_CREDENTIAL_PATTERN: Final = re.compile(rb"://[^\s/]+@|(?i:extraheader).*")
_BINARY_DETECTION_BYTES: Final = 4096


class SecretRegistry:
    """The secret values of a project, updated as its files change.

    Pass `watch_directory` to `scan_project` as `on_directory`, then call `start` with the scan result.

    Args:
        project_directory: The resolved path of the project.
        user_masked_paths: Paths that the user masked explicitly.
        unmasked_paths: Files that are not secrets although they have a secret's name.
        stored_fingerprints: The fingerprints that earlier launches passed to `save_fingerprints`. A saved
            agent session can contain a value after its file has changed, so these are redacted too.
        save_fingerprints: Called with the fingerprints of values that the agent may have read.
    """

    def __init__(
        self,
        project_directory: Path,
        *,
        user_masked_paths: Collection[Path] = (),
        unmasked_paths: Collection[Path] = (),
        stored_fingerprints: Iterable[str] = (),
        save_fingerprints: Callable[[set[str]], None] = lambda fingerprints: None,
    ) -> None:
        self._project_directory = project_directory
        self._user_masked_paths = {str(path).lower() for path in user_masked_paths}
        self._unmasked_paths = set(map(str, unmasked_paths))
        self._shadowed_paths: set[str] = set()
        self._salt = ascii(str(project_directory))
        self._save_fingerprints = save_fingerprints
        self._stored_fingerprints = frozenset(stored_fingerprints)
        self._fingerprinted_values: set[str] = set()
        self._values: set[str] = set()
        self._redactor = Redactor(())
        self._read_errors: dict[Path, str] = {}
        self._file_signatures: dict[Path, FileSignature | None] = {}
        self._masked_inodes: dict[Path, int] = {}
        self._unreadable_directories: set[Path] = set()
        self._lock, self._failure_reason = threading.Lock(), ""
        self._watcher: Watcher = PollingWatcher()
        if sys.platform == "linux":
            with suppress(OSError):
                self._watcher = InotifyWatcher()

    def watch_directory(self, directory: str) -> None:
        """Watch `directory` for new entries.

        Args:
            directory: The path of a directory that has not been listed yet.
        """
        self._watcher.add_directory(directory)

    def start(self, protection: Protection) -> None:
        """Load the secret values from the masked files and the credentials from `.git/config`.

        Args:
            protection: The result of the project scan.
        """
        self._shadowed_paths = {str(path) for path in protection.shadowed}
        secret_files = list(protection.masked_files)
        for directory in protection.masked_folders:
            if is_secret_name(directory.name, is_directory=True):
                secret_files += _list_regular_files(directory)
        for path in (*secret_files, *protection.masked_folders):
            with suppress(OSError):
                self._masked_inodes[path] = path.lstat().st_ino
        self._file_signatures = dict.fromkeys(secret_files)
        with suppress(OSError):
            git_config, _ = read_regular_file(
                self._project_directory, self._project_directory / ".git/config", _MAX_MASKED_FILE_BYTES
            )
            self._values |= extract_secret_values(b"\n".join(_GIT_CREDENTIAL_PATTERN.findall(git_config)))
        self._read_changed_files()
        self._redactor = Redactor(self._values, self._stored_fingerprints, self._salt)

    def get_redactor(self) -> Redactor:
        """Process pending file changes and return an up-to-date redactor.

        Returns:
            A redactor for every value that the protected files contain or have contained.

        Raises:
            Refused: A secret file or a directory cannot be read, a limit is exceeded, or the registry is
                closed (`protection_lost`).
        """
        with self._lock:
            if not self._failure_reason:
                self._apply_file_changes()
            if self._failure_reason:
                raise Refused(Code.PROTECTION_LOST, f"Requests are paused: {self._failure_reason}.")
            for path, error_message in (
                dict.fromkeys(self._unreadable_directories, "cannot be listed") | self._read_errors
            ).items():
                raise Refused(
                    Code.PROTECTION_LOST,
                    f"Requests are paused: {escape_for_display(path, 400)} {error_message}.",
                    "Fix that path or move it out of the project to resume requests. A new session masks it.",
                )
            return self._redactor

    def redact(self, value: Any) -> Any:
        """Redact the project's secrets from `value`, and save the fingerprints of those that matched.

        Args:
            value: Text or a decoded JSON value.

        Returns:
            A redacted copy of `value`.

        Raises:
            Refused: The current secret values cannot be determined (`protection_lost`).
        """
        redactor = self.get_redactor()
        redacted_value = redactor.redact_json(value)
        with self._lock:
            self._record_exposed_values(set(redactor.matched_values))
        return redacted_value

    def close(self) -> None:
        """Stop watching the project. Later calls to `get_redactor` and `redact` raise `Refused`."""
        with self._lock:
            self._watcher.close()
            self._failure_reason = "the sandbox has stopped"

    def _apply_file_changes(self) -> None:
        """Track the paths that the watcher reports, read changed files and rebuild the redactor.

        Exceeding `MAX_SECRET_FILES` or `MAX_SECRET_VALUES` sets `_failure_reason`, which is never cleared.
        """
        previous_value_count = len(self._values)
        unreadable_directories, self._unreadable_directories = self._unreadable_directories, set()
        for directory in unreadable_directories:
            self._track_path(str(directory))
        try:
            for path, source_path in self._watcher.read_events():
                self._track_path(path, was_secret=source_path is not None and self._is_protected(source_path))
        except WatcherOverflowError:
            self._scan_directory(str(self._project_directory))
        if isinstance(self._watcher, InotifyWatcher) and self._watcher.is_watch_limit_reached:
            self._watcher.close()
            self._watcher = PollingWatcher()
            self._scan_directory(str(self._project_directory))
        exposed_values = self._read_changed_files()
        if len(self._file_signatures) > MAX_SECRET_FILES:
            self._failure_reason = f"the project has over {MAX_SECRET_FILES:,} secret files"
        elif len(self._values) > MAX_SECRET_VALUES:
            self._failure_reason = f"the project has over {MAX_SECRET_VALUES:,} secret values"
        elif len(self._values) != previous_value_count:
            self._redactor = Redactor(self._values, self._stored_fingerprints, self._salt)
        if not self._failure_reason:
            self._record_exposed_values(exposed_values)

    def _record_exposed_values(self, values: set[str]) -> None:
        """Save the fingerprints of those `values` that have not been saved yet."""
        if (
            new_fingerprints := compute_fingerprints(values - self._fingerprinted_values, self._salt)
            - self._stored_fingerprints
        ):
            self._save_fingerprints(new_fingerprints)
        self._fingerprinted_values |= values

    def _is_protected(self, path: str, *, is_directory: bool = False) -> bool:
        """Return whether the user masked `path`, or it has a secret's name and has not been unmasked."""
        if path.lower() in self._user_masked_paths:
            return True
        if is_directory:
            return is_secret_name(os.path.basename(path), is_directory=True)
        return (
            is_secret_file(path[len(str(self._project_directory)) + 1 :]) and path not in self._unmasked_paths
        )

    def _track_path(self, path: str, *, was_secret: bool = False) -> None:
        """Track `path` if it is a secret file, or scan it if it is a directory.

        `was_secret` means that the file was renamed from a protected path.
        """
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            return
        if stat.S_ISDIR(mode):
            if path not in self._shadowed_paths and os.path.basename(path).lower() != ".git":
                self._scan_directory(path)
        elif was_secret or self._is_protected(path) or self._is_in_protected_directory(path):
            # Reads never follow a symbolic link, so track its target if that is in the project.
            target = Path(os.path.realpath(path))
            if self._project_directory in target.parents:
                self._file_signatures.setdefault(target)

    def _is_in_protected_directory(self, path: str) -> bool:
        while len(path := os.path.dirname(path)) > len(str(self._project_directory)):
            if self._is_protected(path, is_directory=True):
                return True
        return False

    def _scan_directory(self, directory: str) -> None:
        """Watch `directory` recursively, track its secret files and record unreadable subdirectories."""
        unreadable_directories: set[Path] = set()
        should_check_all_files = self._is_in_protected_directory(f"{directory}/.")

        def should_descend(entry: os.DirEntry[str]) -> bool:
            is_still_masked = self._masked_inodes.get(Path(entry.path)) == entry.inode()
            return (
                not is_still_masked
                and entry.path not in self._shadowed_paths
                and entry.name.lower() != ".git"
            )

        for entry in walk_tree(
            directory, unreadable_directories, should_descend, self._watcher.add_directory
        ):
            if entry.is_dir(follow_symlinks=False):
                should_check_all_files |= self._is_protected(entry.path, is_directory=True)
            elif should_check_all_files or self._is_protected(entry.path):
                self._track_path(entry.path)
        for path in unreadable_directories - self._masked_inodes.keys():
            # Ignore another user's directory, such as a database volume: the agent cannot chmod it.
            with suppress(OSError):
                if path.lstat().st_uid == os.getuid() or os.access(path, os.X_OK):
                    self._unreadable_directories.add(path)

    def _read_changed_files(self) -> set[str]:
        """Load the values of each changed secret file, and return those from unmasked files.

        An unmasked file that is unreadable or too large is added to `_read_errors`. The result omits the
        values of a file that has more than `_MAX_EAGER_FINGERPRINT_VALUES`.
        """
        exposed_values: set[str] = set()
        for path, previous_signature in list(self._file_signatures.items()):
            is_masked = False
            try:
                file_stat = path.lstat()
                is_masked = self._masked_inodes.get(path) == file_stat.st_ino
                if (signature := get_file_signature(file_stat)) == previous_signature:
                    continue
                self._file_signatures[path] = signature
                self._read_errors.pop(path, None)
                max_bytes = _MAX_MASKED_FILE_BYTES if is_masked else MAX_FILE_BYTES
                content, _ = read_regular_file(self._project_directory, path, max_bytes, truncate=True)
            except OSError as error:
                self._read_errors.pop(path, None)
                if error.errno == errno.ENOENT:
                    del self._file_signatures[path]
                elif error.errno not in _NOT_A_FILE_ERRNOS and not is_masked:
                    self._file_signatures[path] = None
                    self._read_errors[path] = (
                        f"is not masked and cannot be read for redaction: {describe_os_error(error)}"
                    )
                continue
            if file_stat.st_size > _MAX_MASKED_FILE_BYTES and b"\0\0" in content[:_BINARY_DETECTION_BYTES]:
                # Skip large binary files, such as Keynote's `.key`: they cannot be sent verbatim as text.
                continue
            if file_stat.st_size > max_bytes and not is_masked:
                self._read_errors[path] = (
                    f"is not masked, and exceeds the redaction limit of {max_bytes:,} bytes"
                )
            values = extract_secret_values(content)
            values -= self._find_template_values(
                path, values - self._values, None if is_masked else file_stat.st_ctime_ns
            )
            self._values |= values
            exposed_values |= set() if is_masked or len(values) > _MAX_EAGER_FINGERPRINT_VALUES else values
        return exposed_values

    def _find_template_values(self, path: Path, values: set[str], changed_ns: int | None) -> set[str]:
        """Return the `values` that were copied to `path` from a template in the same directory.

        A template that changed after `changed_ns` is ignored, because the value may have been copied from the
        secret file into the template. With `changed_ns=None`, every template counts. A value that has a known
        credential format or a stored fingerprint is never returned.
        """
        template_values: set[str] = set()
        with suppress(OSError):
            for template_name in filter(is_secret_template, os.listdir(path.parent) if values else ()):
                content, file_stat = read_regular_file(
                    self._project_directory, path.with_name(template_name), _MAX_MASKED_FILE_BYTES
                )
                if changed_ns is None or file_stat.st_ctime_ns <= changed_ns:
                    template_values |= extract_secret_values(content) & values
        return {
            value
            for value in template_values
            if redact_text(value) == value
            and self._stored_fingerprints.isdisjoint(compute_fingerprints([value], self._salt))
        }


def _list_regular_files(directory: Path) -> list[Path]:
    entries = walk_tree(str(directory), set(), lambda entry: True)
    return [Path(entry.path) for entry in entries if entry.is_file(follow_symlinks=False)]
