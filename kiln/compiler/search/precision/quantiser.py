"""The precisions int8 and int4: make a quantised model that is within tolerance of the original."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kiln.artifact import MODEL_FILE
from kiln.base.errors import CompileError
from kiln.compiler.check import Checker, Outcome
from kiln.compiler.frontend.graph.model import Lineage, Node
from kiln.compiler.frontend.partition import Reason
from kiln.compiler.frontend.partition.work import arithmetic
from kiln.compiler.frontend.quantize import int4, int8
from kiln.compiler.frontend.quantize.splicing import Piece, write_spliced
from kiln.compiler.search.precision.calibration import held_out, observe
from kiln.compiler.search.precision.choice import matrix_of, weights_of
from kiln.compiler.search.precision.selection import Selection
from kiln.compiler.search.state import Level, State
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.target import Target

_PIECE_SECONDS = 300.0
_LEAST_SHARE = 0.05  # of the model's arithmetic, for quantising to be worth its error
_NOT_COMPARABLE = Reason(
    "needs_samples", "There are no inputs to measure its error on.", "Send samples of real inputs."
)
_GAINS_NOTHING = Reason("not_faster", "The nodes that hold the accuracy do too little of the work to gain.")


@dataclass(frozen=True)
class Quantiser:
    selection: Selection
    original: Checker  # of the fp32 model
    targets: Sequence[Target]
    scratch: Path

    def model(self, state: State) -> tuple[Path, Lineage] | State:
        """The state's quantised copy if ONNX Runtime's results from it pass, or else a lower state."""
        if not self.original.reference.answers:
            return state.demoted(Level.FP32, dict.fromkeys(state.narrow, _NOT_COMPARABLE))
        if unsupported := {
            node: Reason("unsupported", f"It cannot be quantised ({piece.message}).")
            for node in state.narrow
            if isinstance(piece := self._pieces[node], Failure)
        }:
            return state.demoted(Level.FP32, unsupported)
        directory, lineage = self._write(state.narrow)
        if not (outcome := self.checker(state).uncompiled_model(directory)).fault:
            return directory / MODEL_FILE, lineage
        shutil.rmtree(directory)
        return self.after_miss(state, outcome)

    def checker(self, state: State) -> Checker:
        """The original's own noise excuses nothing here: what it would drown could not be compared."""
        reference = replace(self.original.reference, answers=tuple(held_out(self.original.reference)))
        checker = replace(self.original, reference=reference, allows_noise=False)
        return self.selection.loosened(checker, state.narrow)

    def after_miss(self, state: State, miss: Outcome) -> State:
        selection, graph = self.selection, self.selection.graph
        culprits = selection.culprits(miss, state.narrow, self.checker(state), self._trial)
        state = state.demoted(Level.FP32, culprits)
        work = {node: arithmetic(node, graph.usual) for node in graph.nodes}
        gains_little = sum(work[node] for node in state.narrow) / max(sum(work.values()), 1) < _LEAST_SHARE
        if gains_little and selection.options.keep == "faster" and not selection.forced:
            return state.demoted(Level.FP32, dict.fromkeys(state.narrow, _GAINS_NOTHING))
        return state

    def _trial(self, nodes: Sequence[Node], checker: Checker) -> list[Outcome]:
        directory, _ = self._write(nodes)
        outcome = checker.uncompiled_model(directory)
        shutil.rmtree(directory)
        return [outcome]

    def _write(self, nodes: Sequence[Node]) -> tuple[Path, Lineage]:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        pieces = {node: piece for node in nodes if not isinstance(piece := self._pieces[node], Failure)}
        return directory, write_spliced(self.selection.graph, pieces, self.selection.denied, directory)

    @cached_property
    def _pieces(self) -> dict[Node, Piece | Failure]:
        nodes = self.selection.start.narrow
        is_int4 = self.selection.options.precision == "int4"
        products = [node for node in nodes if node.op_type != "Gather" and not is_int4]
        data = {node: str(node.source.inputs[0].name) for node in products if node.source.inputs[0]}
        seen = self._observe(list(dict.fromkeys(data.values()))) if data else {}
        saturates = any(each.processor == "x86_64" and not each.has_byte_dot for each in self.targets)

        def quantise(node: Node) -> Piece:
            weights = matrix_of(node) if is_int4 else weights_of(node)
            assert weights is not None
            if is_int4:
                return int4.quantise_in_blocks(node, weights)
            if node.op_type == "Gather":
                return int8.quantise_table(node, weights)
            rewrite = int8.quantise_convolution if node.op_type == "Conv" else int8.quantise_product
            return rewrite(node, weights, seen.get(data[node]), saturates=saturates)

        return dict(zip(nodes, attempt_each(quantise, nodes, _PIECE_SECONDS), strict=True))

    def _observe(self, names: Sequence[str]) -> dict[str, int8.Activations]:
        graph, reference = self.selection.graph, self.original.reference
        seen = attempt(lambda: observe(graph, reference, names), _PIECE_SECONDS + reference.timeout)
        if isinstance(seen, Failure):
            raise CompileError(f"Measuring the activations for int8 failed: {seen.message}.")
        return seen
