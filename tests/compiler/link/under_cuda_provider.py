"""Artifacts under the real CUDA provider. test_cuda_provider.py runs these with onnxruntime-gpu."""

import ctypes
import gc
import os
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import kiln
from kiln.artifact import read_manifest
from kiln.base.errors import KilnError
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.support.disposable import attempt
from kiln.target import CPU, CUDA
from tests.compiler.link.test_overlap import CELL, PLACES
from tests.support import assert_equal_values, build, compile_artifact, model
from tests.support.decoders import grouped_attention, quantised_decoder, step
from tests.support.emulated_gpu import emulated, runtime
from tests.support.graphs import cases, normal
from tests.support.resident import BoundCall, counting, cuda_session, on_gpu, originals_outputs

NO_TRANSFERS = {"uploads": 0, "downloads": 0}
W = normal(64, 64) / 8
LAYERS = cases("float[n, 64] x", "_a = MatMul (x, w)", "_b = Softmax (_a)", "MatMul (_b, w)", w=W)
CACHES = {"key": "past_key", "value": "past_value"}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    libraries = runtime.build_libraries(tmp_path_factory.mktemp("runtime"))

    def over_stand_ins(test):
        def run(counter):
            if counter:
                runtime.load_libraries(libraries)
            test(counter)

        return run

    return over_stand_ins


@pytest.fixture
def gpu(cuda_device, stand_ins):
    return lambda test, **settings: cuda_device(stand_ins(test), **settings)


def test_bound_buffers_cross_to_the_host_nowhere_in_a_model_of_several_parts(tmp_path, gpu):
    """It has a guard, a node on ORT that takes sizes, an input that nothing reads, and shared weights."""
    graph = model(
        """g (float[n, 64] x, float[m] unread) => (float[n, 64] y) {
        a = MatMul (x, w)  sizes = Shape (x)  b = Reshape (a, sizes)  y = MatMul (b, w) }""",
        initializers={"w": W},
    )

    def test(counter):
        artifact = compile_artifact(
            graph, tmp_path, target="cuda", blocklist_ops="Reshape", hints="n=1..9,m=1..9"
        )
        report, [usual, *_] = artifact.report, artifact.report.timings
        assert (len(report.partitions), report.summary.verified, report.warnings) == (2, "model", ())
        assert usual.provider == usual.compiled_provider == CUDA.provider and usual.cpu_provider_ms > 0
        assert {each.timing.compiled_provider for each in report.partitions} == {CUDA.provider}
        assert verify_artifact(artifact.dir).values == "match"

        session = kiln.load(artifact.dir)
        calls = [
            BoundCall(artifact, session, {"x": normal(5, 64, seed=n), "unread": normal(3)}) for n in range(4)
        ]
        calls[0].run(), calls[1].run()
        with counting(counter, **NO_TRANSFERS, waits=0, graphs_built=0, graph_launches=4, kernel_launches=0):
            calls[2].run(), calls[3].run()
        for call in calls:
            call.assert_right()
        assert not counter or W.nbytes < counter("device_bytes") < 1.5 * W.nbytes
        with pytest.raises(Exception, match="outside the range"):
            session.run(None, {"x": normal(5, 64), "unread": normal(10)})

        session = calls = call = None
        gc.collect()
        assert not counter or counter("live_allocations") == 0

    gpu(test)


def test_strings_stay_on_the_host_and_so_do_the_weights_of_a_branch(tmp_path, gpu):
    graph = model(
        """g (float[n, 64] x, bool flag, string[m] words) => (float[?, 64] y) {
        y = If (flag) <then_branch = t () => (float[?, 64] a) { a = MatMul (x, w) },
                       else_branch = e () => (float[?, 64] b) { b = Softmax (x) }> }""",
        initializers={"w": W},
    )

    def test(counter):
        artifact = compile_artifact(graph, tmp_path, target="cuda", hints="n=1..9,m=1..9", verify=False)
        assert len(artifact.report.partitions) == 2
        session = cuda_session(artifact)
        feeds = {"x": normal(3, 64), "flag": np.array(True), "words": np.array(["a", "b"], object)}
        session.run(None, feeds)
        with counting(counter, uploads=1, downloads=1):  # x and y
            (y,) = session.run(None, feeds)
        assert_equal_values(y, feeds["x"] @ W)

    gpu(test)


