"""A cached artifact for a job with another `model_id`, which its manifest has to hold."""

import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from pydantic import ConfigDict

from kiln.artifact.checksums import Listing
from kiln.store.blobs import CHUNK_BYTES, Blobs
from kiln.store.files import JobFile


class _Manifest(Listing):
    """Its other fields stay as the worker wrote them, which may be of another release."""

    model_config = ConfigDict(extra="allow")

    model_id: str | None = None


def relabelled(blobs: Blobs, artifact: JobFile, manifest: str, model_id: str | None) -> JobFile:
    """A new blob, in which the member of that name has the label."""
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        old, new, edited = (Path(folder, name) for name in ("old.zip", "new.zip", "manifest"))
        blobs.fetch(artifact.blob, old)
        with zipfile.ZipFile(old) as source, zipfile.ZipFile(new, "w") as copy:
            found = _Manifest.model_validate_json(source.read(manifest))
            found.model_copy(update={"model_id": model_id}).write(edited)
            for member in source.infolist():
                content = edited.open("rb") if member.filename == manifest else source.open(member)
                with content, copy.open(member, "w") as sink:
                    shutil.copyfileobj(content, sink, CHUNK_BYTES)
        return replace(artifact, blob=blobs.put(new))
