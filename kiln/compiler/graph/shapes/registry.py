"""The table that the shape rules add themselves to."""

from typing import TypeAlias

from kiln.compiler.graph.operands import PartialShape, Registry

Shapes: TypeAlias = list[PartialShape]

MICROSOFT = "com.microsoft"

shape_rule: Registry[Shapes] = Registry()
