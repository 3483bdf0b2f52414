"""What a caller hands in for a compile, be it on a server or on this host."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

from kiln.errors import InvalidModelError, InvalidSamplesError, KilnError, quote
from kiln.options import Options
from kiln.request import CompileRequest

StrPath: TypeAlias = str | os.PathLike[str]
TextOrMapping: TypeAlias = str | Mapping[str, object] | None
Progress: TypeAlias = Callable[[str, float], None]  # a stage's name, and a share from 0 to 1

UPLOAD, QUEUED, DOWNLOAD = "upload", "queued", "download"  # the stages around the compiler's own


def no_progress(stage: str, share: float) -> None:
    pass


@dataclass(frozen=True)
class Submission:
    model: Path
    samples: tuple[Path, ...]
    request: CompileRequest

    @classmethod
    def parse(
        cls,
        model: StrPath,
        shapes: TextOrMapping,
        target: str | None,
        samples: StrPath | Iterable[StrPath],
        options: Options,
    ) -> Self:
        paths = [samples] if isinstance(samples, str | os.PathLike) else samples
        return cls(
            existing_file(model, InvalidModelError, "The model"),
            tuple(existing_file(path, InvalidSamplesError, "The sample") for path in paths),
            CompileRequest.parse(shapes, target, options),
        )


def existing_file(name: StrPath, error: type[KilnError], role: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        fault = "is not a plain file" if path.exists() else "does not exist"
        raise error(f"{role} {quote(str(path), 300)} {fault}. Check its path.")
    return path
