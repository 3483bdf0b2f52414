"""What a result owes to the files that it came from: it replaces none, and is as private as the model."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

# Windows has no permission bits. Python imitates some: by a read-only flag, which keeps a file from being
# removed, and by an access list that shuts other users out of all that is made in a folder of mode 0o700.
HAS_MODES = os.name != "nt"

_READERS = {stat.S_IRWXG: (stat.S_IRGRP, stat.S_IXGRP), stat.S_IRWXO: (stat.S_IROTH, stat.S_IXOTH)}


@dataclass(frozen=True)
class Origin:
    # A job is the same job whether or not its origin is known.
    inputs: tuple[Path, ...] = field(default=(), compare=False)
    withheld: int = field(default=0, compare=False)  # permission bits


UNKNOWN = Origin()


def withheld_by(paths: Iterable[Path]) -> int:
    """All the permission bits of the group, and of others, if they cannot open one of these."""
    withheld = 0
    for mode in (path.stat().st_mode for path in paths):
        for bits, (read, enter) in _READERS.items():
            if not mode & (enter if stat.S_ISDIR(mode) else read):
                withheld |= bits
    return withheld


def copy_mode(source: Path, copy: Path) -> None:
    if HAS_MODES:
        copy.chmod(source.stat().st_mode & 0o777)


def narrow(path: Path, withheld: int) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & withheld:
        path.chmod(mode & ~withheld)
