"""The one rule for file names that come from a caller or from a model."""

import os
import re
from pathlib import PurePosixPath

_MAX_PART_BYTES = 255
_MAX_NAME_BYTES = 1024
_MAX_ARTIFACT_NAME_BYTES = 200
_DEVICE = re.compile(
    r"(?:CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(?:COM|LPT)[0-9\u00b9\u00b2\u00b3]) *", re.IGNORECASE
)


def safe_name(name: str) -> str | None:
    """The normal form of a relative path that stays inside its folder, or None for any other name."""
    path = PurePosixPath(name)
    if not name.isprintable() or path.is_absolute() or not path.parts or ".." in path.parts:
        return None
    if len(name.encode()) > _MAX_NAME_BYTES or any(len(p.encode()) > _MAX_PART_BYTES for p in path.parts):
        return None
    return str(path) if suits_this_system(str(path)) else None


def suits_this_system(name: str) -> bool:
    return os.name != "nt" or suits_windows(name)


def suits_windows(name: str) -> bool:
    """Whether Windows takes it as written, and not as a drive, a stream, a device or another name."""
    return not re.search(r'[\\:*?"<>|]', name) and not any(
        part.endswith((".", " ")) or _DEVICE.fullmatch(part.partition(".")[0]) for part in name.split("/")
    )


def is_artifact_name(name: str) -> bool:
    """Whether it can start the names of an artifact's files."""
    is_plain = safe_name(name) == name and "/" not in name and not name.startswith(".")
    return is_plain and len(name.encode()) <= _MAX_ARTIFACT_NAME_BYTES
