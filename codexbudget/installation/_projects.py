"""Validation and approval of project directories, and the state that is stored for each project."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

from ccxray_core.agents import AGENTS
from ccxray_core.text import escape_for_display

from ..checkpoints import CheckpointStore
from ..errors import Code, SandboxError
from ..protection import (
    Protection,
    ShadowDirectoryStore,
    is_secret_file,
    is_secret_name,
    normalize_path_spelling,
    scan_project,
)
from ..sandbox import find_import_roots, find_package_directories, get_python_prefixes
from ..state_directory import StateDirectory
from ._credentials import CredentialStore
from ._paths import resolve_path
lazy from ..protection import SecretRegistry

_PROJECTS_FILE: Final = "projects.json"
# A project may be inside one of these directories, but may not equal or contain one.
_SHARED_DIRECTORIES: Final = (
    *("/tmp", "/var/tmp", "/var/lib", "/usr/bin", "/usr/lib", "/usr/local/bin", "/opt", "/home", "/Users"),
)
_SHARED_HOME_DIRECTORIES: Final = (".config", ".local/share", ".local/state", "Library")
# A project may not be inside, equal or contain one of these directories.
_FORBIDDEN_DIRECTORIES: Final = ("/proc", "/sys", "/dev", "/etc", "/boot", "/sandbox", "/opt/codexbudget")
_FORBIDDEN_HOME_DIRECTORIES: Final = (
    *(spec.home_directory_name for spec in AGENTS.values()),
    *(".docker", ".config/gh", ".config/gcloud", ".local/bin", "Library/Keychains"),
)


class Projects:
    """The project registry: approved directories and their masks. It is `Installation.projects`.

    Args:
        state_directory: The directory that stores the approvals and each project's state.
        default_state_directory: The default installation's state directory, which no project may overlap
            either.
    """

    def __init__(self, state_directory: StateDirectory, default_state_directory: Path) -> None:
        self._state_directory, self._default_state_directory = state_directory, default_state_directory

    def list_private_directories(self) -> tuple[Path, ...]:
        """Return the user's home directory, followed by the state directories."""
        return Path.home().resolve(), self._state_directory.path, self._default_state_directory

    def validate_path(self, path: Path | str) -> Path:
        """Check that a directory is safe to mount as a project. This does not check approval.

        Args:
            path: The directory to check.

        Returns:
            The directory's real path.

        Raises:
            SandboxError: `path` is not a directory, or it would expose the home directory, system files,
                credentials, or codexbudget's own state or code.
        """
        project_directory = resolve_path(path)
        if any(_is_within(root, project_directory) for root in find_import_roots()):
            raise SandboxError(
                Code.PROJECT_UNSAFE,
                f"{escape_for_display(project_directory, 400)} cannot be a project: this codexbudget is "
                "imported from it, so an agent could edit code that runs on the host with your key.",
                "Install a copy elsewhere, with pipx install '.[all]', and use that.",
            )
        if reason := self._find_rejection_reason(project_directory):
            raise SandboxError(
                Code.PROJECT_UNSAFE,
                f"{escape_for_display(project_directory, 400)} cannot be a project: {reason}.",
            )
        return project_directory

    def list_approved(self) -> list[Path]:
        """Return the real paths of the approved projects, in sorted order."""
        return [Path(path) for path in self._state_directory.read_json(_PROJECTS_FILE).get("approved", ())]

    def approve(self, path: Path | str) -> Path:
        """Validate a directory, and add it to the approved projects.

        Args:
            path: The project directory.

        Returns:
            The directory's real path.

        Raises:
            SandboxError: `path` is not safe to use as a project.
        """
        project_directory = self.validate_path(path)
        with self._state_directory.edit_json(_PROJECTS_FILE) as fields:
            fields["approved"] = sorted({*fields.get("approved", ()), str(project_directory)})
        return project_directory

    def revoke_approval(self, path: Path | str) -> Path:
        """Remove a directory from the approved projects. Its stored state is not deleted.

        Args:
            path: The project directory.

        Returns:
            The directory's real path.

        Raises:
            SandboxError: `path` is not an approved project.
        """
        project_directory = resolve_path(path)
        with self._state_directory.edit_json(_PROJECTS_FILE) as fields:
            if str(project_directory) not in fields.get("approved", ()):
                next_step = "`codex-api project list` shows the approved projects."
                raise SandboxError(
                    Code.BAD_ARGUMENT,
                    f"{escape_for_display(project_directory, 400)} is not approved.",
                    next_step,
                )
            fields["approved"].remove(str(project_directory))
        return project_directory

    def find_enclosing_project(self, path: Path | str) -> Path:
        """Find the nearest approved project at or above a directory, within the same Git repository.

        Args:
            path: The directory to start from.

        Returns:
            The project's real path.

        Raises:
            SandboxError: `path` is unsafe, or no approved project contains it.
        """
        start_directory, approved_projects = self.validate_path(path), self.list_approved()
        for directory in (start_directory, *start_directory.parents):
            if directory in approved_projects:
                return directory
            # Stop at a repository root: it is a separate project, and its parent would expose its siblings.
            if os.path.lexists(directory / ".git"):
                break
        raise SandboxError(
            Code.PROJECT_NOT_APPROVED,
            f"{escape_for_display(start_directory, 400)} is not an approved project.",
        )

    def get_agent_home(self, project_directory: Path) -> Path:
        """Get the agent's home directory for a project, which stores its sessions and preferences.

        Args:
            project_directory: The project's real path.

        Returns:
            The host path of the home directory, which is created if it does not exist.
        """
        return self._state_directory.ensure_directory("homes", _hash_project_path(project_directory))

    def get_shadow_store(self, project_directory: Path) -> ShadowDirectoryStore:
        """Get the store of a project's sandbox-only `.venv` and `node_modules` directories.

        Args:
            project_directory: The project's real path.

        Returns:
            The project's shadow directory store.
        """
        return ShadowDirectoryStore(
            StateDirectory(
                self._state_directory.ensure_directory("shadows", _hash_project_path(project_directory))
            ),
            project_directory,
        )

    def get_checkpoint_store(self, project_directory: Path) -> CheckpointStore:
        """Get the checkpoint store of a project.

        Args:
            project_directory: The project's real path.

        Returns:
            A store that excludes masked paths and secret files from its checkpoints.
        """

        def build_secret_predicate() -> Callable[[Path], bool]:
            protection, unmasked_paths = (
                self.scan_project(project_directory),
                self.list_unmasked_paths(project_directory),
            )
            masked_paths = {
                *protection.masked_files,
                *protection.masked_folders,
                *self.list_user_masked_paths(project_directory),
            }

            def is_secret(path: Path) -> bool:
                canonical_path = normalize_path_spelling(project_directory, path)
                return _is_masked(canonical_path, masked_paths) or (
                    is_secret_file(str(path.relative_to(project_directory)))
                    and canonical_path not in unmasked_paths
                )

            return is_secret

        return CheckpointStore(
            StateDirectory(
                self._state_directory.ensure_directory("checkpoints", _hash_project_path(project_directory))
            ),
            project_directory,
            build_secret_predicate,
        )

    def list_user_masked_paths(self, project_directory: Path) -> list[Path]:
        """List the paths that the user has masked in addition to the default file name patterns.

        Args:
            project_directory: The project's real path.

        Returns:
            The absolute paths.
        """
        return [
            project_directory / name
            for name in self._state_directory.read_json(_get_overrides_file_name(project_directory)).get(
                "paths", ()
            )
        ]

    def list_unmasked_paths(self, project_directory: Path) -> list[Path]:
        """List the files that the user has unmasked although their names match a secret file pattern.

        Args:
            project_directory: The project's real path.

        Returns:
            The absolute paths.
        """
        return [
            project_directory / name
            for name in self._state_directory.read_json(_get_overrides_file_name(project_directory)).get(
                "readable", ()
            )
        ]

    def mask_path(self, project_directory: Path, path: Path | str) -> Path:
        """Mask a file or directory in future sandboxes of a project.

        Args:
            project_directory: The project's real path.
            path: The file or directory to mask.

        Returns:
            The real path that is masked.

        Raises:
            SandboxError: `path` does not exist inside the project.
        """
        if project_directory not in (real_path := resolve_path(path)).parents or not real_path.exists():
            message = f"{escape_for_display(real_path, 400)} is not a file or directory in the project."
            raise SandboxError(Code.BAD_ARGUMENT, message, "Check the path.")
        self._update_mask_overrides(
            project_directory,
            real_path := normalize_path_spelling(project_directory, real_path),
            add_to="paths",
            remove_from="readable",
        )
        return real_path

    def unmask_path(self, project_directory: Path, path: Path | str) -> Path:
        """Undo `mask_path`, or unmask a file that is masked only for its current or former name.

        A file that was passed to `mask_path` and also has a secret name stays masked until a second call.

        Args:
            project_directory: The project's real path.
            path: The file or directory to unmask.

        Returns:
            The real path of `path`. `find_masked_paths` reports whether it is still masked.

        Raises:
            SandboxError: `path` is the source file of a provider key, or it is not masked for one of those
                reasons.
        """
        real_path = (
            normalize_path_spelling(project_directory, real_path)
            if project_directory in (real_path := resolve_path(path)).parents
            else real_path
        )
        has_secret_name = (
            project_directory in real_path.parents
            and real_path.is_file()
            and is_secret_name(real_path.name, is_directory=False)
        )
        if real_path in CredentialStore(self._state_directory).list_source_files():
            message = f"{escape_for_display(real_path, 400)} contains a provider's key, so it stays masked."
            raise SandboxError(Code.BAD_ARGUMENT, message, "Move it out of the project.")
        is_user_masked = real_path in self.list_user_masked_paths(project_directory)
        inode, fingerprints_file = (
            real_path.lstat().st_ino if os.path.lexists(real_path) else None,
            f"masked-{_hash_project_path(project_directory)}.json",
        )
        was_masked_before = any(
            fingerprint[0] == inode
            for fingerprint in self._state_directory.read_json(fingerprints_file).get("fingerprints", ())
        )
        if not (
            is_user_masked
            or has_secret_name
            or (was_masked_before and project_directory in real_path.parents and real_path.is_file())
        ):
            message = (
                f"{escape_for_display(real_path, 400)} is neither a path that you masked nor a secret file."
            )
            raise SandboxError(Code.BAD_ARGUMENT, message, "`codex-api protect list` shows what is masked.")
        self._update_mask_overrides(
            project_directory,
            real_path,
            add_to="readable" if has_secret_name and not is_user_masked else None,
            remove_from="paths",
        )
        with self._state_directory.edit_json(fingerprints_file) as fields:
            fields["fingerprints"] = [
                fingerprint for fingerprint in fields.get("fingerprints", ()) if fingerprint[0] != inode
            ]
        return real_path

    def find_masked_paths(self, project_directory: Path, paths: Iterable[Path]) -> list[Path]:
        """Scan a project, and select the paths that its next sandbox would mask.

        Args:
            project_directory: The project's real path.
            paths: The real paths to test, as `mask_path` and `unmask_path` return them.

        Returns:
            The members of `paths` that are masked, or are inside a masked directory.
        """
        protection = self.scan_project(project_directory)
        masked_paths = {*protection.masked_files, *protection.masked_folders}
        return [path for path in paths if _is_masked(path, masked_paths)]

    def _update_mask_overrides(
        self, project_directory: Path, path: Path, *, add_to: str | None, remove_from: str
    ) -> None:
        """In the overrides file, remove `path` from the list `remove_from` and add it to `add_to`."""
        relative_path = str(path.relative_to(project_directory))
        with self._state_directory.edit_json(_get_overrides_file_name(project_directory)) as fields:
            fields[remove_from] = [
                stored_path for stored_path in fields.get(remove_from, ()) if stored_path != relative_path
            ]
            if add_to:
                fields[add_to] = sorted({*fields.get(add_to, ()), relative_path})

    def _list_extra_masked_paths(self, project_directory: Path) -> list[Path]:
        """Return the source files of provider keys, and the paths that the user has masked."""
        return [
            *CredentialStore(self._state_directory).list_source_files(),
            *self.list_user_masked_paths(project_directory),
        ]

    def create_secret_registry(self, project_directory: Path) -> SecretRegistry:
        """Create the registry of a project's secret values, which redacts them from requests.

        Args:
            project_directory: The project's real path.

        Returns:
            A registry that persists the fingerprints of exposed secrets in the state directory.
        """
        fingerprints_file = f"exposed-{_hash_project_path(project_directory)}.json"

        def save_fingerprints(fingerprints: set[str]) -> None:
            with self._state_directory.edit_json(fingerprints_file) as fields:
                fields["marks"] = sorted({*fields.get("marks", ()), *fingerprints})

        return SecretRegistry(
            project_directory,
            user_masked_paths=self._list_extra_masked_paths(project_directory),
            unmasked_paths=self.list_unmasked_paths(project_directory),
            stored_fingerprints=self._state_directory.read_json(fingerprints_file).get("marks", ()),
            save_fingerprints=save_fingerprints,
        )

    def scan_project(
        self,
        project_directory: Path,
        extra_masked_paths: Iterable[Path] = (),
        *,
        git_commits: bool = False,
        on_directory: Callable[[str], None] | None = None,
    ) -> Protection:
        """Scan a project for the paths to protect, and save the fingerprints of the masked ones.

        The fingerprints let a later scan find a secret after an agent has moved its parent directory.

        Args:
            project_directory: The project's real path.
            extra_masked_paths: Additional paths to mask.
            git_commits: Whether the agent may create Git commits.
            on_directory: Called with the path of each scanned directory.

        Returns:
            The paths to mask, shadow or make read-only.

        Raises:
            SandboxError: The project cannot be listed, or has too many paths to protect.
        """
        fingerprints_file = f"masked-{_hash_project_path(project_directory)}.json"
        with self._state_directory.hold_lock():
            previous_fingerprints = frozenset(
                map(tuple, self._state_directory.read_json(fingerprints_file).get("fingerprints", ()))
            )
            protection = scan_project(
                project_directory,
                extra_masked_paths=[
                    *extra_masked_paths,
                    *CredentialStore(self._state_directory).list_source_files(),
                ],
                extra_shadowed_paths=self.get_shadow_store(project_directory).list_adopted_paths(),
                user_masked_paths=self.list_user_masked_paths(project_directory),
                unmasked_paths=self.list_unmasked_paths(project_directory),
                extra_read_only_paths=get_python_prefixes(),
                path_entries=os.get_exec_path(),
                previously_masked=previous_fingerprints,
                git_commits=git_commits,
                on_directory=on_directory,
            )
            if protection.masked_identities != previous_fingerprints:
                self._state_directory.write(
                    fingerprints_file,
                    json.dumps({"fingerprints": sorted(protection.masked_identities)}).encode(),
                )
        return protection

    def _find_rejection_reason(self, project_directory: Path) -> str | None:
        """Return why `project_directory` is unsafe as a project, or `None` if it is safe."""
        home_directory, *state_directories = self.list_private_directories()
        if not project_directory.is_dir():
            return "it is not a directory"
        if not str(project_directory).isprintable():
            return "its path contains non-printable characters"
        if _is_within(home_directory, project_directory):
            return "it contains your whole home directory"
        if any(
            _is_within(state_directory, project_directory) or _is_within(project_directory, state_directory)
            for state_directory in state_directories
        ):
            return "it overlaps codexbudget's state directory, which contains the keys and the ledger"
        forbidden_parents = [
            *_expand_directories(_FORBIDDEN_DIRECTORIES, _FORBIDDEN_HOME_DIRECTORIES, home_directory),
            *find_package_directories().values(),
        ]
        forbidden_children = [
            *_expand_directories(_SHARED_DIRECTORIES, _SHARED_HOME_DIRECTORIES, home_directory),
            *_expand_directories(_FORBIDDEN_DIRECTORIES, _FORBIDDEN_HOME_DIRECTORIES, home_directory),
        ]
        if any(_is_within(path, project_directory) for path in forbidden_children) or any(
            _is_within(project_directory, path) for path in forbidden_parents
        ):
            return "it belongs to the system or to other programs"
        if any(is_secret_name(part, is_directory=True) or part == ".git" for part in project_directory.parts):
            return "it is within a credentials directory or a .git directory"
        return None


def _is_masked(path: Path, masked_paths: set[Path]) -> bool:
    """Return whether `path` or one of its parents is in `masked_paths`."""
    return not masked_paths.isdisjoint((path, *path.parents))


def _hash_project_path(project_directory: Path) -> str:
    return hashlib.sha256(os.fsencode(project_directory)).hexdigest()[:16]


def _get_overrides_file_name(project_directory: Path) -> str:
    return f"protected-{_hash_project_path(project_directory)}.json"


def _expand_directories(
    absolute_paths: Iterable[str], home_relative_paths: Iterable[str], home_directory: Path
) -> list[Path]:
    """Return the real paths of `absolute_paths`, then `home_relative_paths` under `home_directory`."""
    return [*map(resolve_path, absolute_paths), *(home_directory / name for name in home_relative_paths)]


def _is_within(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or is below it.

    Inodes are compared as well as names, because on macOS every case variant names the same directory.
    """
    if path.is_relative_to(directory):
        return True
    return os.path.exists(directory) and any(
        os.path.exists(ancestor) and ancestor.samefile(directory) for ancestor in (path, *path.parents)
    )
