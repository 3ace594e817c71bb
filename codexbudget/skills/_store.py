"""Store skill snapshots by digest, and verify the digest on every read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import attrs

from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code
from ..state_directory import StateDirectory
from ._skill import Skill, read_skill, read_skills

MAX_APPROVED: Final = 32

_INDEX_FILE: Final = "index.json"
_SNAPSHOT_FILE_PATTERN: Final = re.compile(r"[0-9a-f]{64}")


class Skills:
    """The skill store, which holds the staged and the approved snapshot of each skill.

    Args:
        state_directory: The directory that holds the snapshots and their index.
    """

    def __init__(self, state_directory: StateDirectory) -> None:
        self._state_directory = state_directory

    def stage(self, source: Path | str) -> Skill:
        """Snapshot a skill for review, replacing any staged version. An approved version remains in use.

        Args:
            source: The directory that contains `SKILL.md`.

        Returns:
            The staged skill.

        Raises:
            BudgetError: `source` is not a valid skill.
        """
        return self._store_snapshots([read_skill(Path(source))])[0]

    def stage_all(self, source: Path | str) -> list[Skill]:
        """Snapshot a skill, or every skill in a plugin, for review. Each needs its own approval.

        Args:
            source: The directory of a skill, or of a plugin that contains only skills.

        Returns:
            The staged skills.

        Raises:
            BudgetError: A skill is invalid, or the plugin has other components. Nothing is staged.
        """
        return self._store_snapshots(read_skills(Path(source)))

    def _store_snapshots(self, skills: list[Skill]) -> list[Skill]:
        """Save each of `skills` as the staged version of its name, and return `skills`."""
        with self._edit_index() as index:
            for skill in skills:
                self._state_directory.write(skill.digest, json.dumps(attrs.asdict(skill)).encode())
                index.setdefault(skill.name, {})["staged"] = skill.digest
        return skills

    def read_versions(self) -> dict[str, dict[str, str]]:
        """Read the digests of all skills.

        Returns:
            By skill name, a dict with the `staged` digest and, if there is one, the `approved` digest.
        """
        return self._state_directory.read_json(_INDEX_FILE)

    def inspect(self, name: str) -> Skill:
        """Load the staged snapshot of a skill.

        Args:
            name: The skill's name, ignoring case.

        Returns:
            The staged skill.

        Raises:
            BudgetError: There is no such skill, or its snapshot is missing or modified.
        """
        return self._load_snapshot(name, self._require_index_entry(name)["staged"])

    def approve(self, name: str, digest: str, *, allow_scripts: bool = False) -> Skill:
        """Approve the staged snapshot of a skill for new sandboxes, replacing any approved version.

        Args:
            name: The skill's name, ignoring case.
            digest: The `Skill.digest` of the snapshot that was reviewed.
            allow_scripts: Whether to accept a skill that has scripts.

        Returns:
            The approved skill.

        Raises:
            BudgetError: The staged snapshot cannot be loaded, `digest` does not match it, it has scripts and
                `allow_scripts` is False, or 32 other skills are approved.
        """
        with self._edit_index() as index:
            skill = self.inspect(name)
            review_hint = f"Read it with `codex-api skills inspect {skill.name}`"
            if digest.strip().lower() != skill.digest:
                raise BudgetError(
                    Code.REVIEW_REQUIRED,
                    f"The digest does not match the staged skill {skill.name}.",
                    f"{review_hint}.",
                )
            if skill.scripts and not allow_scripts:
                raise BudgetError(
                    Code.REVIEW_REQUIRED,
                    f"The skill {skill.name} has scripts.",
                    f"{review_hint}, and add --allow-scripts.",
                )
            index[skill.name]["approved"] = skill.digest
            if sum("approved" in entry for entry in index.values()) > MAX_APPROVED:
                raise BudgetError(
                    Code.BAD_ARGUMENT,
                    f"The maximum of {MAX_APPROVED} skills are already approved.",
                    "Remove one with `codex-api skills remove NAME`.",
                )
        return skill

    def remove(self, name: str) -> None:
        """Delete the staged and approved snapshots of a skill.

        Args:
            name: The skill's name, ignoring case.

        Raises:
            BudgetError: There is no such skill.
        """
        with self._edit_index() as index:
            self._require_index_entry(name)
            del index[name.lower()]

    def load_approved(self) -> list[Skill]:
        """Load the approved skills, verifying each against its digest.

        Returns:
            The approved skills.

        Raises:
            BudgetError: An approved snapshot is missing or modified.
        """
        # The lock keeps a concurrent approval from deleting a snapshot after the index is read.
        with self._state_directory.hold_lock():
            return [
                self._load_snapshot(name, entry["approved"])
                for name, entry in self.read_versions().items()
                if "approved" in entry
            ]

    @contextmanager
    def _edit_index(self) -> Iterator[dict[str, dict[str, str]]]:
        """Yield the index for modification, save it, and delete the snapshots that it no longer names."""
        with self._state_directory.edit_json(_INDEX_FILE) as index:
            yield index
        # Delete only after the index is saved, so that a crash cannot leave it naming a deleted snapshot.
        # The lock excludes another process that has written a snapshot and has not yet saved the index.
        with self._state_directory.hold_lock(), self._state_directory.translate_errors():
            digests = {digest for entry in self.read_versions().values() for digest in entry.values()}
            for path in self._state_directory.path.iterdir():
                if _SNAPSHOT_FILE_PATTERN.fullmatch(path.name) and path.name not in digests:
                    path.unlink()

    def _require_index_entry(self, name: str) -> dict[str, str]:
        if entry := self.read_versions().get(name.lower()):
            return entry
        message = f"There is no skill {escape_for_display(name, 80)}."
        raise BudgetError(Code.BAD_ARGUMENT, message, "`codex-api skills list` shows them.")

    def _load_snapshot(self, name: str, digest: str) -> Skill:
        """Load the snapshot `digest`. Raise `BudgetError` if it is missing or does not match `digest`."""
        try:
            if (skill := Skill(**json.loads(self._state_directory.read(digest) or b""))).digest == digest:
                return skill
        except ValueError, TypeError:
            pass
        raise BudgetError(Code.SKILL_CHANGED, f"The snapshot of the skill {name} is missing or has changed.")
