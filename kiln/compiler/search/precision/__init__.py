"""The option `precision`: which nodes work in tf32, fp16, bf16, int8 or int4, and which go back to fp32."""

from kiln.compiler.search.precision.choice import choose
from kiln.compiler.search.precision.float16_outputs import require_float16_outputs
from kiln.compiler.search.precision.quantiser import Quantiser
from kiln.compiler.search.precision.selection import DEFAULT_COSINE, Selection

__all__ = ["DEFAULT_COSINE", "Quantiser", "Selection", "choose", "require_float16_outputs"]
