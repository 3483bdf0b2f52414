"""Finds a model's padding mask, for the checks, the report and the option `padded_outputs`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kiln.base.errors import InvalidOptionsError
from kiln.compiler.frontend import lower
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph, PaddingMask
from kiln.compiler.fusion.padding import find_demand, with_zeroed_outputs
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.support.disposable import attempt
from kiln.spec.options import Options
from kiln.target import CPU, Target

_SECONDS = 120


def with_padding_mask(graph: Graph, options: Options, reload: Callable[[PaddingMask], Graph]) -> Graph:
    """`reload` gives the graph again, with zeros at the padded positions of the mask's outputs."""
    found = attempt(lambda: _mask_of(graph.tied or graph), _SECONDS) if _may_have_one(graph) else None
    # An op without a rule fails the attempt.
    mask = found if isinstance(found, PaddingMask) and found.name not in graph.overridable else None
    if options.padded_outputs == "exact":
        return replace(graph, padding=mask)
    if mask is None:
        raise InvalidOptionsError(
            'padded_outputs is "zero", but Kiln finds no input that hides padding from attention, or cannot '
            "compile every node. Remove the option."
        )
    return reload(mask) if mask.token_outputs else replace(graph, padding=mask)


def _may_have_one(graph: Graph) -> bool:
    attends = any("Softmax" in node.op_type or "Attention" in node.op_type for node in graph.nodes)
    has_rows = any(len(value.shape or ()) == 2 for value in graph.required_inputs)
    return attends and has_rows and not find_decoder(graph)


def _mask_of(graph: Graph) -> PaddingMask | None:
    program = lower.lower_nodes(graph, graph.outer_nodes, graph.outputs)
    tuning = Tuning(Target.named(CPU.name), 1, graph.usual)
    if (demand := find_demand(program, tuning, lambda _: True)) is None:
        return None
    names, zeroed = with_zeroed_outputs(demand, tuning)
    padding = demand.padding
    return PaddingMask(padding.mask, padding.pad, padding.live, names, zeroed.share - demand.share)
