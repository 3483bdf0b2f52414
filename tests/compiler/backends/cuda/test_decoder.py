import json
from functools import partial

import numpy as np
import onnx
import pytest

from kiln.compiler.backends import cuda
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import lower_nodes
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir.dims import evaluate, product
from kiln.compiler.link.phases import schedule_phases
from kiln.folder.genai import CONFIG_FILE, with_libraries
from kiln.spec.request import CompileRequest
from kiln.target import Target
from tests.support import assert_equal_values, build, compile_artifact
from tests.support.decoders import cuda_decoder, grouped_attention, quantised_decoder, run_in_place, step
from tests.support.emulated_gpu import emulated

pytestmark = pytest.mark.kernels


def test_a_decoder_compiles_whole_and_verifies(tmp_path, cuda_device):
    def test(_):
        hints = "batch=1..2, new=1..8, past=0..24, total=1..24"
        report = compile_artifact(quantised_decoder(2), tmp_path, target="cuda", hints=hints).report
        assert not report.fallback_nodes and not report.repairs
        assert report.summary.verified == "model"
        assert {"step 3", "step 3 in place"} <= {check.label for check in report.checks if not check.skipped}

    cuda_device(test)


def test_what_genai_builds_for_cuda_compiles_whole_and_verifies(tmp_path, cuda_device):
    def test(_):
        hints = "batch=1..2, new=1..40, past=0..48, total=1..48"
        report = compile_artifact(cuda_decoder(), tmp_path, target="cuda", hints=hints).report
        assert not report.fallback_nodes and not report.repairs and len(report.partitions) == 1
        assert report.summary.verified == "model"

    cuda_device(test)


@pytest.mark.parametrize("graph", [partial(cuda_decoder, 256), partial(quantised_decoder, 1, 256)])
def test_a_prompt_and_a_step_share_the_packed_weights(tmp_path, graph):
    """Or else there would be one phase, which unpacks them for every token."""
    onnx.save(graph(), tmp_path / "model.onnx")
    request = CompileRequest.parse(None)
    loaded = load_graph(tmp_path / "model.onnx", request.shape_hints, request.options)
    loaded = loaded.tied or loaded
    program = lower_nodes(loaded, loaded.nodes, loaded.outputs)
    tuning = Tuning(Target.named("cuda-sm_80"), 1, loaded.usual)
    schedule = schedule_phases(program, tuning, cuda.schedule_program)
    sizes = {**loaded.usual, program.new_tokens: 1}
    runs = [run for run in schedule.runs if evaluate(run.iterations, sizes)]
    stages = [stage for run in runs for call in run.calls for stage in call.kernel.stages]
    written = {evaluate(product(stage.shape), sizes) for stage in stages}
    assert len(runs) < len(schedule.runs) and max(written) < 256 * 88  # the smallest matrix


def test_genais_config_keeps_its_provider(tmp_path):
    options = {"provider_options": [{"cuda": {"enable_cuda_graph": "0"}}]}
    config = {"model": {"decoder": {"filename": "model.onnx", "session_options": options}}}
    (tmp_path / CONFIG_FILE).write_text(json.dumps(config))
    written = json.loads(with_libraries(tmp_path, CONFIG_FILE, {"model.onnx": "kiln.so"}, {}))
    assert written["model"]["decoder"]["session_options"] == options | {"custom_ops_library": "kiln.so"}


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp32"), ("float", "fp16")])
def test_a_steps_work_follows_the_visible_keys_and_not_the_buffer(tmp_path, dtype, precision):
    def test(counter):
        graph = grouped_attention(", local_window_size = 150", dtype=dtype)
        built = build(graph, tmp_path, target="cuda", precision=precision)
        sessions, floats = (
            (built.session(), open_session(built.original)),
            np.float16 if dtype == "float16" else np.float32,
        )

        def work(lengths, room):
            counters = "blocks_run", "mma_instructions", "copied_chunks"
            before, feeds = np.array([*map(counter, counters)]), step(1, lengths, room, floats)
            ours, theirs = (
                run_in_place(s, feeds, {"key": "past_key", "value": "past_value"}) for s in sessions
            )
            assert np.isfinite(ours[0]).all()
            for actual, expected in zip(ours, theirs, strict=True):  # within what float16 operands allow
                assert_equal_values(*(np.nan_to_num(x).astype(np.float16) for x in (actual, expected)))
            return (np.array([*map(counter, counters)]) - before).tolist()

        small = work([170, 33], room=170)
        assert small == work([170, 33], room=3000) == work([900, 33], room=900)
        blocks, products, _ = small
        assert blocks > 128 and products > 0

    emulated(tmp_path, test)


def test_one_buffer_and_two_take_turns_at_one_shape(tmp_path, cuda_device):
    """From its second call a shape replays a graph, which must be that of the call's own binding."""

    def test(_):
        built = build(grouped_attention(), tmp_path, target="cuda")
        ours, theirs = built.session(), open_session(built.original)
        feeds = step(1, [5, 3], room=9)
        both = {"key": "past_key", "value": "past_value"}
        for pairs in (both, both, {}, {}, both, {}):
            for actual, expected in zip(
                *(run_in_place(s, feeds, pairs) for s in (ours, theirs)), strict=True
            ):
                assert_equal_values(actual, expected)

    cuda_device(test)
