"""The pinned packages of the optional agents, and the lookup of host executables for bubblewrap."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import attrs

from ccxray_core.agents import AGENTS
from ccxray_core.text import escape_for_display

from ...errors import Code, SandboxError


@attrs.frozen
class AgentPackage:
    """The pinned Linux build of an agent, whose npm package has the suffix `-linux-ARCH`.

    Attributes:
        version: The pinned version.
        file: The executable's path in the Linux package. A `.br` suffix means that it is Brotli-compressed.
    """

    version: str
    file: str


AGENT_PACKAGES: Final = {
    "claude": AgentPackage("2.1.361", "claude"),
    "grok": AgentPackage("1.0.41", "bin/grok.br"),
}


def normalize_agent_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` sorted and deduplicated, without `codex`, which every sandbox has.

    Raises:
        SandboxError: A name is not a supported agent.
    """
    if unknown_names := (optional_names := set(names) - {"codex"}) - AGENT_PACKAGES.keys():
        message = f"Unknown agent {escape_for_display(min(unknown_names), 80)}."
        raise SandboxError(Code.BAD_ARGUMENT, message, f"Use codex, {' or '.join(AGENT_PACKAGES)}.")
    return tuple(sorted(optional_names))


def _find_on_path(name: str) -> Iterator[Path]:
    """Yield each executable file called `name` in the absolute directories of `PATH`."""
    directories = filter(os.path.isabs, os.get_exec_path())
    return (
        path
        for directory in directories
        if os.access(path := Path(directory, name), os.X_OK) and path.is_file()
    )


def _is_elf_binary(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
    return False


def find_node_program(name: str) -> tuple[Path, Path] | None:
    """Locate a Node program on `PATH`, such as one that nvm installed under the home directory.

    Returns:
        The path to mount and the executable's path within it, or `None` if there is no usable match.
    """
    for path in (candidate.resolve() for candidate in _find_on_path(name)):
        if _is_elf_binary(path):
            return path, path
        if node_modules := next((parent for parent in path.parents if parent.name == "node_modules"), None):
            return node_modules, path
    return None


def find_agent_executable(name: str) -> Path:
    """Return the real path of the first ELF binary called `name` on `PATH`.

    A wrapper script is not usable, because it depends on directories that are not mounted.

    Raises:
        SandboxError: `PATH` has no such binary.
    """
    candidates = list(_find_on_path(name))
    if binary := next(filter(_is_elf_binary, candidates), None):
        return binary.resolve()
    reason = (
        f"{escape_for_display(candidates[0], 400)} is only a wrapper script"
        if candidates
        else "it is not on PATH"
    )
    raise SandboxError(
        Code.SANDBOX_UNAVAILABLE,
        f"bubblewrap mounts the {name} executable from the host, but {reason}.",
        f"Install it with `npm install --global {AGENTS[name].npm_package}`, "
        "or use Docker, whose image includes it.",
    )
