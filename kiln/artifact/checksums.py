"""What shows that a file in a folder is still the one that Kiln wrote."""

import hashlib
import json
import os
import stat
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

from kiln.base.errors import ArtifactError, quote
from kiln.base.file_names import suits_this_system
from kiln.spec.report import Record

OWN_PREFIX = ".kiln-"  # of the lock, the scratch folder and unfinished downloads

_CHUNK = 1 << 20


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.anchor or ".." in path.parts or not path.parts or not name.isprintable():
        raise ValueError("a file's name must lie inside the artifact")
    if not suits_this_system(path.as_posix()):
        raise ValueError(f"Windows allows no file named {quote(name)}")
    if any(part.lower().startswith(OWN_PREFIX) for part in path.parts):
        raise ValueError(f"a file's name must not start with {OWN_PREFIX}")
    return path.as_posix()


FileName = Annotated[str, AfterValidator(_inside)]


class Checksum(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, *paths: Path) -> "Checksum":
        """Of several files, as `cat` would join them."""
        digest, size = hashlib.sha256(), 0
        for path in paths:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
                size += file.tell()
        return cls(size=size, sha256=digest.hexdigest())

    @classmethod
    def of_bytes(cls, content: bytes) -> "Checksum":
        return cls(size=len(content), sha256=hashlib.sha256(content).hexdigest())


class Listing(Record):
    """A file that vouches for others, and so has to vouch for itself."""

    own_sha256: str | None = None
    """Of its other fields. Earlier releases wrote none."""

    def write(self, path: Path) -> None:
        document = self.model_dump(mode="json", exclude={"own_sha256"})
        text = json.dumps({**document, "own_sha256": _digest(document)}, indent=2, ensure_ascii=False)
        path.write_bytes(f"{text}\n".encode())


def require_unedited(listing: Path) -> Checksum:
    """The checksum of a file that parses as a `Listing`."""
    content = listing.read_bytes()
    document = json.loads(content)
    if document.pop("own_sha256", None) not in (None, _digest(document)):
        raise ArtifactError(f"{listing} has changed since Kiln wrote it. Restore it, or use another folder.")
    return Checksum.of_bytes(content)


def _digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def is_reached_directly(root: Path, name: str) -> bool:
    """Whether none of the folders between `root` and the name is a link."""
    parent = PurePosixPath(name).parent
    return Path(os.path.realpath(root / parent)) == Path(os.path.realpath(root), parent)


def holds(root: Path, name: str, checksums: Collection[Checksum]) -> bool:
    """Whether a plain file with one of the checksums is there. Kiln writes no links."""
    try:
        status = (root / name).lstat()
    except OSError:
        return False
    return (
        stat.S_ISREG(status.st_mode)
        and any(each.size == status.st_size for each in checksums)
        and is_reached_directly(root, name)
        and Checksum.of(root / name) in checksums
    )


def folders_of(names: Iterable[str]) -> set[str]:
    """Every folder on the way to the names. Sorted, each comes before those inside it."""
    return {str(parent) for name in names for parent in PurePosixPath(name).parents} - {"."}
