"""The values that a classical model tells apart: its trees' thresholds and its encoders' categories.

They are traced back to the columns of the model's inputs, through the nodes that only move or scale them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.graph.trees import Mode, is_ensemble, read_ensemble
from kiln.compiler.ir.program_builder import Unsupported

_CATEGORY_LISTS = {
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("classes_strings", "keys_strings", "keys_int64s", "keys_floats", "keys_tensor"),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
}
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Imputer", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")
_SHARE_OF_NAN = 0.1


@dataclass(frozen=True)
class Landmarks:
    """Values that matter in one column of a tensor's last axis, or in all."""

    column: int | None
    values: np.ndarray
    are_categories: bool


def find_landmarks(graph: Graph) -> dict[Value, list[Landmarks]]:
    found: defaultdict[Value | None, list[Landmarks]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if own := [*_thresholds(node), *_categories(node)]:
            found[node.inputs[0]] += own
        for result in filter(None, node.outputs):
            for each in found.pop(result, ()):
                for operand, traced in _in_operands(node, result, each):
                    found[operand].append(traced)
    return {value: found[value] for value in graph.inputs if value in found}


def with_landmarks(
    array: np.ndarray, landmarks: Sequence[Landmarks], random: np.random.Generator, *, at_thresholds: bool
) -> np.ndarray:
    """Numbers lie between thresholds, or else at and beside them, among NaN. Categories are the model's."""
    table = array.reshape(-1, max(array.shape[-1], 1) if array.ndim else 1).copy()
    by_column: defaultdict[int | None, list[Landmarks]] = defaultdict(list)
    for each in landmarks:
        if (each.values.dtype == object) == (array.dtype == object):
            by_column[each.column].append(each)
    for number, column in enumerate(table.T):
        if marks := [*by_column[None], *by_column[number]]:
            with np.errstate(all="ignore"):
                column[:] = _column(marks, len(column), array.dtype, random, at_thresholds)
    return table.reshape(array.shape)


def _column(
    marks: Sequence[Landmarks], count: int, dtype: np.dtype, random: np.random.Generator, at_thresholds: bool
) -> np.ndarray:
    categories = [each.values for each in marks if each.are_categories]
    if len(categories) == len(marks) or (categories and not at_thresholds):
        return np.asarray(random.choice(np.concatenate(categories), count))
    pool = np.unique(np.concatenate([each.values for each in marks]))
    if not at_thresholds:
        ends = np.concatenate([[pool[0] - 1], pool, [pool[-1] + 1]])
        return np.asarray(np.interp(random.uniform(0, len(ends) - 1, count), range(len(ends)), ends))
    values, steps = random.choice(pool, count).astype(dtype), random.integers(-1, 2, count)
    if dtype.kind != "f":
        return np.asarray(values + steps)
    beside = np.where(steps, np.nextafter(values, (steps * np.inf).astype(dtype)), values)
    return np.where(random.random(count) < _SHARE_OF_NAN, np.nan, beside)


def _thresholds(node: Node) -> Iterator[Landmarks]:
    if not is_ensemble(node):
        return
    try:
        splits = read_ensemble(node).splits
    except Unsupported:  # The node's verdict gives the reason.
        return
    features = np.concatenate(
        [splits.features, *(splits.features[[n] * len(x)] for n, x in splits.members.items())]
    )
    values = np.concatenate([splits.thresholds, *splits.members.values()]).astype(np.float64)
    is_used = np.isfinite(values)
    is_used[: len(splits.modes)] &= splits.modes != Mode.MEMBER
    order = np.flatnonzero(is_used)[np.argsort(features[is_used])]
    columns, starts = np.unique(features[order], return_index=True)
    for column, run in zip(columns.tolist(), np.split(values[order], starts[1:]), strict=False):
        yield Landmarks(column, np.unique(run), are_categories=False)


def _categories(node: Node) -> Iterator[Landmarks]:
    for name in _CATEGORY_LISTS.get(node.op_type, ()):
        values = np.ravel(node.attributes.get(name, ()))
        is_text = values.dtype.kind in "OSU"
        if values.size and (x := node.inputs[0]) and is_text == (x.dtype == "string"):
            yield Landmarks(None, values.astype(object) if is_text else values, are_categories=True)


def _in_operands(node: Node, result: Value, marks: Landmarks) -> Iterator[tuple[Value | None, Landmarks]]:
    """Where a column cannot be followed, its values count for every column."""
    x, column = next(iter(node.inputs), None), marks.column
    anywhere = replace(marks, column=None)
    axis = node.attributes.get("axis", 0)
    is_along_columns = node.op_type == "ArrayFeatureExtractor" or axis in (-1, len(result.shape or ()) - 1)
    if node.op_type == "Concat":
        for part in node.inputs:
            width = _width(part)
            if column is None or not is_along_columns or 0 <= column < (width or 0):
                yield part, replace(marks, column=column)
            if column is not None and is_along_columns:
                column = None if width is None else column - width
    elif node.op_type in ("ArrayFeatureExtractor", "Gather"):
        indices, width = node.inputs[1] and node.inputs[1].constant, _width(x)
        if not (isinstance(indices, np.ndarray) and is_along_columns and width):
            yield x, anywhere
            return
        for index in indices.ravel()[slice(None) if column is None else slice(column, column + 1)].tolist():
            yield x, replace(marks, column=index % width)
    elif node.op_type == "Scaler" and column is not None:
        offset, scale = (
            np.resize(node.attributes.get(name, ()), column + 1)[column] for name in ("offset", "scale")
        )
        if scale:
            yield x, replace(marks, values=marks.values / scale + offset)
    elif node.op_type in _KEEP_VALUES:
        yield x, marks if _width(x) == _width(result) else anywhere


def _width(value: Value | None) -> int | None:
    return size if value and value.shape and isinstance(size := value.shape[-1], int) else None
