"""Generate inputs that mean something, from how the graph uses them.

Ids stay within their table, masks end in zeros, lengths match the sequence, and what goes under a root or
into a divisor is positive. If the original rejects those, plainer styles follow.

The hard styles hold what a random draw never meets: ties and equal operands, constant and masked rows, or a
region of zeros. Where a model has trees or encoders, their thresholds and categories guide the draws.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from kiln.compiler.check.cases.features import Landmarks, find_landmarks, with_landmarks
from kiln.compiler.check.cases.padding import HOLES, LEFT_PADDING
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph, Node, Sizes, Value
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.frontend.partition.work import shape_at
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim

Feeds: TypeAlias = Mapping[str, Any]
Style: TypeAlias = Literal["natural", "gentle", "zeros", "ties", "constant", "silence", "thresholds"]
STYLES: tuple[Style, ...] = ("natural", "gentle", "zeros")
HARD_STYLES: tuple[Style, ...] = ("ties", "constant", "silence")
THRESHOLDS: Style = "thresholds"  # for a model with trees
# The last two have queries that see no key, whose results rounding may decide.
HARD_LABELS = (*HARD_STYLES, THRESHOLDS, LEFT_PADDING, HOLES)

_PASSES_VALUES_ON = frozenset({
    "Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
_NEEDS_POSITIVE = frozenset({
    ("Acos", 0), ("Asin", 0), ("Atanh", 0), ("BatchNormalization", 4), ("BitShift", 1),
    ("DequantizeLinear", 1), ("Div", 1), ("Log", 0), ("Mod", 1), ("Pow", 0), ("Pow", 1),
    ("QuantizeLinear", 1), ("Reciprocal", 0), ("ReduceLogSum", 0), ("Sqrt", 0),
})  # fmt: skip
# Halves are ties for rounding. Tenths are inexact, so a sum or a product of them shows how it was rounded.
_TIES = (0, 0, 0.1, 0.2, 0.3, -0.3, 0.5, -0.5, 1, 1, -1, 1.5, 2.5, -2.5)
_CONSTANTS = (3.3, 0, -0.7)
_WORDS = np.array(["the", "quick", "brown fox", "Jumps", "a", "1"], dtype=object)


@dataclass(frozen=True)
class _Use:
    tables: tuple[Dim, ...] = ()  # the sizes of the axes that it indexes
    steps: tuple[Dim, ...] = ()  # those of the recurrent ops that take it as their sequence_lens
    is_mask: bool = False
    is_length: bool = False
    is_positive: bool = False
    is_speed: bool = False  # A low one multiplies the length of what is made.


class InPlace(dict[str, Any]):
    """Feeds for a call that binds each output in `caches` to the buffer of its input."""

    def __init__(self, feeds: Mapping[str, Any], caches: Mapping[str, str]) -> None:
        super().__init__(feeds)
        self.caches = caches


@dataclass(frozen=True)
class Case:
    label: str
    dimensions: dict[str, int]
    feeds: Feeds
    is_sample: bool = False
    is_timed: bool = True

    @property
    def is_hard(self) -> bool:
        """Such a case can show a fault, but the original need not accept it or be stable on it."""
        return self.label in HARD_LABELS


class InputGenerator:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses = _find_uses(graph)
        self._landmarks = find_landmarks(graph)
        self._decoder = find_decoder(graph)
        self._declared = {value.name: value for value in graph.source.graph.inputs}

    def feeds(self, sizes: Sizes, style: Style = "natural", seed: int = 0) -> Feeds:
        random = np.random.default_rng(seed)
        sizes = {**self._graph.usual, **sizes}
        shapes = {value: shape_at(value, sizes) for value in self._uses}
        sequence = min((shape[1] for shape in shapes.values() if len(shape) > 1), default=1)
        has_real_lengths = style in ("natural", THRESHOLDS) or style in HARD_STYLES
        feeds: dict[str, Any] = {}
        for value, use in self._uses.items():
            if style == "ties":  # Inputs of one shape and use get the same values.
                random = np.random.default_rng(seed)
            if value.dtype is None:
                feeds[value.name] = _container(self._declared[value.name], style, random)
            elif use.steps and has_real_lengths:
                steps = min(dims.evaluate(size, sizes) for size in use.steps)
                feeds[value.name] = _lengths(shapes[value], steps, random).astype(value.dtype)
            elif use.is_length and has_real_lengths and "int" in value.dtype:
                feeds[value.name] = np.full(shapes[value], sequence).astype(value.dtype)
            else:
                limit = min((dims.evaluate(size, sizes) for size in use.tables), default=None)
                feeds[value.name] = _array(shapes[value], value.dtype, use, limit, style, random)
                if limit is None and value in self._landmarks:
                    feeds[value.name] = _guided(feeds[value.name], self._landmarks[value], style, random)
        if decoder := self._decoder:
            return decoder.with_lengths(feeds, sizes, decoder.padded_lengths(sizes, decoder.longest(sizes)))
        return feeds


def _guided(
    array: np.ndarray, marks: list[Landmarks], style: Style, random: np.random.Generator
) -> np.ndarray:
    """Every style keeps to the categories, as an encoder may refuse any other value."""
    marks = [each for each in marks if each.are_categories or style in ("natural", THRESHOLDS)]
    return with_landmarks(array, marks, random, at_thresholds=style == THRESHOLDS)


def _array(
    shape: tuple[int, ...],
    dtype: str,
    use: _Use,
    limit: int | None,
    style: Style,
    random: np.random.Generator,
) -> np.ndarray:
    if dtype == "string":
        return np.asarray(random.choice(_WORDS, shape), dtype=object)
    is_float = "float" in dtype
    values: Any
    if style == "zeros":
        values = np.zeros(shape)
    elif style == "gentle":
        values = random.uniform(0.1, 0.9, shape) if is_float else np.ones(shape)
    elif limit is not None:
        values = random.integers(0, max(limit, 1), shape)
    elif use.is_mask:
        values = _mask(shape, random)
    elif dtype == "bool":
        values = random.integers(0, 2, shape)
    elif use.is_speed and is_float:
        values = random.uniform(0.9, 1.3, shape)
    elif use.is_positive:
        values = random.uniform(0.1, 0.9, shape) if is_float else random.integers(1, 5, shape)
    elif is_float and style == "ties":
        values = random.choice(np.array(_TIES, np.float32), shape)
    elif is_float:
        values = random.standard_normal(shape, np.float32)
    elif dtype in ("int8", "uint8"):
        values = random.integers(0, 256, shape)
    else:
        values = random.integers(0 if dtype.startswith("u") else -8, 9, shape)
    values = np.asarray(values).astype(dtype)
    if style == "silence" and is_float and not (use.is_mask or use.is_positive) and limit is None:
        return with_zero_region(values)
    return _with_constant_rows(values, use, limit) if style == "constant" and values.size else values


def with_zero_region(values: np.ndarray) -> np.ndarray:
    """As in padded audio or a letterboxed image, whether the channels come first or last."""
    values = values.copy()
    for axis in {1, values.ndim - 1}.intersection(range(values.ndim)):
        # Just past the middle, so that the edge cuts through a kernel's tiles.
        np.moveaxis(values, axis, 0)[values.shape[axis] // 2 + 1 :] = 0
    return values


def _with_constant_rows(values: np.ndarray, use: _Use, limit: int | None) -> np.ndarray:
    """Runs of equal rows, so that an image has flat regions too. A mask hides its first row whole."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    if use.is_mask or values.dtype == bool:
        rows[0] = 0
    elif values.dtype.kind == "f" and not use.is_positive and limit is None:
        for run, constant in zip(np.array_split(rows, len(_CONSTANTS)), _CONSTANTS, strict=True):
            run[...] = constant
    else:
        rows[:] = rows[:, :1]
    return rows.reshape(values.shape)


