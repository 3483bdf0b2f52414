"""The service's files are its user's alone, unless the folder that holds them is shared by choice.

Then they get that folder's group and ACL, whatever the umask. Other users never get anything.
"""

import logging
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_ACCESS_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"

logger = logging.getLogger(__name__)


def make_folder(path: Path) -> None:
    """One that exists stays as it is."""
    if not path.is_dir():
        path.mkdir(0o700, exist_ok=True)
        _inherit(path)


def create_file(path: Path) -> BinaryIO:
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
    _inherit(path)
    return file


def reserve_file(path: Path) -> None:
    """For a file that a library would create with the umask's mode.

    One that exists is not opened, since closing it would drop SQLite's locks on it.
    """
    with suppress(FileExistsError):
        create_file(path).close()


def restrict_file(path: Path) -> None:
    if path.is_file() and _is_open(path):
        _restrict(path, path.parent)


def restrict_tree(root: Path, own: re.Pattern[str]) -> None:
    """Close the paths below `root` that match `own`, and each folder that holds nothing else."""
    root = root.resolve()

    def visit(folder: Path, above: Path) -> None:
        source = folder if _is_shared(folder) else above
        entries = list(folder.iterdir())
        ours = [e for e in entries if own.fullmatch(str(e.relative_to(root))) and not e.is_symlink()]
        for entry in ours:
            with suppress(FileNotFoundError, PermissionError):  # Just removed, or another user's.
                if _is_open(entry):
                    visit(entry, source) if entry.is_dir() else _restrict(entry, source)
        # Closing it must take from nobody what is in it, nor the way to it.
        if (
            _is_open(folder)
            and len(ours) == len(entries)
            and not _is_common(folder)
            and not any(_is_open(e) or (_is_shared(e) and not _is_shared(source)) for e in ours if e.exists())
        ):
            _restrict(folder, source)

    try:
        visit(root, root.parent)
    except OSError as error:
        logger.warning("Other users may be able to read %s: %s", root, error.strerror)


def _is_open(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IRWXO)


def _is_common(folder: Path) -> bool:
    """One that is meant for other files too, even while it holds none."""
    is_sticky = folder.stat().st_mode & stat.S_ISVTX
    return bool(is_sticky) or folder in (Path.cwd(), Path(os.path.expanduser("~")).resolve())


def _is_shared(path: Path) -> bool:
    """Whether its access was chosen, and is not just what the usual umasks give."""
    status = path.stat()
    mode, is_handed_over = status.st_mode, (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
    return bool(
        _acl(path)
        or (mode & stat.S_IRWXG and (mode & stat.S_ISGID or not mode & stat.S_IRWXO))
        or (is_handed_over and mode & stat.S_IWGRP and not mode & stat.S_IWOTH)
    )


def _acl(path: Path) -> bytes | None:
    for name in (_DEFAULT_ACL, _ACCESS_ACL):
        with suppress(OSError):
            acl = os.getxattr(path, name)
            return acl[:-6] + bytes(2) + acl[-4:]  # Its last entry is the other users', who get nothing.
    return None


def _inherit(path: Path) -> None:
    with suppress(OSError):  # Some file systems take their modes from the mount's options.
        _grant(path, path.parent, stat.S_IRWXG if path.is_dir() else stat.S_IRGRP | stat.S_IWGRP)


def _restrict(path: Path, source: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    try:
        if _is_shared(path):
            path.chmod(mode & ~stat.S_IRWXO)
        else:
            _grant(path, source, (mode | mode << 3) & stat.S_IRWXG)  # No more than a member had.
    except OSError as error:
        logger.warning("Other users can read %s, and its mode cannot be changed: %s", path, error.strerror)


def _grant(path: Path, folder: Path, most: int) -> None:
    """Give `path` the access that `folder` gives, with no group bits but those of `most`."""
    own, group = path.stat().st_mode & (stat.S_IRWXU | stat.S_ISGID), 0
    if _is_shared(folder):
        with suppress(PermissionError):  # This user is no member.
            os.chown(path, -1, folder.stat().st_gid)
            group = folder.stat().st_mode
        if acl := _acl(folder):
            os.setxattr(path, _ACCESS_ACL, acl)
            group = path.stat().st_mode  # With an ACL, the group's bits are its mask.
    path.chmod(own | (group & most))
