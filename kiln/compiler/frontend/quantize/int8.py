"""Quantise one node to 8 bits. Weights are symmetric, with a scale for each output channel.

The ops of com.microsoft exist in every opset, so the artifact keeps the original's.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.graph.tensors import lone_node
from kiln.compiler.frontend.quantize.splicing import BIAS, DATA, PRODUCT, Piece
from kiln.compiler.ir.short_sums import LARGEST_WEIGHT_SUM, LONGEST_RUN, peak_sums

_QUANTIZE, _DEQUANTIZE = "com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"
_LARGEST_CODE, _MIDDLE = 127, 128
_OUTLIERS, _FEWEST_CHANNELS_FOR_OUTLIERS = 8, 64
_OUTLYING = 1.5  # times the largest of the other channels
_TINY = 1e-30  # in place of a peak of 0
_AXES_AS_INPUT = 18  # the opset, for ReduceMax


@dataclass(frozen=True)
class Activations:
    """What calibration saw of a tensor. The range includes 0."""

    low: float
    high: float
    peaks: np.ndarray  # the largest magnitude at each index of the last axis


def quantise_product(node: Node, weights: np.ndarray, seen: Activations | None, *, saturates: bool) -> Piece:
    """A MatMul or Gemm. Each row of the data gets its scale in the call.

    A transformer has a few channels so large that they would round the rest of a row to nothing. Those are
    left out, and multiplied in float32.
    """
    piece, settings, data = Piece(), node.attributes, DATA
    matrix = weights.T if settings.get("transB") else weights
    if settings.get("transA"):
        data, seen = piece.add("data_rows", "Transpose", DATA), None
    outliers = _outliers(seen.peaks) if seen and len(seen.peaks) == len(matrix) else []
    ordinary = data
    if outliers:
        mask = np.isin(np.arange(len(matrix)), outliers, invert=True)
        ordinary = piece.add("data_ordinary", "Mul", data, piece.constant("data_mask", mask))
    peaks, codes, zero = _rows_as_bytes(piece, ordinary, node.opset)
    matrix_codes, scales = _as_bytes(matrix, saturates=saturates)
    operands = codes, piece.constant("weights_codes", matrix_codes, np.int8)
    factors = piece.constant("result_step", 1 / _LARGEST_CODE), piece.constant("weights_scales", scales)
    sums = piece.add(PRODUCT, "com.microsoft.MatMulIntegerToFloat", *operands, *factors, zero)
    result = piece.add("result_ordinary", "Mul", sums, peaks)
    if outliers:
        large = piece.add(
            "data_large", "Gather", data, piece.constant("data_outliers", outliers, np.int64), axis=-1
        )
        term = piece.add("result_large", "MatMul", large, piece.constant("result_rows", matrix[outliers]))
        result = piece.add("result_both", "Add", result, term)
    if (alpha := settings.get("alpha", 1)) != 1:
        result = piece.add("result_scaled", "Mul", result, piece.constant("result_alpha", alpha))
    if any(node.inputs[2:]) and (beta := settings.get("beta", 1)):
        bias = (
            BIAS if beta == 1 else piece.add("result_bias", "Mul", BIAS, piece.constant("result_beta", beta))
        )
        piece.add("result_biased", "Add", result, bias)
    return piece.finished()


def quantise_convolution(
    node: Node, weights: np.ndarray, seen: Activations | None, *, saturates: bool
) -> Piece:
    """The image has one calibrated scale. The sums stay in float32 until another node needs bytes."""
    if seen is None or not np.isfinite([seen.low, seen.high]).all():
        raise ValueError("on the samples, its input is not finite")
    piece, step = Piece(), max((seen.high - seen.low) / 255, _TINY)
    zero = piece.constant("data_zero_point", round(-seen.low / step), np.uint8)
    # QuantizeLinear would divide, which takes longer than a shallow convolution does.
    steps = piece.add("data_steps", "Mul", DATA, piece.constant("data_inverse_step", 1 / step))
    codes = piece.add("data_pixels", _QUANTIZE, steps, piece.constant("data_one", 1), zero)
    image = piece.add("data_image", _DEQUANTIZE, codes, piece.constant("data_step", step), zero)
    filter_codes, scales = _as_bytes(weights.T, saturates=saturates)
    filters = piece.add(
        "weights_filters",
        _DEQUANTIZE,
        piece.constant("weights_codes", filter_codes.T, np.int8),
        piece.constant("weights_scales", scales),
        piece.constant("weights_zeros", np.zeros(len(scales)), np.int8),
        axis=0,
    )
    piece.add(PRODUCT, "Conv", image, filters, *([BIAS] if any(node.inputs[2:]) else []))
    piece.nodes[-1].attribute.extend(lone_node(node).attribute)
    return piece.finished()


def quantise_table(node: Node, table: np.ndarray) -> Piece:
    """A Gather, with a scale for each slice that it can take."""
    piece, axis = Piece(), node.attributes.get("axis", 0) % table.ndim
    peaks = _finite(abs(table).max(tuple(each for each in range(table.ndim) if each != axis), keepdims=True))
    scales = np.maximum(peaks / _LARGEST_CODE, _TINY)
    codes = piece.constant("weights_codes", np.rint(table / scales), np.int8)
    steps = piece.add("result_steps", "Gather", piece.constant("weights_scales", scales), DATA, axis=axis)
    rows = piece.add(PRODUCT, "Gather", codes, DATA, axis=axis)
    piece.add("result_rows", "Mul", piece.add("result_floats", "Cast", rows, to=TensorProto.FLOAT), steps)
    return piece.finished()


def _outliers(peaks: np.ndarray) -> list[int]:
    if len(peaks) < _FEWEST_CHANNELS_FOR_OUTLIERS:
        return []
    order = np.argsort(-peaks, kind="stable")
    stands_out = peaks[order[0]] > _OUTLYING * peaks[order[_OUTLIERS]]
    return sorted(order[:_OUTLIERS].tolist()) if stands_out else []


def _rows_as_bytes(piece: Piece, data: str, opset: int) -> tuple[str, str, str]:
    """Each row's peak, the codes, and their zero point."""
    magnitudes = piece.add("data_magnitudes", "Abs", data)
    if opset < _AXES_AS_INPUT:
        largest = piece.add("data_largest", "ReduceMax", magnitudes, axes=[-1])
    else:
        largest = piece.add(
            "data_largest", "ReduceMax", magnitudes, piece.constant("data_axes", [-1], np.int64)
        )
    peaks = piece.add("data_peaks", "Add", largest, piece.constant("data_tiny", _TINY))
    factors = piece.add("data_factors", "Div", piece.constant("data_largest_code", _LARGEST_CODE), peaks)
    scaled, zero = (
        piece.add("data_scaled", "Mul", data, factors),
        piece.constant("data_middle", _MIDDLE, np.uint8),
    )
    return peaks, piece.add("data_codes", _QUANTIZE, scaled, piece.constant("data_one", 1), zero), zero


def _as_bytes(weights: np.ndarray, *, saturates: bool) -> tuple[np.ndarray, np.ndarray]:
    """The codes of [..., K, N], and each column's scale. With `saturates`, they keep short sums exact."""
    scales = _finite(abs(weights).max(tuple(range(weights.ndim - 1)))) / _LARGEST_CODE
    if saturates:  # Rounding adds up to a half to each of a run's weights, of which a step has two.
        scales = np.maximum(scales, peak_sums(weights, LONGEST_RUN) / (LARGEST_WEIGHT_SUM - LONGEST_RUN))
    scales = np.maximum(scales, _TINY)
    return np.rint(weights / scales).astype(np.int8), scales


def _finite(peaks: np.ndarray) -> np.ndarray:
    if not np.isfinite(peaks).all():
        raise ValueError("its weights are not finite")
    return peaks
