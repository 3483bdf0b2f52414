"""Where a model expects its external-data files. Only the command line and the compile child ask."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError, Message

from kiln.errors import InvalidModelError, quote
from kiln.file_names import safe_name


def locations(model: Path) -> list[str]:
    """The locations that the model names inside its own folder. The compiler reports any other fault."""
    try:
        proto = onnx.load(model, format="protobuf", load_external_data=False)
    except DecodeError:
        return []
    named = {
        entry.value for tensor in _tensors(proto) for entry in tensor.external_data if entry.key == "location"
    }
    return sorted({name for name in map(safe_name, named) if name})


def place_by_base_name(model: Path) -> None:
    """Move files that lie beside the model into the subfolders that it names. curl sends only base names."""
    folder = model.parent
    wanted: defaultdict[str, list[str]] = defaultdict(list)
    for location in locations(model):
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
        destination.parent.mkdir(parents=True, exist_ok=True)
        (folder / base_name).replace(destination)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor, be it an initializer or an attribute, in a graph, a subgraph or a function."""
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending.extend([value] if isinstance(value, Message) else value)
