"""Reads the weights of a mixture's experts, as a stack of matrices for each of its two layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kiln.compiler.frontend.lower.block_products import unpacked_rows
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.ir.block_weights import LONGEST_RUN, BlockWeights
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

_Sizes = tuple[int, int, int]  # experts, outputs, inputs
# CUTLASS interleaves this many columns, by pieces of this depth.
_PREPACKED_COLUMNS, _PREPACKED_DEPTH = 4, 64


@dataclass(frozen=True)
class Layer:
    weights: Tensor | BlockWeights  # as in `StackedMatMul`
    sizes: _Sizes
    bias: Tensor | None
    in_bytes: bool = False  # as in `block_matmul`

    def alternate_columns(self, first: int) -> Layer:
        def halved(x: Tensor, axis: int) -> Tensor:
            assert x.data is not None
            return constant(x.data[:, first::2] if axis else x.data[first::2])

        weights, (experts, columns, depth) = self.weights, self.sizes
        if isinstance(weights, BlockWeights):
            codes, scales, zeros = weights.codes, weights.scales, weights.zeros
            weights = replace(
                weights, codes=halved(codes, 0), scales=halved(scales, 0), zeros=zeros and halved(zeros, 0)
            )
        else:
            weights = halved(weights, 1)
        return Layer(
            weights, (experts, columns // 2, depth), self.bias and halved(self.bias, 1), self.in_bytes
        )


def is_gated(op: Operation) -> bool:
    return bool(op.node.attributes.get("activation_type") == "swiglu")


def float_layers(b: ProgramBuilder, op: Operation) -> list[Layer]:
    layers = []
    for position, sizes in zip((2, 4), _sizes(op, op.array(4).shape, 1, third=6), strict=True):
        weights = constant(op.array(position))
        b.require_shape(weights.shape, sizes, "the weights must be [experts, outputs, inputs]")
        layers.append(Layer(weights, sizes, _bias(b, op, position + 1, sizes)))
    return layers


def block_layers(
    b: ProgramBuilder, op: Operation, bits: int, block_size: int, is_prepacked: bool
) -> list[Layer]:
    """A scale for each column is one block that is as deep as the matrix."""
    if block_size and (block_size < 16 or block_size.bit_count() != 1):
        raise Unsupported("its block size is no power of two from 16 up")
    # Only the scales show the sizes of prepacked weights.
    second, in_an_element = op.array(5).shape, 8 // bits
    if is_prepacked:
        second, in_an_element = op.array(6).shape, block_size
    elif any(op.array(at).shape[:2] != op.array(at + 1).shape[:2] for at in (2, 5)):
        raise Unsupported(
            "its weights are declared as [experts, inputs, outputs], which ORT's providers read differently. "
            "Build it with qmoe_weights_prepacked=0"
        )
    layers = []
    for nth, sizes in enumerate(_sizes(op, second, in_an_element, third=8)):
        experts, columns, depth = sizes
        block = block_size or depth + -depth % LONGEST_RUN
        rows, blocks = experts * columns, -(-depth // block)
        codes = b.reshape(constant(op.array(2 + 3 * nth)), (rows, depth * bits // 8))
        if is_prepacked:
            codes = constant(_from_cutlass(op.array(2 + 3 * nth), sizes))
        codes = b.lengthen(codes, 1, (blocks * block - depth) * bits // 8)
        scales, zeros = b.reshape(constant(op.array(3 + 3 * nth)), (rows, blocks)), None
        if op.has(11 + nth):
            lead, count = (rows, blocks) if block_size else (experts, columns)
            packed = b.reshape(constant(op.array(11 + nth)), (lead, -(-count * bits // 8)))
            zeros = b.reshape(unpacked_rows(b, packed, count, bits), (rows, blocks))
        weights = BlockWeights(codes, scales, zeros, bits, block)
        layers.append(Layer(weights, sizes, _bias(b, op, 4 + 3 * nth, sizes)))
    return layers


def _sizes(op: Operation, second: tuple[int, ...], in_an_element: int, third: int) -> list[_Sizes]:
    """Of both layers, from a shape in the second. `third` is the input that holds a gate's own weights."""
    if op.has(third) or is_gated(op) != bool(op.node.attributes.get("swiglu_fusion")):
        raise Unsupported("as in ORT on a CPU, the only gate is swiglu with swiglu_fusion=1")
    if len(second) != 3 or 0 in (*second, in_an_element):
        raise Unsupported("its weights are no stack of matrices")
    experts, hidden, inner = second[0], second[1], second[2] * in_an_element
    return [(experts, inner * (1 + is_gated(op)), hidden), (experts, hidden, inner)]


def _bias(b: ProgramBuilder, op: Operation, position: int, sizes: _Sizes) -> Tensor | None:
    """GenAI's builder writes zeros where a model has none."""
    if not op.has(position):
        return None
    b.require_shape(op.array(position).shape, sizes[:2], "each column of an expert needs one bias")
    return op.tensor(position) if op.array(position).any() else None


def _from_cutlass(packed: np.ndarray[Any, Any], sizes: _Sizes) -> np.ndarray[Any, Any]:
    """Plain rows of 4-bit codes, from the layout for sm_80.

    Among 32 codes of a column, code 8q + 2a + h lies in nibble 8a + 4h + q.
    """
    experts, columns, depth = sizes
    if columns % _PREPACKED_COLUMNS or depth % _PREPACKED_DEPTH:
        raise Unsupported("its sizes do not fit the prepacked layout")
    pieces = packed.reshape(experts, -1, depth // _PREPACKED_DEPTH, _PREPACKED_COLUMNS, 2, 4, 2, 2)
    rows = np.empty((experts, columns, depth // 2), np.uint8)
    for source, target in zip(pieces, rows, strict=True):
        even, odd = (source[..., h, :].transpose(0, 2, 1, 3, 5, 4) for h in (0, 1))
        pairs = even & 0x0F | odd << 4, even >> 4 | odd & 0xF0
        target[:] = np.stack(pairs, axis=-2).reshape(target.shape)
    return rows.reshape(-1, depth // 2)
