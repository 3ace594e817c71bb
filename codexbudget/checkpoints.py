"""Checkpoints of project files, which are stored outside the project.

A restore first writes a journal, and then replaces each file atomically, so it can be completed after a crash
at any point.
"""

import base64
import difflib
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

import attrs

from ccxray_core.filesystem import write_atomically
from ccxray_core.text import escape_for_display

from .errors import BudgetError, Code
from .protection import describe_os_error, is_secret_name, open_parent_directory, read_regular_file
from .state_directory import StateDirectory

__all__ = ["Checkpoint", "CheckpointStore", "EncodedFile", "RestorePreview"]

MAX_FILES: Final = 256
MAX_FILE_BYTES: Final = 2 * 1024 * 1024
MAX_TOTAL_BYTES: Final = 16 * 1024 * 1024
MAX_CHECKPOINTS: Final = 64

_UNDO_CHECKPOINT_NAME: Final = "before-restore"
_JOURNAL_FILE: Final = "journal"
# The name is fixed, so that recovery can find the file in the project after a crash.
_TEMPORARY_FILE: Final = ".codex-api-restoring"

# Three octal digits of permissions followed by the content in base64, or None for a missing file.
EncodedFile = str | None
"""A file's permissions and content as one string, or None if the file does not exist."""


@attrs.frozen
class Checkpoint:
    """A snapshot of named files. The field names are the JSON keys of its stored form.

    Attributes:
        name: The checkpoint's name, which is matched ignoring case.
        created_at: When the checkpoint was created, in Unix seconds.
        files: Each file's permissions and content, by project-relative path. None means that the file did not
            exist.
    """

    name: str
    created_at: float
    files: Mapping[str, EncodedFile] = attrs.field(repr=False)


@attrs.frozen
class RestorePreview:
    """The changes that restoring a checkpoint would make.

    Attributes:
        diff: A unified diff from the current files to the checkpoint, escaped for display.
        digest: The SHA-256 of `changes`, which `CheckpointStore.restore` requires.
        changes: The current and the saved version of each file that differs, by project-relative path.
    """

    diff: str
    digest: str
    changes: Mapping[str, tuple[EncodedFile, EncodedFile]] = attrs.field(repr=False)


