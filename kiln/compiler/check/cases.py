"""The inputs to check on: the caller's samples, and generated ones at profiles or at sizes of our own."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kiln.compiler import dims
from kiln.compiler.check.inputs import STYLES, Feeds, InputGenerator, required_inputs
from kiln.compiler.check.sizes import Sizes, consistent, generated_sizes, input_symbols
from kiln.compiler.dims import Symbol
from kiln.compiler.graph.model import Graph, Value
from kiln.compiler.partition.arithmetic import shape_at
from kiln.errors import InvalidOptionsError, InvalidSamplesError, LimitExceededError, did_you_mean, quote
from kiln.report import ReportWarning
from kiln.request import Options

MAX_SAMPLE_BYTES = 2 << 30
MAX_GENERATED_ELEMENTS = 1 << 29

_HOW_TO_SAVE = "Save it with numpy.savez(path, **inputs)."


@dataclass(frozen=True)
class Case:
    label: str
    dimensions: dict[str, int]
    feeds: Feeds
    is_sample: bool = False


def _by_name(sizes: Sizes) -> dict[str, int]:
    return {symbol.name: size for symbol, size in sizes.items()}


def with_usual_sizes(graph: Graph, options: Options, samples: Sequence[Case]) -> Graph:
    """The usual shape is the first profile's, or else the median sample's, or else what the hints say."""
    profiles = [_profile_sizes(graph, profile) for profile in options.profiles]
    if not profiles and not samples:
        return graph
    usual = {**graph.usual, **(profiles[0] if profiles else _profile_sizes(graph, samples[0].dimensions))}
    free = {symbol.name: usual[symbol] for symbol in input_symbols(graph) if symbol in graph.free}
    message = (
        "Dimensions without a hint stay free. The usual sizes for checking and timing are those of "
        f"{'the first profile' if profiles else samples[0].label}: {quote(free, 400)}."
    )
    warnings = tuple(
        ReportWarning(code=warning.code, message=message) if warning.code == "free_dimension" else warning
        for warning in graph.warnings
    )
    return replace(graph, usual=usual, warnings=warnings)


def candidates(graph: Graph, options: Options, samples: Sequence[Case]) -> dict[str, Iterator[Case]]:
    """For each check's label, the inputs to try in turn. The first check is at the usual shape."""
    generator = InputGenerator(graph)

    def generated(label: str, choices: Sequence[Sizes], seed: int) -> Iterator[Case]:
        for sizes in choices:
            _check_size(graph, sizes)
            for style in STYLES:
                yield Case(label, _by_name(sizes), generator.feeds(sizes, style, seed))

    if options.profiles:
        plans = {
            f"profile {n}": [_profile_sizes(graph, sizes)] for n, sizes in enumerate(options.profiles, 1)
        }
    else:
        plans = generated_sizes(graph)
    distinct: dict[str, list[Sizes]] = {}
    for label, choices in plans.items():
        if all(choices[0] != earlier[0] for earlier in distinct.values()):
            distinct[label] = choices
    made = {label: generated(label, distinct[label], seed) for seed, label in enumerate(distinct)}
    given = {sample.label: iter([sample]) for sample in samples}
    return made | given if options.profiles else given | made


def _check_size(graph: Graph, sizes: Sizes) -> None:
    elements = sum(math.prod(shape_at(value, {**graph.usual, **sizes})) for value in required_inputs(graph))
    if elements > MAX_GENERATED_ELEMENTS:
        raise LimitExceededError(f"inputs of {elements:,} elements are too large to generate")


