"""The steps of this stage, in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from kiln.base.errors import InvalidHintsError, LimitExceededError, quote
from kiln.compiler.frontend.graph.model import (
    Graph,
    Lineage,
    Node,
    Observed,
    PaddingMask,
    UploadedNode,
    Value,
    at_any_depth,
)
from kiln.compiler.frontend.graph.trees import is_ensemble
from kiln.compiler.frontend.infer.inference import Inference
from kiln.compiler.frontend.load.flattening import decided_branches, flatten, inline_branches
from kiln.compiler.frontend.load.input_shapes import bind_inputs, describe_inputs
from kiln.compiler.frontend.load.interface import declare_shapes, pin_inputs, with_float16_edges
from kiln.compiler.frontend.load.namesakes import Shapes, can_be_equal, joined, separated, unrelated
from kiln.compiler.frontend.load.padded_outputs import with_zeros_at_padding
from kiln.compiler.frontend.load.reading import read_model
from kiln.compiler.frontend.load.string_labels import with_labels_apart
from kiln.compiler.frontend.load.usual import Equality, usual_sizes
from kiln.compiler.ir.dims import LARGEST_SIZE, Symbol, as_atom, evaluate, product, symbols, with_leaders
from kiln.spec.hints import ShapeHints
from kiln.spec.options import Options
from kiln.spec.report import ReportWarning

PASSES = ("fold_constants",)

MAX_TENSOR_BYTES = 64 * 2**30

_FIRST_IR_WITH_DEFAULTS = 4  # Before it, every initializer had to be listed as an input.


def load_graph(
    model: Path,
    hints: ShapeHints,
    options: Options,
    lineage: Lineage | None = None,
    observed: Observed | None = None,
    zeroed: PaddingMask | None = None,
) -> Graph:
    observed = lineage.parent.observed if lineage else observed or {}
    source, inherited = read_model(model), lineage.parent.padding if lineage else None
    uploaded = tuple(UploadedNode(node.name or "", node.op_type) for node in source.graph)
    constants = lineage.parent.constants if lineage else pin_inputs(source.graph, options.constants)
    origins = with_labels_apart(source, flatten(source, options.outputs))
    if zeroed:
        origins = with_zeros_at_padding(source, origins, zeroed)
    if options.low_precision_io:
        _type_outputs(source, model, hints, options)
        origins = with_float16_edges(source, origins)
    edges = {str(value.name): value for value in (*source.graph.inputs, *source.graph.outputs)}
    if lineage:
        uploaded = lineage.parent.uploaded
        origins = {node: lineage.origins[position] for node, position in origins.items()}
        for name, value in edges.items():  # The hints name dimensions that they have since filled in.
            value.shape = lineage.parent.declared.get(name, value.shape)
    declared = {name: value.shape for name, value in edges.items()}
    has_defaults = source.ir_version >= _FIRST_IR_WITH_DEFAULTS
    fed = [value for value in source.graph.inputs if has_defaults or not value.is_initializer()]
    bound = bind_inputs(fed, hints, options)

    falls_back = options.on_shape_miss == "fallback"
    folds = "fold_constants" not in options.disable_passes
    # The positions of the Ifs that a branch has replaced.
    decided = {node.origin for node in lineage.parent.nodes if node.is_from_branch} if lineage else set()

    def infer(shapes: Shapes, earlier: Inference | None = None) -> tuple[Inference, tuple[Node, ...]]:
        inference = Inference(source, fold_constants=folds, observed=observed, earlier=earlier)
        for value in fed:
            inference.add_input(value, shapes[str(value.name)])
        for initializer in source.graph.initializers.values():
            if initializer not in inference.values:
                inference.add_initializer(initializer)
        nodes = (
            inference.add_node(node, origin, is_from_branch=origin in decided)
            for node, origin in origins.items()
        )
        return inference, tuple(at_any_depth(nodes))

    shapes = separated(bound.shapes)
    inference, nodes = infer(shapes)
    while True:
        if (fewer := joined(shapes, inference.facts.required)) != shapes:
            shapes = fewer
            inference, nodes = infer(shapes, inference)
        # The hints may have decided a condition, and a fallback runs outside them.
        elif folds and not falls_back and (taken := decided_branches(nodes)):
            origins = inline_branches(source, taken, origins)
            decided.update(branch.owner.origin for branch in taken if not branch.owner.scope)
            inference, nodes = infer(shapes)
        else:
            break
    tied, tied_nodes = (inference, nodes) if shapes == bound.shapes else infer(bound.shapes, inference)
    if tied is not inference and (tied.contradictions or not can_be_equal(tied.facts.required)):
        tied, tied_nodes = inference, nodes = infer(unrelated(shapes), inference)
    inputs = tuple(inference.values[value] for value in fed)
    given = set(symbols(size for value in inputs for size in value.shape or ()))
    for body in (body for node in nodes for body in node.bodies):
        body.equalities = tuple((with_leaders(a), with_leaders(b)) for a, b in body.equalities)
    if inference.contradictions and (hints or options.max_batch_size or options.max_seq_size):
        raise InvalidHintsError(
            f"The model cannot run on the hinted shapes: {inference.contradictions[0]}. "
            f"Hint sizes that the original takes. {describe_inputs(fed)}"
        )

    equalities = tuple(pair for pair in tied.facts.equalities if given.issuperset(symbols(pair)))
    preferred = _default_sizes(fed, tied.values) | dict(bound.preferred)
    likely = [pair for pair in _first_body_equalities(nodes) if given.issuperset(symbols(pair))]
    leaders = {s: at for s, at in (inference.symbols | tied.symbols).items() if not s.namesake}
    usual = usual_sizes(leaders, preferred, (*equalities, *likely), has_trees=any(map(is_ensemble, nodes)))
    # Only sizes that the model or the caller chose can be past the limit; a guess of Kiln's cannot.
    _check_tensor_sizes(tied.values.values(), {s: preferred.get(s, max(s.low, 1)) for s in given})
    declare_shapes(source.graph, inference.values, bound.named, given, keep_edges=falls_back)
    overridable = frozenset(str(value.name) for value in fed if value.is_initializer())
    free = {s: usual[s] for s in leaders if s in given and s.high == LARGEST_SIZE and s not in preferred}
    graph = Graph(
        nodes=nodes,
        inputs=inputs,
        outputs=tuple(inference.values[value] for value in source.graph.outputs),
        symbols=inference.symbols,
        usual=usual,
        equalities=equalities,
        source=source,
        uploaded=uploaded,
        overridable=overridable,
        free=frozenset(free),
        fixed={name: size for name, size in bound.named.items() if isinstance(size, int)},
        hinted_usual={symbol.name: size for symbol, size in bound.preferred.items() if symbol in leaders},
        open_axes=bound.axes,
        constants=constants,
        observed=observed,
        falls_back=falls_back,
        declared=declared,
        warnings=tuple(_warnings(inputs, overridable, free)),
        padding=replace(zeroed, zeroes_outputs=True) if zeroed else inherited,
    )
    if tied is inference:
        return graph
    facts = inference.facts
    return replace(
        graph,
        tied=replace(
            graph,
            nodes=tied_nodes,
            inputs=tuple(tied.values[value] for value in fed),
            outputs=tuple(tied.values[value] for value in source.graph.outputs),
            symbols=tied.symbols,
        ),
        demands={
            pair: pair not in facts.required for pair in facts.equalities if given.issuperset(symbols(pair))
        },
    )


def _first_body_equalities(nodes: Iterable[Node]) -> Iterator[Equality]:
    """Kiln's own usual sizes suit the loops and the then branches."""
    for node in nodes:
        if node.bodies and all(body is body.owner.bodies[0] for body in node.bodies[0].path):
            condition = node.inputs[0] if node.op_type == "If" else None
            if condition is None or not condition.is_known:  # Else the sizes choose the branch.
                yield from node.bodies[0].equalities


