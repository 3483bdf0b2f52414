"""Measure the range of activations on the samples, with ONNX Runtime's calibrator. It starts threads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from kiln.compiler.check import Reference, variants
from kiln.compiler.check.inputs import Feeds


class _Samples:
    def __init__(self, feeds: Sequence[Feeds]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feeds | None:
        return next(self._feeds, None)


def ranges_of(names: Sequence[str], reference: Reference, prefix: str, scratch: Path) -> dict[str, Any]:
    """The lowest and highest value of each float32 tensor. No name in the model starts with `prefix`."""
    from onnxruntime.quantization import create_calibrator

    model = reference.slicer().cut(names, {})
    # The calibrator watches the tensors of chosen op types, if their type is declared.
    probes = {name: f"{prefix}probe_{number}" for number, name in enumerate(names)}
    del model.graph.output[:]
    for name, probe in probes.items():
        model.graph.node.append(onnx.helper.make_node("Identity", [name], [probe]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(probe, onnx.TensorProto.FLOAT, None))
    calibrator = create_calibrator(
        variants.save_in(reference.directory, model),
        ["Identity"],
        str(scratch / "calibration.onnx"),
        use_external_data_format=True,
    )
    taken = {value.name for value in model.graph.input}
    samples = [answer.case.feeds for answer in reference.answers if answer.case.is_sample]
    calibrator.collect_data(_Samples([{n: x for n, x in each.items() if n in taken} for each in samples]))
    found = calibrator.compute_data()
    return {name: found[probe].range_value for name, probe in probes.items()}
