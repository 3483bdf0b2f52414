"""The models to compile in a folder, and how their artifacts and the other files make the new folder."""

import os
import posixpath
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kiln import artifact
from kiln.base.errors import ArtifactError, KilnError
from kiln.folder import genai
from kiln.folder.index import FORMAT_VERSION, INDEX_FILE, Index, artifact_at, read_index
from kiln.spec.origin import copy_mode, narrow, withheld_by
from kiln.spec.submission import Progress, Submission, no_progress
from kiln.target.record import LINUX, WINDOWS

_SYSTEM = WINDOWS if os.name == "nt" else LINUX


@dataclass(frozen=True)
class Member:
    file: str  # the model's path in the folder
    submission: Submission


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    members: tuple[Member, ...]
    copies: tuple[str, ...]
    not_copied: Mapping[str, str]  # everything else but the members, with the reason
    left_out: tuple[str, ...]  # of that, the models that were not chosen
    named: frozenset[str]  # the models that a GenAI config names
    stand_ins: Mapping[str, str]  # for one of those that is left out, the variant that takes its place
    inputs: tuple[Path, ...]  # what the caller passed beside the folder

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(member.file for member in self.members)

    @property
    def opens_in_genai(self) -> bool:
        return bool(self.named) and self.named <= {*self.models, *self.copies, *self.stand_ins}

    def progress_of(self, member: Member, progress: Progress) -> Progress:
        """The share is of all the models' work."""
        done, count = self.members.index(member), len(self.members)
        return lambda stage, share: progress(stage, (done + share) / count)

    def require_room(self, output: artifact.OutputFolder) -> None:
        """Raises for what can be known before the models are compiled."""
        files = [INDEX_FILE, *self.copies]
        for model in self.models:
            parent, name = posixpath.dirname(model), PurePosixPath(model).stem
            usual = artifact.free_names(artifact.USUAL_FILES, name, _under(parent, self.copies))
            files += (posixpath.join(parent, file) for file in usual.values())
        directory = output.directory
        files += artifact.files_of([artifact_at(directory, model) for model in self.models], directory, files)
        artifact.make_way(directory, files, self._earlier_files(directory, files), self._all_inputs())

    def assemble(
        self, directory: Path, place: Callable[[Member, Path], object], progress: Progress = no_progress
    ) -> None:
        """`place` leaves a member's artifact in a folder. A failure leaves `directory` as it was."""
        with artifact.taking_turn(directory, progress) as output:
            self.require_room(output)
            staged = output.scratch()
            for name in sorted(artifact.folders_of([*self.copies, *self.models])):
                (staged / name).mkdir((self.root / name).stat().st_mode & 0o777 | 0o700)
            for file in self.copies:
                shutil.copyfile(self.root / file, staged / file)
            compiled: dict[str, artifact.Checksum] = {}
            for member in self.members:
                where = self._place(member, place, output.scratch())
                parent = posixpath.dirname(member.file)
                others = (file for file in compiled if posixpath.basename(file) not in artifact.SHARED_FILES)
                where = artifact.move_beside(where, staged / parent, _under(parent, [*self.copies, *others]))
                compiled |= {posixpath.join(parent, f): each for f, each in artifact.all_files(where).items()}
            files = self._seal(staged, compiled)
            self._keep_private(staged, files, output)
            output.replace(staged, files, self._earlier_files(directory, files), self._all_inputs())

    def _place(
        self, member: Member, place: Callable[[Member, Path], object], scratch: Path
    ) -> artifact.Artifact:
        try:
            place(member, scratch)
        except KilnError as error:
            message = error.message.replace(os.fspath(scratch), os.fspath((self.root / member.file).parent))
            raise KilnError(f"{member.file}: {message}", code=error.code) from None
        return artifact.Artifact(scratch, PurePosixPath(member.file).stem)

    def _seal(self, staged: Path, compiled: Mapping[str, artifact.Checksum]) -> dict[str, artifact.Checksum]:
        """Finish the copies, and write the index. Returns every file, the index last."""
        for config in genai.configs_among(self.copies):
            libraries = _libraries(staged, self.models)
            (staged / config).write_bytes(genai.with_libraries(self.root, config, libraries, self.stand_ins))
        checksums = {file: artifact.Checksum.of(staged / file) for file in self.copies}
        for file in self.copies:
            copy_mode(self.root / file, staged / file)
        index = Index(
            format_version=FORMAT_VERSION, models=self.models, copies=self.copies, checksums=checksums
        )
        index.write(staged / INDEX_FILE)
        return {**checksums, **compiled, INDEX_FILE: artifact.Checksum.of(staged / INDEX_FILE)}

    def _keep_private(self, staged: Path, files: Collection[str], output: artifact.OutputFolder) -> None:
        """A file may be private only through its folder. A new folder takes that mode; one that is there
        keeps its own, so the files in it take the difference.
        """
        if output.is_new:
            narrow(output.directory, withheld_by([self.root]))
        for name in (".", *artifact.folders_of([*self.copies, *self.models])):
            there = output.directory / name
            if there.is_dir() and (withheld := withheld_by([self.root / name]) & ~withheld_by([there])):
                for file in _under("" if name == "." else name, files):
                    narrow(staged / name / file, withheld)

    def _earlier_files(self, directory: Path, arriving: Collection[str]) -> artifact.Earlier:
        """Of an earlier compile of a folder, and of single artifacts where the members will be."""
        artifacts, files = {artifact_at(directory, model) for model in self.models}, {}
        if index := read_index(directory):
            artifacts.update(index.artifacts(directory))
            files[INDEX_FILE] = [artifact.require_unedited(directory / INDEX_FILE)]
            files |= {file: self._replaceable_contents(directory, index, file) for file in index.copies}
            for file in sorted(set(index.copies).intersection(arriving).difference(index.checksums)):
                if (directory / file).is_file() and not artifact.holds(directory, file, files[file]):
                    raise ArtifactError(
                        f"{directory / file} differs from the original's, and the Kiln that copied it kept "
                        "no checksum to show that it is unedited. Move it, or use another folder."
                    )
        return {**files, **artifact.files_of(sorted(artifacts), directory, arriving)}

    def _replaceable_contents(self, directory: Path, index: Index, copy: str) -> list[artifact.Checksum]:
        """What Kiln wrote, or what the original folder still holds. An index of format 1 has only that."""
        known, source = [index.checksums[copy]] if copy in index.checksums else [], self.root / copy
        if os.path.isfile(source) and os.access(source, os.R_OK) and os.path.isfile(directory / copy):
            known.append(artifact.Checksum.of(source))
            if genai.configs_among([copy]) and copy in self.copies:
                content = genai.with_libraries(self.root, copy, _libraries(directory, index.models), {})
                known.append(artifact.Checksum.of_bytes(content))
        return known

    def _all_inputs(self) -> list[Path]:
        models = (path for member in self.members for path in member.submission.weights)
        originals = (self.root / file for file in (*self.copies, *self.left_out))
        return [self.root, *self.inputs, *models, *originals]


def _libraries(directory: Path, models: Iterable[str]) -> dict[str, str]:
    """Each model's for this system, if it has one."""

    def library(where: artifact.Artifact) -> Path:
        own = where / artifact.LIBRARY_FILES[_SYSTEM]
        return own if own.is_file() else where / artifact.LIBRARY_FILE

    return {model: library(artifact_at(directory, model)).name for model in models}


def _under(folder: str, files: Iterable[str]) -> set[str]:
    """Those in the folder, by their paths from it."""
    prefix = folder and f"{folder}/"
    return {file.removeprefix(prefix) for file in files if file.startswith(prefix)}
