"""The table that the shape rules add themselves to."""

from typing import TypeAlias

from kiln.compiler.frontend.infer.node_view import PartialShape, Registry

Shapes: TypeAlias = list[PartialShape]

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"

shape_rule: Registry[Shapes] = Registry()
