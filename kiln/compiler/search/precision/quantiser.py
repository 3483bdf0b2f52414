"""The precisions int8 and int4: make a quantised model that is within tolerance of the original."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kiln.artifact import MODEL_FILE
from kiln.compiler.check import Checker, Outcome
from kiln.compiler.frontend.graph.model import Lineage, Node
from kiln.compiler.frontend.partition import Reason
from kiln.compiler.frontend.partition.replacement import unused_prefix
from kiln.compiler.frontend.quantize.pieces import (
    Piece,
    quantise_dynamically,
    quantise_in_blocks,
    quantise_statically,
)
from kiln.compiler.frontend.quantize.splicing import write_spliced
from kiln.compiler.search.precision.calibration import ranges_of
from kiln.compiler.search.precision.choice import matrix_of, weights_of
from kiln.compiler.search.precision.selection import Miss, Selection
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.errors import CompileError
from kiln.targets import has_byte_dot

_PIECE_SECONDS = 300.0


@dataclass(frozen=True)
class Quantiser:
    selection: Selection
    original: Checker  # of the fp32 model
    target: str
    scratch: Path

    def model(self) -> tuple[Path, Lineage] | None:
        """Give nodes back until ONNX Runtime's results pass. None if that leaves nothing quantised."""
        _ = self._pieces  # Making them gives back the nodes that cannot be quantised.
        while nodes := self.selection.nodes:
            directory, lineage = self._write(nodes)
            if not self.original.reference.answers or self.accepts(self._checker.plain_model(directory)):
                return directory / MODEL_FILE, lineage
            shutil.rmtree(directory)
        return None

    def compare(self, artifact: Path) -> Outcome:
        """The compiled artifact against the fp32 original."""
        return self._checker.model(artifact)

    def accepts(self, outcome: Outcome) -> bool:
        """Whether it is within tolerance. If not, some nodes go back to fp32."""
        if miss := Miss.among([outcome] if outcome.comparable else []):
            self.selection.after_miss(miss, self.selection.nodes, self._checker, self._trial)
        return miss is None

    @property
    def _checker(self) -> Checker:
        """Generated inputs lie outside the calibrated ranges, so after calibration only samples count."""
        reference = self.original.reference
        answers = [each for each in reference.answers if each.case.is_sample or not self.selection.is_static]
        checker = replace(self.original, reference=replace(reference, answers=tuple(answers)))
        return self.selection.loosened(checker, self.selection.nodes)

    def _trial(self, nodes: Sequence[Node], checker: Checker | None) -> list[Outcome]:
        assert checker is not None
        directory, _ = self._write(nodes)
        outcome = checker.plain_model(directory)
        shutil.rmtree(directory)
        return [outcome] if outcome.comparable else []

    def _write(self, nodes: Sequence[Node]) -> tuple[Path, Lineage]:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        pieces = {node: self._pieces[node] for node in nodes}
        return directory, write_spliced(self.selection.graph, pieces, self.selection.denied, directory)

    @cached_property
    def _pieces(self) -> dict[Node, Piece]:
        nodes = self.selection.nodes
        products = [node for node in nodes if node.op_type != "Gather" and self.selection.is_static]
        data = {node: str(node.source.inputs[0].name) for node in products if node.source.inputs[0]}
        ranges = self._ranges(list(dict.fromkeys(data.values()))) if data else {}
        # With 7-bit weights, pmaddubsw cannot saturate.
        reduce_range = self.target.startswith("x86") and not has_byte_dot(self.target)

        def quantise(node: Node) -> Piece:
            logging.disable(logging.WARNING)  # The tools advise on what is done here already.
            if self.selection.options.precision == "int4":
                matrix = matrix_of(node)
                assert matrix is not None
                return quantise_in_blocks(node, matrix)
            weights = weights_of(node)
            assert weights is not None
            if node in data:
                return quantise_statically(node, weights, reduce_range, ranges[data[node]])
            return quantise_dynamically(node, weights, reduce_range, self.scratch)

        pieces = {}
        for node, piece in zip(nodes, attempt_each(quantise, nodes, _PIECE_SECONDS), strict=True):
            if isinstance(piece, Failure):
                why = f"ONNX Runtime's tools cannot quantise it ({piece.message})."
                self.selection.demote([node], Reason("unsupported", why))
            else:
                pieces[node] = piece
        return pieces

    def _ranges(self, names: Sequence[str]) -> dict[str, object]:
        reference, prefix = self.original.reference, unused_prefix(self.selection.graph)
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            timeout = _PIECE_SECONDS + reference.timeout
            ranges = attempt(lambda: ranges_of(names, reference, prefix, Path(folder)), timeout)
        if isinstance(ranges, Failure):
            raise CompileError(
                f"Calibrating on the samples failed: {ranges.message}. "
                "Without samples, int8 needs no calibration."
            )
        return ranges