def _profile_sizes(graph: Graph, profile: Mapping[str, int]) -> Sizes:
    symbols = {symbol.name: symbol for symbol in input_symbols(graph)}
    # A profile may repeat a size that a hint has fixed, though that is no longer a dimension.
    profile = {name: size for name, size in profile.items() if graph.fixed.get(name) != size}
    for name, size in profile.items():
        if name in graph.fixed:
            raise InvalidOptionsError(
                f"A profile sets {quote(name)} to {size}, but the shape hints fix it at {graph.fixed[name]}. "
                "Change the profile, or hint a range."
            )
        if name not in symbols:
            raise InvalidOptionsError(
                f"A profile names {quote(name)}, which is not a dimension that can vary."
                f"{did_you_mean(name, symbols)} Those are: {quote(list(symbols), 400)}."
            )
        if not symbols[name].low <= size <= symbols[name].high:
            raise InvalidOptionsError(
                f"A profile sets {quote(name)} to {size}, outside {symbols[name].low}..{symbols[name].high}. "
                "Change the profile, or widen the shape hints."
            )
    sizes = {symbol: profile.get(name, graph.usual[symbol]) for name, symbol in symbols.items()}
    return consistent(graph, sizes, [symbols[name] for name in profile])


def read_samples(graph: Graph, paths: Sequence[Path]) -> list[Case]:
    """The samples as cases, with the one of median size first."""
    samples = [_sample(graph, f"sample {number}", path) for number, path in enumerate(paths, 1)]
    by_size = sorted(samples, key=lambda sample: sum(array.size for array in sample.feeds.values()))
    return sorted(samples, key=lambda sample: sample is not by_size[len(by_size) // 2])


def _sample(graph: Graph, label: str, path: Path) -> Case:
    title = f"{label.capitalize()} ({quote(path.name)})"
    arrays = _load(title, path)
    inputs = {value.name: value for value in graph.inputs}
    expected = f"The inputs are {quote(list(inputs), 400)}. {_HOW_TO_SAVE}"
    for name in arrays:
        if name not in inputs:
            advice = did_you_mean(name, inputs)
            raise InvalidSamplesError(f"{title} has {quote(name)}, which is not an input.{advice} {expected}")
    for value in required_inputs(graph):
        if value.name not in arrays:
            raise InvalidSamplesError(f"{title} lacks the input {quote(value.name)}. {expected}")
    sizes: dict[Symbol, int] = {}
    for name, array in arrays.items():
        _bind_sizes(title, inputs[name], array.shape, sizes)
    feeds = {name: _converted(title, inputs[name], array) for name, array in arrays.items()}
    return Case(label, _by_name(sizes), feeds, is_sample=True)


def _load(title: str, path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_SAMPLE_BYTES:
                raise LimitExceededError(
                    f"{title} holds over {MAX_SAMPLE_BYTES >> 30} GiB. Send a smaller one."
                )
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InvalidSamplesError(
            f"{title} is not an .npz of plain arrays ({quote(str(error), 200)}). {_HOW_TO_SAVE}"
        ) from None


def _bind_sizes(title: str, value: Value, shape: tuple[int, ...], sizes: dict[Symbol, int]) -> None:
    if value.shape is None:
        return
    fits = len(shape) == len(value.shape)
    spelled = []
    for axis, dim in enumerate(value.shape):
        symbol = dims.as_atom(dim)
        if isinstance(symbol, Symbol):
            fits = fits and symbol.low <= sizes.setdefault(symbol, shape[axis]) == shape[axis] <= symbol.high
            spelled.append(
                f"{symbol.name}={symbol.low}..{symbol.high if symbol.high < dims.LARGEST_SIZE else ''}"
            )
        else:
            fits = fits and shape[axis] == dim
            spelled.append(str(dim))
    if not fits:
        raise InvalidSamplesError(
            f"{title} gives {quote(value.name)} the shape {list(shape)}, but the model and the hints take "
            f"{quote(', '.join(spelled), 400)}, with one size for each name. Change the sample or the hints."
        )


def _converted(title: str, value: Value, array: np.ndarray) -> np.ndarray:
    """numpy saves float64 and int64 unless told otherwise, so convert where no number changes its meaning."""
    if value.dtype == "string" and array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if value.dtype not in (None, "string") and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(value.dtype)
        keeps_range = converted.dtype.kind == "f" and np.array_equal(np.isinf(converted), np.isinf(array))
        if keeps_range or np.array_equal(converted, array):
            return converted
    raise InvalidSamplesError(
        f"{title} gives {quote(value.name)} values of type {array.dtype} that do not fit its type, "
        f"{value.dtype or 'which is not a tensor'}. Save it with the model's type."
    )
