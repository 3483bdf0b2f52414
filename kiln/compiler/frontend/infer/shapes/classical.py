"""Shapes of the classical models of ai.onnx.ml, and of their features."""

from __future__ import annotations

from kiln.compiler.frontend.infer.node_view import NodeView
from kiln.compiler.frontend.infer.shapes.registry import ML, Shapes, shape_rule
from kiln.compiler.ir.dims import Dim, product


def _examples(op: NodeView) -> Dim:
    """A vector is one example."""
    return op.shape()[0] if len(op.shape()) > 1 else 1


@shape_rule("LinearRegressor", ML)
def _linear_regressor(op: NodeView) -> Shapes:
    return [(_examples(op), op.attribute("targets", 1))]


@shape_rule("LinearClassifier", ML)
def _linear_classifier(op: NodeView) -> Shapes:
    classes = len(op.attribute("intercepts", ()))
    return [(_examples(op),), (_examples(op), classes if classes > 1 else None)]


@shape_rule("TreeEnsemble TreeEnsembleRegressor", ML)
def _tree_regressor(op: NodeView) -> Shapes:
    return [(_examples(op), op.attribute("n_targets"))]


@shape_rule("TreeEnsembleClassifier", ML)
def _tree_classifier(op: NodeView) -> Shapes:
    labels = op.attribute("classlabels_strings") or op.attribute("classlabels_int64s", ())
    return [(_examples(op),), (_examples(op), len(labels) or None)]


@shape_rule("ArrayFeatureExtractor", ML)
def _array_feature_extractor(op: NodeView) -> Shapes:
    return [(*(op.shape()[:-1] or (1,)), product(op.shape(1)))]


@shape_rule("TfIdfVectorizer")
def _tf_idf(op: NodeView) -> Shapes:
    return [(*op.shape()[:-1], max(op.attribute("ngram_indexes")) + 1)]


@shape_rule("OneHotEncoder", ML)
def _one_hot_encoder(op: NodeView) -> Shapes:
    return [(*op.shape(), len(op.attribute("cats_int64s") or op.attribute("cats_strings", ())))]
