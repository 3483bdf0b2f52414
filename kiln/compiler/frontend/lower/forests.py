"""Packs an ensemble's trees into a `Forest`, whose splits all make the same kind of comparison."""

from __future__ import annotations

import numpy as np

from kiln.compiler.frontend.graph.trees import Ensemble, levels_of, owners_of
from kiln.compiler.frontend.lower.tree_splits import comparisons
from kiln.compiler.ir.forest import Forest, SplitField
from kiln.compiler.ir.program import Reducer
from kiln.compiler.ir.program_builder import Unsupported, constant

MOST_VOTES = 1 << 28
_SEVERAL = -1
_COMBINERS = {"add": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}


def packed_forest(ensemble: Ensemble, reducer: Reducer) -> Forest:
    targets = sole_targets(ensemble)
    width = ensemble.target_count if _SEVERAL in targets else 1
    if ensemble.leaf_count * width > MOST_VOTES:
        raise Unsupported(f"its leaves times its targets are over {MOST_VOTES:,}")
    votes, vote_of_leaf = _distinct_votes(ensemble, width, reducer)
    splits = comparisons(ensemble, vote_of_leaf)
    order, counts, depths = _in_tree_order(splits.links, ensemble.roots)
    position = np.zeros(len(splits.links), np.int64)
    position[order] = np.arange(len(order))
    # A leaf's link is negative, and so counts from the end.
    packed_link = np.concatenate([position, ~vote_of_leaf[::-1]]) * len(SplitField)

    dtype = splits.bounds.dtype
    kinds, columns = np.unique((2 * splits.features + splits.nan_is_above)[order], return_inverse=True)
    table = np.column_stack([columns, splits.bounds[order], packed_link[splits.links[order]]])
    leaves = np.zeros((len(votes), len(SplitField)), np.int64)
    leaves[:, SplitField.BELOW :] = np.arange(-leaves.size, 0, len(SplitField))[:, None]
    kinds = kinds if kinds.size else np.zeros(1, np.int64)  # Even a leaf reads a key.
    firsts = (np.cumsum(counts) - counts) * len(SplitField)
    trees = np.column_stack([packed_link[ensemble.roots], firsts, counts, depths, targets * (width == 1)])
    return Forest(
        splits=constant(np.concatenate([leaves, table]).astype(dtype).ravel()),
        origin=leaves.size,
        trees=constant(trees.astype(dtype).ravel()),
        votes=constant(votes.ravel()),
        width=width,
        features=constant((kinds // 2).astype(np.int32)),
        nan_keys=constant(np.where(kinds % 2, np.iinfo(dtype).max, np.iinfo(dtype).min).astype(dtype)),
    )


def sole_targets(ensemble: Ensemble) -> np.ndarray:
    """For each tree, the one target that all its leaves vote for, as in boosting, or else -1."""
    votes, links = ensemble.votes, ensemble.splits.links
    sole = np.full(len(links) + ensemble.leaf_count, _SEVERAL)  # by link
    sole[~votes.leaves] = votes.targets
    sole[~votes.leaves[sole[~votes.leaves] != votes.targets]] = _SEVERAL
    for level in reversed(levels_of(links)):
        first, second = sole[links[level]].T
        sole[level] = np.where(first == second, first, _SEVERAL)
    return np.asarray(sole[ensemble.roots])


def _distinct_votes(ensemble: Ensemble, width: int, reducer: Reducer) -> tuple[np.ndarray, np.ndarray]:
    """And which of them each leaf casts. The pure leaves of a random forest cast only a few."""
    votes, (combine, nothing) = ensemble.votes, _COMBINERS[reducer]
    table = np.full((ensemble.leaf_count, width), nothing, votes.weights.dtype)
    with np.errstate(all="ignore"):
        combine.at(table, (votes.leaves, votes.targets * (width > 1)), votes.weights)
    rows = table.view(f"V{table.strides[0]}").ravel()
    _, first, which = np.unique(rows, return_index=True, return_inverse=True)
    return table[first], which


def _in_tree_order(links: np.ndarray, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The splits that a root leads to, and how many of them and of their levels each tree has."""
    owners = owners_of(links, roots)
    levels, depths = [level[owners[level] >= 0] for level in levels_of(links)], np.zeros_like(roots)
    for level in levels:
        depths[owners[level]] += 1
    order = np.concatenate([np.zeros(0, np.int64), *levels])
    counts = np.bincount(owners[order], minlength=len(roots))
    return order[np.argsort(owners[order], kind="stable")], counts, depths
