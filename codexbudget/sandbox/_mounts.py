"""The bind mounts that determine which host paths a sandbox can read and write."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from ccxray_core.agents import AGENTS

from ..protection import MAX_PROTECTED_PATHS, Protection
from . import layout
from ._backend import Mount, SandboxSpec

# Each is a read-only mount of the directory with the same base name in the launch's scratch directory.
_CONFIG_DIRECTORIES = (
    *(f"/etc/{agent.system_directory_name}" for agent in AGENTS.values()),
    layout.SKILLS,
)
_FRONTEND_SCRIPT = f"""#!/bin/sh
exec {layout.PYTHON} -I -m codexbudget_frontends.{{module}} "$@"
"""
_GIT_WRAPPER_SCRIPT = f"""#!/bin/sh
exec {layout.PYTHON} -I -S {layout.PACKAGES}/codexbudget/sandbox/_guest/_git_wrapper.py {{shadowed}} -- "$@"
"""
# Each letter in a name doubles its number of case variants, and each variant needs a mount.
_MAX_CASE_VARIANTS = 1024
# Most file sharing implementations resolve all case variants of a directory to one mount. For the others,
# this limit is enough for `.git` and `HEAD`.
_MAX_DIRECTORY_CASE_VARIANTS = 16


def find_package_directories() -> dict[str, Path]:
    """Return the host directory of each top-level package of this distribution, by package name."""
    specs = (find_spec(name) for name in ("codexbudget", "ccxray_core", "codexbudget_frontends"))
    return {spec.name: Path(spec.origin).resolve().parent for spec in specs if spec and spec.origin}


def get_python_prefixes() -> list[Path]:
    """Return the real paths of `sys.prefix` and `sys.base_prefix`.

    The host runs code from these directories with access to the provider key, so an agent that could write to
    them could obtain the key.
    """
    return [Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()]


def find_import_roots() -> list[Path]:
    """Return the directories outside the Python prefixes from which this distribution is imported.

    For an editable install, this is the source checkout.
    """
    roots = {directory.parent for directory in find_package_directories().values()}
    return [
        root for root in roots if not any(root.is_relative_to(prefix) for prefix in get_python_prefixes())
    ]


def create_sandbox_spec(
    name: str,
    project_directory: Path,
    protection: Protection,
    *,
    agent_home: Path,
    get_shadow_directory: Callable[[Path], Path],
    scratch_directory: Path,
    private_directories: tuple[Path, ...],
    extra_files: Mapping[str, str],
) -> SandboxSpec:
    """Write the sandbox's generated files to `scratch_directory`, and list all of its mounts.

    Args:
        name: The launch id.
        project_directory: The project's real path, which is also its path inside the sandbox.
        protection: The paths to mask, shadow or make read-only.
        agent_home: The host directory to mount at `layout.HOME`.
        get_shadow_directory: Returns the host directory to mount over a shadowed project directory.
        scratch_directory: The launch's scratch directory.
        private_directories: Host directories that the back end's own mounts must not expose.
        extra_files: The content of additional read-only files, by path inside the sandbox.

    Returns:
        The specification to pass to the back end.
    """
    uid, gid = os.getuid(), os.getgid()
    file_contents = {
        "/etc/passwd": f"agent:x:{uid}:{gid}::{layout.HOME}:/bin/bash\n",
        "/etc/group": f"agent:x:{gid}:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        # The default /etc/profile overwrites PATH in the login shells that agents start.
        "/etc/profile": "",
        # `safe.directory` is needed because a virtual machine may report another user as the project's owner.
        "/etc/gitconfig": "[user]\nname = Agent\nemail = agent@sandbox.invalid\n[safe]\ndirectory = *\n",
        f"{layout.COMMANDS}/codex-api": _FRONTEND_SCRIPT.format(module="codex_api"),
        layout.MCP_SERVER: _FRONTEND_SCRIPT.format(module="mcp"),
        **extra_files,
    }
    if protection.shadowed or protection.masked_files or protection.masked_folders or protection.placeholders:
        file_contents[f"{layout.COMMANDS}/git"] = _GIT_WRAPPER_SCRIPT.format(
            shadowed=shlex.join(map(str, protection.shadowed))
        )
    mounts = [
        Mount(directory, f"{layout.PACKAGES}/{package}")
        for package, directory in find_package_directories().items()
    ]
    for target, content in file_contents.items():
        source = scratch_directory / Path(target).name
        source.write_bytes(os.fsencode(content))
        source.chmod(0o500)
        mounts.append(Mount(source, target))
    for target in _CONFIG_DIRECTORIES:
        (source := scratch_directory / Path(target).name).mkdir()
        mounts.append(Mount(source, target))
    mounts.append(Mount(agent_home, layout.HOME, writable=True))
    shadowed_directories = {
        *protection.shadowed,
        *(link.target for link in protection.dependency_symlinks.values()),
    }
    project_mounts = [
        Mount(get_shadow_directory(path), str(path), writable=True) for path in shadowed_directories
    ]
    project_mounts += _create_project_mounts(project_directory, protection, scratch_directory)
    mounts += sorted(project_mounts, key=lambda mount: mount.target.count("/"))
    return SandboxSpec(
        name=name,
        mounts=tuple(mounts),
        private_directories=private_directories,
        scratch_directory=scratch_directory,
    )


def _create_project_mounts(
    project_directory: Path, protection: Protection, scratch_directory: Path
) -> Iterator[Mount]:
    """Create the empty mask sources, and yield the mounts of the project and its protected paths."""
    empty_file, empty_directory = scratch_directory / "empty-file", scratch_directory / "empty-directory"
    empty_file.touch()
    empty_directory.mkdir()
    protected_paths = {*protection.read_only, *protection.shadowed, *protection.masked_folders}
    # A mount point cannot be renamed, so mounting each parent of a path that the host trusts prevents the
    # agent from moving that path and replacing it.
    pinned_parents = {
        parent
        for path in (
            *protection.read_only,
            *(set(protection.shadowed) - protection.missing_dependency_directories),
            *get_python_prefixes(),
        )
        for parent in path.parents
        if project_directory in parent.parents and protected_paths.isdisjoint((parent, *parent.parents))
    }
    if protection.external_repository:
        yield Mount(protection.external_repository, str(protection.external_repository))
    yield from (
        Mount(path, str(path), writable=True)
        for path in {project_directory, *pinned_parents} - protected_paths
    )
    source_by_target = {path: path for path in protection.read_only}
    source_by_target |= dict.fromkeys(protection.masked_folders, empty_directory)
    source_by_target |= dict.fromkeys(protection.masked_files, empty_file)
    source_by_case_variant = {
        case_variant: source_by_target[path]
        for path in _select_case_variant_paths(protection)
        for case_variant in _find_case_variants(path)
    }
    yield from (
        Mount(source, str(path)) for path, source in (source_by_case_variant | source_by_target).items()
    )


def _select_case_variant_paths(protection: Protection) -> Iterator[Path]:
    """Yield the protected paths whose case variants fit in the mount limit, most critical first.

    If the host's file system is case-insensitive, Linux may expose a file under every case variant of its
    name, while a mount covers only one variant.
    """
    variant_counts = {
        path: 2 ** sum(map(str.isalpha, path.name)) for path in protection.case_variants.values()
    }
    remaining_mounts = min(_MAX_CASE_VARIANTS, MAX_PROTECTED_PATHS - len(variant_counts))
    for path in sorted(
        variant_counts,
        key=lambda path: (path not in protection.critical_paths, variant_counts[path], len(path.parts)),
    ):
        if path.name == ".git":
            yield path
        elif variant_counts[path] <= (
            min(remaining_mounts, _MAX_DIRECTORY_CASE_VARIANTS) if path.is_dir() else remaining_mounts
        ):
            remaining_mounts -= variant_counts[path]
            yield path


def _find_case_variants(path: Path) -> set[Path]:
    """Return every existing path that equals `path` except for the case of its last component."""
    names = product(*({letter.lower(), letter.upper()} for letter in path.name))
    return {case_variant for name in names if os.path.lexists(case_variant := path.with_name("".join(name)))}
