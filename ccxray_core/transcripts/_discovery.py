"""Discovery of transcript files. It runs before every report, so this module imports no parser."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Final
lazy import copy

from ..agents import AGENTS
from ..frozen_value import FrozenValue
from ..text import replace_surrogates

CODEX_SESSION_DIRECTORIES: Final = ("sessions", "archived_sessions")
CODEX_TITLES_FILENAME: Final = "session_index.jsonl"
GROK_UPDATES_FILENAME: Final = "updates.jsonl"
GROK_SUMMARY_FILENAME: Final = "summary.json"

_AGENT_BY_HOME_NAME: Final = {spec.home_directory_name.lstrip("."): spec.name for spec in AGENTS.values()}
_HOME_NAME_PATTERN: Final = re.compile(rf"\.?({'|'.join(_AGENT_BY_HOME_NAME)})(?:-(.+))?")
_TRANSCRIPT_SUFFIXES: Final = (".jsonl", ".jsonl.zst", ".jsonl.record")
# Claude Code stores tool output and memory files in these directories, beside its transcripts.
_EXCLUDED_DIRECTORIES: Final = frozenset({"memory", "tool-results"})
_MAX_DEPTH: Final = 8
_HEADER_BYTES: Final = 2_048
_UUID_LENGTH: Final = 36
# Discovery passes this default explicitly, because a `FrozenValue` is built faster from all of its fields.
_NO_SESSIONS: Final[frozenset[str]] = frozenset()


class TranscriptFile(FrozenValue):
    """One transcript file to import.

    Attributes:
        path: The file's path.
        agent: `claude`, `codex` or `grok`; or `ccxray` for a ccxray 2.x log, which has turns of all three.
        account: The name of the agent's account.
        size_bytes: The file's size.
        file_signature: A value that changes whenever the file may have new content.
        agent_home: The agent's configuration directory, which contains any files that this one refers to.
        transcribed_session_ids: For a ccxray log, the sessions that also have a transcript from their agent.
    """

    path: str
    agent: str
    account: str
    size_bytes: int
    file_signature: str
    agent_home: str = ""
    transcribed_session_ids: frozenset[str] = _NO_SESSIONS


def get_account_name(agent_home: str | os.PathLike[str]) -> str:
    """Derive an account's name from an agent's configuration directory.

    Args:
        agent_home: The directory's path.

    Returns:
        `work` for `~/.claude-work`, `default` for an agent's default directory, and otherwise the directory's
            name without leading dots.
    """
    name = replace_surrogates(Path(agent_home).name)
    match = _HOME_NAME_PATTERN.fullmatch(name)
    return (match[2] if match else name.lstrip(".")) or "default"


def find_account_directory(agent: str, account: str, transcript_paths: Iterable[str]) -> str | None:
    """Find the configuration directory of an agent's account.

    Args:
        agent: The agent's name.
        account: The account's name.
        transcript_paths: Paths of the account's transcripts, in order of preference.

    Returns:
        The agent directory that encloses the first transcript, or else `~/.AGENT-ACCOUNT`. `None` if neither
            exists.
    """
    enclosing_homes = (
        directory.parent
        for path in transcript_paths
        for directory in Path(path).parents
        if directory.name in ("projects", *CODEX_SESSION_DIRECTORIES)
    )
    conventional_home = Path(os.path.expanduser("~"), f".{agent}-{account}")
    return next(
        (
            str(directory)
            for directory in (*islice(enclosing_homes, 1), conventional_home)
            if os.path.isdir(directory)
        ),
        None,
    )


def discover_transcripts(
    environ: Mapping[str, str],
    home_directory: Path,
    imported_paths: Iterable[str] = (),
    *,
    session_id: str | None = None,
) -> list[TranscriptFile]:
    """Find the transcript files of every agent and account.

    Args:
        environ: The environment variables, which may name additional agent directories.
        home_directory: The user's home directory.
        imported_paths: The paths of earlier imports. Their sessions count as transcribed even if the files
            have been deleted.
        session_id: If set, find only the transcripts of this session and its subagents.

    Returns:
        Each file once, however many links refer to it. Originals precede their likely copies.
    """
    visited_inodes: set[tuple[int, int]] = set()
    sortable_files: list[tuple[tuple[int, float, str], TranscriptFile]] = []
    for agent, directory in _iter_agent_homes(environ, home_directory):
        account = "default" if agent == "ccxray" else get_account_name(directory)
        agent_home = os.path.realpath(directory)
        paths = (
            _iter_candidate_paths(agent, agent_home, visited_inodes)
            if session_id is None
            else _iter_session_paths(session_id, agent, agent_home, visited_inodes)
        )
        for path, depth in paths:
            try:
                file_stat = os.stat(path)
            except PermissionError:
                transcript_file = TranscriptFile(path, agent, account, 0, "denied", agent_home, _NO_SESSIONS)
                sortable_files.append(((depth, 0, path), transcript_file))
                continue
            except OSError:
                continue
            if (inode_key := (file_stat.st_dev, file_stat.st_ino)) not in visited_inodes:
                visited_inodes.add(inode_key)
                file_signature = f"{file_stat.st_size}:{file_stat.st_mtime_ns}:{file_stat.st_ctime_ns}"
                if agent == "grok":
                    summary_path = os.path.join(os.path.dirname(path), GROK_SUMMARY_FILENAME)
                    with suppress(OSError):
                        file_signature += f":{os.stat(summary_path).st_mtime_ns}"
                created_at = getattr(file_stat, "st_birthtime", file_stat.st_mtime)
                transcript_file = TranscriptFile(
                    path, agent, account, file_stat.st_size, file_signature, agent_home, _NO_SESSIONS
                )
                sortable_files.append(((depth, created_at, path), transcript_file))
    transcript_files = [transcript_file for _, transcript_file in sorted(sortable_files, key=itemgetter(0))]
    if all(transcript_file.agent != "ccxray" for transcript_file in transcript_files):
        return transcript_files
    transcribed_session_ids = frozenset(
        filter(
            None,
            map(
                _get_transcribed_session_id,
                {*imported_paths, *(transcript_file.path for transcript_file in transcript_files)},
            ),
        )
    )
    return [
        copy.replace(transcript_file, transcribed_session_ids=transcribed_session_ids)
        if transcript_file.agent == "ccxray"
        else transcript_file
        for transcript_file in transcript_files
    ]


def parse_filename_session_id(path: str) -> str:
    """Return the UUID that ends a Claude Code or Codex transcript's stem, without validating it."""
    return replace_surrogates(os.path.basename(path)).partition(".")[0][-_UUID_LENGTH:]


