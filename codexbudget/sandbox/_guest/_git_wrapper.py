"""The `git` wrapper inside the sandbox, which hides masked and shadowed paths from git.

Without it, git reports masked files as emptied and the contents of masked or shadowed directories as deleted.
The wrapper runs git on a temporary copy of the index in which those entries have the skip-worktree bit, with
an excludes file for the untracked ones, so git neither reports nor commits them. Changes to the copy are
written back with those bits cleared, because the host's git must never see them.

This file runs as a script for every git command, so it imports only the standard library.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
# These subcommands ignore the working tree, or create another one that must not inherit the index copy.
_PASSTHROUGH_SUBCOMMANDS = (
    "clone init worktree config rev-parse rev-list log show cat-file branch remote tag version"
)
_READ_ONLY_SUBCOMMANDS = "status diff describe ls-files diff-files diff-index grep blame"
_LOCK_TIMEOUT_SECONDS = 10
_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Repository:
    """Runs git commands on one repository, with `GIT_INDEX_FILE` set to `index_path`."""

    def __init__(self, git_path: str, work_tree: str, git_directory: str, index_path: str) -> None:
        self._argv_prefix = [git_path, "-C", work_tree, "--git-dir", git_directory, "--literal-pathspecs"]
        self.environment = {**os.environ, "GIT_INDEX_FILE": index_path}

    def run_git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        """Run git with `arguments` and return its stdout. Raise `CalledProcessError` if it fails."""
        argv = [*self._argv_prefix, *arguments]
        return subprocess.run(
            argv, input=stdin, env=self.environment, stdout=subprocess.PIPE, check=True
        ).stdout

    def list_index_entries(self, paths: list[str]) -> dict[bytes, bytes]:
        """Map each index entry under `paths` to its tag: `H` if ordinary, `S` if skip-worktree."""
        entries = self.run_git("ls-files", "-t", "-z", "--", *paths).split(b"\0")[:-1]
        return {entry[2:]: entry[:1] for entry in entries}

    def update_index(self, option: str, paths: list[bytes]) -> None:
        """Run `git update-index` with `option` on `paths`, unless `paths` is empty."""
        if paths:
            self.run_git("update-index", "--no-split-index", option, "-z", "--stdin", stdin=b"\0".join(paths))


def _find_hidden_paths(work_tree: str, shadowed_directories: list[str]) -> list[str]:
    """Return the masked and shadowed paths below `work_tree`, relative to it.

    The mount table is read on every call, because a mask moves with a renamed parent directory and is
    detached from a file that is replaced.
    """
    with open("/proc/self/mountinfo", "rb") as mountinfo:
        rows = [line.split(b" ") for line in mountinfo]
    escaped_paths = (row[4] for row in rows if row[5].startswith(b"ro"))
    mount_points = (
        os.fsdecode(re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), path))
        for path in escaped_paths
    )
    masked_paths = (path for path in mount_points if path.startswith(f"{work_tree}/") and _is_empty(path))
    return [
        path[len(work_tree) + 1 :]
        for path in (*masked_paths, *shadowed_directories)
        if path.startswith(f"{work_tree}/")
    ]


def _is_empty(path: str) -> bool:
    with suppress(OSError):
        return not (os.listdir(path) if os.path.isdir(path) else os.path.getsize(path))
    return False


def _write_excludes_file(repository: Repository, paths: list[str], output_path: str) -> list[str]:
    """Write the user's ignore patterns and `paths` to `output_path`. Return git options that use it."""
    default_excludes_path = os.path.expanduser("~/.config/git/ignore")
    user_excludes_path = repository.run_git(
        "config", "--path", "--default", default_excludes_path, "core.excludesFile"
    ).rstrip(b"\n")
    with open(output_path, "wb") as output_file:
        with suppress(OSError), open(user_excludes_path, "rb") as user_excludes_file:
            output_file.write(user_excludes_file.read())
        for path in paths:
            output_file.write(os.fsencode("\n/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?")))
    return ["-c", f"core.excludesFile={output_path}"]


def _get_file_signature(path: str) -> tuple[int, int] | None:
    """Return the inode and ctime of `path`, or `None` if `os.stat` fails."""
    with suppress(OSError):
        return (file_stat := os.stat(path)).st_ino, file_stat.st_ctime_ns
    return None


