"""Real folders whose models are text, for tests of everything around the compile."""

import os
from pathlib import Path

from kiln import artifact
from kiln.folder import artifacts_under, read_source
from kiln.spec.options import Options


def write(folder, files):
    """A Path is the target of a link."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if isinstance(content, Path) else path.write_text(content)
    return folder


def tree(folder):
    """Every entry, hidden ones too, with its mode and content."""
    return {
        path.relative_to(folder).as_posix(): (
            path.lstat().st_mode,
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


def seal(folder, text, name="model"):
    """An artifact in which every file holds the text."""
    files = [file for file in artifact.USUAL_FILES if file not in ("manifest.json", "model.onnx.data")]
    write(folder, {artifact.named(file, name): text for file in (*files, "test_vectors/0/input_0.pb")})
    artifact.write_manifest(folder, requires=artifact.HostRequirements(target="aarch64"), tools={}, name=name)
    return folder


def place(member, folder):
    model = member.submission.model
    seal(folder, f"compiled {model.read_bytes()}", model.stem)


def read(source, output=None, samples=(), **more):
    return read_source(source, None, None, samples, Options(), output=output, **more)


def assemble(source, output, place=place, **more):
    folder = read(source, output, **more)
    folder.assemble(output, place)
    return folder


def verify(path):
    for each in artifacts_under(path):
        artifact.verify_checksums(each.directory, each.name)
