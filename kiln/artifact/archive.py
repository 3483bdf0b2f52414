"""The zip that an artifact travels in."""

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from kiln.artifact.installing import install_from
from kiln.artifact.layout import MANIFEST_FILE, named
from kiln.artifact.manifest import FETCH_AGAIN, Manifest, files_in, parse_manifest, verify_checksums
from kiln.artifact.output_folder import OutputFolder, taking_turn
from kiln.base.errors import ArtifactError
from kiln.spec.origin import UNKNOWN, Origin


def pack(directory: Path, zip_path: Path) -> None:
    """Zip `directory`. Equal files give equal bytes, and `zip_path` appears whole or not at all."""
    names = files_in(directory)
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
    with taking_turn(directory) as output:
        return unpack_into(output, zip_path)


def unpack_into(output: OutputFolder, zip_path: Path, origin: Origin = UNKNOWN) -> Manifest:
    scratch = output.scratch()
    try:
        with zipfile.ZipFile(zip_path) as archive:
            outer = (name for name in archive.namelist() if "/" not in name)
            own = next((name for name in outer if name.endswith(f".{MANIFEST_FILE}")), MANIFEST_FILE)
            manifest = parse_manifest(archive.read(own))
            archive.extractall(scratch, [*manifest.files, named(MANIFEST_FILE, manifest.name)])
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ArtifactError(f"The zip is not a whole artifact ({error}). {FETCH_AGAIN}") from None
    verify_checksums(scratch, manifest.name)
    return install_from(output, scratch, manifest.name, origin)
