"""The schedule of a product whose rows each choose a matrix.

A task takes some panels of one matrix, and the bundle of rows that chose it. The rows stay where they are,
and each tile looks its own up. A matrix that no row chose is not read.
"""

from __future__ import annotations

from dataclasses import replace

from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.matmul.panels import PanelContraction
from kiln.compiler.backends.cpu.matmul.tiles import ContractionWriter, TaskShare, divide_rows
from kiln.compiler.backends.cpu.tasks import Split
from kiln.compiler.backends.tir.builder import Span
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.stages import Stage


def write_bundle(
    code: CpuEmitter, writer: type[ContractionWriter], stage: Stage, split: Split, share: TaskShare
) -> None:
    bundles, core, row_axis = stage.bundles, stage.core, stage.axes[0]
    assert bundles is not None and isinstance(core, PanelContraction)
    first, end = (bundles.start(share.outer[0] + nth) for nth in (0, 1))
    count = code.name(dims.maximum(end - first, 0), row_axis.extent + 1)
    with code.loop(dims.ceil_div(count, split.block_rows)) as nth:
        done = nth * split.block_rows
        top = code.name(first + done, row_axis.extent)
        height = code.name(dims.minimum(count - done, split.block_rows), split.block_rows + 1)

        def row_at(position: Dim) -> Dim:
            return code.name(bundles.row(top + position), row_axis.extent)

        matrix = code.name(dims.substitute(core.right.index[0], {row_axis: row_at(0)}), dims.LARGEST_SIZE)
        chosen = replace(stage, core=replace(core, right=replace(core.right, index=(matrix,))))
        part = replace(split, rows=(height,))
        rows = replace(share, outer=(), tiles=Span(0, part.tiles), row_at=row_at)
        writer(code, chosen, part, divide_rows(code, part), rows).write()
