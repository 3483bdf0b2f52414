import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, build, compile_artifact
from tests.support.decoders import grouped_attention, quantised_decoder, run_in_place, step

pytestmark = pytest.mark.kernels


def test_a_decoder_compiles_whole_and_verifies(tmp_path, cuda_device):
    def test(_):
        hints = "batch=1..2, new=1..8, past=0..24, total=1..24"
        report = compile_artifact(quantised_decoder(2), tmp_path, target="cuda", hints=hints).report
        assert not report.fallback_nodes and not report.repairs
        assert report.summary.verified == "model"
        assert {"step 3", "step 3 in place"} <= {check.label for check in report.checks if not check.skipped}

    cuda_device(test)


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
