"""What a caller hands in for a compile, be it on a server or on this host."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from typing_extensions import Self

from kiln.base.errors import InvalidHintsError, InvalidModelError, InvalidSamplesError, KilnError, quote
from kiln.spec.external_data import data_files
from kiln.spec.options import MAX_OPTIONS_LENGTH, Options
from kiln.spec.origin import Origin, withheld_by
from kiln.spec.request import CompileRequest

StrPath: TypeAlias = str | os.PathLike[str]
TextOrMapping: TypeAlias = str | Mapping[str, object] | None
Shapes: TypeAlias = TextOrMapping | os.PathLike[str]  # hints, or a file of them, such as a shape log
Target: TypeAlias = str | Sequence[str] | None
Progress: TypeAlias = Callable[[str, float], None]  # a stage's name, and a share from 0 to 1

UPLOAD, QUEUED, DOWNLOAD = "upload", "queued", "download"  # the stages around the compiler's own


def no_progress(stage: str, share: float) -> None:
    pass


@dataclass(frozen=True)
class Submission:
    model: Path
    samples: tuple[Path, ...]
    request: CompileRequest
    data: tuple[str, ...] = ()  # the locations of a caller's data files
    settings: tuple[Path, ...] = ()  # the files that the hints and the options came from

    @property
    def weights(self) -> list[Path]:
        return [self.model, *(self.model.parent / location for location in self.data)]

    @property
    def origin(self) -> Origin:
        inputs = (*self.weights, *self.samples, *self.settings)
        return Origin(tuple(map(Path.absolute, inputs)), withheld_by(self.weights))

    @classmethod
    def parse(
        cls,
        model: StrPath,
        shapes: Shapes,
        target: Target,
        samples: StrPath | Iterable[StrPath],
        options: Options,
        settings: Iterable[Path] = (),
    ) -> Self:
        path = existing_file(model, InvalidModelError, "The model")
        given, request = (
            sample_files(samples),
            CompileRequest.parse(read_hints(shapes), target, options, path.stem),
        )
        return cls(path, given, request, data_files(path), tuple(settings))


def sample_files(samples: StrPath | Iterable[StrPath]) -> tuple[Path, ...]:
    paths = [samples] if isinstance(samples, str | os.PathLike) else samples
    return tuple(existing_file(path, InvalidSamplesError, "The sample") for path in paths)


def read_hints(shapes: Shapes) -> TextOrMapping:
    return read_text(shapes, "shapes", InvalidHintsError) if isinstance(shapes, os.PathLike) else shapes


def read_text(path: StrPath, reader: str, error: type[KilnError]) -> str:
    """A file of hints or options."""
    name = quote(os.fspath(path), 300)
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(MAX_OPTIONS_LENGTH + 1)  # Enough for the parsers to see that it is too long.
    except UnicodeDecodeError:
        raise error(f"{reader} cannot read {name}: it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as fault:
        raise error(f"{reader} cannot read {name}: {fault.strerror}.") from None
    if not text.strip():
        raise error(f"{reader} found nothing in {name}. Fill the file in, or leave it out.")
    return text


def existing_file(name: StrPath, error: type[KilnError], role: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        fault = "is not a plain file" if path.exists() else "does not exist"
        raise error(f"{role} {quote(str(path), 300)} {fault}. Check its path.")
    return path