def _get_transcribed_session_id(path: str) -> str | None:
    """Return the id of the session whose usage is in the transcript at `path`, or `None`."""
    directory, name = os.path.split(path)
    if name != GROK_UPDATES_FILENAME:
        return parse_filename_session_id(path)
    # Older Grok versions record no usage, so their sessions do not count as transcribed.
    is_legacy_session = os.path.exists(path) and not os.path.exists(os.path.join(directory, "usage.json"))
    return None if is_legacy_session else os.path.basename(directory)


def _iter_agent_homes(environ: Mapping[str, str], home_directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the agent's name and the path of each directory that may contain transcripts."""

    def get_variable_paths(variable: str) -> list[str]:
        value = environ.get(variable, "")
        return [str(home_directory) + value[1:] if value.startswith("~/") else value] if value else []

    for entry in sorted(_list_directory(str(home_directory)) or (), key=lambda entry: entry.name):
        if entry.name.startswith(".") and (match := _HOME_NAME_PATTERN.fullmatch(entry.name)):
            yield _AGENT_BY_HOME_NAME[match[1]], entry.path
    for config_directory in [str(home_directory / ".config"), *get_variable_paths("XDG_CONFIG_HOME")]:
        yield "claude", os.path.join(config_directory, "claude")
    for spec in AGENTS.values():
        yield from ((spec.name, directory) for directory in get_variable_paths(spec.home_variable))
    for directory in [str(home_directory / ".ccxray"), *get_variable_paths("CCXRAY_HOME")]:
        yield "ccxray", os.path.join(directory, "logs")
    yield from (("ccxray", directory) for directory in get_variable_paths("LOGS_DIR"))


def _iter_candidate_paths(
    agent: str, agent_home: str, visited_inodes: set[tuple[int, int]]
) -> Iterator[tuple[str, int]]:
    """Yield each path under `agent_home` that may be a transcript, with its directory depth."""
    if agent == "claude":
        yield from walk_transcripts(os.path.join(agent_home, "projects"), visited_inodes)
    elif agent == "codex":
        for name in CODEX_SESSION_DIRECTORIES:
            yield from walk_transcripts(os.path.join(agent_home, name), visited_inodes)
        yield os.path.join(agent_home, CODEX_TITLES_FILENAME), _MAX_DEPTH
    elif agent == "grok":
        for project in _list_directory(os.path.join(agent_home, "sessions")) or ():
            yield from (
                (os.path.join(entry.path, GROK_UPDATES_FILENAME), 0)
                for entry in _list_directory(project.path) or ()
            )
    elif agent == "ccxray":
        yield os.path.join(agent_home, "index.ndjson"), 0


def _iter_session_paths(
    session_id: str, agent: str, agent_home: str, visited_inodes: set[tuple[int, int]]
) -> Iterator[tuple[str, int]]:
    """Yield each possible transcript path of `session_id` and its subagents, with its directory depth."""
    if not re.fullmatch(r"\w[\w.-]*", session_id):
        return
    if agent == "claude":
        for project in _list_directory(os.path.join(agent_home, "projects")) or ():
            yield from (
                (os.path.join(project.path, session_id + suffix), 0) for suffix in _TRANSCRIPT_SUFFIXES
            )
            yield from walk_transcripts(os.path.join(project.path, session_id), visited_inodes, 1)
    elif agent == "codex":
        # Rollout filenames sort by time, so a subagent follows its session. Its header contains `session_id`.
        rollouts = sorted(
            (os.path.basename(path), path)
            for path, _ in _iter_candidate_paths(agent, agent_home, visited_inodes)
        )
        has_found_session = False
        for name, path in rollouts:
            is_session_rollout = parse_filename_session_id(path) == session_id
            if is_session_rollout or (
                has_found_session and (name == CODEX_TITLES_FILENAME or _has_text_in_header(path, session_id))
            ):
                has_found_session = True
                yield path, 0
    elif agent == "grok":
        projects, session_ids = _list_directory(os.path.join(agent_home, "sessions")) or (), [session_id]
        for name in session_ids:
            for directory in (os.path.join(project.path, name) for project in projects):
                yield os.path.join(directory, GROK_UPDATES_FILENAME), 0
                children = _list_directory(os.path.join(directory, "subagents")) or ()
                session_ids += [child.name for child in children if child.name not in session_ids]


def _has_text_in_header(path: str, text: str) -> bool:
    """Return whether `text` occurs in the first `_HEADER_BYTES` of the file at `path`."""
    with suppress(OSError), open(path, "rb") as file:
        return text.encode() in file.read(_HEADER_BYTES)
    return False


def walk_transcripts(
    directory: str, visited_inodes: set[tuple[int, int]], depth: int = 0
) -> Iterator[tuple[str, int]]:
    """Yield each JSON Lines file under `directory`, with its depth.

    A directory that cannot be listed is yielded itself, so that the import reports the error.
    `visited_inodes` records symlinked directories, so that each is entered only once.
    """
    entries = _list_directory(directory)
    if entries is None:
        yield directory, depth
    # Visit symlinks last, so that a file is reported under its real path.
    for entry in sorted(entries or (), key=os.DirEntry.is_symlink):
        try:
            if entry.name.endswith(_TRANSCRIPT_SUFFIXES) and entry.is_file():
                yield entry.path, depth
            elif entry.is_dir() and entry.name not in _EXCLUDED_DIRECTORIES and depth < _MAX_DEPTH:
                if entry.is_symlink():
                    file_stat = entry.stat()
                    if (file_stat.st_dev, file_stat.st_ino) in visited_inodes:
                        continue
                    visited_inodes.add((file_stat.st_dev, file_stat.st_ino))
                yield from walk_transcripts(entry.path, visited_inodes, depth + 1)
        except OSError:  # A broken symlink.
            continue


def _list_directory(directory: str) -> list[os.DirEntry[str]] | None:
    """List `directory`. Return `None` if permission is denied, and an empty list on any other error."""
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except PermissionError:
        return None
    except OSError:
        return []
