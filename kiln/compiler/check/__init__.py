"""Compare an artifact with the original. Every model is run in a disposable process."""

from kiln.compiler.check.cases import Case, with_usual_sizes
from kiln.compiler.check.checker import Checker, Outcome
from kiln.compiler.check.compare import Tolerance
from kiln.compiler.check.inner_sizes import measure_sizes, with_measured_sizes
from kiln.compiler.check.observation import load_observed_graph
from kiln.compiler.check.reference import Edges, Reference, run_reference
from kiln.compiler.check.reproducer import write_reproducer
from kiln.compiler.check.samples import read_samples

__all__ = [
    "Case",
    "Checker",
    "Edges",
    "Outcome",
    "Reference",
    "Tolerance",
    "load_observed_graph",
    "measure_sizes",
    "read_samples",
    "run_reference",
    "with_measured_sizes",
    "with_usual_sizes",
    "write_reproducer",
]
