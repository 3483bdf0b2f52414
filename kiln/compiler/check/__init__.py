"""Compare an artifact with the original. Every model is run in a disposable process."""

from kiln.compiler.check.cases.inputs import Case
from kiln.compiler.check.checker import Checker
from kiln.compiler.check.comparison import Outcome
from kiln.compiler.check.judge.compare import Tolerance
from kiln.compiler.check.original.answering import run_reference
from kiln.compiler.check.original.observation import measure_sizes, observe_types, with_measured_sizes
from kiln.compiler.check.original.reference import Edges, Reference
from kiln.compiler.check.reproducer import write_reproducer

__all__ = [
    "Case",
    "Checker",
    "Edges",
    "Outcome",
    "Reference",
    "Tolerance",
    "measure_sizes",
    "observe_types",
    "run_reference",
    "with_measured_sizes",
    "write_reproducer",
]
