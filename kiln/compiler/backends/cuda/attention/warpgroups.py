"""Attention on Hopper's wgmma, after FlashAttention-3 (Shah et al., 2024).

A warpgroup multiplies its 64 queries by the keys from shared memory, and its weights by the values from
registers. While one block computes its softmax, the others on the multiprocessor have the tensor cores.
"""

from __future__ import annotations

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.attention.flash import AttentionWriter
from kiln.compiler.backends.cuda.instructions import FRAGMENT_ROWS
from kiln.compiler.backends.cuda.wgmma import WARPGROUP, WARPGROUP_ROWS, wgmma_type
from kiln.compiler.ir.dims import Dim


class WarpgroupAttentionWriter(AttentionWriter):
    def write_steps(self, steps: Dim) -> None:
        code, tile = self.code, self.tile
        top = code.name(code.thread // WARPGROUP, code.threads // WARPGROUP) * WARPGROUP_ROWS
        count = FRAGMENT_ROWS * tile.keys // WARP
        by_keys, by_values = (code.instance(wgmma_type(tile.instruction, n)) for n in (tile.keys, tile.width))

        def fetch(step: Dim) -> None:
            code.branch(
                steps - 1 - step,
                lambda: self.fetch(code.name(step, steps), code.name(step % tile.slots, tile.slots)),
            )
            code.call("kiln::commit_copies")

        with code.loop(tile.slots - 1) as step:
            fetch(step)
        with code.pragma_loop(steps, unrolled=False) as step:
            slot, scores = code.name(step % tile.slots, tile.slots), code.zeros("float32", count)
            slabs = self.score_slabs(top, slot)
            code.call(f"kiln::await_own_copies<{tile.slots - 2}>")
            code.call("kiln::publish_slabs")
            code.call(f"kiln::pin<{count}>", code.pointer(scores))
            code.call("kiln::open_multiplies")
            for chunks, left, right in slabs:
                code.call(f"kiln::start_slab<{chunks}>", by_keys, code.pointer(scores), left, right)
            code.call("kiln::commit_multiplies")
            fetch(step + tile.slots - 1)
            code.call("kiln::await_multiplies<0>")
            code.call(f"kiln::pin<{count}>", code.pointer(scores))
            self.weigh(scores, step)
            operands = code.pointer(self.results), code.pointer(scores), self.values_in(slot)
            code.call(f"kiln::blend_as_warpgroup<{tile.keys // 16}>", by_values, *operands)
        code.call("kiln::await_copies<0>")
