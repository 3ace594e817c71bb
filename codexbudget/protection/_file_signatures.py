"""Values derived from `stat` results, with which scans and watchers compare files over time."""

import os

FileSignature = tuple[int, int, int]
"""An inode number, a size and `st_ctime_ns`. It changes when a file is written, replaced or renamed."""
FileIdentity = tuple[int, int]
"""An inode number and `st_mtime_ns`. The inode number alone can be reused by an unrelated file."""


def get_file_signature(file_stat: os.stat_result) -> FileSignature:
    """Return the value that detects a change. An agent can set a file's mtime, but not its ctime."""
    return file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns


def get_file_identity(file_stat: os.stat_result) -> FileIdentity:
    """Return the value that recognizes a file after a rename. The state directory stores these values."""
    return file_stat.st_ino, file_stat.st_mtime_ns
