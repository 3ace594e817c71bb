"""The check that enforces `controls.min_free_disk_mb`."""

import os
from pathlib import Path

from ..errors import Code, Refused

_BYTES_PER_MB = 2**20


def check_free_disk_space(directory: Path, min_free_mb: int) -> None:
    """Raise `Refused` if the file system of `directory` has less than `min_free_mb` free."""
    filesystem_stats = os.statvfs(directory)
    # Skip read-only file systems, which may report no free space, and network or virtual ones with no size.
    can_fill = filesystem_stats.f_blocks and not filesystem_stats.f_flag & os.ST_RDONLY
    if (
        can_fill
        and (free_mb := filesystem_stats.f_bavail * filesystem_stats.f_frsize // _BYTES_PER_MB) < min_free_mb
    ):
        raise Refused(
            Code.DISK_LOW,
            f"The disk of {directory} has {free_mb:,} MB free, "
            f"below controls.min_free_disk_mb = {min_free_mb:,}.",
        )
