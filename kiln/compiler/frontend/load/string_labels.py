"""Parts a tree classifier from its string labels, so that only the naming of classes stays on ORT."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.load.interface import names_in


def with_labels_apart(model: ir.Model, origins: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
    """The classifier then gives each class's number, and a CategoryMapper its name."""
    found = dict(origins)
    for node in filter(_has_string_labels, origins):
        names, taken = node.attributes.pop("classlabels_strings"), names_in(model)
        numbers = list(range(len(names.value)))
        node.attributes["classlabels_int64s"] = ir.AttrInt64s("classlabels_int64s", numbers)
        classes = node.outputs[0]
        mapper = ir.node(
            "CategoryMapper",
            [None],
            {"cats_int64s": numbers, "cats_strings": ir.AttrStrings("cats_strings", names.value)},
            domain=node.domain,
            name=unique_name(f"{node.name}/labels", taken),
        )
        model.graph.insert_after(node, mapper)
        labels = mapper.outputs[0]
        classes.replace_all_uses_with(labels, replace_graph_outputs=True)
        mapper.replace_input_with(0, classes)
        name, classes.name = classes.name, unique_name(f"{classes.name}/number", taken)
        labels.name, labels.type, labels.shape = name, classes.type, classes.shape
        classes.type = ir.TensorType(ir.DataType.INT64)
        found[mapper] = origins[node]
    return {node: found[node] for node in model.graph}


def _has_string_labels(node: ir.Node) -> bool:
    names = node.attributes.get("classlabels_strings")
    is_classifier = (node.domain, node.op_type) == ("ai.onnx.ml", "TreeEnsembleClassifier")
    return (
        is_classifier and names is not None and names.type == ir.AttributeType.STRINGS and bool(names.value)
    )
