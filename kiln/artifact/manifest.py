"""The manifest: an artifact's files with their checksums, and what a host needs to run it."""

from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationError

from kiln.artifact.checksums import Checksum, FileName, Listing
from kiln.artifact.journal import require_whole
from kiln.artifact.layout import (
    DEFAULT_NAME,
    MANIFEST_FILE,
    MODEL_FILE,
    SHARED_FILES,
    Artifact,
    artifacts_in,
    named,
)
from kiln.base.errors import ArtifactError, quote
from kiln.base.file_names import is_artifact_name
from kiln.spec.external_data import locations
from kiln.spec.report import Record
from kiln.spec.request import Asked, CompileRequest
from kiln.target import CPU, Device, Target
from kiln.target.record import LINUX

FORMAT_VERSION = 2  # Format 1 is the same, without a name.

FETCH_AGAIN = "Download or compile the artifact again."


def _artifact_name(name: str) -> str:
    if not is_artifact_name(name):
        raise ValueError("its name is not one that a file can have")
    return name


_CudaVersion = Annotated[str, Field(pattern=r"^[0-9]{1,4}\.[0-9]{1,4}$")]


class HostRequirements(Record):
    """The least that a host needs to run the artifact."""

    target: str
    """Of several levels, the lowest."""
    levels: tuple[str, ...] = ()
    """Where there are several, all of them, the best last. A host needs one."""
    os: tuple[str, ...] = (LINUX,)
    """The systems that it has a library for. A host needs one."""
    glibc: str = "2.17"
    onnxruntime: str = "1.17"
    processor: str | None = None
    """For a CUDA target, the architecture of the host's own code: x86_64 or aarch64."""
    cuda_driver: _CudaVersion | None = None
    """The CUDA version that the driver must support, on a GPU of the target's generation."""
    cuda_driver_for_ptx: _CudaVersion | None = None
    """The same on a later generation, for which the driver compiles the kernels. This is nvcc's version."""
    providers: tuple[str, ...] = (CPU.provider,)
    """Those of ONNX Runtime's execution providers that it runs under. A host needs one."""

    @property
    def targets(self) -> tuple[Target, ...]:
        return tuple(map(Target.named, self.levels or [self.target]))

    @property
    def provider_device(self) -> Device:
        """The device whose execution provider suits it best."""
        device = self.targets[0].device
        return device if device.provider in self.providers else CPU


class ShapeRange(Record):
    """The sizes that the artifact takes for one named dimension."""

    min: int = 0
    opt: int | None = None
    max: int | None = None
    """Null where the dimension is free."""
    multiple: int = 1


class Manifest(Listing):
    format_version: int = FORMAT_VERSION
    name: Annotated[str, AfterValidator(_artifact_name)] = DEFAULT_NAME
    files: dict[FileName, Checksum]
    """Every file but the manifest itself."""
    tools: dict[str, str] = Field(default_factory=dict)
    """The versions of what built it."""
    requires: HostRequirements
    shape_ranges: dict[str, ShapeRange] = Field(default_factory=dict)
    source_sha256: str | None = None
    """Of the model that was compiled, with its data files. Earlier releases wrote none of these three."""
    model_id: str | None = None
    asked: Asked | None = None


class _Versioned(Record):
    format_version: int


def write_manifest(
    directory: Path,
    *,
    requires: HostRequirements,
    tools: Mapping[str, str],
    shape_ranges: Mapping[str, ShapeRange] | None = None,
    name: str = DEFAULT_NAME,
    source: Path | None = None,
    request: CompileRequest | None = None,
) -> Manifest:
    """Seal an artifact by listing every file in `directory`. Call it last."""
    own = named(MANIFEST_FILE, name)
    manifest = Manifest(
        name=name,
        files={file: Checksum.of(directory / file) for file in files_in(directory) if file != own},
        tools=dict(tools),
        requires=requires,
        shape_ranges=dict(shape_ranges or {}),
        source_sha256=source_sha256(source) if source else None,
        model_id=request.options.model_id if request else None,
        asked=request.asked() if request else None,
    )
    manifest.write(directory / own)
    return manifest


def source_sha256(model: Path) -> str:
    """Of the ONNX file followed by its data files, in the order of their names."""
    data = (model.parent / location for location in locations(model))
    return Checksum.of(model, *filter(Path.is_file, data)).sha256


def read_manifest(directory: Path, name: str = DEFAULT_NAME) -> Manifest:
    if not (path := Artifact(directory, name) / MANIFEST_FILE).is_file():
        raise ArtifactError(
            f"{directory} has no {path.name}. Give the folder that an artifact was unpacked into."
        )
    return parse_manifest(path.read_bytes())


def all_files(where: Artifact) -> dict[str, Checksum]:
    """Those that the manifest lists, and then the manifest."""
    own = where / MANIFEST_FILE
    return {**read_manifest(where.directory, where.name).files, own.name: Checksum.of(own)}


def verify_checksums(
    directory: Path, name: str = DEFAULT_NAME, only: Container[str] | None = None
) -> Manifest:
    """Return the manifest if every file that it lists, or `only` those, are there and unchanged."""
    require_whole(directory / named(MODEL_FILE, name))
    manifest = read_manifest(directory, name)
    for file, expected in manifest.files.items():
        if only is not None and file not in only:
            continue
        if not (directory / file).is_file():
            raise ArtifactError(f"The artifact lacks {quote(file)}. {FETCH_AGAIN}")
        # The last artifact to arrive in a folder brings the hook.
        others = [each.files.get(file) for each in manifests_in(directory)] if file in SHARED_FILES else []
        if Checksum.of(directory / file) not in (expected, *others):
            raise ArtifactError(f"The artifact's {quote(file)} does not match its checksum. {FETCH_AGAIN}")
    return manifest


def manifests_in(directory: Path) -> list[Manifest]:
    """Those that can be read."""
    manifests = []
    for each in artifacts_in(directory):
        with suppress(ArtifactError, PermissionError):
            manifests.append(read_manifest(directory, each.name))
    return manifests


def parse_manifest(content: bytes) -> Manifest:
    try:
        version = _Versioned.model_validate_json(content).format_version
        if version > FORMAT_VERSION:
            raise ArtifactError(
                f"The artifact has format {version}; this Kiln reads up to {FORMAT_VERSION}. Upgrade Kiln."
            )
        return Manifest.model_validate_json(content)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ArtifactError(f"{MANIFEST_FILE} is not a Kiln manifest ({reason}). {FETCH_AGAIN}") from None


def files_in(directory: Path) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
