"""Says in a QMoE node that its weights are prepacked, where only ORT's CUDA provider takes that for granted.

GenAI's builder writes such nodes for CUDA. The reference, ORT's CPU provider, reads the same bytes as plain
rows unless the node says otherwise. To the CUDA provider both spellings mean the same.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from kiln.base.file_contents import contains
from kiln.spec.external_data import data_files
from kiln.target import CPU, Device

_LAYOUT = "weights_prepacked"
# What the CPU provider needs to read that layout: each attribute's default, and the values that it takes.
_READABLE = {
    _LAYOUT: (-1, (-1,)),
    "quant_type": (b"int", (b"int",)),
    "expert_weight_bits": (4, (4,)),
    "block_size": (0, (32, 64, 128)),
    "activation_type": (b"relu", (b"swiglu",)),
    "swiglu_fusion": (0, (1,)),
    "use_sparse_mixer": (0, (0,)),
}
_WEIGHTS, _UNREADABLE_INPUTS = (2, 5), slice(8, 14)


@contextmanager
def with_stated_layouts(model: Path, device: Device, scratch: Path | None = None) -> Iterator[Path]:
    """The model, or a copy that means on a CPU what the model means on `device`."""
    if device == CPU or (stated := _stated(model)) is None:
        yield model
        return
    with tempfile.TemporaryDirectory(dir=scratch, prefix="kiln-") as folder:
        for name in data_files(model):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.parent / name, Path(folder, name))
        Path(folder, model.name).write_bytes(stated.SerializeToString())
        yield Path(folder, model.name)


def _stated(model: Path) -> onnx.ModelProto | None:
    """None if it has no such node. Loading reports a file that is no model."""
    if not (model.is_file() and contains(model, b"QMoE")):
        return None
    try:
        proto = onnx.load_from_string(model.read_bytes())
    except DecodeError:
        return None
    columns = {each.name: each.dims[1] for each in proto.graph.initializer if len(each.dims) == 3}
    nodes = [node for node in proto.graph.node if _is_prepacked(node, columns)]
    for node in nodes:
        for attribute in [each for each in node.attribute if each.name == _LAYOUT]:
            node.attribute.remove(attribute)
        node.attribute.append(onnx.helper.make_attribute(_LAYOUT, 1))
    return proto if nodes else None


def _is_prepacked(node: onnx.NodeProto, columns: Mapping[str, int]) -> bool:
    """Prepacked weights are declared as [experts, inputs, outputs], unlike their scales."""
    if (node.domain, node.op_type) != ("com.microsoft", "QMoE") or len(node.input) < 7:
        return False
    given = {each.name: each.s or each.i for each in node.attribute}
    return (
        all(given.get(name, default) in values for name, (default, values) in _READABLE.items())
        and not any(node.input[_UNREADABLE_INPUTS])
        and any(columns.get(node.input[at]) != columns.get(node.input[at + 1]) for at in _WEIGHTS)
    )
