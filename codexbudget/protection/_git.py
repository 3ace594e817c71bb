"""Finds the paths that control which commands `git` executes on the host.

These are repository directories, configuration files, hooks and the programs that the configuration names.
They are found by parsing Git's files, because running `git` on the host could execute code that an agent
wrote.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

import attrs

from ._safe_open import read_regular_file

_MAX_FILE_BYTES: Final = 256 * 1024 * 1024
_CONFIG_ENTRY_PATTERN: Final = re.compile(
    r"(?m)^[ \t]*(?:\[[^\]\n]*\])?[ \t]*([A-Za-z][\w-]*)[ \t]*=[ \t]*(.*?)[ \t\r]*$"
)
_COMMAND_CONFIG_KEYS: Final = frozenset(
    {
        "fsmonitor",
        "clean",
        "smudge",
        "process",
        "textconv",
        "command",
        "driver",
        "external",
        "pager",
        "helper",
    }
)
# A submodule's index entry from its mode field: mode, uid, gid, size, SHA-1, flags (path length) and path.
_GITLINK_ENTRY_PATTERN: Final = re.compile(rb"(?s)\0\0\xe0\0.{32}(..)([^\0]{1,4094})\0")
_MAX_CONFIG_FILES: Final = 32
# The bits of an index entry's flags that store the length of its path.
_PATH_LENGTH_MASK: Final = 0xFFF


@attrs.define
class GitPaths:
    """The Git paths that a sandbox must protect.

    Attributes:
        read_only: Paths to mount read-only if they exist.
        placeholders: Paths that must be read-only even if they do not exist, each with the content of its
            placeholder file. None means a directory.
        external_repository: The Git directory outside the project, if the project is a linked worktree or a
            submodule.
    """

    read_only: set[Path] = attrs.field(factory=set)
    placeholders: dict[Path, bytes | None] = attrs.field(factory=dict)
    external_repository: Path | None = None


def find_git_paths(
    project_directory: Path, dot_git_paths: Iterable[Path], *, allow_commits: bool
) -> GitPaths:
    """Find the Git paths to protect for `dot_git_paths` and for the nearest enclosing repository.

    With `allow_commits`, the project's own `.git` directory stays writable, except for the entries through
    which Git can be made to execute a command.
    """
    protected_paths, project_dot_git = GitPaths(), project_directory / ".git"
    ancestor_dot_gits = [
        parent / ".git" for parent in project_directory.parents if os.path.lexists(parent / ".git")
    ]
    for dot_git in (*dot_git_paths, *ancestor_dot_gits[:1]):
        working_tree, (git_directory, common_directory) = dot_git.parent, _resolve_git_directories(dot_git)
        if not (allow_commits and dot_git == project_dot_git and git_directory == project_dot_git):
            protected_paths.read_only |= {dot_git, git_directory, common_directory}
        config_paths = [
            common_directory / "config",
            git_directory / "config.worktree",
            *_get_user_config_paths(),
        ]
        _add_configured_paths(protected_paths, working_tree, config_paths)
        # A hook is often a symbolic link to a script in the project, which must be read-only too.
        protected_paths.read_only.update(
            hook for hook in common_directory.glob("hooks/*") if hook.is_symlink()
        )
        for relative_path in _find_submodule_paths(working_tree, git_directory):
            submodule_directory = Path(os.path.normpath(working_tree / relative_path))
            # A submodule that is not checked out gets no `.git` placeholder, as host git would fail on it.
            if not os.path.lexists(submodule_directory):
                protected_paths.placeholders[submodule_directory] = None
            elif _is_empty_directory(submodule_directory):
                protected_paths.read_only.add(submodule_directory)
            else:
                protected_paths.placeholders[submodule_directory / ".git"] = None
        if (
            dot_git == project_dot_git
            and not common_directory.is_relative_to(project_directory)
            and _has_back_reference(git_directory, project_directory)
        ):
            protected_paths.external_repository = common_directory
    project_git_directory, _ = _resolve_git_directories(project_dot_git)
    if not os.path.isfile(project_git_directory / "HEAD"):
        # Git treats any directory that contains `HEAD` as a bare repository, and loads its `config`.
        protected_paths.placeholders |= {project_dot_git: None, project_directory / "HEAD": None}
    elif allow_commits and project_dot_git not in protected_paths.read_only:
        protected_paths.placeholders |= {
            project_dot_git / relative_path: None
            for relative_path in ("hooks", "info", "modules", "worktrees")
        }
        protected_paths.placeholders |= {
            project_dot_git / "config": b"",
            project_dot_git / "config.worktree": b"",
            project_dot_git / "commondir": b".\n",
        }
    if _is_empty_directory(project_directory / "HEAD"):
        # A killed launch left this placeholder. Listing it again removes it when this launch ends.
        protected_paths.placeholders[project_directory / "HEAD"] = None
    protected_paths.placeholders = {
        path: content
        for path, content in protected_paths.placeholders.items()
        if project_directory in path.parents
    }
    return protected_paths


def _is_empty_directory(path: Path) -> bool:
    try:
        return not path.is_symlink() and not os.listdir(path)
    except OSError:
        return False


def _read_bytes(path: Path) -> bytes:
    """Return the content of the regular file at `path`, or `b""` if it cannot be read."""
    try:
        content, _ = read_regular_file(Path("/"), path, _MAX_FILE_BYTES)
    except OSError:
        return b""
    return content


def _resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _read_text(path: Path) -> str:
    """Return the stripped text of `path` without NUL characters, or `""` if it cannot be read."""
    return os.fsdecode(_read_bytes(path)).replace("\0", "").strip()


def _resolve_git_directories(dot_git: Path) -> tuple[Path, Path]:
    """Return the per-worktree Git directory of `dot_git` and the common directory of all worktrees."""
    gitfile_text = _read_text(dot_git)
    git_directory = _resolve_path(
        dot_git.parent / gitfile_text.removeprefix("gitdir:").strip()
        if gitfile_text.startswith("gitdir:")
        else dot_git
    )
    return git_directory, _resolve_path(git_directory / _read_text(git_directory / "commondir"))


def _has_back_reference(git_directory: Path, project_directory: Path) -> bool:
    """Return whether `git_directory` names `project_directory` as its working tree.

    Without this check, a `.git` file that an agent wrote could mount any host repository in the sandbox.
    """
    if _resolve_path(git_directory / _read_text(git_directory / "gitdir")) == project_directory / ".git":
        _, common_directory = _resolve_git_directories(project_directory / ".git")
        return common_directory == git_directory.parent.parent
    is_configured_worktree = any(
        key == "worktree" and _resolve_path(git_directory / value) == project_directory
        for key, value in _parse_config(git_directory / "config")
    )
    return is_configured_worktree and not _read_text(git_directory / "commondir")


def _get_user_config_paths() -> list[Path]:
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [_resolve_path(Path.home() / ".gitconfig"), _resolve_path(config_home / "git/config")]


def _parse_config(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the lowercase key and the value of each entry in a Git config file, ignoring sections."""
    for key, value in _CONFIG_ENTRY_PATTERN.findall(_read_text(path)):
        yield key.lower(), re.sub(r"\s+[#;].*", "", value).replace('"', "")


