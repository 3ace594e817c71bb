"""Scans a project for the paths to mask, shadow or mount read-only, and for suspicious changes.

The traversal never follows a symbolic link. A directory that cannot be listed is masked, because it may
contain secrets.
"""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal

import attrs

from ..errors import Code, SandboxError
from ._dependency_directories import (
    DependencySymlink,
    predict_dependency_directories,
    resolve_dependency_symlink,
    was_installed_since,
)
from ._file_signatures import FileIdentity, get_file_identity, get_file_signature
from ._filename_patterns import DEPENDENCY_MANIFESTS, HOST_EXECUTED_NAMES, is_secret_file, is_secret_name
from ._git import find_git_paths
from ._path_entries import iter_path_executables, resolve_path_directories, should_create_placeholder
from ._safe_open import read_regular_file

# Each protected path is a mount, and mounting gets slower as the number of mounts grows.
MAX_PROTECTED_PATHS: Final = 2000

_HAZARD_NAMES: Final = HOST_EXECUTED_NAMES | {".git", "head"}
_MANIFEST_NAMES: Final = frozenset(name for names in DEPENDENCY_MANIFESTS.values() for name in names)


@attrs.frozen(order=True)
class Hazard:
    """A suspicious change: a project file through which the host could run code or access other files.

    Attributes:
        path: The absolute path of the file or directory.
        kind: `"repository"` for a Git repository, `"hook or setting"` for configuration that a host tool
            executes, `"outward link"` for a symbolic link that points outside the project, or `"program on
            your PATH"` for an executable in a `PATH` directory.
        version: An opaque value that changes when the file changes. It is used only to compare scans.
    """

    path: Path
    kind: Literal["repository", "hook or setting", "outward link", "program on your PATH"]
    version: str = attrs.field(repr=False)


@attrs.frozen
class Protection:
    """The result of a project scan: the paths that a sandbox masks, shadows or mounts read-only.

    Paths are absolute and resolved, and are inside the project unless stated otherwise.

    Attributes:
        project: The project directory.
        masked_files: Files whose content the agent cannot read.
        masked_folders: Directories whose content the agent cannot read.
        read_only: Files and directories that the agent can read but not modify.
        masked_identities: The inode number and `st_mtime_ns` of each masked path. The next scan uses them to
            find a masked file that an agent has moved.
        shadowed: Dependency directories (`.venv`, `node_modules`) over which the sandbox mounts its own copy.
        placeholders: The members of `read_only` that need a temporary mount point, each with the content of
            its placeholder file. None means a directory.
        external_repository: The Git directory outside the project, if the project is a linked worktree or a
            submodule; otherwise None.
        hazards: The hazards that existed at scan time, against which later changes are compared.
        dependency_symlinks: Symbolic links to dependency directories, by link path. The sandbox mounts its
            own copy at each target, even one outside the project.
        missing_dependency_directories: The members of `shadowed` that do not exist on the host.
        critical_paths: The paths that control the host's Git, and those that the user masked explicitly.
            Redaction cannot compensate if one of them is left unprotected.
        path_entries: The entries of the user's `PATH` at scan time.
        path_directories: The members of `read_only` that are on the user's `PATH`.
    """

    project: Path
    masked_files: tuple[Path, ...]
    masked_folders: tuple[Path, ...]
    read_only: tuple[Path, ...]
    masked_identities: frozenset[FileIdentity] = frozenset()
    shadowed: tuple[Path, ...] = ()
    placeholders: Mapping[Path, bytes | None] = attrs.field(factory=dict)
    external_repository: Path | None = None
    hazards: frozenset[Hazard] = frozenset()
    dependency_symlinks: Mapping[Path, DependencySymlink] = attrs.field(factory=dict)
    missing_dependency_directories: frozenset[Path] = frozenset()
    critical_paths: frozenset[Path] = frozenset()
    path_entries: tuple[str, ...] = attrs.field(default=(), repr=False)
    path_directories: tuple[Path, ...] = ()

    @property
    def case_variants(self) -> dict[Path, Path]:
        """The masked and read-only paths on a case-insensitive file system, keyed by swapped-case path."""
        return {
            self.project / str(path.relative_to(self.project)).swapcase(): path
            for path in (*self.masked_files, *self.masked_folders, *self.read_only)
            if path != self.project and is_case_insensitive(path)
        }


