"""The converters that have been checked against ONNX Runtime, and the corrections that each one needs.

Left out on purpose:
- MaxRoiPool rounds negative ties the other way, and scans the whole image for each bin.
- RoiAlign's "max" mode interpolates before it takes the maximum, and ONNX Runtime does not.
- CumSum, MaxUnpool, the scatters, TopK, Unique and NonMaxSuppression become opaque loops.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT
from kiln.compiler.ir.expr import Tensor, equal
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported


@dataclass(frozen=True)
class Request:
    """A node as a converter is given it."""

    op_type: str
    opset: int
    operands: Mapping[int, Tensor]  # by position; those left out are missing
    attributes: Mapping[str, Any]

    def tensors(self) -> list[Tensor]:
        return [self.operands[position] for position in sorted(self.operands)]

    def require_fixed_sizes(self) -> None:
        if not all(isinstance(size, int) and size for x in self.tensors() for size in x.shape):
            raise Unsupported(f"{self.op_type} is compiled only where the shape hints fix every size")


@dataclass(frozen=True)
class Checked:
    op_type: str
    domain: str
    opsets: range
    dtypes: tuple[str, ...]  # of the first input
    attributes: Mapping[str, tuple[Any, ...] | None]
    outputs: int  # how many of the converter's results are right
    prepare: Callable[
        [ProgramBuilder, Request], Request
    ]  # declines, or corrects, what the converter gets wrong
    limits: str  # what `prepare` declines, for the docs


def _roi_align(b: ProgramBuilder, request: Request) -> Request:
    if request.attributes.get("sampling_ratio", 0) <= 0:
        raise Unsupported("RoiAlign without a sampling_ratio takes a number of samples that depends on data")
    _, boxes, images = request.tensors()
    b.require_shape(boxes.shape, (*images.shape, 4), "there must be one box for each batch index")
    # The converter shifts by half a pixel before it scales, and ONNX does so after.
    scale = request.attributes.get("spatial_scale", 1.0)
    scaled = b.compute((*images.shape, 4), lambda i: boxes[i] * scale)
    return replace(
        request,
        operands={**request.operands, 1: scaled},
        attributes={**request.attributes, "spatial_scale": 1.0},
    )


def _embed_layer_normalization(b: ProgramBuilder, request: Request) -> Request:
    request.require_fixed_sizes()
    operands = dict(request.operands)
    ids, mask = operands[0], operands.get(7)
    # ONNX Runtime counts the ones, where the converter sums; without a mask, the converter's dtype is wrong.
    operands[7] = b.map(lambda flag: equal(flag, 1).astype("int32"), mask or b.zeros(ids.shape, "int32"))
    return replace(request, operands=operands)


def _as_it_is(b: ProgramBuilder, request: Request) -> Request:
    return request


CHECKED = (
    Checked(
        "RoiAlign",
        "",
        range(10, 22),  # ONNX Runtime has no later version to check against
        ("float32",),
        {
            "coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
            "mode": ("avg",),
            "output_height": ANY_VALUE,
            "output_width": ANY_VALUE,
            "sampling_ratio": ANY_VALUE,
            "spatial_scale": ANY_VALUE,
        },
        outputs=1,
        prepare=_roi_align,
        limits="sampling_ratio above 0",
    ),
    Checked(
        "EmbedLayerNormalization",
        MICROSOFT,
        range(1, 2),
        ("int32",),
        {"epsilon": ANY_VALUE, "mask_index_type": (0, 1)},
        outputs=2,
        prepare=_embed_layer_normalization,
        limits="fixed sizes, no embedding_sum output",
    ),
    Checked("MatMulInteger16", MICROSOFT, range(1, 2), ("int16",), {}, 1, _as_it_is, limits=""),
)
