"""The parts of the GPU benchmark's races that a CPU can run."""

import numpy as np
import onnx
import pytest

from benchmarks.gpu import bundle, decode_step, means, rivals
from benchmarks.gpu.build import Bundler
from benchmarks.gpu.bundle import Variant
from benchmarks.measure import open_session, relative_error
from tests.support.graphs import cases, normal
from tests.support.targets import resolved


def test_a_target_is_missed_by_the_mean_or_by_one_model():
    def verdict(batch, *ratios, rival=means.COMPILED):
        [row] = means.mean_rows({(rival, Variant(str(n), "fp16", batch)): x for n, x in enumerate(ratios)})
        return row["geometric mean"], row["target on an H100"].rpartition(" ")[2]

    assert verdict(1, 1, 4) == ("2.00x", "met")
    assert verdict(1, 0.5, 8) == ("2.00x", "missed")
    assert (verdict(1, 1.3), verdict(32, 1.3)) == (("1.30x", "missed"), ("1.30x", "met"))
    assert verdict(8, 2) == verdict(1, 2, rival="PyTorch") == ("2.00x", "")


@pytest.mark.slow
def test_onnxruntimes_rival_is_fused_and_narrow(tmp_path):
    pytest.importorskip("torch")  # ONNX Runtime's optimiser imports it.
    lines = "_a = MatMul (x, w)", "_b = Add (_a, x)", "LayerNormalization (_b, gain, shift)"
    graph = cases("float[1, 3, 8] x", *lines, w=normal(8, 8), gain=normal(8), shift=normal(8, seed=1))
    onnx.save(graph, original := tmp_path / "original.onnx")
    rivals.write_in_float16(original, halved := tmp_path / "halved.onnx", use_gpu=False)
    assert "SkipLayerNormalization" in [node.op_type for node in onnx.load(halved).graph.node]
    feeds = {"x": normal(1, 3, 8)}
    outputs = rivals.Resident(open_session(halved, 1), feeds, device="cpu").outputs()
    assert 1e-5 < relative_error(outputs, open_session(original, 1).run(None, feeds)) < 1e-2


@pytest.mark.slow
def test_torch_compile_takes_every_weight_for_a_constant():
    torch = pytest.importorskip("torch")
    from benchmarks.gpu import baseline

    width, inputs = 24, []
    linear, norm = [(width, width), (width,)], [(width,), (width,)]
    shapes = [(9, width), (2, width), (9, width), *norm, *linear * 4, *norm, *linear * 2, *norm, *linear]
    network = baseline.network("bert", [normal(*shape) for shape in shapes], "fp32", "cpu")

    def backend(graph, example):
        inputs.extend(example)
        return graph

    ones = torch.from_numpy(np.ones((1, 5), np.int64))
    feeds = {name: ones.clone() for name in ("input_ids", "attention_mask", "token_type_ids")}
    with torch.no_grad():
        assert torch.equal(baseline.compiled(network, backend)(**feeds), network(**feeds))
    assert len(inputs) == len(feeds)


@pytest.mark.kernels
def test_the_decode_step_is_checked_in_both_buffers(tmp_path, cuda_device):
    def test(_):
        bundler, folder = Bundler(tmp_path, resolved("cuda").name), tmp_path / bundle.DECODER
        bundler.add_decoder(layers=1, heads=2, kv_heads=1, width=16)
        assert not bundler.faults
        session = open_session(folder / "model.onnx", 1, folder / "kernels.so")
        error, row = decode_step.time_step(session, folder, 1, "cpu")
        assert error < decode_step.MOST_ERROR and float(row["for 8192"]) > 0
        feeds, expected = bundle.load_vectors(folder / bundle.VECTORS_FILE)
        feeds["past_value0"][:] = 1
        bundle.save_vectors(folder / bundle.VECTORS_FILE, feeds, expected)
        assert decode_step.time_step(session, folder, 1, "cpu")[0] > decode_step.MOST_ERROR

    cuda_device(test)
