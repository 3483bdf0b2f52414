"""One artifact serves any number of threads."""

import os

import numpy as np
import pytest

from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.measure.kernel_times import Sharing, step_sharing
from kiln.compiler.support.disposable import attempt
from tests.support import assert_compiles, compile_artifact, model
from tests.support.decoders import grouped_attention, step
from tests.support.graphs import normal

pytestmark = pytest.mark.kernels

COUNTS = (1, 2, 3, 7, 32, 65, 128)
HINTS = "rows=1..600..700"


def encoder():
    """Every kind of split: a deep product, a wide one, attention, a row group and plain loops."""
    return model(
        """g (float[rows, 1536] x) => (float[rows, 1024] y, float[rows, 1536] z)
        <int64[3] heads = {-1, 16, 16}, int64[2] flat = {-1, 256}> {
            h = MatMul (x, deep)  split = Reshape (h, heads)
            q = Transpose <perm = [1, 0, 2]> (split)  k = Transpose <perm = [1, 2, 0]> (split)
            s = MatMul (q, k)  p = Softmax (s)  a = MatMul (p, q)
            back = Transpose <perm = [1, 0, 2]> (a)  joined = Reshape (back, flat)
            w = MatMul (joined, wide)  y = Softmax (w)  z = Erf (x) }""",
        initializers={"deep": normal(1536, 256) / 80, "wide": normal(256, 1024, seed=1) / 16},
    )


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return assert_compiles(encoder(), tmp_path_factory.mktemp("threads"), hints=HINTS)


def sharing(built, rows, threads):
    return attempt(lambda: step_sharing(built.dir, {"x": normal(rows, 1536)}, threads)[0], 60)


def assert_threads_change_no_bit(built, feeds, monkeypatch):
    expected = [built.run(each) for each in feeds]
    for threads in COUNTS:
        monkeypatch.setenv("KILN_THREADS", str(threads))
        # With a smaller pool, most of the threads that the tasks were shared among never come.
        for pool in {threads, 2}:
            session = built.session(pool)
            for each, results in zip(feeds * 2, expected * 2, strict=True):
                for ours, theirs in zip(session.run(None, each), results, strict=True):
                    np.testing.assert_array_equal(ours, theirs)


def test_values_are_the_same_on_any_number_of_threads(artifact, monkeypatch):
    assert_threads_change_no_bit(artifact, [{"x": normal(rows, 1536)} for rows in (333, 5)], monkeypatch)


def test_a_sliding_window_rounds_alike_however_its_queries_are_divided(tmp_path, monkeypatch):
    feeds = step(400, [400], 400)
    built = assert_compiles(grouped_attention(", local_window_size = 150"), tmp_path, feeds)
    assert_threads_change_no_bit(built, [feeds], monkeypatch)


def test_large_kernels_have_tasks_for_every_thread(artifact):
    by_count = {threads: sharing(artifact, 600, threads) for threads in COUNTS}
    for threads, steps in by_count.items():
        assert {each.threads for each in steps} == {threads}, steps
    # Caches alone decide the softmax's.
    grown = [many.tasks > 4 * few.tasks for few, many in zip(by_count[2], by_count[128], strict=True)]
    assert grown == [True, True, True, False, True]


def test_small_steps_use_few_threads(artifact):
    assert all(1 <= each.threads <= 16 for each in sharing(artifact, 1, 128))


def test_the_threads_that_were_tuned_for_do_not_limit_the_tasks(tmp_path):
    few, many = (compile_artifact(encoder(), tmp_path, hints="rows=600", threads=n) for n in (2, 32))
    assert sharing(few, 600, 32) == sharing(many, 600, 32)
    kernels = profile_artifact(few.dir, threads=32).kernels
    assert sorted((each.tasks, each.threads) for each in kernels) == sorted(sharing(few, 600, 32))
    assert all(each.tasks >= 4 * 32 and each.balance >= 0.8 for each in kernels)


def test_balance_is_the_average_threads_share_of_the_busiest():
    assert [Sharing(tasks, 4).balance for tasks in (4, 5, 7, 8)] == [1, 5 / 8, 7 / 8, 1]


def threads_of_calls(artifact, log, pool):
    """The most that a step of each of two calls was divided for."""
    os.environ["KILN_PROFILE_FILE"] = str(log)
    session = artifact.session(pool)
    for _ in range(2):
        session.run(None, {"x": normal(600, 1536)})
    lines = (line.split() for line in log.read_text().splitlines() if line.startswith("shares"))
    return [max(map(int, line[2::2])) for line in lines]


def test_tasks_follow_the_threads_that_come(artifact, tmp_path):
    cores = len(os.sched_getaffinity(0))
    first, second = attempt(lambda: threads_of_calls(artifact, tmp_path / "log", pool=1), 60)
    assert (first, second) == (cores, 1)


def test_a_process_that_is_confined_to_one_core_uses_one_thread(artifact, tmp_path):
    def confined():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return threads_of_calls(artifact, tmp_path / "log", pool=4)

    assert attempt(confined, 60) == [1, 1]
