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
from kiln.compiler.frontend.quantize.pieces import Piece
from kiln.compiler.frontend.quantize.splicing import write_spliced
from kiln.compiler.search.precision.calibration import held_out, observe
from kiln.compiler.search.precision.choice import matrix_of, weights_of
from kiln.compiler.search.precision.selection import Miss, Selection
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

    def model(self) -> tuple[Path, Lineage] | None:
        """Give nodes back until ONNX Runtime's results pass. None if that leaves nothing quantised."""
        if not self.original.reference.answers:
            self.selection.demote(self.selection.nodes, _NOT_COMPARABLE)
        _ = self._pieces  # Making them gives back the nodes that cannot be quantised.
        while nodes := self.selection.nodes:
            directory, lineage = self._write(nodes)
            if self.accepts(self._checker.plain_model(directory)):
                return directory / MODEL_FILE, lineage
            shutil.rmtree(directory)
        return None

    def compare(self, artifact: Path) -> Outcome:
        """The compiled artifact against the fp32 original."""
        return self._checker.model(artifact)

    def accepts(self, outcome: Outcome) -> bool:
        """Whether it is within tolerance. If not, some nodes go back to fp32."""
        selection = self.selection
        if miss := Miss.among([outcome]):
            selection.after_miss(miss, selection.nodes, self._checker, self._trial)
            if selection.options.keep == "faster" and not selection.forced and self._share() < _LEAST_SHARE:
                selection.demote(selection.nodes, _GAINS_NOTHING)
        return miss is None

    def _share(self) -> float:
        graph = self.selection.graph
        narrow, whole = (
            sum(arithmetic(n, graph.usual) for n in nodes) for nodes in (self.selection.nodes, graph.nodes)
        )
        return narrow / max(whole, 1)

    @property
    def _checker(self) -> Checker:
        """The original's own noise excuses nothing here: what it would drown could not be compared."""
        reference = replace(self.original.reference, answers=tuple(held_out(self.original.reference)))
        checker = replace(self.original, reference=reference, allows_noise=False)
        return self.selection.loosened(checker, self.selection.nodes)

    def _trial(self, nodes: Sequence[Node], checker: Checker | None) -> list[Outcome]:
        assert checker is not None
        directory, _ = self._write(nodes)
        outcome = checker.plain_model(directory)
        shutil.rmtree(directory)
        return [outcome]

    def _write(self, nodes: Sequence[Node]) -> tuple[Path, Lineage]:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        pieces = {node: self._pieces[node] for node in nodes}
        return directory, write_spliced(self.selection.graph, pieces, self.selection.denied, directory)

    @cached_property
    def _pieces(self) -> dict[Node, Piece]:
        nodes = self.selection.nodes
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

        pieces = {}
        for node, piece in zip(nodes, attempt_each(quantise, nodes, _PIECE_SECONDS), strict=True):
            if isinstance(piece, Failure):
                why = f"It cannot be quantised ({piece.message})."
                self.selection.demote([node], Reason("unsupported", why))
            else:
                pieces[node] = piece
        return pieces

    def _observe(self, names: Sequence[str]) -> dict[str, int8.Activations]:
        graph, reference = self.selection.graph, self.original.reference
        seen = attempt(lambda: observe(graph, reference, names), _PIECE_SECONDS + reference.timeout)
        if isinstance(seen, Failure):
            raise CompileError(f"Measuring the activations for int8 failed: {seen.message}.")
        return seen
