"""The inputs that two artifacts both take, and cases to run them on."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir

from kiln import artifact
from kiln.base.errors import InvalidRequestError, InvalidSamplesError, quote
from kiln.compiler.check import Case
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.commands.verify import read_report, runnable_manifest
from kiln.compiler.frontend.graph.model import Graph, Value
from kiln.compiler.frontend.load.samples import read_samples
from kiln.compiler.ir.dims import LARGEST_SIZE, Symbol, as_atom
from kiln.compiler.output.vectors import read_usual_inputs, read_vectors
from kiln.spec.report import Report, Tensor

log = logging.getLogger("kiln")


class NotComparableError(InvalidRequestError):
    """Two artifacts have no inputs or no outputs in common."""

    code = "not_comparable"


@dataclass(frozen=True)
class Opened:
    """An artifact that is whole, and built for this host."""

    label: str
    where: artifact.Artifact
    manifest: artifact.Manifest
    report: Report

    @classmethod
    def at(cls, label: str, where: artifact.Artifact) -> Self:
        return cls(label, where, runnable_manifest(where), read_report(where))

    def inputs(self) -> dict[str, Tensor]:
        """Those that a call must feed."""
        model = onnx.load(self.where / artifact.MODEL_FILE, format="protobuf", load_external_data=False)
        with_default = {each.name for each in model.graph.initializer}
        return {each.name: each for each in self.report.inputs if each.name not in with_default}

    def sizes(self, dim: int | str) -> Symbol:
        if isinstance(dim, int):
            return Symbol("", dim, dim)
        hinted = self.manifest.shape_ranges.get(dim, artifact.ShapeRange())
        return Symbol(dim, hinted.min, LARGEST_SIZE if hinted.max is None else hinted.max, hinted.multiple)


def pinned_inputs(a: Opened, b: Opened) -> dict[str, Any]:
    """Where only one has pinned an input, the other is fed that value."""
    return b.report.constants | a.report.constants


def shared_interface(a: Opened, b: Opened) -> Graph:
    """A graph of only the inputs, with a symbol on each axis for the sizes that both take."""
    pinned = pinned_inputs(a, b)
    ours, theirs = ({n: t for n, t in each.inputs().items() if n not in pinned} for each in (a, b))
    # The option `outputs` may have pruned some inputs of one.
    if not (ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys()):
        raise NotComparableError(
            f"A takes the inputs {quote(list(ours), 300)}, and B takes {quote(list(theirs), 300)}. "
            "Compare builds of models that have the same inputs."
        )
    inputs = (
        _shared_input(a, ours.get(name, either), b, theirs.get(name, either))
        for name, either in (ours | theirs).items()
    )
    return Graph(
        nodes=(),
        inputs=tuple(inputs),
        outputs=(),
        symbols={},
        usual={},
        equalities=(),
        source=ir.Model(ir.Graph((), (), nodes=()), ir_version=onnx.IR_VERSION),
        constants={name: np.array(value) for name, value in pinned.items()},
    )


def _shared_input(a: Opened, ours: Tensor, b: Opened, theirs: Tensor) -> Value:
    # With low_precision_io, both get values that float16 holds.
    types = {ours.dtype, theirs.dtype}
    types = {"float16"} if types == {"float16", "float32"} else types
    shapes = [shape for shape in (ours.shape, theirs.shape) if shape is not None]
    if len(types) > 1 or len(set(map(len, shapes))) > 1:
        first, second = (f"{each.dtype} {quote(list(each.shape or ()))}" for each in (ours, theirs))
        raise NotComparableError(
            f"A takes {quote(ours.name)} as {first}, and B as {second}. "
            "Compare builds of models that have the same inputs."
        )
    dtype = next(iter(types - {"unknown"}), None)
    if not shapes:
        return Value(ours.name, dtype)
    axes = enumerate(zip(shapes[0], shapes[-1], strict=True))
    return Value(
        ours.name, dtype, tuple(_overlap(ours.name, n, a.sizes(x), b.sizes(y)).dim for n, (x, y) in axes)
    )


def _overlap(name: str, axis: int, ours: Symbol, theirs: Symbol) -> Symbol:
    step, high = math.lcm(ours.step, theirs.step), min(ours.high, theirs.high)
    low = step * math.ceil(max(ours.low, theirs.low) / step)
    if low > high:
        raise NotComparableError(
            f"No shape fits both: on axis {axis} of {quote(name)}, A takes {_spelled(ours)} and B takes "
            f"{_spelled(theirs)}. Compile one of them with shape hints that meet the other's."
        )
    return Symbol(f"{name}[{axis}]", low, high, step)


def _spelled(sizes: Symbol) -> str:
    if sizes.low == sizes.high:
        return str(sizes.low)
    return f"{sizes.low}..{sizes.high if sizes.high < LARGEST_SIZE else ''}{sizes.steps_text}"


def sample_cases(interface: Graph, paths: Sequence[Path]) -> list[Case]:
    """The one of median size comes first."""
    return [Case(each.label, {}, each.feeds, is_sample=True) for each in read_samples(interface, paths)]


def fitting_samples(interface: Graph, paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        try:
            read_samples(interface, [path])
        except InvalidSamplesError as error:
            log.info("A sample does not fit both artifacts: %s", error.message)
        else:
            yield path


def stored_cases(interface: Graph, a: Opened, b: Opened) -> list[Case]:
    """The generated inputs in either artifact that fit both, those of the usual shapes first."""
    stored: list[tuple[str, Feeds | None]] = [
        (f"{each.label}'s usual shape", read_usual_inputs(each.where)) for each in (a, b)
    ]
    for each in (a, b):
        vectors = read_vectors(each.where, each.manifest.files, each.report)
        stored += [(f"{each.label}'s {vector.folder.name}", vector.feeds) for vector in vectors]
    cases: list[Case] = []
    for label, found in stored:
        if found is not None and all(_fits(value, found) for value in interface.inputs):
            feeds = {value.name: _typed(value, found[value.name]) for value in interface.inputs}
            if not any(all(np.array_equal(feeds[n], case.feeds[n]) for n in feeds) for case in cases):
                cases.append(Case(label, {}, feeds))
    if not cases:
        shapes = ", ".join(
            f"{value.name} [{', '.join(_spelled(dim) for dim in _axes(value))}]" for value in interface.inputs
        )
        raise NotComparableError(
            f"Neither artifact holds inputs that the other takes. Give samples that fit {quote(shapes, 400)}."
        )
    return cases


def _axes(value: Value) -> list[Symbol]:
    return [sizes for sizes in map(as_atom, value.shape or ()) if isinstance(sizes, Symbol)]


def _fits(value: Value, feeds: Feeds) -> bool:
    if value.name not in feeds or value.shape is None:
        return value.name in feeds
    shape = feeds[value.name].shape
    return len(shape) == len(value.shape) and all(map(Symbol.allows, _axes(value), shape))


def _typed(value: Value, array: np.ndarray) -> np.ndarray:
    return array.astype(np.float16) if value.dtype == "float16" else array
