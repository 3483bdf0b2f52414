"""Reads the attributes of the three tree ensemble ops into one form, and refuses malformed trees."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.ir.program_builder import Unsupported

_TREE_OPS = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


class Mode(enum.IntEnum):
    """As TreeEnsemble numbers them."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


_LEAF = -1
_NAMED_MODES = {f"BRANCH_{mode.name}": mode.value for mode in Mode if mode != Mode.MEMBER} | {"LEAF": _LEAF}


@dataclass(frozen=True)
class Splits:
    """Each array has an entry for each split. A link is a split's position, or the complement of a leaf's."""

    features: np.ndarray
    modes: np.ndarray
    thresholds: np.ndarray
    nan_is_true: np.ndarray
    links: np.ndarray  # [splits, 2]: where the test holds, and where it does not
    members: Mapping[int, np.ndarray]  # of the splits whose mode is MEMBER


@dataclass(frozen=True)
class Votes:
    """Each array has an entry for each vote that a leaf casts."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Ensemble:
    roots: np.ndarray  # links
    splits: Splits
    votes: Votes
    leaf_count: int
    target_count: int


def is_ensemble(node: Node) -> bool:
    return node.domain == "ai.onnx.ml" and node.op_type in _TREE_OPS


def tree_count(node: Node) -> int:
    return len(node.attributes.get("tree_roots") or set(node.attributes.get("nodes_treeids", ())))


def read_ensemble(node: Node) -> Ensemble:
    """As in ONNX Runtime, thresholds and weights are float64 for such an input, and else float32."""
    x = node.inputs[0]
    dtype = "float64" if x and x.dtype == "float64" else "float32"
    read = _linked_by_position if node.op_type == "TreeEnsemble" else _linked_by_id
    ensemble = read(node.attributes, dtype)
    _require(len(ensemble.roots) > 0 and ensemble.target_count > 0, "it has no tree or no target")
    _require(_all_below(ensemble.votes.targets, ensemble.target_count), "a leaf's target is out of range")
    _require(_all_below(ensemble.splits.features, 2**31), "a feature's index is out of range")
    return ensemble


def floats_of(attributes: Mapping[str, Any], name: str, dtype: str) -> np.ndarray:
    """An attribute that may be a list or a tensor."""
    with np.errstate(over="ignore"):
        return np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype).ravel()


def levels_of(links: np.ndarray) -> list[np.ndarray]:
    """The splits, level by level. One that several splits share comes after them all."""
    waiting = np.bincount(links[links >= 0], minlength=len(links))
    levels, level = [], np.flatnonzero(waiting == 0)
    while level.size:
        levels.append(level)
        reached = links[level].ravel()
        children, parents = np.unique(reached[reached >= 0], return_counts=True)
        waiting[children] -= parents
        level = children[waiting[children] == 0]
    _require(not waiting.any(), "its nodes form a cycle")
    return levels


def owners_of(links: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """For each split, the last tree that leads to it, or -1."""
    owners, is_split = np.full(len(links), -1), roots >= 0
    np.maximum.at(owners, roots[is_split], np.flatnonzero(is_split))
    for level in levels_of(links):
        children, inherited = links[level].ravel(), owners[level].repeat(2)
        np.maximum.at(owners, children[children >= 0], inherited[children >= 0])
    return owners


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise Unsupported(f"its trees are malformed: {fault}")


def _all_below(indices: np.ndarray, count: int | np.ndarray) -> bool:
    return bool(np.all((indices >= 0) & (indices < count)))


def _integers(attributes: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    values = np.array(attributes.get(name, ()), np.int64).ravel()
    _require(len(values) == count, f"{name} has {len(values)} entries instead of {count}")
    return values


def _nan_is_true(attributes: Mapping[str, Any], count: int) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    return np.asarray(
        _integers(attributes, name, count) == 1 if attributes.get(name) else np.zeros(count, bool)
    )


def _linked_by_id(attributes: Mapping[str, Any], dtype: str) -> Ensemble:
    """Leaves are nodes too, and the first node of a tree is its root."""
    thresholds = floats_of(attributes, "nodes_values", dtype)
    count, names = len(thresholds), attributes.get("nodes_modes", ())
    _require(len(names) == count > 0 and set(names) <= set(_NAMED_MODES), "a node has no known mode")
    modes = np.array([_NAMED_MODES[name] for name in names])
    trees, ids, features, if_true, if_false = (
        _integers(attributes, f"nodes_{name}ids", count)
        for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    is_split = modes != _LEAF
    links = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    known, positions = np.unique(_joined_ids(trees, ids), return_index=True)
    _require(len(known) == count, "two nodes of a tree have the same id")

    def link_to(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        wanted = _joined_ids(tree, node)
        found = np.searchsorted(known, wanted).clip(max=count - 1)
        _require(np.all(known[found] == wanted), "it names a node that does not exist")
        return np.asarray(links[positions[found]])

    children = np.stack([link_to(trees[is_split], side[is_split]) for side in (if_true, if_false)], axis=1)
    nan_is_true = _nan_is_true(attributes, count)[is_split]
    splits = Splits(features[is_split], modes[is_split], thresholds[is_split], nan_is_true, children, {})

    labels = attributes.get("classlabels_strings") or attributes.get("classlabels_int64s")
    kind = "class" if labels else "target"
    weights = floats_of(attributes, f"{kind}_weights", dtype)
    tree, node, targets = (
        _integers(attributes, f"{kind}_{name}ids", len(weights)) for name in ("tree", "node", "")
    )
    voters = link_to(tree, node)
    counted = voters < 0  # Old converters gave weights to splits too, which ONNX Runtime ignores.
    votes = Votes(~voters[counted], targets[counted], weights[counted])
    roots = links[np.diff(trees, prepend=-1) != 0]
    _require(len(roots) == len(np.unique(trees)), "the nodes of a tree are not listed together")
    target_count = len(labels) if labels else attributes.get("n_targets", 0)
    return Ensemble(roots, splits, votes, int(np.sum(~is_split)), target_count)


def _joined_ids(trees: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    _require(_all_below(trees, 2**31) and _all_below(nodes, 2**31), "an id is out of range")
    return np.asarray(trees << 32 | nodes)


def _linked_by_position(attributes: Mapping[str, Any], dtype: str) -> Ensemble:
    """Splits and leaves are listed apart, and each leaf casts one vote."""
    thresholds, weights = (floats_of(attributes, name, dtype) for name in ("nodes_splits", "leaf_weights"))
    count, leaf_count = len(thresholds), len(weights)
    modes, features = (_integers(attributes, name, count) for name in ("nodes_modes", "nodes_featureids"))
    _require(_all_below(modes, len(Mode)), "a node has no known mode")

    def side(name: str) -> np.ndarray:
        ids, is_leaf = (_integers(attributes, f"nodes_{name}{part}", count) for part in ("nodeids", "leafs"))
        _require(_all_below(ids, np.where(is_leaf, leaf_count, count)), "it names a node that does not exist")
        return np.where(is_leaf, ~ids, ids)

    links = np.stack([side("true"), side("false")], axis=1)
    roots = np.array(attributes.get("tree_roots", ()), np.int64)
    _require(_all_below(roots, count), "a root is out of range")
    members = _member_sets(floats_of(attributes, "membership_values", dtype), modes)
    splits = Splits(features, modes, thresholds, _nan_is_true(attributes, count), links, members)
    votes = Votes(np.arange(leaf_count), _integers(attributes, "leaf_targetids", leaf_count), weights)
    return Ensemble(roots, splits, votes, leaf_count, attributes.get("n_targets", 0))


def _member_sets(values: np.ndarray, modes: np.ndarray) -> dict[int, np.ndarray]:
    """A NaN ends each set."""
    owners = np.flatnonzero(modes == Mode.MEMBER).tolist()
    runs = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = [run[~np.isnan(run)] for run in runs[: len(owners)]]
    _require(len(sets) == len(owners) and all(map(len, sets)), "a node has no set of members")
    return dict(zip(owners, sets, strict=True))
