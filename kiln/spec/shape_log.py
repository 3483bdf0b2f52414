"""Turns the file that artifacts write under KILN_SHAPE_LOG into shape hints.

After its heading, each line is a key, the least and the greatest size, and `size:calls` for each bucket of
sizes, with tabs between. runtime/core/shape_log.c writes it.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from kiln.base.errors import InvalidHintsError, quote
from kiln.spec.hints import Extent, Hint

_HEADING = "# Kiln shape log"
_HIGHEST_RANK = 64
_LONGEST_LOG = 2**20  # The host keeps its file below this.


@dataclass(frozen=True)
class Key:
    artifact: str  # its name
    interface: str  # a hash of its dimensions' names, which tells two models of one name apart
    dimension: str
    unranked: tuple[str, int] | None = None  # the input and its rank, where only a hint gave it one

    def __str__(self) -> str:
        return json.dumps([self.artifact, self.interface, self.dimension, *(self.unranked or ())])


def is_shape_log(text: str) -> bool:
    return text.removeprefix("\ufeff").lstrip().startswith(_HEADING)


def logged_artifacts(text: str) -> set[str]:
    return {key.artifact for key, _ in _entries(text)}


def hints_from_log(text: str, names: Iterable[str | None] = ()) -> dict[str, Hint]:
    """For the log's only artifact, or else the first of `names` that it has.

    `opt` is the median call's size.
    """
    entries, logged = list(_entries(text)), logged_artifacts(text)
    if not logged:
        raise InvalidHintsError("The shape log has no calls yet. Run the artifact with KILN_SHAPE_LOG set.")
    name = next(iter(logged)) if len(logged) == 1 else next((each for each in names if each in logged), None)
    if name is None:
        raise InvalidHintsError(
            f"The shape log is of the artifacts {quote(sorted(logged), 300)}. Set the option name "
            "to one of them."
        )
    own = [(key, extent) for key, extent in entries if key.artifact == name]
    if len({key.interface for key, _ in own}) > 1:
        raise InvalidHintsError(
            f"The shape log mixes different models that are all named {quote(name)}. Compile each with the "
            "option name, or give each a log of its own."
        )
    hints: dict[str, Hint] = {key.unranked[0]: (None,) * key.unranked[1] for key, _ in own if key.unranked}
    return hints | {key.dimension: extent for key, extent in own}


def _entries(text: str) -> Iterator[tuple[Key, Extent]]:
    """The logs of several hosts may be joined end to end."""
    if len(text) > _LONGEST_LOG:
        raise InvalidHintsError(f"The shape log is over {_LONGEST_LOG:,} characters long. Join fewer logs.")
    calls: dict[Key, list[tuple[int, int]]] = {}
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            fields, end = json.JSONDecoder().raw_decode(line.strip())
            least, greatest, *buckets = line.strip()[end:].split()
            counts = [(int(size), int(count)) for size, count in (bucket.split(":") for bucket in buckets)]
            seen = calls.setdefault(_key(*fields), [])
            seen += [(int(least), 0), (int(greatest), 0), *counts]
            if not counts or min(min(pair) for pair in seen[-2 - len(counts) :]) < 0:
                raise ValueError
        except (ValueError, TypeError, RecursionError):
            raise InvalidHintsError(f"Line {number} of the shape log is damaged. Remove it.") from None
    for key, seen in calls.items():
        sizes, counts_so_far = (
            [size for size, _ in sorted(seen)],
            list(accumulate(n for _, n in sorted(seen))),
        )
        median = next(
            size for size, n in zip(sizes, counts_so_far, strict=True) if 2 * n >= counts_so_far[-1]
        )
        yield key, Extent(sizes[0], median, sizes[-1])


def _key(artifact: object, interface: object, dimension: object, name: object = None, rank: int = 0) -> Key:
    if not 0 <= rank <= _HIGHEST_RANK:
        raise ValueError
    return Key(
        str(artifact), str(interface), str(dimension), None if name is None else (str(name), int(rank))
    )
