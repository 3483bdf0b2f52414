"""The artifact on disk: its file names, its manifest, and the zip that it travels in."""

import hashlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from kiln.errors import ArtifactError, quote
from kiln.report import Record

FORMAT_VERSION = 1

MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
LIBRARY_FILE = "kernels.so"
TVM_MODULE_FILE = "module.so"
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.json"

_FETCH_AGAIN = "Download or compile the artifact again."


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise ValueError("a file's name must lie inside the artifact")
    return name


_FileName = Annotated[str, AfterValidator(_inside)]
_CudaVersion = Annotated[str, Field(pattern=r"^[0-9]{1,4}\.[0-9]{1,4}$")]


class Checksum(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class HostRequirements(Record):
    """The least that a host needs to run the artifact."""

    target: str
    glibc: str = "2.17"
    onnxruntime: str = "1.17"
    processor: str | None = None
    """For a CUDA target, the architecture of the host's own code: x86_64 or aarch64."""
    cuda_driver: _CudaVersion | None = None
    """The CUDA version that the driver must support, on a GPU of the target's generation."""
    cuda_driver_for_ptx: _CudaVersion | None = None
    """The same on a later generation, for which the driver compiles the kernels. This is nvcc's version."""


class ShapeRange(Record):
    """The sizes that the artifact takes for one named dimension."""

    min: int = 0
    opt: int | None = None
    max: int | None = None
    """Null where the dimension is free."""
    multiple: int = 1


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    files: dict[_FileName, Checksum]
    """Every file but the manifest itself."""
    tools: dict[str, str] = Field(default_factory=dict)
    """The versions of what built it."""
    requires: HostRequirements
    shape_ranges: dict[str, ShapeRange] = Field(default_factory=dict)


class _Versioned(Record):
    format_version: int


def write_manifest(
    directory: Path,
    *,
    requires: HostRequirements,
    tools: Mapping[str, str],
    shape_ranges: Mapping[str, ShapeRange] | None = None,
) -> Manifest:
    """Seal an artifact by listing every file in `directory`. Call it last."""
    manifest = Manifest(
        files={name: Checksum.of(directory / name) for name in _files(directory) if name != MANIFEST_FILE},
        tools=dict(tools),
        requires=requires,
        shape_ranges=dict(shape_ranges or {}),
    )
    (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def read_manifest(directory: Path) -> Manifest:
    try:
        return _parse_manifest((directory / MANIFEST_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise ArtifactError(
            f"{directory} has no {MANIFEST_FILE}. Give the folder that an artifact was unpacked into."
        ) from None


def verify_checksums(directory: Path, only: Container[str] | None = None) -> Manifest:
    """Return the manifest if every file that it lists, or `only` those, are there and unchanged."""
    manifest = read_manifest(directory)
    for name, expected in manifest.files.items():
        if only is not None and name not in only:
            continue
        if not (directory / name).is_file():
            raise ArtifactError(f"The artifact lacks {quote(name)}. {_FETCH_AGAIN}")
        if Checksum.of(directory / name) != expected:
            raise ArtifactError(f"The artifact's {quote(name)} does not match its checksum. {_FETCH_AGAIN}")
    return manifest


def pack(directory: Path, zip_path: Path) -> None:
    """Zip `directory`. Equal files give equal bytes, and `zip_path` appears whole or not at all."""
    names = _files(directory)
    with tempfile.TemporaryDirectory(dir=zip_path.parent, prefix=".kiln-") as scratch:
        partial = Path(scratch, "artifact.zip")
        with zipfile.ZipFile(partial, "w") as archive:
            for name in names:
                # Stored, not deflated: nearly every byte is a weight, which barely shrinks.
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o100644 << 16
                member.file_size = (directory / name).stat().st_size  # Selects zip64 where needed.
                with (directory / name).open("rb") as source, archive.open(member, "w") as sink:
                    shutil.copyfileobj(source, sink, 1 << 20)
        partial.replace(zip_path)


def unpack(zip_path: Path, directory: Path) -> Manifest:
    """Check a zipped artifact and put it in `directory`, as `install` does."""
    with staging(directory) as scratch:
        try:
            with zipfile.ZipFile(zip_path) as archive:
                listed = _parse_manifest(archive.read(MANIFEST_FILE)).files
                archive.extractall(scratch, [*listed, MANIFEST_FILE])
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise ArtifactError(f"The zip is not a whole artifact ({error}). {_FETCH_AGAIN}") from None
        verify_checksums(scratch)
        return install(scratch, directory)


def require_room(directory: Path, names: Iterable[str] = (MODEL_FILE, LIBRARY_FILE, REPORT_FILE)) -> None:
    """Raises unless an artifact can go into `directory`. Its `model.onnx` may be the caller's original."""
    if directory.exists() and not directory.is_dir():
        raise ArtifactError(f"{directory} is a file. Name a folder for the artifact.")
    earlier = installed_files(directory)
    for name in names:
        if name not in earlier and (directory / name).exists():
            raise ArtifactError(
                f"{directory / name} exists and is not from a Kiln artifact. Move it, or use another folder."
            )


@contextmanager
def staging(directory: Path) -> Iterator[Path]:
    """A scratch folder to `install` from. Folders that were made for it go again if they stay empty."""
    require_room(directory)
    made = [folder for folder in (directory, *directory.parents) if not folder.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=directory, prefix=".kiln-") as scratch:
            yield Path(scratch).absolute()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def install(source: Path, directory: Path) -> Manifest:
    """Move the artifact in `source` into `directory`, on the same file system, replacing an earlier one.

    Files arrive by rename, because overwriting a library in place crashes a process that has it loaded.
    Files that no artifact put there are never touched.
    """
    manifest = read_manifest(source)
    names = [*manifest.files, MANIFEST_FILE]
    require_room(directory, names)
    earlier = installed_files(directory)
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(directory / name)
    for name in earlier.difference(names):
        (directory / name).unlink(missing_ok=True)
    return manifest


def installed_files(directory: Path) -> set[str]:
    try:
        return {*read_manifest(directory).files, MANIFEST_FILE}
    except ArtifactError:
        return set()


def _parse_manifest(content: bytes) -> Manifest:
    try:
        version = _Versioned.model_validate_json(content).format_version
        if version > FORMAT_VERSION:
            raise ArtifactError(
                f"The artifact has format {version}; this Kiln reads up to {FORMAT_VERSION}. Upgrade Kiln."
            )
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ArtifactError(f"{MANIFEST_FILE} is not a Kiln manifest ({reason}). {_FETCH_AGAIN}") from None


def _files(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
