"""Whether a folder can take more files."""

import errno
import os
import tempfile
from pathlib import Path

# The errors that are a disk's fault, and never that of the work which met them.
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)

_PROBE_BYTES = 4 << 20


def write_problem(folder: Path) -> str | None:
    """Why a few megabytes cannot be written there.

    It allocates them, as no count of free bytes knows quotas.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
    except OSError as error:
        return error.strerror or type(error).__name__
    return None
