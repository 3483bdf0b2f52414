"""Where a model expects its external-data files, and which files may be taken for them.

Only a caller's process and the compile child ask.
"""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from kiln.base.errors import InvalidModelError, quote
from kiln.base.file_contents import contains
from kiln.base.file_names import safe_name

_LOCATION_KEY = b"\x0a\x08location"  # as protobuf writes it in a tensor's external_data
_SHARED_BLOBS_MARK = ".huggingface-shared-blobs"


def locations(model: Path) -> list[str]:
    """The locations that the model names inside its own folder. The compiler reports any other fault."""
    if not (model.is_file() and contains(model, _LOCATION_KEY)):
        return []
    return sorted({name for name in map(safe_name, _named_locations(model)) if name})


def data_files(model: Path) -> tuple[str, ...]:
    """The model's locations, once each is known to have a file of the model's own.

    That is a file in the model's folder, be it a hard link, or its blob in a Hugging Face cache. If the model
    is a link, its data may be a link to the data of what it leads to. A model and its links may come from a
    stranger, so any other link could bring one of the caller's files into an upload or an artifact.
    """
    found = locations(model)
    for location in found:
        path = model.parent / location
        if not os.path.isfile(path):
            fault = "is not a plain file" if os.path.exists(path) else "does not exist"
            raise InvalidModelError(
                f"The model's data file {quote(str(path), 300)} {fault}. Put the model's data there."
            )
        real = _real(path)
        in_same_cache = real.parent.name == "blobs" and real.parent == _real(model).parent
        folders = (each.parent for each in _chain_of_links(model))
        if not in_same_cache and not any(
            _real(folder / location) == real and is_own_file(folder / location, folder) for folder in folders
        ):
            raise InvalidModelError(
                f"The model's data file {quote(str(path), 300)} is a link that leads outside the model's "
                f"folder, to {quote(str(real), 300)}. If that is its data, put a copy or a hard link there."
            )
    return tuple(found)


def is_own_file(path: Path, folder: Path) -> bool:
    """Whether the path stays in the folder, or is a link from a Hugging Face snapshot to its blobs."""
    real, place, home = _real(path), _real(path.parent), _real(folder)
    if real.is_relative_to(home):
        return True
    for repository in (each.parent for each in place.parents if each.name == "snapshots"):
        shared = repository.parent / "blobs"  # of all repositories
        is_shared = real.parent.parent == shared and os.path.exists(shared / _SHARED_BLOBS_MARK)
        if place.is_relative_to(home) and (is_shared or real.parent == repository / "blobs"):
            return True
    return False


@contextmanager
def without_links(model: Path, data: Sequence[str], scratch: Path | None = None) -> Iterator[Path]:
    """The model, or a copy with its `data_files`: onnx and ONNX Runtime refuse data behind any link."""
    home = _real(model.parent)
    is_linked = any(_real(home / name) != home / name or (home / name).stat().st_nlink > 1 for name in data)
    if not (is_linked or (data and model.is_symlink())):
        yield model
        return
    with tempfile.TemporaryDirectory(dir=scratch, prefix="kiln-") as folder:
        for name in (model.name, *data):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(home / name, Path(folder, name))
        yield Path(folder, model.name)


def _chain_of_links(path: Path) -> Iterator[Path]:
    yield path
    while path.is_symlink():
        yield (path := _real(path.parent) / path.readlink())


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def place_by_base_name(model: Path) -> list[str]:
    """Move files that lie beside the model into the subfolders that it names. curl sends only base names.

    Returns the files in the model's folder that it does not name.
    """
    folder, named = model.parent, locations(model)
    wanted: defaultdict[str, list[str]] = defaultdict(list)
    for location in named:
        if "/" not in location or not (folder / location).exists():
            wanted[PurePosixPath(location).name].append(location)
    for base_name, candidates in wanted.items():
        if base_name == model.name or not (folder / base_name).is_file():
            continue
        if len(candidates) > 1:
            raise InvalidModelError(
                f"The data file {quote(base_name)} could be {' or '.join(map(quote, candidates[:5]))}. "
                "Send each data file with its whole location as the filename."
            )
        destination = folder / candidates[0]
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            (folder / base_name).replace(destination)
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise InvalidModelError(
                f"The model's data location {quote(candidates[0])} needs a folder where another of "
                "its files is. "
                "Rename that file, or save the model with its data elsewhere."
            ) from None
    there = (
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() and path != model
    )
    return sorted(set(there).difference(named))


def _named_locations(model: Path) -> Iterator[str]:
    """Of every tensor, be it an initializer or an attribute, in a graph, a subgraph or a function."""
    import onnx
    from google.protobuf.message import DecodeError, Message

    try:
        pending: list[Message] = [onnx.load(model, format="protobuf", load_external_data=False)]
    except DecodeError:
        return
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            entries = message.external_data if message.data_location == message.EXTERNAL else ()
            values = (entry.value for entry in entries if entry.key == "location")
            yield from (value for value in values if isinstance(value, str))  # or else it is not UTF-8
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending.extend([value] if isinstance(value, Message) else value)