def _type_outputs(source: ir.Model, model: Path, hints: ShapeHints, options: Options) -> None:
    """Inner tensors that were chosen as outputs may declare no type, so load the model once to learn it."""
    if any(value.type is None for value in source.graph.outputs):
        wide = load_graph(model, hints, options.model_copy(update={"low_precision_io": False}))
        for value, typed in zip(source.graph.outputs, wide.source.graph.outputs, strict=True):
            value.type = typed.type


def _default_sizes(fed: Iterable[ir.Value], values: Mapping[ir.Value, Value]) -> dict[Symbol, int]:
    """An input that is not fed has its initializer's shape."""
    return {
        symbol: size
        for value in fed
        if value.const_value is not None
        for dim, size in zip(values[value].shape or (), value.const_value.shape.numpy(), strict=False)
        if isinstance(symbol := as_atom(dim), Symbol) and symbol.allows(size)
    }


def _check_tensor_sizes(values: Iterable[Value], sizes: Mapping[Symbol, int]) -> None:
    seen = set()
    for value in values:
        if value.shape is None or (value.shape, value.dtype) in seen:
            continue
        seen.add((value.shape, value.dtype))
        if all(symbol in sizes for symbol in symbols(value.shape)):
            shape = [evaluate(size, sizes) for size in value.shape]
            width = np.dtype(object if value.dtype in (None, "string") else value.dtype).itemsize
            if evaluate(product(shape), {}) * width > MAX_TENSOR_BYTES:
                raise LimitExceededError(
                    f"The tensor {quote(value.name)} would have the shape {quote(shape)}, which is over "
                    f"the limit of {MAX_TENSOR_BYTES >> 30} GiB. Hint or export smaller sizes."
                )


def _warnings(
    inputs: Iterable[Value], overridable: frozenset[str], free: Mapping[Symbol, int]
) -> Iterator[ReportWarning]:
    if free:
        sizes = _listed([f"{quote(symbol.name)} = {size}" for symbol, size in free.items()])
        yield ReportWarning(
            code="free_dimension",
            message=f"Dimensions without a hint stay free. Checking and timing use {sizes}. "
            "Give shape hints to tune for the sizes that you use.",
        )
    if unranked := [quote(value.name) for value in inputs if value.dtype and value.shape is None]:
        yield ReportWarning(
            code="unknown_rank",
            message=f"The model declares no shape for {_listed(unranked)}, so what depends on it stays "
            'on ONNX Runtime. Give a shape hint, with "?" for each size that varies.',
        )
    if overridable:
        yield ReportWarning(
            code="overridable_initializers",
            message=f"A caller may override {_listed(list(map(quote, sorted(overridable))))}, so they "
            "are not folded or packed. If they are plain weights, remove them from the graph's inputs.",
        )


def _listed(items: list[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
