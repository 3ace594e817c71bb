"""Detection of dependency directories (`.venv` and `node_modules`) and of their target platform.

The sandbox mounts its own copy, called a shadow, over each dependency directory, so that the host never
executes packages that an agent installed.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

import attrs

from ._filename_patterns import DEPENDENCY_MANIFESTS

# Each shadow is a mount, and a directory that contains a mount point cannot be deleted.
_MAX_PREDICTED_DIRECTORIES: Final = 16
# Package managers write these files. A directory without one is project content, such as a test fixture.
_INSTALLER_MARKER_FILES: Final = (
    "pyvenv.cfg",
    ".package-lock.json",
    ".modules.yaml",
    ".yarn-integrity",
    ".yarn-state.yml",
)
# These top-level directories contain the guest's executables and configuration.
_GUEST_SYSTEM_DIRECTORIES: Final = "bin dev etc lib lib32 lib64 nix opt proc sandbox sbin sys usr"


@attrs.frozen
class DependencySymlink:
    """A symbolic link that has the name of a dependency directory.

    Attributes:
        raw_target: The link's content, as `os.readlink` returns it.
        target: The absolute path that the link resolves to in the sandbox.
    """

    raw_target: str
    target: Path


def predict_dependency_directories(project_directory: Path, manifest_paths: Iterable[Path]) -> list[Path]:
    """Return the missing dependency directories that an install for `manifest_paths` would create.

    Those in the project root sort first, and at most `_MAX_PREDICTED_DIRECTORIES` are returned.
    """
    directories = {
        manifest.with_name(name)
        for manifest in manifest_paths
        for name in DEPENDENCY_MANIFESTS
        if manifest.name in DEPENDENCY_MANIFESTS[name]
    }
    missing_directories = (path for path in directories if not os.path.lexists(path))
    return sorted(missing_directories, key=lambda path: (path.parent != project_directory, path))[
        :_MAX_PREDICTED_DIRECTORIES
    ]


def resolve_dependency_symlink(
    project_directory: Path, path: Path, excluded_paths: Iterable[Path]
) -> DependencySymlink | None:
    """Resolve the symbolic link at `path`, or return None if a shadow cannot be mounted at its target.

    The link is untrusted, because an agent may have created it. A target inside the project must be a
    dependency directory. A target outside must not overlap the project, `excluded_paths` or a system
    directory of the guest.
    """
    raw_target = os.readlink(path)
    target = Path(os.path.realpath(path))
    if project_directory in target.parents:
        is_dependency_directory = (
            any(os.path.lexists(target / name) for name in _INSTALLER_MARKER_FILES)
            or target.name in DEPENDENCY_MANIFESTS
        )
        return DependencySymlink(raw_target, target) if is_dependency_directory and target.is_dir() else None
    # Resolve the target lexically, because the host's other symbolic links do not exist in the guest.
    target = Path("/", os.path.normpath(path.parent / raw_target).lstrip("/"))
    if any(
        target.is_relative_to(excluded_path) or excluded_path.is_relative_to(target)
        for excluded_path in (project_directory, *excluded_paths)
    ):
        return None
    return (
        None
        if target.parts[1] in _GUEST_SYSTEM_DIRECTORIES.split() or target == Path("/tmp")
        else DependencySymlink(raw_target, target)
    )


def was_installed_since(directory: Path, timestamp_ns: int) -> bool:
    """Return whether Linux-compatible packages were installed in `directory` since `timestamp_ns`.

    Packages that the user installed for macOS in that time do not count, as a sandbox cannot use them.
    """
    is_linux_compatible = (
        _is_linux_install(directory)
        if directory.name == ".venv"
        else not _has_platform_packages("darwin", directory)
    )
    for marker_name in _INSTALLER_MARKER_FILES if is_linux_compatible else ():
        with suppress(OSError):
            return (directory / marker_name).lstat().st_ctime_ns >= timestamp_ns
    return False


def is_sandbox_install(directory: Path) -> bool:
    """Return whether the packages in `directory` were certainly installed inside a sandbox.

    The only evidence is the packages' platform. On a Linux host, the user's installs and the agent's are
    indistinguishable.

    Args:
        directory: A `.venv` or `node_modules` directory.

    Returns:
        True if the host is not Linux and `directory` contains a Linux install.
    """
    return sys.platform != "linux" and _is_linux_install(directory)


def _is_linux_install(directory: Path) -> bool:
    return (
        os.path.islink(directory / "lib64")
        if directory.name == ".venv"
        else _has_platform_packages("linux", directory)
    )


def _has_platform_packages(platform: str, directory: Path) -> bool:
    """Return whether the `node_modules` at `directory` has native packages for `platform`."""
    patterns = [f"@*/*{platform}*", f".pnpm/*{platform}*", *(["fsevents"] if platform == "darwin" else [])]
    return any(any(directory.glob(pattern)) for pattern in patterns)
