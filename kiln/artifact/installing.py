"""Putting an artifact into a folder, in place of an earlier one and beside any other files."""

from pathlib import Path

from kiln.artifact.layout import DEFAULT_NAME, SHARED_FILES, USUAL_FILES, Artifact, named
from kiln.artifact.manifest import Manifest, all_files, manifests_in, read_manifest
from kiln.artifact.output_folder import OutputFolder, taking_turn
from kiln.artifact.ownership import files_of, make_way
from kiln.spec.origin import UNKNOWN, Origin, narrow


def require_room(output: OutputFolder, name: str | None, origin: Origin = UNKNOWN) -> None:
    """Raises for what can be known before the artifact exists. It may have any file of the earlier one."""
    directory, files = output.directory, [named(file, name) for file in USUAL_FILES]
    earlier = files_of([Artifact(directory, name or DEFAULT_NAME)], directory, files)
    make_way(directory, [*files, *earlier], earlier, origin.inputs)


def install_from(output: OutputFolder, source: Path, name: str, origin: Origin = UNKNOWN) -> Manifest:
    """`source` is in the output's scratch."""
    directory, manifest = output.directory, read_manifest(source, name)
    files = all_files(Artifact(source, name))
    shares_hook = any(each.name != name for each in manifests_in(directory))
    for file in files:
        if not (file in SHARED_FILES and shares_hook):
            narrow(source / file, origin.withheld)
    output.replace(source, files, files_of([Artifact(directory, name)], directory, files), origin.inputs)
    return manifest


def install(source: Path, directory: Path, name: str = DEFAULT_NAME) -> Manifest:
    """Move the artifact that `source` holds into `directory`, on the same file system."""
    with taking_turn(directory) as output:
        return install_from(output, source.rename(output.scratch() / "artifact"), name)