class CheckpointStore:
    """Stores and restores the checkpoints of one project.

    Args:
        state_directory: The directory that holds this project's checkpoints and restore journal.
        project_directory: The absolute path of the project.
        create_secret_predicate: A function that scans the project's current files, and returns a predicate
            for whether a path is masked.
    """

    def __init__(
        self,
        state_directory: StateDirectory,
        project_directory: Path,
        create_secret_predicate: Callable[[], Callable[[Path], bool]],
    ) -> None:
        self._state_directory = state_directory
        self._project_directory = project_directory
        self._create_secret_predicate = create_secret_predicate

    def create(self, name: str, paths: Iterable[Path | str]) -> Checkpoint:
        """Save the current content and permissions of some files as a new checkpoint.

        Args:
            name: A name that no other checkpoint of the project has, other than `before-restore`.
            paths: The files, as absolute or project-relative paths. A restore deletes a file that does not
                exist now.

        Returns:
            The new checkpoint.

        Raises:
            BudgetError: `name` is invalid or in use, a size or count limit is exceeded, or a path is
                unreadable, masked, in `.git` or outside the project.
        """
        relative_paths = {self._validate_path(path) for path in paths}
        if not 1 <= len(relative_paths) <= MAX_FILES:
            raise _build_argument_error(
                f"A checkpoint requires 1 to {MAX_FILES} files, got {len(relative_paths):,}.",
                "Name at least one file, and divide more than the maximum among several checkpoints.",
            )
        self._require_no_secrets(relative_paths, "Omit it from the checkpoint.")
        files = {path: self._read_file(path) for path in sorted(relative_paths)}
        if sum(len(_decode_content(encoded_file)) for encoded_file in files.values()) > MAX_TOTAL_BYTES:
            raise _build_argument_error(
                f"The files total more than {MAX_TOTAL_BYTES:,} bytes.",
                "Divide them among several checkpoints.",
            )
        with self._state_directory.hold_lock():
            if (
                _get_file_name(name) == _get_file_name(_UNDO_CHECKPOINT_NAME)
                or self._state_directory.read(_get_file_name(name)) is not None
            ):
                raise _build_argument_error(
                    f"The checkpoint name {name} is in use or reserved.", "Choose another name."
                )
            if len(list(self._state_directory.path.glob("*.json"))) >= MAX_CHECKPOINTS:
                raise _build_argument_error(
                    f"The project has the maximum of {MAX_CHECKPOINTS} checkpoints.",
                    "Remove one with `codex-api checkpoint remove NAME`.",
                )
            return self._save_checkpoint(name, files)

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the project's checkpoints, oldest first."""
        return sorted(
            (self.get(path.stem) for path in self._state_directory.path.glob("*.json")),
            key=lambda checkpoint: checkpoint.created_at,
        )

    def get(self, name: str) -> Checkpoint:
        """Load a checkpoint.

        Args:
            name: The checkpoint's name.

        Returns:
            The checkpoint.

        Raises:
            BudgetError: There is no such checkpoint.
        """
        if not (fields := self._state_directory.read_json(_get_file_name(name))):
            raise _build_argument_error(
                f"There is no checkpoint {name}.", "`codex-api checkpoint list` shows them."
            )
        return Checkpoint(**fields)

    def remove(self, name: str) -> None:
        """Delete a checkpoint, without changing the project's files.

        Args:
            name: The checkpoint's name.

        Raises:
            BudgetError: There is no such checkpoint.
        """
        self.get(name)
        (self._state_directory.path / _get_file_name(name)).unlink()

    def preview_restore(self, name: str) -> RestorePreview:
        """Compare the project's current files with a checkpoint.

        Args:
            name: The checkpoint's name.

        Returns:
            The changes that `restore` would make, with their digest.

        Raises:
            BudgetError: There is no such checkpoint, or one of its files is now masked or unreadable.
        """
        files = self.get(name).files
        self._require_no_secrets(files, "Unmask it with `codex-api protect remove` first.")
        changes = {
            path: (current, saved)
            for path, saved in files.items()
            if (current := self._read_file(path)) != saved
        }
        diff = "\n".join(line for path, pair in changes.items() for line in _iter_diff_lines(path, *pair))
        return RestorePreview(diff, hashlib.sha256(json.dumps(changes).encode()).hexdigest(), changes)

    def restore(self, name: str, digest: str) -> None:
        """Apply exactly the previewed changes, which can overwrite, create and delete files.

        The previous versions are saved as the checkpoint `before-restore`, replacing any earlier one. If no
        file differs, nothing is written.

        Args:
            name: The checkpoint's name.
            digest: The `RestorePreview.digest` of the changes to apply.

        Raises:
            BudgetError: The preview fails, a file has changed since the preview, a file cannot be written, or
                an earlier restore was interrupted.
        """
        with self._state_directory.hold_lock():
            self.require_no_interrupted_restore()
            if (preview := self.preview_restore(name)).digest != digest.strip().lower():
                raise BudgetError(
                    Code.CHECKPOINT_CONFLICT,
                    "The digest does not match the current preview. Nothing was changed.",
                )
            if preview.changes:
                self._state_directory.write(_JOURNAL_FILE, json.dumps(preview.changes).encode())
                self._apply_journal()

    def recover_restore(self, *, keep_files: bool = False) -> bool:
        """Complete or abandon an interrupted restore. Either way, `before-restore` can undo it.

        Args:
            keep_files: Whether to abandon the restore and leave the files as they are.

        Returns:
            True if there was an interrupted restore, or else False.

        Raises:
            BudgetError: A file has changed since the preview, or cannot be read or written.
        """
        with self._state_directory.hold_lock():
            if self._state_directory.read(_JOURNAL_FILE) is None:
                return False
            self._apply_journal(keep_files=keep_files)
        return True

    def require_no_interrupted_restore(self) -> None:
        """Verify that the project has no unfinished restore.

        Raises:
            BudgetError: A restore journal exists. The code is `RESTORE_INTERRUPTED`.
        """
        if self._state_directory.read(_JOURNAL_FILE) is not None:
            raise BudgetError(Code.RESTORE_INTERRUPTED, "A restore in this project did not finish.")

    def _apply_journal(self, *, keep_files: bool = False) -> None:
        """Save the undo checkpoint, apply the journal's changes unless `keep_files`, and delete the journal.

        This is idempotent: a file may already have its restored content.
        """
        changes = self._state_directory.read_json(_JOURNAL_FILE)
        self._save_checkpoint(_UNDO_CHECKPOINT_NAME, {path: before for path, (before, _) in changes.items()})
        for path in changes:
            self._remove_temporary_file(self._project_directory / path)
        for path, (before, after) in () if keep_files else changes.items():
            if self._read_file(path) not in (before, after):
                next_step = "Run `codex-api checkpoint recover --keep`, then preview again."
                message = (
                    f"{escape_for_display(path, 400)} changed after the preview, so the restore stopped."
                )
                raise BudgetError(Code.CHECKPOINT_CONFLICT, message, next_step)
            try:
                self._restore_file(self._project_directory / path, after)
            except OSError as error:
                message = f"{escape_for_display(path, 400)} cannot be written: {describe_os_error(error)}."
                raise BudgetError(Code.RESTORE_INTERRUPTED, message) from error
        (self._state_directory.path / _JOURNAL_FILE).unlink()

    def _restore_file(self, path: Path, encoded_file: EncodedFile) -> None:
        """Atomically and durably write `encoded_file` to `path`, or delete `path` if it is None."""
        with open_parent_directory(self._project_directory, path, create=True) as directory_fd:
            if encoded_file is None:
                with suppress(FileNotFoundError):
                    os.unlink(path.name, dir_fd=directory_fd)
            else:
                write_atomically(
                    Path(path.name),
                    _decode_content(encoded_file),
                    durable=True,
                    mode=_decode_mode(encoded_file),
                    directory_fd=directory_fd,
                    temporary_name=_TEMPORARY_FILE,
                )
            os.fsync(directory_fd)

    def _remove_temporary_file(self, path: Path) -> None:
        """Remove the temporary file that a killed restore may have left in the directory of `path`."""
        with suppress(OSError), open_parent_directory(self._project_directory, path) as directory_fd:
            os.unlink(_TEMPORARY_FILE, dir_fd=directory_fd)

    def _save_checkpoint(self, name: str, files: Mapping[str, EncodedFile]) -> Checkpoint:
        """Store `files` as the checkpoint `name`, replacing any checkpoint with that name."""
        checkpoint = Checkpoint(name, time.time(), files)
        self._state_directory.write(_get_file_name(name), json.dumps(attrs.asdict(checkpoint)).encode())
        return checkpoint

    def _validate_path(self, requested_path: Path | str) -> str:
        """Return `requested_path` relative to the project. Raise `BudgetError` if it is not allowed."""
        if (
            self._project_directory
            not in (path := Path(os.path.normpath(self._project_directory / requested_path))).parents
        ):
            raise _build_argument_error(
                f"{escape_for_display(requested_path, 400)} is not in the project.",
                "Name only files inside the project directory.",
            )
        parts = path.relative_to(self._project_directory).parts
        is_in_secret_directory = any(is_secret_name(part, is_directory=True) for part in parts[:-1])
        if is_in_secret_directory or ".git" in map(str.lower, parts):
            raise _build_argument_error(
                f"{escape_for_display(requested_path, 400)} is in a secret directory or in .git.",
                "Omit it from the checkpoint.",
            )
        return "/".join(parts)

    def _require_no_secrets(self, relative_paths: Iterable[str], next_step: str) -> None:
        is_secret = self._create_secret_predicate()
        for path in relative_paths:
            if is_secret(self._project_directory / path):
                raise _build_argument_error(f"{escape_for_display(path, 400)} is a secret.", next_step)

    def _read_file(self, path: str) -> EncodedFile:
        """Read and encode the file at the project-relative `path`. Return None if it is missing."""
        try:
            content, stat_result = read_regular_file(
                self._project_directory, self._project_directory / path, MAX_FILE_BYTES
            )
        except FileNotFoundError:
            return None
        except OSError as error:
            message = f"{escape_for_display(path, 400)} cannot be used: {describe_os_error(error)}."
            raise _build_argument_error(message, "Move the file, or omit it from the checkpoint.") from error
        return f"{stat.S_IMODE(stat_result.st_mode) & 0o777:03o}{base64.b64encode(content).decode()}"