@contextmanager
def _lock_index(index_path: str) -> Iterator[None]:
    """Hold git's own `index.lock`, so that changes staged by a concurrent git are not overwritten.

    Raise `FileExistsError` if the lock is still held after `_LOCK_TIMEOUT_SECONDS`.
    """
    lock_path, deadline = f"{index_path}.lock", time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        try:
            os.close(os.open(lock_path, os.O_CREAT | os.O_EXCL, 0o666))
            break
        except FileExistsError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    try:
        yield
    finally:
        os.unlink(lock_path)


def _run_forwarding_signals(argv: list[str], environment: dict[str, str]) -> int:
    """Run `argv`, forward termination signals to it, and return its shell-style exit status."""
    with subprocess.Popen(argv, env=environment, close_fds=False) as process:
        # Forward the signal and keep waiting, so that git's changes so far are still written to the index.
        for signal_number in _TERMINATION_SIGNALS:
            signal.signal(signal_number, lambda signal_number, _frame: process.send_signal(signal_number))
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def main(shadowed_directories: list[str], arguments: list[str]) -> int:
    """Run git with `arguments`, hiding masked paths and `shadowed_directories`. Return its exit status.

    If there is nothing to hide, git replaces this process and the function does not return.
    """
    git_path = shutil.which("git", path="/usr/local/bin:/usr/bin:/bin")
    if git_path is None:
        sys.exit("git is not installed on the host whose programs this sandbox mounts. Install it there.")
    subcommand_index = 0
    while subcommand_index < len(arguments) and arguments[subcommand_index].startswith("-"):
        subcommand_index += 2 if arguments[subcommand_index] in _OPTIONS_WITH_VALUE else 1
    subcommand, repository_paths = "".join(arguments[subcommand_index : subcommand_index + 1]), []
    if (
        subcommand
        and subcommand not in _PASSTHROUGH_SUBCOMMANDS.split()
        and "GIT_INDEX_FILE" not in os.environ
    ):
        rev_parse_argv = [
            git_path,
            *arguments[:subcommand_index],
            "rev-parse",
            "--show-toplevel",
            "--absolute-git-dir",
        ]
        output = subprocess.run(rev_parse_argv, capture_output=True).stdout
        repository_paths = os.fsdecode(output).split("\n")[:-1]
    if len(repository_paths) != 2 or not (
        hidden_paths := _find_hidden_paths(repository_paths[0], shadowed_directories)
    ):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(git_path, [git_path, *arguments])

    work_tree, git_directory = repository_paths
    index_path, is_read_only = f"{git_directory}/index", subcommand in _READ_ONLY_SUBCOMMANDS.split()
    can_modify_index = not is_read_only and os.access(git_directory, os.W_OK)
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, lambda signal_number, _frame: sys.exit(128 + signal_number))
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        _lock_index(index_path) if can_modify_index else nullcontext(),
    ):
        repository = Repository(
            git_path, work_tree, git_directory, index_copy_path := f"{scratch_directory}/index"
        )
        with suppress(FileNotFoundError):
            shutil.copy2(index_path, index_copy_path)
        entries_before = repository.list_index_entries(hidden_paths)
        repository.update_index(
            "--skip-worktree", [name for name, tag in entries_before.items() if tag == b"H"]
        )
        initial_signature = _get_file_signature(index_copy_path)
        if not (can_modify_index or is_read_only):
            # Use the real, read-only index so that git fails. A change to the copy would appear to succeed.
            del repository.environment["GIT_INDEX_FILE"]
        options = _write_excludes_file(repository, hidden_paths, f"{scratch_directory}/ignore")
        exit_status = _run_forwarding_signals([git_path, *options, *arguments], repository.environment)
        if can_modify_index and _get_file_signature(index_copy_path) != initial_signature:
            entries_after = repository.list_index_entries(
                hidden_paths + _find_hidden_paths(work_tree, shadowed_directories)
            )
            newly_skipped_paths = [
                name
                for name, tag in entries_after.items()
                if tag == b"S" and entries_before.get(name) != b"S"
            ]
            repository.update_index("--no-skip-worktree", newly_skipped_paths)
            if subcommand in ("add", "stage"):
                repository.update_index(
                    "--force-remove", [name for name in entries_after if name not in entries_before]
                )
            # `copy2` preserves the index's mtime, from which git determines the files that it must reread.
            os.replace(shutil.copy2(index_copy_path, f"{index_path}.new"), index_path)
    return exit_status


if __name__ == "__main__":
    separator_index = sys.argv.index("--")
    try:
        sys.exit(main(sys.argv[1:separator_index], sys.argv[separator_index + 1 :]))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"git: cannot use the index: {error}")
