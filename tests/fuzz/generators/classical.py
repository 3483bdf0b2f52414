"""The preprocessors, linear models and trees of ai.onnx.ml, and determinants."""

import math

import numpy as np

from tests.fuzz.draft import Misfit
from tests.fuzz.generators.registry import generates
from tests.support.trees import MODES, by_id, by_position, random_tree


def _numbers(g, count):
    return [g.random.uniform(-2, 2) for _ in range(count)]


@generates("ai.onnx.ml.Binarizer")
def binarizer(g):
    return g.node(g.first(1), threshold=g.pick(None, 0.5, -1.0))


@generates("ai.onnx.ml.Normalizer")
def normalizer(g):
    return g.node(g.first(1, 2), norm=g.pick("MAX", "L1", "L2"))


@generates("ai.onnx.ml.Scaler")
def scaler(g):
    x = g.first(1, 2, fixed=[-1])
    count = g.pick(1, x.shape[-1])
    return g.node(x, offset=_numbers(g, count), scale=_numbers(g, count))


@generates("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(g):
    x = g.first(1, 3)
    return g.node(x, g.indices([g.size()], x.shape[-1]))


@generates("ai.onnx.ml.LinearRegressor")
def linear_regressor(g):
    x, targets = g.first(1, 2, fixed=[-1]), g.between(1, 3)
    intercepts = g.optional(_numbers(g, targets))
    return g.node(x, coefficients=_numbers(g, targets * x.shape[-1]), intercepts=intercepts, targets=targets)


@generates("ai.onnx.ml.LinearClassifier")
def linear_classifier(g):
    x, classes = g.first(1, 2, fixed=[-1]), g.between(2, 5)
    return g.node(
        x,
        classlabels_ints=g.random.sample(range(-5, 20), classes),
        coefficients=_numbers(g, classes * x.shape[-1]),
        intercepts=_numbers(g, classes),
        outputs=2,
    )


@generates("ai.onnx.ml.Imputer")
def imputer(g):
    x = g.first(1, 2, fixed=[-1])
    count = g.pick(1, x.shape[-1])
    if "int" in x.dtype:
        return g.node(x, imputed_value_int64s=g.between(-9, 9, count), replaced_value_int64=g.between(0, 1))
    return g.node(x, imputed_value_floats=_numbers(g, count), replaced_value_float=g.pick(0.0, math.nan))


@generates("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(g):
    return g.node(g.first(1, 2), cats_int64s=g.between(-2, 3, g.between(1, 6)))


def _forest(g, targets, *, modes=MODES, fewest_splits=0, is_sparse=False):
    """The input, and trees whose leaves vote for every target or for any one."""
    # ORT has no opset with both kinds of op.
    if any("TreeEnsemble" in node.op for node in g.nodes):
        raise Misfit
    x, rng = g.first(2, 2, fixed=[-1]), np.random.default_rng(g.random.getrandbits(32))

    def leaf():
        return {
            target: rng.normal() for target in ([g.between(0, targets - 1)] if is_sparse else range(targets))
        }

    sizes = g.between(fewest_splits, 12, g.pick(1, 3, 12))
    return x, [random_tree(rng, size, x.shape[-1], leaf, modes) for size in sizes]


@generates("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(g):
    targets = g.between(1, 3)
    x, trees = _forest(g, targets, is_sparse=g.maybe())
    attributes = by_id(trees, "target", x.dtype, _numbers(g, g.pick(0, targets)))
    return g.node(x, n_targets=targets, post_transform=g.pick("NONE", "LOGISTIC", "SOFTMAX"), **attributes)


@generates("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(g):
    classes = g.between(2, 4)
    x, trees = _forest(g, g.pick(1, classes), is_sparse=classes > 2 and g.maybe())
    return g.node(
        x,
        classlabels_int64s=g.random.sample(range(-5, 20), classes),
        post_transform=g.pick("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"),
        outputs=2,
        **by_id(trees, "class", x.dtype, _numbers(g, g.pick(0, classes))),
    )


@generates("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(g):
    targets = g.between(1, 3)
    x, trees = _forest(g, targets, modes=(*MODES, "MEMBER"), fewest_splits=1, is_sparse=True)
    return g.node(x, n_targets=targets, post_transform=g.between(0, 3), **by_position(trees, x.dtype))


@generates("Det")
def determinant(g):
    size = g.between(1, 4)
    return g.node(g.first(2, 3, fixed=[-2, -1], shape=[*[g.size()] * g.between(0, 1), size, size]))
