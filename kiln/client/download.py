"""Fetch an artifact so that a broken transfer goes on where it stopped, even in a later process."""

import os
from pathlib import Path
from typing import BinaryIO

from kiln import artifact
from kiln.base.errors import ArtifactError
from kiln.client.connection import Connection, TransientError
from kiln.spec.job import ArtifactLink
from kiln.spec.submission import DOWNLOAD, Progress


def download(
    connection: Connection, route: str, link: ArtifactLink, output: artifact.OutputFolder, progress: Progress
) -> Path:
    """The whole zip, in the output's scratch."""
    partial = output.partial_download(link.sha256)
    if os.path.lexists(partial) and not _is_plain(partial):
        raise ArtifactError(f"{partial} is a link or a folder, and not Kiln's unfinished download. Move it.")
    try:
        # Bytes from an earlier try may be damaged, so a mismatch earns one fresh start.
        for _ in range(2):
            _complete(connection, route, link, partial, progress)
            if artifact.Checksum.of(partial).sha256 == link.sha256:
                return partial.rename(output.scratch() / "artifact.zip")
            partial.unlink()
    finally:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()
    raise ArtifactError(
        "The download does not match its SHA-256, twice. The server's copy is damaged, or "
        "something on the way alters it. Compile the model again."
    )


def _is_plain(path: Path) -> bool:
    return not path.is_symlink() and path.is_file() and path.stat().st_nlink <= 1


def _complete(
    connection: Connection, route: str, link: ArtifactLink, partial: Path, progress: Progress
) -> None:
    partial.touch(0o600)
    with partial.open("ab") as file:
        if file.seek(0, 2) < link.size:
            connection.with_retries(
                lambda: _append(connection, route, link, file, progress), lambda: file.seek(0, 2)
            )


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
