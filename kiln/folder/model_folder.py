"""The models to compile in a folder, and how their artifacts and the other files make the new folder."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kiln import artifact
from kiln.base.errors import KilnError
from kiln.folder.index import INDEX_FILE, Index, installed_files
from kiln.spec.submission import Progress, Submission


@dataclass(frozen=True)
class Member:
    file: str  # the model's path in the folder
    submission: Submission
    data_files: tuple[str, ...]  # from the model's own folder

    @contextmanager
    def readable(self, scratch: Path) -> Iterator[Submission]:
        """onnx refuses external data behind a link, which is how a hub's cache holds it."""
        model = self.submission.model
        data = [model.parent / name for name in self.data_files]
        if not any(path.is_symlink() or path.stat().st_nlink > 1 for path in (model, *data) if data):
            yield self.submission
            return
        with tempfile.TemporaryDirectory(dir=scratch, prefix=".kiln-") as folder:
            for name in (model.name, *self.data_files):
                _copy(model.parent / name, Path(folder, name))
            yield replace(self.submission, model=Path(folder, model.name))


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    members: tuple[Member, ...]
    copies: tuple[str, ...]  # every other file, but for the models that were not chosen
    rewritten: Mapping[str, str]  # the text of those copies that change
    left_out: tuple[str, ...]  # those models

    def progress_of(self, member: Member, progress: Progress) -> Progress:
        """The share is of all the models' work."""
        done, count = self.members.index(member), len(self.members)
        return lambda stage, share: progress(stage, (done + share) / count)

    def require_room(self, directory: Path) -> None:
        models = (member.file for member in self.members)
        artifact.require_free(directory, [*models, *self.copies], installed_files(directory))

    def assemble(self, directory: Path, place: Callable[[Member, Path], object]) -> None:
        """`place` leaves a member's artifact in a folder. A failure leaves `directory` as it was."""
        self.require_room(directory)
        with artifact.staging(directory) as scratch:
            for file in self.copies:
                _copy(self.root / file, scratch / file)
            for file, text in self.rewritten.items():
                (scratch / file).write_text(text, encoding="utf-8")
            for member in self.members:
                (scratch / member.file).parent.mkdir(parents=True, exist_ok=True)
                try:
                    place(member, (scratch / member.file).parent)
                except KilnError as error:
                    message = error.message.replace(os.fspath(scratch), os.fspath(self.root))
                    raise KilnError(f"{member.file}: {message}", code=error.code) from None
            index = Index(models=tuple(member.file for member in self.members), copies=self.copies)
            (scratch / INDEX_FILE).write_text(index.model_dump_json(indent=2) + "\n", encoding="utf-8")
            artifact.move_in(scratch, directory, artifact.files_in(scratch), installed_files(directory))


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
