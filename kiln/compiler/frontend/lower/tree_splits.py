"""Spells every mode of a split as comparisons of a key with a bound. A set becomes a binary search."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler.frontend.graph.trees import Ensemble, Mode, Splits, levels_of, owners_of
from kiln.compiler.ir.forest import key_range

# Where a set has more members, or one outside 0 to this, ORT truncates a feature before it looks it up.
_SMALL_SET = 30


@dataclass(frozen=True)
class Comparisons:
    """Splits on keys. Each keeps its position, and those that search a set follow."""

    features: np.ndarray
    nan_is_above: np.ndarray
    bounds: np.ndarray
    links: np.ndarray  # [splits, 2]: up to the bound, and above it


def comparisons(ensemble: Ensemble, leaf_kinds: np.ndarray) -> Comparisons:
    """Leaves of the same kind may stand for each other within a tree."""
    splits = ensemble.splits
    if np.any(splits.modes == Mode.EQ):
        splits = _without_copies(ensemble, leaf_kinds)
    lowest, highest = key_range(splits.thresholds)
    under_all, over_all = key_range(np.array([-np.inf, np.inf], splits.thresholds.dtype))[0] - [1, 0]
    true_is_above = np.isin(splits.modes, (Mode.GTE, Mode.GT))
    bounds = np.where(np.isin(splits.modes, (Mode.LEQ, Mode.GT)), highest, lowest - 1)
    # No number compares true with NaN.
    bounds = np.where(np.isnan(splits.thresholds), np.where(true_is_above, over_all, under_all), bounds)
    links = np.where(true_is_above[:, None], splits.links[:, ::-1], splits.links)
    table = np.column_stack([splits.features, splits.nan_is_true == true_is_above, bounds, links])

    searches = _Searches(len(table))
    for split, chain, sides in _sets(splits, ensemble.roots):
        # NaN is the lowest key here, so the range below every number is its own.
        has_nan, edges = _takes_nan(splits, chain), _edges(splits, chain)
        edges = [int(under_all), *edges] if has_nan or not edges else edges
        ranges = [sides[(nth + has_nan) % 2] for nth in range(len(edges) + 1)]
        ranges[-1] = sides[False]
        table[split] = searches.root(int(splits.features[split]), edges, ranges)
    table = np.concatenate([table, np.array(searches.added, np.int64).reshape(-1, table.shape[1])])
    return Comparisons(table[:, 0], table[:, 1], table[:, 2].astype(lowest.dtype), table[:, 3:])


def _without_copies(ensemble: Ensemble, leaf_kinds: np.ndarray) -> Splits:
    """LightGBM's converter copies a subtree for each member of a set. Links to them all now lead to one."""
    splits = ensemble.splits
    _, first_leaves = np.unique(leaf_kinds, return_index=True)
    # By link, where a leaf's counts from the end.
    same = [*range(len(splits.links)), *(~first_leaves[leaf_kinds])[::-1].tolist()]
    fields = owners_of(splits.links, ensemble.roots), splits.features, splits.modes, splits.thresholds
    tests = list(zip(*(each.tolist() for each in (*fields, splits.nan_is_true)), strict=True))
    links, seen = splits.links.tolist(), dict[Hashable, int]()
    for level in reversed(levels_of(splits.links)):
        for split in level[splits.modes[level] != Mode.MEMBER].tolist():
            if_true, if_false = links[split]
            same[split] = seen.setdefault((tests[split], same[if_true], same[if_false]), split)
    return replace(splits, links=np.array(same)[splits.links])


def _sets(splits: Splits, roots: np.ndarray) -> Iterator[tuple[int, list[int], Sequence[int]]]:
    """For each test of equality: its position, the tests that it stands for, and the links for out and in.

    Converters spell a set as a chain of such tests with one link for true. The first then takes them all.
    """
    if not np.any(is_set := splits.modes >= Mode.EQ):
        return
    is_reached, absorbed = owners_of(splits.links, roots) >= 0, set[int]()
    entries = np.concatenate([roots, splits.links[is_reached].ravel()])
    parents = np.bincount(entries[entries >= 0], minlength=len(is_set))
    in_order = np.concatenate(levels_of(splits.links))
    for split in in_order[(is_set & is_reached)[in_order]].tolist():
        if split in absorbed:
            continue
        if_true, if_false = splits.links[split].tolist()
        if splits.modes[split] == Mode.NEQ:
            yield split, [split], (if_true, if_false)
            continue
        chain = [split]
        while if_false >= 0 and parents[if_false] == 1 and _continues(splits, split, if_false):
            chain.append(if_false)
            if_false = int(splits.links[if_false, 1])
        absorbed.update(chain)
        yield split, chain, (if_false, if_true)


def _continues(splits: Splits, first: int, later: int) -> bool:
    return bool(
        splits.modes[later] in (Mode.EQ, Mode.MEMBER)
        and splits.features[later] == splits.features[first]
        and splits.links[later, 0] == splits.links[first, 0]
    )


def _edges(splits: Splits, chain: Sequence[int]) -> list[int]:
    """The last key before each run of members, and the last in it."""
    runs: list[tuple[int, int]] = []
    for split in chain:
        members = splits.members.get(split, splits.thresholds[[split]])
        members = members[~np.isnan(members)]
        starts, ends = key_range(members)
        if (
            split in splits.members
            and not 0 <= members.min() <= max(members.max(), len(members)) <= _SMALL_SET
        ):
            starts = np.where(members > 0, starts, np.minimum(key_range(members - 1)[1] + 1, starts))
            ends = np.where(members < 0, ends, np.maximum(key_range(members + 1)[0] - 1, ends))
        runs += zip((starts - 1).tolist(), ends.tolist(), strict=True)
    edges: list[int] = []
    for before, last in sorted(runs):
        if edges and before <= edges[-1]:
            edges[-1] = max(edges[-1], last)
        else:
            edges += [before, last]
    return edges


def _takes_nan(splits: Splits, chain: Sequence[int]) -> bool:
    """ORT folds neighbouring tests for small whole numbers into one mask, where the first decides on NaN."""
    values, modes = splits.thresholds[chain], splits.modes[chain]
    fits = (modes == Mode.EQ) & np.isin(values, range(1, 8 * values.itemsize + 1))
    is_folded = np.concatenate([[False], fits[1:] & fits[:-1]])
    return bool(np.any(splits.nan_is_true[chain] & ~is_folded & (modes != Mode.NEQ)))


class _Searches:
    """Binary searches for the range that a key lies in. Their splits are rows as in `comparisons`."""

    def __init__(self, first_position: int) -> None:
        self.first_position = first_position
        self.added: list[list[int]] = []

    def root(self, feature: int, edges: Sequence[int], links: Sequence[int]) -> list[int]:
        """There is a link for the range up to each edge, and one for that above the last."""
        middle = len(edges) // 2
        below = self._link(feature, edges[:middle], links[: middle + 1])
        above = self._link(feature, edges[middle + 1 :], links[middle + 1 :])
        return [feature, False, edges[middle], below, above]

    def _link(self, feature: int, edges: Sequence[int], links: Sequence[int]) -> int:
        if not edges:
            return links[0]
        self.added.append(self.root(feature, edges, links))
        return self.first_position + len(self.added) - 1