def _decode_mode(encoded_file: str) -> int:
    return int(encoded_file[:3], 8)


def _decode_content(encoded_file: EncodedFile) -> bytes:
    """Return the content of `encoded_file`, which is empty for None."""
    return base64.b64decode((encoded_file or "")[3:])


def _iter_diff_lines(path: str, current: EncodedFile, saved: EncodedFile) -> Iterator[str]:
    """Yield a unified diff of `path` from `current` to `saved`, with modes, escaped for display."""
    for prefix, encoded_file in (("---", current), ("+++", saved)):
        description = f"mode {_decode_mode(encoded_file):03o}" if encoded_file else "absent"
        yield f"{prefix} {escape_for_display(path, 4096)} ({description})"
    current_lines, saved_lines = [
        _decode_content(encoded_file).decode(errors="backslashreplace").split("\n")
        for encoded_file in (current, saved)
    ]
    for line in list(difflib.unified_diff(current_lines, saved_lines, lineterm=""))[2:]:
        yield escape_for_display(line.expandtabs(4), 2000)


def _get_file_name(name: str) -> str:
    """Validate the checkpoint name `name`, and return the name of the file that stores it."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise _build_argument_error(
            f"{escape_for_display(name, 80)} is not a valid checkpoint name.",
            "Use up to 64 letters, digits, - and _.",
        )
    return f"{name.lower()}.json"


def _build_argument_error(message: str, next_step: str) -> BudgetError:
    return BudgetError(Code.BAD_ARGUMENT, message, next_step)
