import numpy as np
import onnx
import pytest

from kiln.compiler.frontend.graph import load_graph
from kiln.compiler.frontend.lower import Unsupported, refusal
from kiln.compiler.frontend.lower.converted.blocks import translate
from kiln.compiler.frontend.lower.converted.conversion import convert
from kiln.compiler.frontend.lower.converted.table import Request
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import MatMul
from kiln.compiler.ir.program_builder import ProgramBuilder
from kiln.options import Options
from tests.support import assert_compiles, model
from tests.support.graphs import cases, integers, normal

ROI_INPUTS = "float[n, 3, h, w] x, float[k, 4] boxes, int64[k] images"


def loaded(built, tmp_path):
    onnx.save(built, tmp_path / "model.onnx")
    return load_graph(tmp_path / "model.onnx", {}, Options())


def roi_feeds(n, h, w, k):
    # Inside, inverted, empty, and over every edge.
    boxes = [[1, 2, 6.5, 5], [6, 5, 2, 1], [3, 3, 3, 3], [-4, -3.3, 30, 21], [0.2, 0.1, 0.6, 0.9]]
    return {"x": normal(n, 3, h, w), "boxes": np.float32(boxes)[:k], "images": integers(0, n, k)}


@pytest.mark.parametrize(
    ("opset", "mode"),
    [(10, ""), (16, ""), (21, ', coordinate_transformation_mode="output_half_pixel"')],
)
def test_roi_align_at_free_sizes(opset, mode, tmp_path):
    attributes = f"output_height=2, output_width=3, sampling_ratio=2, spatial_scale=0.6{mode}"
    built = cases(ROI_INPUTS, f"RoiAlign <{attributes}> (x, boxes, images)", opset=opset)
    feeds = [roi_feeds(2, 7, 9, 5), roi_feeds(1, 1, 4, 4), roi_feeds(3, 12, 5, 0)]
    artifact = assert_compiles(built, tmp_path, *feeds)
    with pytest.raises(Exception, match="out of bounds"):
        artifact.run(feeds[0] | {"images": np.full(5, 2)})


def test_matrix_products_stay_matrix_products():
    request = Request("MatMul", 13, {0: Tensor((2, 5, 8), "float32"), 1: Tensor((8, 24), "float32")}, {})
    builder = ProgramBuilder()
    translate(builder, convert(request), request.tensors())
    assert sum(isinstance(op, MatMul) for op in builder.ops) == 1


def test_embeddings_and_wide_integer_products(tmp_path):
    text = """g (int32[2, 5] ids, int32[2, 5] kinds, int32[2, 5] mask, int32[1, 5] at, int16[m, 3] p)
        => (float[2, 5, 8] y, int32[2] n, float[2, 5, 8] z, int32[2] none, float[2, 5, 8] u, int32[m, 4] r) {
        y, n = com.microsoft.EmbedLayerNormalization <epsilon=0.1, mask_index_type=1>
            (ids, kinds, words, places, segments, gamma, beta, mask, at)
        z, none = com.microsoft.EmbedLayerNormalization (ids, "", words, places, "", gamma, beta)
        u = com.microsoft.EmbedLayerNormalization <mask_index_type=0>
            (kinds, "", words, places, "", beta, beta)
        r = com.microsoft.MatMulInteger16 (p, q)
    }"""
    tables = {"words": normal(9, 8), "places": normal(7, 8), "segments": normal(2, 8)}
    tables |= {"gamma": normal(8), "beta": normal(8, seed=1)}
    tables["q"] = integers(-20000, 20000, 3, 4, dtype=np.int16)
    feeds = {
        "ids": integers(0, 9, 2, 5, dtype=np.int32),
        "kinds": integers(0, 2, 2, 5, dtype=np.int32),
        "mask": np.int32([[1, 1, 1, 0, 0], [1, 2, 0, 1, 0]]),
        "at": np.int32([[6, 0, 3, 3, 1]]),
        "p": integers(-20000, 20000, 6, 3, dtype=np.int16),
    }
    artifact = assert_compiles(model(text, initializers=tables), tmp_path, feeds)
    for outside in (-1, 9):
        with pytest.raises(Exception, match="out of bounds"):
            artifact.run(feeds | {"ids": np.full((2, 5), outside, np.int32)})


@pytest.mark.parametrize(
    ("inputs", "line", "words"),
    [
        (ROI_INPUTS, "RoiAlign (x, boxes, images)", "sampling_ratio"),
        (ROI_INPUTS, 'RoiAlign <mode="max", sampling_ratio=2> (x, boxes, images)', "mode='max'"),
    ],
)
def test_what_is_unchecked_is_declined(inputs, line, words, tmp_path):
    graph = loaded(cases(inputs, line), tmp_path)
    assert words in refusal(graph, graph.nodes[-1])


def test_a_converters_error_is_a_reason():
    with pytest.raises(Unsupported, match=r"converter refuses this RoiAlign.*3 inputs"):
        convert(Request("RoiAlign", 16, {0: Tensor((4,), "float32")}, {}))


def test_opaque_loops_are_declined():
    data, indices = Tensor((4,), "float32"), Tensor((4,), "int64")
    request = Request("ScatterElements", 18, {0: data, 1: indices, 2: data}, {})
    with pytest.raises(Unsupported, match=r"opaque|cannot be fused"):
        translate(ProgramBuilder(), convert(request), request.tensors())