def scan_project(
    project_directory: Path,
    *,
    extra_masked_paths: Iterable[Path] = (),
    user_masked_paths: Iterable[Path] = (),
    extra_read_only_paths: Iterable[Path] = (),
    path_entries: Sequence[str] = (),
    extra_shadowed_paths: Iterable[Path] = (),
    unmasked_paths: Iterable[Path] = (),
    previously_masked: Iterable[FileIdentity] = (),
    git_commits: bool = False,
    on_directory: Callable[[str], None] | None = None,
) -> Protection:
    """Find the paths to protect in `project_directory`.

    Extra masked and read-only paths outside the project are ignored.

    Args:
        project_directory: The resolved path of the project.
        extra_masked_paths: Paths to mask in addition to those with a secret's name.
        user_masked_paths: Paths that the user masked explicitly. They become critical paths.
        extra_read_only_paths: Paths to mount read-only in addition to those that the scan finds.
        path_entries: The entries of the user's `PATH`.
        extra_shadowed_paths: Dependency directories to shadow even though they do not exist.
        unmasked_paths: Files that stay readable although they have a secret's name.
        previously_masked: The `masked_identities` of earlier scans. Matching files stay masked after a move.
        git_commits: Whether the agent may commit, which leaves most of the project's `.git` writable.
        on_directory: Called with the path of each directory before it is listed.

    Returns:
        The paths to mask, shadow and mount read-only.

    Raises:
        SandboxError: The project cannot be listed, or has more than `MAX_PROTECTED_PATHS` paths to protect
            (`project_unsafe`).
    """
    user_masked_paths = _resolve_project_paths(project_directory, user_masked_paths)
    path_directories = resolve_path_directories(project_directory, path_entries)
    masked = {*extra_masked_paths, *user_masked_paths}
    read_only = {*extra_read_only_paths, *path_directories}
    shadowed: set[Path] = set()
    dot_git_paths, manifest_paths, dependency_symlinks, hazards = [], [], {}, set[Hazard]()
    prefix_length = len(str(project_directory)) + 1
    unmasked_paths = set(unmasked_paths)
    excluded_link_targets = tuple(read_only)
    for entry in walk_tree(str(project_directory), masked, _should_descend, on_directory):
        name = entry.name.lower()
        if name == ".git":
            dot_git_paths.append(Path(entry.path))
        elif _is_secret(entry) and not _is_exempt_from_masking(
            entry, entry.path[prefix_length:], unmasked_paths
        ):
            masked.add(Path(entry.path))
        elif name in HOST_EXECUTED_NAMES:
            read_only.add(Path(entry.path))
        elif name in DEPENDENCY_MANIFESTS and _is_dependency_directory(entry):
            shadowed.add(Path(entry.path))
        elif name in DEPENDENCY_MANIFESTS and entry.is_symlink():
            if symlink := resolve_dependency_symlink(
                project_directory, Path(entry.path), excluded_link_targets
            ):
                dependency_symlinks[Path(entry.path)] = symlink
        elif name in _MANIFEST_NAMES and entry.path.count("/", prefix_length) <= 1:
            manifest_paths.append(Path(entry.path))
        if name in _HAZARD_NAMES or entry.is_symlink():
            hazards.update(_iter_entry_hazards(project_directory, entry))
    if project_directory in masked:
        message = f"The project {project_directory} cannot be listed, so it cannot be scanned for secrets."
        raise SandboxError(Code.PROJECT_UNSAFE, message, "Make the directory readable with chmod u+rx.")
    missing_directories = {
        path
        for path in (
            *predict_dependency_directories(project_directory, manifest_paths),
            *extra_shadowed_paths,
        )
        if _can_create(path)
    }
    shadowed |= missing_directories | {
        symlink.target
        for symlink in dependency_symlinks.values()
        if project_directory in symlink.target.parents
    }
    git_protection = find_git_paths(project_directory, dot_git_paths, allow_commits=git_commits)
    # A symbolic link cannot be a mount point, so mask its target.
    masked = _resolve_project_paths(project_directory, masked)
    git_control_paths = (
        _resolve_project_paths(project_directory, git_protection.read_only)
        | git_protection.placeholders.keys()
    )
    # With `git_commits`, the agent can write to `.git`, so its direct children are not critical.
    critical_paths = {
        path for path in git_control_paths if not (git_commits and path.parent == project_directory / ".git")
    }
    # A directory mount covers every case variant of its path and a file mount does not, so add the parent.
    critical_paths |= {
        file_path.parent
        for file_path in critical_paths
        if file_path.name != ".git" and file_path.is_file() and is_case_insensitive(file_path)
    } - {project_directory}
    missing_path_directories = (
        path
        for path in path_directories
        if should_create_placeholder(project_directory, path) and _can_create(path)
    )
    placeholders = dict.fromkeys(missing_path_directories) | git_protection.placeholders
    read_only = (
        _resolve_project_paths(project_directory, read_only)
        | git_control_paths
        | critical_paths
        | placeholders.keys()
    )
    if not os.access(project_directory, os.W_OK):
        # No placeholder can be created, and the agent could chmod the directory, so mount it all read-only.
        read_only, shadowed = {project_directory}, set(filter(os.path.isdir, shadowed))
    # A missing dependency directory cannot be mounted below a read-only path.
    shadowed -= {path for path in missing_directories if not read_only.isdisjoint(path.parents)}
    masked |= _find_masked_aliases(project_directory, masked, set(previously_masked))
    masked_directories = {path for path in masked if path.is_dir()}
    if (protected_count := len(masked) + len(read_only) + len(shadowed)) > MAX_PROTECTED_PATHS:
        raise SandboxError(
            Code.PROJECT_UNSAFE,
            f"{project_directory} has {protected_count:,} secret files, repositories and other paths to "
            f"protect; at most {MAX_PROTECTED_PATHS:,} can be protected.",
            "Start in a subdirectory, or move the keys and certificates out of the project.",
        )
    covering_directories = masked_directories | shadowed

    def filter_uncovered(paths: Iterable[Path]) -> tuple[Path, ...]:
        return tuple(sorted(path for path in paths if covering_directories.isdisjoint(path.parents)))

    read_only_mounts = filter_uncovered(read_only - masked - shadowed)
    return Protection(
        project=project_directory,
        masked_files=filter_uncovered(masked - masked_directories),
        masked_folders=filter_uncovered(masked_directories),
        read_only=read_only_mounts,
        masked_identities=frozenset(map(_read_file_identity, masked)),
        shadowed=filter_uncovered(shadowed - masked),
        placeholders={
            path: placeholders[path]
            for path in read_only_mounts
            if path in placeholders and _is_missing_or_empty(path)
        },
        external_repository=git_protection.external_repository,
        hazards=frozenset(
            hazards
            | _find_case_variant_hazards(read_only_mounts)
            | _find_executable_hazards(project_directory, path_entries)
        ),
        dependency_symlinks=dependency_symlinks,
        missing_dependency_directories=frozenset(missing_directories),
        critical_paths=frozenset(critical_paths | user_masked_paths),
        path_entries=tuple(path_entries),
        path_directories=tuple(
            path for path in read_only_mounts if path in path_directories and path != project_directory
        ),
    )


