"""Combine the inputs' declared shapes with the caller's hints and bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from kiln.base.errors import InvalidHintsError, did_you_mean, quote
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.ir.dims import LARGEST_SIZE, Dim, Shape, Symbol
from kiln.spec.hints import Extent, Hint, ShapeHints
from kiln.spec.options import Options

# Exporters write these for "some size"; two dimensions that share one need not be equal.
_PLACEHOLDERS = frozenset({"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"})
_INPUTS_SHOWN = 20


@dataclass(frozen=True)
class InputShapes:
    shapes: Mapping[str, Shape | None]  # by input
    named: Mapping[str, Dim]  # by the name of a dimension that the model leaves open
    preferred: Mapping[Symbol, int]  # usual sizes that the caller gave
    axes: Mapping[
        str, list[tuple[str, int]]
    ]  # for each of those dimensions, the inputs and axes that have it


def bind_inputs(inputs: Sequence[ir.Value], hints: ShapeHints, options: Options) -> InputShapes:
    binder = _Binder(inputs)
    # Inputs first: a hint may give an input its rank, and so its dimensions their names.
    for name in sorted(hints, key=lambda name: name not in binder.declared):
        binder.apply(name, hints[name])
    leading = {shape[0] for shape in binder.declared.values() if shape}
    named: dict[str, Dim] = {}
    preferred: dict[Symbol, int] = {}
    for name in binder.dimension_names():
        bound = options.max_batch_size if name in leading else options.max_seq_size
        extent = binder.extents.get(name) or Extent(0, None, bound or LARGEST_SIZE)
        symbol = Symbol(name, extent.min, min(extent.max, LARGEST_SIZE), extent.multiple)
        named[name] = extent.min if extent.is_fixed else symbol.dim
        if extent.opt is not None and not extent.is_fixed:
            preferred[symbol] = extent.opt
    shapes = {
        name: None if shape is None else tuple(named[dim] if isinstance(dim, str) else dim for dim in shape)
        for name, shape in binder.declared.items()
    }
    axes: dict[str, list[tuple[str, int]]] = {name: [] for name in named}
    for name, shape in binder.declared.items():
        for axis, dim in enumerate(shape or ()):
            if isinstance(dim, str):
                axes[dim].append((name, axis))
    return InputShapes(shapes, named, preferred, axes)


def dimension_name(dim: int | ir.SymbolicDim) -> str | None:
    """The name that the model gives a dimension, unless it is a mere placeholder."""
    if isinstance(dim, int) or dim.value is None or str(dim.value).strip().lower() in _PLACEHOLDERS:
        return None
    return str(dim.value)


def describe_inputs(inputs: Sequence[ir.Value]) -> str:
    """A sentence for error messages."""

    def describe(value: ir.Value) -> str:
        if value.shape is None:
            return f"{quote(value.name)} (any shape)"
        dims = (dim if isinstance(dim, int) else dimension_name(dim) or "?" for dim in value.shape)
        sizes = ", ".join(quote(dim).strip("'") for dim in dims)
        return f"{quote(value.name)} [{sizes}]"

    required_first = sorted(inputs, key=lambda value: value.is_initializer())
    shown = ", ".join(map(describe, required_first[:_INPUTS_SHOWN]))
    more = f" and {len(inputs) - _INPUTS_SHOWN} more" if len(inputs) > _INPUTS_SHOWN else ""
    return f"The model's inputs are {shown}{more}." if inputs else "The model has no inputs."


class _Binder:
    """Gives every open dimension a name, and gathers what the hints say about each name."""

    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        self.inputs = inputs
        self.extents: dict[str, Extent] = {}
        self.taken = {name for value in inputs for dim in value.shape or () if (name := dimension_name(dim))}
        self.tensors = {value.name for value in inputs if isinstance(value.type, ir.TensorType)}
        self.declared = {str(value.name): self._declared_shape(value) for value in inputs}

    def dimension_names(self) -> list[str]:
        dims = (dim for shape in self.declared.values() for dim in shape or ())
        return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))

    def apply(self, name: str, hint: Hint) -> None:
        is_dimension = name in self.taken
        if name in self.declared and (isinstance(hint, tuple) or not is_dimension):
            if hint is not None:
                self._apply_to_input(name, hint if isinstance(hint, tuple) else (hint,))
        elif not is_dimension:
            advice = did_you_mean(name, [*self.declared, *self.dimension_names()])
            raise self._error(f"The shape hint {quote(name)} names no input or input dimension.{advice}")
        elif not isinstance(hint, tuple):
            self._narrow(name, hint)
        elif len(hint) == 1:
            self._narrow(name, hint[0])
        else:
            raise self._error(f"{quote(name)} is a dimension, so its hint is one size or range, not a list.")

    def _declared_shape(self, value: ir.Value) -> list[int | str] | None:
        if value.shape is None or value.name not in self.tensors:
            return None
        return [
            dim
            if isinstance(dim, int) and dim >= 0
            else dimension_name(dim) or self._invent(value.name, axis)
            for axis, dim in enumerate(value.shape)
        ]

    def _invent(self, input_name: str | None, axis: int) -> str:
        return unique_name(f"{input_name}_dim{axis}", self.taken)

    def _apply_to_input(self, name: str, extents: tuple[Extent | None, ...]) -> None:
        if name not in self.tensors:
            raise self._error(f"The input {quote(name)} is not a tensor, so it takes no shape hint.")
        shape = self.declared[name]
        if shape is None:
            shape = self.declared[name] = [self._invent(name, axis) for axis in range(len(extents))]
        if len(shape) != len(extents):
            raise self._error(
                f"The input {quote(name)} has rank {len(shape)}, but its shape hint has rank {len(extents)}."
            )
        for axis, (dim, extent) in enumerate(zip(shape, extents, strict=True)):
            if isinstance(dim, str):
                self._narrow(dim, extent)
            elif extent is not None and extent != Extent.fixed(dim):
                raise self._error(
                    f"The model fixes axis {axis} of {quote(name)} at {dim}, but the hint says {extent}. "
                    f"Hint {dim} there, or export the model with that axis dynamic."
                )

    def _narrow(self, name: str, extent: Extent | None) -> None:
        if extent is None:
            return
        if max(extent.min, extent.opt or 0) >= LARGEST_SIZE:
            raise self._error(f"The size hinted for {quote(name)} is too large; stay below {LARGEST_SIZE:,}.")
        known = self.extents.get(name, extent)
        usual = {known.opt, extent.opt} - {None}
        if (known.min, known.max, known.multiple) != (extent.min, extent.max, extent.multiple) or len(
            usual
        ) > 1:
            first, second = (
                f"{e} (usually {e.opt})" if e.opt and not e.is_fixed else e for e in (known, extent)
            )
            raise self._error(
                f"The dimension {quote(name)} is hinted as both {first} and {second}. "
                "A hint holds for every input that has the name, so make the hints agree."
            )
        self.extents[name] = known if extent.opt is None else extent

    def _error(self, message: str) -> InvalidHintsError:
        return InvalidHintsError(f"{message} {describe_inputs(self.inputs)}")
