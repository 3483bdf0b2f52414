"""What a compiled folder holds: its models, and the files that were copied beside them."""

import os
from pathlib import Path

from pydantic import Field, ValidationError

from kiln import artifact
from kiln.base.errors import ArtifactError, quote

INDEX_FILE = "kiln_folder.json"
FORMAT_VERSION = 2  # Format 1 states no version, and has no checksums.


class Index(artifact.Listing):
    format_version: int = 1
    models: tuple[artifact.FileName, ...]
    copies: tuple[artifact.FileName, ...]
    checksums: dict[artifact.FileName, artifact.Checksum] = Field(default_factory=dict)  # of the copies

    def artifacts(self, directory: Path) -> list[artifact.Artifact]:
        return [artifact_at(directory, file) for file in self.models]


def artifact_at(directory: Path, model: str) -> artifact.Artifact:
    return artifact.Artifact((directory / model).parent, Path(model).stem)


def read_index(directory: Path) -> Index | None:
    if not os.path.isfile(path := directory / INDEX_FILE):
        return None
    try:
        index = Index.model_validate_json(path.read_bytes())
    except ValidationError:
        raise ArtifactError(f"{path} is damaged. Compile into another folder.") from None
    if index.format_version > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format {index.format_version}; this Kiln reads up to {FORMAT_VERSION}. Upgrade Kiln."
        )
    return index


def artifacts_under(path: Path) -> list[artifact.Artifact]:
    """Those of a compiled folder, which must be whole; or else those directly in a folder, or one model's."""
    artifact.require_whole(path)
    if index := read_index(path):
        if missing := [file for file in index.copies if not (path / file).is_file()]:
            raise ArtifactError(f"The folder lacks {quote(missing, 300)}. Copy or compile it again.")
        expected = {file: index.checksums[file] for file in index.copies if file in index.checksums}
        if changed := [file for file in expected if artifact.Checksum.of(path / file) != expected[file]]:
            raise ArtifactError(
                f"The folder's {quote(changed, 300)} changed after the compile. Make such changes in the "
                "original folder too, and compile again."
            )
        return index.artifacts(path)
    return (artifact.artifacts_in(path) if path.is_dir() else []) or [artifact.locate(path)]
