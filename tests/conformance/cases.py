"""The node cases that ship with onnx, made ready to compile."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from kiln.compiler.frontend.ort.sessions import open_session

# The suite feeds every operand. Exporters write these, which are shapes or axes, as constants.
SHAPE_OPERANDS = {
    "AffineGrid": [1],
    "BlackmanWindow": [0],
    "CenterCropPad": [1],
    "Col2Im": [1, 2],
    "ConstantOfShape": [0],
    "CumProd": [1],
    "CumSum": [1],
    "DFT": [1, 2],
    "Expand": [1],
    "HammingWindow": [0],
    "HannWindow": [0],
    "MaxUnpool": [2],
    "OneHot": [1],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Squeeze": [1],
    "STFT": [1, 3],
    "Tile": [1],
    "TopK": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
}


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float
    atol: float

    @property
    def expanded(self):
        """Whether the op has been replaced by the function that defines it."""
        return "_expanded" in self.name

    def reference(self):
        """ONNX Runtime's outputs, or None unless they are those that the standard expects."""
        try:
            outputs = open_session(self.model.SerializeToString()).run(None, self.feeds)
            self.assert_close(outputs, self.expected)
        except Exception:  # ORT's errors share no base class.
            return None
        return outputs

    def assert_close(self, actual, expected):
        """Element by element, at the suite's own tolerance."""
        if isinstance(expected, list):
            for ours, theirs in zip(actual, expected, strict=True):
                self.assert_close(ours, theirs)
        elif expected is None:
            assert actual is None
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, self.rtol, self.atol, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=expected.dtype.kind not in "OU")


def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        found = {case.name: case for case in load_model_tests(kind="node")}
    # An expanded case takes its operands under the same names as the plain one.
    return [
        _prepare(case, found.get(name.split("_expanded")[0], case)) for name, case in sorted(found.items())
    ]


def _prepare(case, plain):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = case.data_sets[0]
    feeds = {value.name: _as_numpy(data) for value, data in zip(model.graph.input, inputs, strict=True)}
    frozen = _shape_operands(plain.model)
    for value in [value for value in model.graph.input if value.name in frozen]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(value.name), value.name))
        model.graph.input.remove(value)
    return Case(case.name, model, feeds, _as_numpy(list(outputs)), case.rtol, case.atol)


def _shape_operands(model):
    names = set()
    for node in model.graph.node:
        positions = [1] if node.op_type.startswith("Reduce") else SHAPE_OPERANDS.get(node.op_type, [])
        names |= {name for position, name in enumerate(node.input) if position in positions}
    return names


def _as_numpy(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    if isinstance(data, list):
        return [_as_numpy(item) for item in data]
    return None if data is None else np.asarray(data)
