"""The option `precision`: which nodes work in tf32, fp16, bf16 or int8, and which go back to fp32."""

from kiln.compiler.precision.choice import choose
from kiln.compiler.precision.edges import require_float16_outputs
from kiln.compiler.precision.int8 import Quantiser
from kiln.compiler.precision.section import with_precision
from kiln.compiler.precision.selection import Miss, Selection

__all__ = ["Miss", "Quantiser", "Selection", "choose", "require_float16_outputs", "with_precision"]