def find_new_installs(
    project_directory: Path, initial_protection: Protection, timestamp_ns: int
) -> list[Path]:
    """Find the dependency directories that were installed without a shadow since `timestamp_ns`.

    Args:
        project_directory: The resolved path of the project.
        initial_protection: The scan result from the start of the launch.
        timestamp_ns: The start of the launch, in Unix nanoseconds.

    Returns:
        The directories with a new Linux-compatible install, except those that contain a masked file.
    """
    dependency_directories = (
        Path(entry.path)
        for entry in walk_tree(str(project_directory), set(), _should_descend)
        if _is_dependency_directory(entry)
    )
    new_directories = (
        path
        for path in dependency_directories
        if path not in initial_protection.shadowed and was_installed_since(path, timestamp_ns)
    )
    # An agent can move a masked file into a dependency directory by renaming the file's parent.
    masked_inodes = {inode for inode, _ in initial_protection.masked_identities}
    return [
        directory
        for directory in new_directories
        if masked_inodes.isdisjoint(
            child.inode() for child in walk_tree(str(directory), set(), lambda entry: True)
        )
    ]


def find_new_hazards(project_directory: Path, initial_protection: Protection) -> list[Hazard]:
    """Find the hazards that were created or modified since `initial_protection` was computed.

    Args:
        project_directory: The resolved path of the project.
        initial_protection: The scan result to compare against.

    Returns:
        The hazards in path order, excluding unmodified placeholders.
    """
    entries = walk_tree(str(project_directory), set(), _should_descend)
    candidate_entries = (
        entry for entry in entries if entry.name.lower() in _HAZARD_NAMES or entry.is_symlink()
    )
    current_hazards = {
        hazard for entry in candidate_entries for hazard in _iter_entry_hazards(project_directory, entry)
    }
    current_hazards |= _find_case_variant_hazards(initial_protection.read_only) | _find_executable_hazards(
        project_directory, initial_protection.path_entries
    )
    return sorted(
        hazard
        for hazard in current_hazards - initial_protection.hazards
        if not _is_placeholder(initial_protection, hazard.path)
    )


