"""The preprocessors and linear models of ai.onnx.ml."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import ANY_VALUE, ML, pointwise, rule
from kiln.compiler.frontend.lower.rules.gathering import fetch, require_filled
from kiln.compiler.frontend.lower.rules.normalization import softmax_along
from kiln.compiler.frontend.lower.rules.reductions import (
    nan_as_loser,
    position_of_extreme,
    reduce_l1,
    reduce_sum_square,
)
from kiln.compiler.frontend.lower.scalars import at_least, finite_range
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import FLOATS, Expr, Tensor, call, equal, index_value, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, constant

FEATURES = ("float32", "float64", "int32", "int64")


@pointwise("Binarizer", domain=ML, dtypes=("float32",))
def binarize(x: Expr, *, threshold: float = 0.0) -> Expr:
    return (x > threshold).astype(x.dtype)


@rule("ArrayFeatureExtractor", domain=ML, dtypes=FEATURES)
def extract_features(b: ProgramBuilder, op: Operation) -> Tensor:
    x, indices = op.tensors()
    rows, columns = b.reshape(x, (*op.shape[:-1], x.shape[-1])), b.reshape(indices, op.shape[-1:])
    require_filled(b, x.shape[-1:], indices)
    return b.compute(op.shape, lambda i: fetch(rows, i, {rows.rank - 1: columns[i[-1]]}, wraps=False))


@rule("Imputer", domain=ML, dtypes=FEATURES)
def imputer(
    b: ProgramBuilder,
    op: Operation,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    x = op.tensor(0)
    is_float = x.dtype in FLOATS
    imputed = np.array(imputed_value_floats if is_float else imputed_value_int64s, x.dtype)
    replaced = replaced_value_float if is_float else replaced_value_int64
    if x.rank not in (1, 2) or not imputed.size:
        raise Unsupported("it needs a vector or a matrix, and values of that type to impute")
    # Unless there is one for each feature, ORT takes the first for all.
    stride = 1 - dims.minimum(dims.maximum(x.shape[-1] - imputed.size, imputed.size - x.shape[-1]), 1)
    table = constant(imputed)

    def element(i: Shape) -> Expr:
        is_missing = call("isnan", x[i]) if math.isnan(replaced) else equal(x[i], replaced)
        return select(is_missing, table[i[-1] * stride], x[i])

    return b.compute(x.shape, element)


@rule("OneHotEncoder", domain=ML, dtypes=FEATURES)
def one_hot_encoder(
    b: ProgramBuilder, op: Operation, *, cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Tensor:
    """Floats are truncated. Without `zeros`, an unknown category fails the call as an index out of bounds."""
    x, count = op.tensor(0), len(cats_int64s)
    if not count:
        raise Unsupported("it needs categories")
    categories = constant(np.array(cats_int64s, np.int64))

    def position_if_equal(i: Shape, r: Shape) -> Expr:
        value = x[i]
        if x.dtype in FLOATS:  # What no int64 holds becomes the lowest, as on x86.
            value = select(call("abs", value) < 2.0**63, value, -(2.0**63))
        return select(equal(value.astype("int64"), categories[r]), index_value(r[0]), -1)

    found = b.reduce("max", x.shape, [count], position_if_equal)

    def element(i: Shape) -> Expr:
        position = found[i[:-1]] if zeros else index_value(lookup(found[i[:-1]], count))
        return equal(position, index_value(i[-1])).astype("float32")

    return b.compute((*x.shape, count), element)


@rule("Scaler", domain=ML, dtypes=FEATURES)
def scaler(
    b: ProgramBuilder, op: Operation, *, offset: Sequence[float] = (), scale: Sequence[float] = ()
) -> Tensor:
    x = as_examples(b, op, "float64" if op.value(0).dtype == "float64" else "float32")
    shift, factor = (constant(np.array(each, x.dtype)) for each in (offset, scale))
    return b.reshape(b.map(lambda v, s, f: (v - s) * f, x, shift, factor, shape=x.shape), op.shape)


@rule("Normalizer", domain=ML, dtypes=("float32",), attributes={"norm": ("MAX", "L1", "L2")})
def normalizer(b: ProgramBuilder, op: Operation, *, norm: str = "MAX") -> Tensor:
    x = as_examples(b, op)
    if norm == "MAX":  # ORT takes the largest value, whatever its sign.
        peaks = b.reduce_axes("max", x.shape, [1], lambda i: nan_as_loser(x[i], "max"))
        norms = b.map(lambda peak: at_least(peak, finite_range(x.dtype)[0]), peaks)
    elif norm == "L1":
        norms = reduce_l1(b, x, [1])
    else:
        norms = b.map(partial(call, "sqrt"), reduce_sum_square(b, x, [1]))
    return b.reshape(b.map(lambda v, n: v / select(equal(n, 0), 1, n), x, norms), op.shape)


@rule("LinearRegressor", domain=ML, dtypes=("float32",), attributes={"post_transform": ("NONE",)})
def linear_regressor(
    b: ProgramBuilder,
    op: Operation,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    targets: int = 1,
) -> Tensor:
    return _scores(b, op, coefficients, intercepts if len(intercepts) == targets else [0.0] * targets)


@rule(
    "LinearClassifier",
    domain=ML,
    dtypes=FEATURES,
    attributes={"multi_class": ANY_VALUE, "post_transform": ("NONE", "LOGISTIC", "SOFTMAX")},
)
def linear_classifier(
    b: ProgramBuilder,
    op: Operation,
    *,
    classlabels_ints: Sequence[int] = (),
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
) -> list[Tensor]:
    classes = len(classlabels_ints)
    if classes < 2 or len(intercepts) != classes:
        raise Unsupported("it needs an integer label and an intercept for each of two or more classes")
    scores, names = _scores(b, op, coefficients, intercepts), constant(np.array(classlabels_ints, np.int64))
    best = position_of_extreme(b, "max", scores, 1)

    def label(i: Shape) -> Expr:
        return names[lookup(best[i[0], 0], classes)]

    if post_transform == "LOGISTIC":
        scores = b.map(partial(call, "sigmoid"), scores)
    elif post_transform == "SOFTMAX":
        scores = softmax_along(b, scores, [1])
    return [b.compute(op.shape, label), scores]


def as_examples(b: ProgramBuilder, op: Operation, dtype: str = "float32") -> Tensor:
    """The input as [examples, features]."""
    x = op.tensor(0)
    if x.rank not in (1, 2):
        raise Unsupported("its input must be a vector or a matrix")
    return b.cast(b.reshape(x, (1, *x.shape)[-2:]), dtype)


def _scores(
    b: ProgramBuilder, op: Operation, coefficients: Sequence[float], intercepts: Sequence[float]
) -> Tensor:
    if not intercepts or not coefficients or len(coefficients) % len(intercepts):
        raise Unsupported("it needs a row of coefficients for each score")
    weights = constant(np.array(coefficients, np.float32).reshape(len(intercepts), -1).T)
    return b.map(
        operator.add, b.matmul(as_examples(b, op), weights), constant(np.array(intercepts, np.float32))
    )
