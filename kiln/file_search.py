"""Look into a model without parsing it, which takes twice its size in memory."""

from pathlib import Path

_CHUNK = 1 << 20


def contains(path: Path, needle: bytes) -> bool:
    with path.open("rb") as file:
        window = b""
        while chunk := file.read(_CHUNK):
            window = window[-len(needle) :] + chunk
            if needle in window:
                return True
    return False
