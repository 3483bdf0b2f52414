"""What a compiled folder holds: its models, and the files that were copied beside them."""

import os
from pathlib import Path

from pydantic import ValidationError

from kiln import artifact
from kiln.base.errors import ArtifactError, quote
from kiln.spec.report import Record

INDEX_FILE = "kiln_folder.json"


class Index(Record):
    models: tuple[artifact.FileName, ...]
    copies: tuple[artifact.FileName, ...]

    def artifacts(self, directory: Path) -> list[artifact.Artifact]:
        return [artifact.Artifact((directory / file).parent, Path(file).stem) for file in self.models]


def read_index(directory: Path) -> Index | None:
    try:
        return Index.model_validate_json((directory / INDEX_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:
        raise ArtifactError(f"{directory / INDEX_FILE} is damaged. Compile into another folder.") from None


def installed_files(directory: Path) -> set[str]:
    """All that an earlier compile put there."""
    if (index := read_index(directory)) is None:
        return set()
    files = {INDEX_FILE, *index.copies}
    for each in index.artifacts(directory):
        parent = each.directory.relative_to(directory)
        files |= {os.fspath(parent / file) for file in artifact.installed_files(each.directory, each.name)}
    return files


def artifacts_under(path: Path) -> list[artifact.Artifact]:
    """Those of a compiled folder, which must be whole; or else those directly in a folder, or one model's."""
    if path.is_dir() and (index := read_index(path)):
        if missing := [file for file in index.copies if not (path / file).is_file()]:
            raise ArtifactError(f"The folder lacks {quote(missing, 300)}. Copy or compile it again.")
        return index.artifacts(path)
    return (artifact.artifacts_in(path) if path.is_dir() else []) or [artifact.locate(path)]
