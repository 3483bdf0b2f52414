"""Read the caller's .npz files of real inputs, refusing those that do not fit the model or the hints."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kiln.base.errors import InvalidSamplesError, LimitExceededError, did_you_mean, quote
from kiln.base.file_contents import file_kind
from kiln.compiler.frontend.graph.model import Graph, Value, by_name
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol

MAX_SAMPLE_BYTES = 2 << 30

_HOW_TO_SAVE = "Save it with numpy.savez(path, **inputs)."


@dataclass(frozen=True)
class Sample:
    label: str
    dimensions: dict[str, int]
    feeds: Mapping[str, np.ndarray]


def read_samples(graph: Graph, paths: Sequence[Path]) -> list[Sample]:
    """The one of median size comes first."""
    samples = [_sample(graph, f"sample {number}", path) for number, path in enumerate(paths, 1)]
    by_size = sorted(samples, key=lambda sample: sum(array.size for array in sample.feeds.values()))
    return sorted(samples, key=lambda sample: sample is not by_size[len(by_size) // 2])


def _sample(graph: Graph, label: str, path: Path) -> Sample:
    title = f"{label.capitalize()} ({quote(path.name)})"
    arrays = _load(title, path)
    for name, pinned in graph.constants.items():
        if name in arrays and not _is_same(arrays.pop(name), pinned):
            raise InvalidSamplesError(
                f"{title} gives {quote(name)} another value than the option constants, which pins it to "
                f"{quote(pinned.tolist())}. Send a sample with that value, or without this input."
            )
    inputs = {value.name: value for value in graph.inputs}
    expected = f"The inputs are {quote(list(inputs), 400)}. {_HOW_TO_SAVE}"
    for name in arrays:
        if name not in inputs:
            advice = did_you_mean(name, inputs)
            raise InvalidSamplesError(f"{title} has {quote(name)}, which is not an input.{advice} {expected}")
    for value in graph.required_inputs:
        if value.name not in arrays:
            raise InvalidSamplesError(f"{title} lacks the input {quote(value.name)}. {expected}")
    sizes: dict[Symbol, int] = {}
    for name, array in arrays.items():
        _bind_sizes(title, inputs[name], array.shape, sizes)
    feeds = {name: _converted(title, inputs[name], array) for name, array in arrays.items()}
    return Sample(label, by_name(sizes), feeds)


def _is_same(array: np.ndarray, pinned: np.ndarray) -> bool:
    if array.dtype.kind == pinned.dtype.kind == "f":
        array = array.astype(pinned.dtype)
    return array.dtype.kind in "biuf" and np.array_equal(array.ravel(), pinned.ravel())


def _load(title: str, path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_SAMPLE_BYTES:
                raise LimitExceededError(
                    f"{title} holds over {MAX_SAMPLE_BYTES >> 30} GiB. Send a smaller one."
                )
            return {name.removesuffix(".npy"): _read(title, archive, name) for name in archive.namelist()}
    except (InvalidSamplesError, LimitExceededError):
        raise
    except Exception as error:  # A damaged header can surface as almost any error of Python's own parser.
        kind = (
            ""
            if zipfile.is_zipfile(path) or not path.is_file()
            else file_kind(path).partition(";")[0].rstrip(".")
        )
        cause = kind.replace("It is", "it is") or quote(str(error).replace(str(path), path.name), 200)
        raise InvalidSamplesError(
            f"{title} is not an .npz of plain arrays ({cause}). {_HOW_TO_SAVE}"
        ) from None


def _read(title: str, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    try:
        return np.lib.format.read_array(archive.open(name), allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
    raise InvalidSamplesError(
        f"{title} holds {quote(name.removesuffix('.npy'))} as Python objects, which are unsafe to load. "
        "Convert it before you save it: strings with array.astype(str), or with frame.to_numpy(dtype=str) "
        "from pandas, and numbers with array.astype(float)."
    )


def _bind_sizes(title: str, value: Value, shape: tuple[int, ...], sizes: dict[Symbol, int]) -> None:
    if value.shape is None:
        return
    fits = len(shape) == len(value.shape)
    spelled = []
    for axis, dim in enumerate(value.shape):
        symbol = dims.as_atom(dim)
        if isinstance(symbol, Symbol):
            fits = (
                fits and sizes.setdefault(symbol, shape[axis]) == shape[axis] and symbol.allows(shape[axis])
            )
            high = symbol.high if symbol.high < dims.LARGEST_SIZE else ""
            spelled.append(f"{symbol.name}={symbol.low}..{high}{symbol.steps_text}")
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
