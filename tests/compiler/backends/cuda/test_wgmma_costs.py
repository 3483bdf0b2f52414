"""The cost model of wgmma's tiles, against the microseconds that gathered.cu took on an H100.

The table has a row for each M x N x K, and a column for each tile's rows x columns x slots.
"""

import csv
from pathlib import Path
from statistics import mean

from kiln.compiler.backends.cuda.architecture import architecture_of
from kiln.compiler.backends.cuda.instructions import instruction_for
from kiln.compiler.backends.cuda.matmul.warpgroup_tiles import SLOTS, WarpgroupProblem
from kiln.compiler.fusion.tuning import Tuning, Variant
from kiln.target import Target

HOPPER = Tuning(Target.of_gpu(90).levels[-1], 1, {})


def sizes(text):
    return tuple(map(int, text.split("x")))


with Path(__file__).with_name("gathered_h100.csv").open() as file:
    TIMES = {
        sizes(row.pop("shape")): {sizes(tile): float(time) for tile, time in row.items() if time}
        for row in list(csv.DictReader(file))
    }


def problem(m, n, k):
    instruction = instruction_for("float32", "float16", HOPPER)
    return WarpgroupProblem(1, 1, m, n, k // 64, instruction, architecture_of(HOPPER))


def regret(shape, tried):
    """How much slower than the best tile is the best of the model's first few. No split was measured."""
    unsplit, times = problem(*shape), TIMES[shape]

    def measured(tile):
        slots = min(SLOTS[tile], key=lambda slots: unsplit.cycles(tile, slots, 1))
        # Kiln allots no more slots than there are steps.
        allotted = min(each for each in SLOTS[tile] if each >= min(slots, unsplit.slabs))
        return unsplit.cycles(tile, slots, 1), times[tile.rows, tile.columns, allotted]

    ranked = sorted(measured(tile) for tile in SLOTS if shape[1] % tile.columns == 0)
    return min(time for _, time in ranked[:tried]) / min(times.values()) - 1


def test_the_choice_is_near_the_fastest_tile_and_the_runners_up_are_nearer():
    first, of_three = ([regret(shape, tried) for shape in TIMES] for tried in (1, 3))
    assert mean(first) < 0.04 and max(first) < 0.31
    assert mean(of_three) < 0.01 and max(of_three) < 0.2


def test_k_is_split_only_where_tiles_leave_multiprocessors_idle():
    tile, _, splits = problem(4096, 768, 3072).best(Variant())
    assert (tile.rows, tile.columns, splits) == (128, 192, 1)
    assert all(problem(*shape).best(Variant())[2] == 1 for shape in TIMES if shape[0] * shape[1] > 1 << 21)
    assert problem(49, 512, 4608).best(Variant())[2] > 1


def test_variants_reach_every_tile_within_shared_memory():
    plans = [problem(4096, 768, 3072).best(Variant(0, nth, 0.5, 9.0)) for nth in range(len(SLOTS))]
    assert {tile for tile, _, _ in plans} == set(SLOTS)
    assert all(tile.shared_bytes(slots) <= 227 << 10 and splits > 1 for tile, slots, splits in plans)
