"""Partitions share their working memory, and it is ONNX Runtime's to limit and to free."""

import resource
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.support.disposable import Failure, attempt
from tests.support import assert_equal_values, compile_artifact, model
from tests.support.emulated_gpu import emulated
from tests.support.graphs import normal

MEGABYTE = 1 << 20
WIDTH = 1024
ROWS = 16384
HIDDEN_BYTES = 4 * ROWS * WIDTH  # what a partition holds between its two products


def compile_blocks(folder, count, **options):
    blocks = " ".join(
        f"h{n} = MatMul (x{n}, a)  r{n} = Relu (h{n})  m{n} = MatMul (r{n}, b)  x{n + 1} = Softsign (m{n})"
        for n in range(count)
    )
    graph = model(
        f"g (float[n, 8] x0) => (float[n, 8] x{count}) {{ {blocks} }}",
        initializers={"a": normal(8, WIDTH) / 3, "b": normal(WIDTH, 8) / 32},
    )
    artifact = compile_artifact(graph, folder, blocklist_ops="Softsign", verify=False, **options)
    assert len(artifact.report.partitions) == count
    return artifact


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return compile_blocks(tmp_path_factory.mktemp("blocks"), 6)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def session_with(artifact, options):
    options.register_custom_ops_library(str(artifact.dir / LIBRARY_FILE))
    return onnxruntime.InferenceSession(artifact.dir / MODEL_FILE, options)


def test_partitions_share_memory_and_shrinking_the_arena_frees_it(artifact):
    session, feeds = artifact.session(threads=2), {"x0": normal(ROWS, 8)}
    before = resident_bytes()
    result = session.run(None, feeds)[0].copy()  # The array itself would pin its part of the arena.
    assert resident_bytes() - before < 1.5 * HIDDEN_BYTES
    shrinking = onnxruntime.RunOptions()
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, {"x0": normal(1, 8)}, shrinking)
    assert resident_bytes() - before < HIDDEN_BYTES / 4
    assert_equal_values(result, open_session(artifact.original).run(None, feeds)[0])


def test_nothing_is_kept_without_an_arena(artifact):
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = False
    session = session_with(artifact, options)
    before = resident_bytes()
    session.run(None, {"x0": normal(ROWS, 8)})
    assert resident_bytes() - before < HIDDEN_BYTES / 4


def test_the_limit_of_a_shared_allocator_fails_only_the_call_that_passes_it(artifact):
    def test():
        memory = onnxruntime.OrtMemoryInfo(
            "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
        )
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"max_mem": 16 * MEGABYTE}))
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.use_env_allocators", "1")
        session, feeds = session_with(artifact, options), {"x0": normal(50, 8)}
        with pytest.raises(Exception, match="not enough memory"):
            session.run(None, {"x0": normal(ROWS, 8)})
        assert_equal_values(session.run(None, feeds)[0], open_session(artifact.original).run(None, feeds)[0])

    result = attempt(test, 60)  # An allocator stays registered for the life of its process.
    assert not isinstance(result, Failure), result.trace or result.message


@pytest.mark.kernels
def test_partitions_share_device_memory_which_shrinks_after_a_large_call(tmp_path):
    graph = model(
        """g (float[n] x, int64[1] i) => (float[1] y) {
        a = Gather (x, i)  b = Softsign (a)  j = Cast <to = 7> (b)
        c = Gather (x, j)  d = Softsign (c)  k = Cast <to = 7> (d)  e = Gather (x, k)  y = Add (e, d) }"""
    )

    def test(counter):
        artifact = compile_artifact(graph, tmp_path, target="cuda", blocklist_ops="Softsign", verify=False)
        assert len(artifact.report.partitions) == 3
        ours, theirs = artifact.session(), open_session(artifact.original)

        def call(length, times):
            for seed in range(times):
                feeds = {"x": normal(length, seed=seed), "i": np.int64([seed % 5])}
                assert_equal_values(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])

        call(5, times=3)
        call(MEGABYTE // 2, times=1)
        assert 2 * MEGABYTE < counter("device_bytes") < 2.1 * MEGABYTE, "room for x once"
        call(5, times=180)
        assert counter("device_bytes") < MEGABYTE / 10
        built, replayed = counter("graphs_built"), counter("graph_launches")
        call(5, times=2)
        assert (counter("graphs_built"), counter("graph_launches")) == (built, replayed + 6)

    emulated(tmp_path, test)
