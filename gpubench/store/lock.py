"""A lock on an open file, which the system releases when the process ends, however it ends."""

import errno
import os
import sys

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        # Windows keeps readers out of a locked range, so lock a byte that no profile reaches.
        os.lseek(descriptor, 2**40, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        finally:
            os.lseek(descriptor, 0, os.SEEK_SET)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def claim(descriptor: int) -> bool:
    """Locks the file until it is closed. False if another run holds it."""
    try:
        _lock(descriptor)
    except OSError as error:
        # Any other error is a file system without locks, as on some clusters: go on without one.
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True