def _find_executable_hazards(project_directory: Path, path_entries: Sequence[str]) -> set[Hazard]:
    executables = iter_path_executables(project_directory, path_entries)
    return {Hazard(path, "program on your PATH", str(signature)) for path, signature in executables}


def _find_case_variant_hazards(read_only_paths: Iterable[Path]) -> set[Hazard]:
    """Return a hazard for each read-only file that may be writable through a case variant of its path."""
    files = (
        path
        for path in read_only_paths
        if is_case_insensitive(path) and path.is_file() and path.name != ".git"
    )
    return {Hazard(path, "hook or setting", str(get_file_signature(path.lstat()))) for path in files}


def _is_placeholder(protection: Protection, path: Path) -> bool:
    """Return whether `path` is one of the placeholders of `protection` and is unmodified."""
    if content := protection.placeholders.get(path):
        with suppress(OSError):
            current_content, _ = read_regular_file(protection.project, path, len(content))
            return current_content == content
        return False
    return path in protection.placeholders and (path.is_dir() or not path.lstat().st_size)


def _iter_entry_hazards(project_directory: Path, entry: os.DirEntry[str]) -> Iterator[Hazard]:
    """Yield the hazards for `entry`: one, or one for each file in a hook or settings directory."""
    path, name = Path(entry.path), entry.name.lower()
    with suppress(OSError):
        if name == ".git" or (name == "head" and os.path.lexists(path.with_name("refs"))):
            # A `.git` file contains the repository's path, so a modified one counts as a new repository.
            is_file = entry.is_file(follow_symlinks=False)
            yield Hazard(
                path, "repository", str(get_file_identity(entry.stat()) if is_file else entry.inode())
            )
        elif name in HOST_EXECUTED_NAMES:
            nested_entries = (
                walk_tree(entry.path, set(), _should_descend)
                if entry.is_dir(follow_symlinks=False)
                else [entry]
            )
            for file in nested_entries:
                if not file.is_dir(follow_symlinks=False):
                    signature = get_file_signature(file.stat(follow_symlinks=False))
                    yield Hazard(Path(file.path), "hook or setting", str(signature))
        elif entry.is_symlink():
            target = os.readlink(path)
            if not Path(os.path.normpath(path.parent / target)).is_relative_to(project_directory):
                yield Hazard(path, "outward link", target)


def walk_tree(
    root: str,
    unreadable_directories: set[Path],
    should_descend: Callable[[os.DirEntry[str]], bool],
    on_directory: Callable[[str], None] | None = None,
) -> Iterator[os.DirEntry[str]]:
    """Yield the entries below `root` without following symbolic links.

    A subdirectory is entered only if `should_descend` returns true for it. `on_directory` is called before
    each directory is listed. Directories that cannot be listed are added to `unreadable_directories`.
    """
    pending_directories = [root]
    while pending_directories:
        directory = pending_directories.pop()
        if on_directory:
            on_directory(directory)
        try:
            # Without search permission the entries cannot be inspected, and an agent could restore it.
            if not os.access(directory, os.X_OK) and os.path.lexists(directory):
                raise PermissionError
            with os.scandir(directory) as scandir_iterator:
                entries = list(scandir_iterator)
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError:
            unreadable_directories.add(Path(directory))
            continue
        for entry in entries:
            yield entry
            if entry.is_dir(follow_symlinks=False) and should_descend(entry):
                pending_directories.append(entry.path)


def _should_descend(entry: os.DirEntry[str]) -> bool:
    """Return whether to enter `entry`: it is not `.git`, a secret or a dependency directory."""
    return entry.name.lower() != ".git" and not _is_secret(entry) and not _is_dependency_directory(entry)


