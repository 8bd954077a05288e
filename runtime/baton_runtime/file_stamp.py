"""A cheap way to see that a file has changed, for those that are followed by polling."""

import os
import stat

FileStamp = tuple[int, int, int, int]


def file_stamp(path: str | os.PathLike[str]) -> FileStamp | None:
    """None for a file that has gone, and for a pipe, which can be read only once.

    It follows links, since a kubelet changes a mounted file by replacing one.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
