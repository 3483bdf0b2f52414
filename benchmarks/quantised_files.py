"""A model in int8 as ONNX Runtime's own tools make it, for the baselines to run."""

import logging
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnxruntime import quantization as tools

from benchmarks.zoo import Feeds

_PRODUCTS = ["Gemm", "MatMul"]


class _Samples:
    def __init__(self, feeds: Sequence[Feeds]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feeds | None:
        return next(self._feeds, None)


def quantised_files(model: Path, samples: Sequence[Feeds], *, has_convolutions: bool) -> list[Path]:
    """The QDQ file of `quantize_static`, and for a transformer that of `quantize_dynamic` too.

    They are kept beside the model. Their accuracy does not count, so each is set up for speed.
    """
    static, dynamic = (model.with_suffix(f".{kind}.onnx") for kind in ("qdq", "dynamic"))
    logging.disable(logging.WARNING)  # The tools' advice.
    if not static.exists():
        # In a transformer, rounding any other tensor only adds work.
        only_operands = {"OpTypesToExcludeOutputQuantization": _PRODUCTS, "MatMulConstBOnly": True}
        tools.quantize_static(
            _without_shapes(model),
            static,
            _Samples(samples),
            activation_type=tools.QuantType.QUInt8,
            op_types_to_quantize=None if has_convolutions else _PRODUCTS,
            extra_options=None if has_convolutions else only_operands,
        )
    if has_convolutions:
        return [static]
    if not dynamic.exists():
        tools.quantize_dynamic(_without_shapes(model), dynamic)
    return [static, dynamic]


def _without_shapes(path: Path) -> onnx.ModelProto:
    """The tools transpose a Gemm's weights, and then trip over the shape that the exporter declared."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    return model