def _is_dependency_directory(entry: os.DirEntry[str]) -> bool:
    return entry.name in DEPENDENCY_MANIFESTS and entry.is_dir(follow_symlinks=False)


def _is_exempt_from_masking(entry: os.DirEntry[str], relative_path: str, unmasked_paths: set[Path]) -> bool:
    """Return whether a file with a secret's name is a translation file or is in `unmasked_paths`."""
    return entry.is_file() and (not is_secret_file(relative_path) or Path(entry.path) in unmasked_paths)


def _can_create(path: Path) -> bool:
    """Return whether `path` is missing, contains no symbolic link and has a writable parent."""
    return (
        not os.path.lexists(path) and os.path.realpath(path) == str(path) and os.access(path.parent, os.W_OK)
    )


def _is_missing_or_empty(path: Path) -> bool:
    """Return whether `path` is missing, an empty directory, or a file no larger than a placeholder."""
    try:
        return not os.listdir(path) if path.is_dir() else path.lstat().st_size <= len(b".\n")
    except OSError:
        return not os.path.lexists(path)


def _is_secret(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` has a secret's name or is a special file."""
    if entry.is_symlink():
        return is_secret_name(entry.name, is_directory=os.path.isdir(entry.path))
    is_directory = entry.is_dir()
    # A socket or FIFO would connect the agent to a process outside the sandbox.
    return not (is_directory or entry.is_file()) or is_secret_name(entry.name, is_directory=is_directory)


def _resolve_project_paths(project_directory: Path, paths: Iterable[Path]) -> set[Path]:
    """Resolve `paths`, and return the targets that exist below `project_directory`."""
    targets = {Path(os.path.realpath(path)) for path in paths}
    project_targets = (path for path in targets if project_directory in path.parents and os.path.exists(path))
    return {normalize_path_spelling(project_directory, path) for path in project_targets}


def normalize_path_spelling(project_directory: Path, path: Path) -> Path:
    """Return `path` with each component spelled as its parent directory lists it.

    macOS resolves a name in any letter case and Unicode normalization form, but a mount covers only one
    spelling.

    Args:
        project_directory: The resolved path of the project.
        path: A path below `project_directory`.

    Returns:
        The path as it is stored on disk. Components that do not exist are unchanged.
    """
    normalized_path = project_directory
    for name in path.relative_to(project_directory).parts:
        with suppress(OSError):
            may_differ = is_case_insensitive(normalized_path / name) or not name.isascii()
            if (
                may_differ
                and os.path.lexists(normalized_path / name)
                and name not in (listed_names := os.listdir(normalized_path))
            ):
                name = next(
                    (
                        listed_name
                        for listed_name in listed_names
                        if _normalize_name(listed_name) == _normalize_name(name)
                    ),
                    name,
                )
        normalized_path /= name
    return normalized_path


def is_case_insensitive(path: Path) -> bool:
    """Return whether the file system ignores case for the last component of `path`.

    Args:
        path: The path to test.

    Returns:
        True if the name with its case swapped is a different string that refers to the same file.
    """
    with suppress(OSError):
        swapped_path = path.with_name(path.name.swapcase())
        return swapped_path != path and os.path.samestat(path.lstat(), swapped_path.lstat())
    return False


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _read_file_identity(path: Path) -> FileIdentity:
    return get_file_identity(path.lstat())


def _find_masked_aliases(
    project_directory: Path, masked_paths: set[Path], previously_masked: set[FileIdentity]
) -> set[Path]:
    """Find hard links to `masked_paths`, and the new paths of `previously_masked` files that moved.

    The result also includes any directory that the search could not list.
    """
    hard_linked_identities = {
        _read_file_identity(path) for path in masked_paths if path.is_file() and path.stat().st_nlink > 1
    }
    target_identities = hard_linked_identities | (
        previously_masked - set(map(_read_file_identity, masked_paths))
    )
    inodes = {inode for inode, _ in target_identities}
    aliases: set[Path] = set()
    if not target_identities:
        return aliases
    for entry in walk_tree(
        str(project_directory),
        aliases,
        lambda child: not (_is_secret(child) or _is_dependency_directory(child)),
    ):
        if entry.inode() in inodes and _read_file_identity(Path(entry.path)) in target_identities:
            aliases.add(Path(entry.path))
    return aliases
