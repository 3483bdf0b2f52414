"""Where a model expects its external-data files. Only the client and the compile child ask."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from kiln.base.errors import InvalidModelError, quote
from kiln.base.file_contents import contains
from kiln.base.file_names import safe_name

_LOCATION_KEY = b"\x0a\x08location"  # as protobuf writes it in a tensor's external_data


def locations(model: Path) -> list[str]:
    """The locations that the model names inside its own folder. The compiler reports any other fault."""
    if not contains(model, _LOCATION_KEY):
        return []
    return sorted({name for name in map(safe_name, _named_locations(model)) if name})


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
            values = (entry.value for entry in message.external_data if entry.key == "location")
            yield from (value for value in values if isinstance(value, str))  # or else it is not UTF-8
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending.extend([value] if isinstance(value, Message) else value)