def _mask(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Rows of ones, padded with zeros. No row is all zeros, which would make a softmax NaN."""
    if not shape or math.prod(shape) == 0:
        return np.ones(shape)
    lengths = random.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
    return np.arange(shape[-1]) < lengths


def _lengths(shape: tuple[int, ...], steps: int, random: np.random.Generator) -> np.ndarray:
    """As in a padded batch: the first sequence fills the steps, and the others at least half of them."""
    lengths = random.integers((steps + 1) // 2, steps + 1, shape)
    lengths.flat[:1] = steps
    return lengths


def _container(value: ir.Value, style: Style, random: np.random.Generator) -> Any:
    """A sequence or an optional of tensors. Other types need samples."""
    if value.dtype is None:
        return None
    shape = tuple(size if isinstance(size, int) else 2 for size in value.shape or (2,))
    dtype = "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name
    arrays = [_array(shape, dtype, _Use(), None, style, random) for _ in range(3)]
    inner = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return arrays if isinstance(inner, ir.SequenceType) else arrays[0]


def _find_uses(graph: Graph) -> dict[Value, _Use]:
    readers: dict[Value, list[tuple[Node, int]]] = {}
    for node in graph.nodes:
        for position, value in enumerate(node.inputs):
            if value is not None:
                readers.setdefault(value, []).append((node, position))
    return {value: _use(value, list(_readers_of(value, readers))) for value in graph.required_inputs}


def _readers_of(start: Value, readers: Mapping[Value, list[tuple[Node, int]]]) -> Iterator[tuple[Node, int]]:
    """The nodes that read these very numbers, however they were reshaped on the way."""
    seen, pending = {start}, [start]
    while pending:
        for node, position in readers.get(pending.pop(), ()):
            yield node, position
            if node.op_type in _PASSES_VALUES_ON and (position == 0 or node.op_type == "Concat"):
                pending += [value for value in writes(node) if value not in seen]
                seen.update(writes(node))


def _use(value: Value, readers: list[tuple[Node, int]]) -> _Use:
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", value.name).lower()))
    roles = {(node.op_type, position) for node, position in readers}
    becomes_flag = "int" in (value.dtype or "") and any(
        node.op_type == "Cast" and node.attributes.get("to") == ir.DataType.BOOL for node, _ in readers
    )
    return _Use(
        tables=tuple(size for node, position in readers for size in _indexed_sizes(node, position)),
        steps=tuple(size for node, position in readers for size in _steps(node, position)),
        is_mask="mask" in words or becomes_flag,
        is_length=bool(words & {"len", "lens", "length", "lengths"}),
        is_positive=bool(roles & _NEEDS_POSITIVE or words & {"scale", "scales", "speed", "temperature"}),
        is_speed="speed" in words,
    )


def _steps(node: Node, position: int) -> tuple[Dim, ...]:
    is_lengths = node.op_type in ("DynamicQuantizeLSTM", "GRU", "LSTM", "RNN") and position == 4
    return (x.shape or ())[:1] if is_lengths and (x := node.inputs[0]) else ()


def _indexed_sizes(node: Node, position: int) -> tuple[Dim, ...]:
    table = node.inputs[0]
    if position != 1 or table is None or not table.shape:
        return ()
    if node.op_type in ("Gather", "GatherElements", "Scatter", "ScatterElements"):
        return (table.shape[node.attributes.get("axis", 0)],)
    if node.op_type == "GatherBlockQuantized":
        return (table.shape[node.attributes.get("gather_axis", 0)],)
    if node.op_type in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        return table.shape[1:2]
    return table.shape if node.op_type in ("GatherND", "ScatterND") else ()
