"""What a model takes, and so which of a folder's hints, samples and options are meant for it."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import Self

from kiln.base.errors import (
    InvalidHintsError,
    InvalidOptionsError,
    InvalidSamplesError,
    KilnError,
    did_you_mean,
    quote,
)
from kiln.spec.hints import Extent, ShapeHints
from kiln.spec.options import Options


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | str, ...]  # sizes, and the names of the open dimensions


@dataclass(frozen=True)
class Interface:
    tensors: Mapping[str, Input] = field(default_factory=dict)
    required: frozenset[str] = frozenset()  # the inputs without a default

    @classmethod
    def of(cls, model: Path) -> Self:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            graph = onnx.load(model, format="protobuf", load_external_data=False).graph
        except DecodeError:  # The compile says what is wrong with it.
            return cls()
        tensors = {
            value.name: Input(
                value.name,
                tuple(
                    dim.dim_value if dim.dim_value > 0 else dim.dim_param or _made_up(value.name, axis)
                    for axis, dim in enumerate(value.type.tensor_type.shape.dim)
                ),
            )
            for value in graph.input
        }
        return cls(tensors, frozenset(tensors).difference(tensor.name for tensor in graph.initializer))

    @property
    def inputs(self) -> frozenset[str]:
        return frozenset(self.tensors)

    @property
    def names(self) -> frozenset[str]:
        """Of the inputs and their dimensions."""
        return self.inputs | {
            name
            for each in self.tensors.values()
            for axis, dim in enumerate(each.shape)
            for name in (dim, _made_up(each.name, axis))
            if isinstance(name, str)
        }

    def extent(self, name: str, axis: int, hints: ShapeHints) -> Extent | None:
        """What the model or a hint allows along an input's axis; None if it is free."""
        if isinstance(dim := self.tensors[name].shape[axis], int):
            return Extent.fixed(dim)
        found = [hints.get(dim)]
        for each in self.tensors.values():
            if isinstance(hint := hints.get(each.name), tuple):
                found += (extent for own, extent in zip(each.shape, hint, strict=False) if own == dim)
        return next((each for each in found if isinstance(each, Extent)), None)

    def own_hints(self, hints: ShapeHints) -> ShapeHints:
        return {name: hint for name, hint in hints.items() if name in self.names}

    def own_options(self, options: Options) -> Options:
        profiles = (
            {name: size for name, size in each.items() if name in self.names} for each in options.profiles
        )
        constants = {name: value for name, value in options.constants.items() if name in self.inputs}
        return options.model_copy(update={"profiles": tuple(filter(None, profiles)), "constants": constants})

    def takes(self, sample: Path, options: Options) -> bool:
        try:
            with zipfile.ZipFile(sample) as archive:
                given = {name.removesuffix(".npy") for name in archive.namelist()}
        except zipfile.BadZipFile:
            raise InvalidSamplesError(f"The sample {quote(sample.name)} is not an .npz file.") from None
        return self.required.difference(options.constants) <= given <= self.inputs


def _made_up(name: str, axis: int) -> str:
    """The name that the compiler gives a dimension without one."""
    return f"{name}_dim{axis}"


def require_takers(
    interfaces: Iterable[Interface], hints: ShapeHints, samples: Sequence[Path], options: Options
) -> None:
    """Raises for anything that no model takes."""
    interfaces = list(interfaces)
    known = {name for each in interfaces for name in each.names}
    given: Mapping[type[KilnError], Iterable[str]] = {
        InvalidHintsError: hints,
        InvalidOptionsError: [*options.constants, *(name for each in options.profiles for name in each)],
    }
    for error, names in given.items():
        for name in names:
            if name not in known:
                raise error(
                    f"{quote(name)} names no input or dimension of the folder's "
                    f"models.{did_you_mean(name, known)}"
                )
    for sample in samples:
        if not any(each.takes(sample, options) for each in interfaces):
            raise InvalidSamplesError(
                f"No model in the folder takes exactly the arrays in {quote(sample.name)}. Name "
                "each after its input."
            )
