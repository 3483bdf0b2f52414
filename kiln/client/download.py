"""Fetch an artifact so that a broken transfer goes on where it stopped, even in a later process."""

import fcntl
import hashlib
from pathlib import Path
from typing import BinaryIO

from kiln import artifact
from kiln.base.errors import ArtifactError
from kiln.client.connection import Connection, TransientError
from kiln.spec.job import ArtifactLink
from kiln.spec.submission import DOWNLOAD, Progress


def download(
    connection: Connection, route: str, link: ArtifactLink, folder: Path, progress: Progress
) -> None:
    # Hashed again, since a server's text must not choose a path.
    partial = folder / f".kiln-{hashlib.sha256(link.sha256.encode()).hexdigest()[:16]}.part"
    with artifact.staging(folder), partial.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Two downloads into one folder take turns.

        def size() -> int:
            return file.seek(0, 2)

        try:
            # Bytes from an earlier try may be damaged, so a mismatch earns one fresh start.
            for _ in range(2):
                if size() < link.size:
                    connection.with_retries(lambda: _append(connection, route, link, file, progress), size)
                file.seek(0)
                if hashlib.file_digest(file, "sha256").hexdigest() == link.sha256:
                    artifact.unpack(Path(f"/proc/self/fd/{file.fileno()}"), folder)
                    file.truncate(0)
                    return
                file.truncate(0)
            raise ArtifactError(
                "The download does not match its SHA-256, twice. The server's copy is damaged, or "
                "something on the way alters it. Compile the model again."
            )
        finally:
            if not size():
                partial.unlink(missing_ok=True)


def _append(
    connection: Connection, route: str, link: ArtifactLink, file: BinaryIO, progress: Progress
) -> None:
    have = file.seek(0, 2)
    with connection.stream("GET", route, headers={"Range": f"bytes={have}-"} if have else {}) as response:
        if response.status_code != 206:  # A proxy may ignore Range.
            have = file.truncate(0)
        for chunk in response.iter_bytes():
            have += file.write(chunk)
            if have > link.size:
                return
            progress(DOWNLOAD, have / link.size)
    if have < link.size:
        raise TransientError(
            f"The download stopped at {have:,} of {link.size:,} bytes. Try again to resume it."
        )