def _add_configured_paths(protected_paths: GitPaths, working_tree: Path, config_paths: list[Path]) -> None:
    """Add the hook directories, includes and commands that `config_paths` name to `protected_paths`.

    Each included file is appended to `config_paths` and is parsed in turn.
    """
    for config_path in config_paths:
        for key, value in _parse_config(config_path):
            if key == "hookspath" and value:
                hooks_directory = _resolve_path(working_tree / os.path.expanduser(value))
                protected_paths.placeholders[hooks_directory] = None
                protected_paths.read_only.update(
                    hook for hook in hooks_directory.glob("*") if hook.is_symlink()
                )
            elif key == "path" and value and len(config_paths) < _MAX_CONFIG_FILES:
                config_paths.append(
                    included_path := _resolve_path(config_path.parent / os.path.expanduser(value))
                )
                protected_paths.placeholders[included_path] = b""
            elif key in _COMMAND_CONFIG_KEYS:
                command_tokens = (value, *re.split(r"[\s'!]+", value))
                protected_paths.read_only.update(
                    working_tree / token for token in command_tokens if os.path.isfile(working_tree / token)
                )


def _find_submodule_paths(working_tree: Path, git_directory: Path) -> set[str]:
    """Return the submodule paths in `.gitmodules` and in the index, relative to `working_tree`.

    `git status` enters each of them, even one that was never checked out.
    """
    declared_paths = {
        value for key, value in _parse_config(working_tree / ".gitmodules") if key == "path" and value
    }
    gitlink_entries = _GITLINK_ENTRY_PATTERN.findall(_read_bytes(git_directory / "index"))
    return declared_paths | {
        os.fsdecode(name)
        for flags, name in gitlink_entries
        if int.from_bytes(flags) & _PATH_LENGTH_MASK == len(name)
    }