def test_a_decoder_updates_its_cache_in_place_and_replays_one_graph(tmp_path, gpu):
    def test(counter):
        built = build(grouped_attention(), tmp_path, target="cuda")
        session = cuda_session(built)
        for length in range(3, 9):
            call = BoundCall(built, session, step(1, [length, 2], room=9), CACHES)
            replayed = {"graph_launches": 1, "graphs_built": 0, "kernel_launches": 0} if length > 4 else {}
            with counting(counter, bytes_copied=0, downloads=0, uploads=int(length == 3), **replayed):
                call.run()
            assert_equal_values(call.buffers["y"].numpy(), call.expected["y"])
            for name in CACHES:
                assert_equal_values(
                    call.buffers[name].numpy()[0, :, :length], call.expected[name][0, :, :length]
                )
        if counter:
            apart, before = BoundCall(built, session, step(1, [9, 2], room=9)), counter("kernel_launches")
            apart.run()
            assert counter("kernel_launches") - before > counter("largest_graph"), (
                "only two buffers need a copy"
            )

    gpu(test)


def test_a_decoder_is_checked_and_raced_with_its_cache_on_the_gpu(tmp_path, gpu):
    def test(_):
        hints = "batch=1, new=1..2, past=0..4, total=1..4"
        report = compile_artifact(quantised_decoder(1), tmp_path, target="cuda", hints=hints).report
        assert (report.summary.verified, report.fallback_nodes, report.repairs) == ("model", (), ())
        assert any("in place" in check.label and not check.skipped for check in report.checks)
        assert {timing.compiled_provider for timing in report.timings} == {CUDA.provider}

    gpu(test)


@pytest.mark.parametrize(
    ("node", "good", "bad", "message"),
    [("Gather (x, i)", 2, 9, "out of bounds"), ("Div (x, i)", 2, 0, "division by zero")],
)
def test_a_fault_fails_its_own_call_without_a_download(tmp_path, gpu, node, good, bad, message):
    def test(counter):
        built = build(cases("int64[4] x, int64[1] i", node), tmp_path, target="cuda")
        session = cuda_session(built)
        call = BoundCall(built, session, {"x": np.int64([5, 6, 7, 8]), "i": np.int64([good])})
        for _ in range(2):  # launched, and then replayed
            call.buffers["i"].update_inplace(np.int64([bad]))
            with counting(counter, downloads=0), pytest.raises(Exception, match=message):
                call.run()
        call.buffers["i"].update_inplace(np.int64([good]))
        with counting(counter, **NO_TRANSFERS, waits=1):
            call.run()
        call.assert_right()

    gpu(test)


def run_in_one_buffer(built, session, feeds, starts):
    """`starts` has the position of each float tensor. Nothing around them may change."""
    expected = originals_outputs(built, feeds)
    tensors, binding = feeds | expected, session.io_binding()
    memory = np.full(max(start + tensors[name].size for name, start in starts.items()) + 8, 7, np.float32)

    def write(arrays):
        for name in starts.keys() & arrays.keys():
            memory[starts[name] :][: arrays[name].size] = arrays[name].ravel()

    write(feeds)
    buffer = on_gpu(memory)
    write(expected)
    for name, x in tensors.items():
        bind = binding.bind_input if name in feeds else binding.bind_output
        if name in starts:
            bind(name, "cuda", 0, np.float32, x.shape, buffer.data_ptr() + 4 * starts[name])
        else:
            binding.bind_cpu_input(name, x)
    session.run_with_iobinding(binding)
    assert_equal_values(buffer.numpy(), memory)


def test_tensors_may_overlap_and_be_misaligned(tmp_path, gpu):
    def test(counter):
        built = build(CELL, tmp_path, target="cuda")
        session, feeds = cuda_session(built), {"h": normal(2, 128), "x": normal(2, 128, seed=1)}
        apart = {"h": 0, "x": 2, "next": 4, "y": 6}
        with counting(counter, bytes_copied=0):
            run_in_one_buffer(built, session, feeds, {name: 128 * at for name, at in apart.items()})
        for places in (apart, *PLACES):
            for shift in (0, 1):
                run_in_one_buffer(built, session, feeds, {n: 128 * at + shift for n, at in places.items()})

    gpu(test)


def test_a_cache_in_place_may_be_misaligned_or_have_another_reader(tmp_path, gpu):
    graph = model(
        """g (float[2, 2, 3, 8] x, float[2, 2, 9, 8] past, int64[2] start)
        => (float[2, 2, 9, 8] present, float[2, 2, 9, 8] change) {
        present = TensorScatter (past, x, start)  change = Sub (present, past) }""",
        opset=24,
    )

    def test(_):
        built = build(graph, tmp_path, target="cuda")
        session = cuda_session(built)
        feeds = {"x": normal(2, 2, 3, 8), "past": normal(2, 2, 9, 8, seed=1), "start": np.int64([0, 5])}
        for past, present in [(0, 0), (1, 1), (0, 8), (3, 0)]:
            run_in_one_buffer(built, session, feeds, {"past": past, "present": present, "change": 400})

    gpu(test)


def test_working_memory_outlasts_calls_that_are_still_queued(tmp_path, gpu):
    def test(counter):
        built = build(LAYERS, tmp_path, target="cuda")
        sessions = [cuda_session(built), cuda_session(built)]  # each with its own stream
        sizes = [2, 2, 2, 2, 2, 2, 40, 40, 3, 3]
        calls = [
            BoundCall(built, sessions[n % 2], {"x": normal(rows, 64, seed=n)}) for n, rows in enumerate(sizes)
        ]
        for call in calls:
            call.run(waits=False)
        assert not counter or not calls[-1].buffers["MatMul_2"].numpy().any(), "nothing has waited for it"
        for call in calls:
            call.binding.synchronize_outputs()
            call.assert_right()

        def run_alone(seed):
            x = normal(1 + seed % 3, 64, seed=seed)
            assert_equal_values(
                sessions[0].run(None, {"x": x})[0], originals_outputs(built, {"x": x})["MatMul_2"]
            )

        with ThreadPoolExecutor(3) as threads:
            list(threads.map(run_alone, range(12)))

    gpu(test)


def test_orts_own_graph_keeps_its_memory_and_overlaps_launches(tmp_path, gpu):
    graph = cases("int64[n] ids", "_x = Gather (w, ids)", "_a = MatMul (_x, w)", "Softmax (_a)", w=W)

    def test(counter):
        built = build(graph, tmp_path, target="cuda")
        call = BoundCall(built, cuda_session(built, enable_cuda_graph=1), {"ids": np.int64([1, 2, 3])})
        for _ in range(3):
            call.run()
        cuda_session(built).run(None, {"ids": np.arange(64)})  # The lanes' memory moves.
        feeds = {"ids": np.int64([9, 8, 7])}
        call.buffers["ids"].update_inplace(feeds["ids"])
        call.expected = originals_outputs(built, feeds)
        with counting(counter, waits=0, graph_launches=1, overlapped_launches=len(built.kernels) - 1):
            call.run()
        call.assert_right()

    gpu(test, architecture=90)


def test_a_loaded_session_reads_bound_host_buffers_at_each_run(tmp_path, gpu):
    graph = model("g (float[4] h, float[4] x) => (float[4] next) { next = Add (h, x) }")

    def test(_):
        folder = compile_artifact(graph, tmp_path, target="cuda").dir
        assert kiln.load(folder, providers=[CPU.provider]).get_providers() == [CPU.provider]
        session, x = kiln.load(folder), np.zeros(4, np.float32)
        assert session.get_providers()[0] == CUDA.provider
        state, binding = (
            onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(4, np.float32)),
            session.io_binding(),
        )
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_input("h", state)
        binding.bind_ortvalue_output("next", state)
        for x[:] in (1, 2, 4):
            session.run_with_iobinding(binding)
        assert state.numpy().tolist() == [7] * 4

    gpu(test)


def test_the_session_chooses_the_gpu(tmp_path, stand_ins):
    def test(counter):
        os.environ["EMULATED_DEVICE_COUNT"] = "3"
        built = build(LAYERS, tmp_path, target="cuda")
        for device, used in [(2, 0b100), (1, 0b110)]:
            call = BoundCall(
                built, cuda_session(built, device_id=device), {"x": normal(2, 64)}, device=device
            )
            call.run(), call.run()
            call.assert_right()
            assert counter("devices_with_modules") == used

    emulated(tmp_path, stand_ins(test))


def test_a_fault_under_the_provider_is_laid_on_whose_it_is(tmp_path, stand_ins):
    """Over the stand-ins, ORT's own kernels do nothing."""
    graph = cases("float[3, 40] x", "_a = Softmax (x)", "Sin (_a)")

    def test(_):
        artifact = compile_artifact(graph, tmp_path, target="cuda", blocklist_ops="Sin")
        report = artifact.report
        assert (len(report.partitions), [each.code for each in report.warnings]) == (1, ["cpu_provider_only"])
        assert report.timings[0].compiled_provider == CPU.provider
        assert read_manifest(artifact.dir).requires.providers == (CPU.provider,)

        whole = compile_artifact(graph, tmp_path, target="cuda")
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "runtime_streams_do_nothing").value = 1
        with pytest.raises(KilnError, match="differs from the original's"):
            verify_artifact(whole.dir)
        check = whole.dir / "check.py"
        assert attempt(lambda: runpy.run_path(str(check))["main"](check), 60) == 1
        for blocked in ({}, {"blocklist_ops": "Sin"}):
            report = compile_artifact(graph, tmp_path, target="cuda", **blocked).report
            assert report.fallback_nodes[0].code == "wrong_values"
        assert kiln.load(artifact.dir).get_providers() == [CPU.provider]

    emulated(tmp_path, stand_ins(test))
