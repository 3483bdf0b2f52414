import numpy as np
import pytest

from tests.support import assert_compiles, compile_artifact
from tests.support.graphs import cases, integers, normal

END = 2**63 - 1


def test_reshapes_and_transposes(tmp_path):
    graph = cases(
        "float[A, B, 12] x",
        "Reshape (x, [0, 0, 3, 4])",
        "Reshape (x, [-1, 6])",
        "Reshape (x, [4, -1, 3])",
        "Flatten <axis = 2> (x)",
        "_wide = Unsqueeze (x, [0, -1])",
        "Squeeze (_wide, [0])",
        "_turned = Transpose <perm = [2, 0, 1]> (x)",
        "Reshape (_turned, [-1])",
        "Transpose (x)",
        "Identity (x)",
        "dropped, mask = Dropout (x)",
    )
    assert_compiles(graph, tmp_path, {"x": normal(2, 5, 12)}, {"x": normal(1, 1, 12)})


def test_slices_splits_and_concatenation(tmp_path):
    graph = cases(
        "float[A, 7] x, float[B, 7] y",
        "Slice (x, [1], [-1])",
        f"Slice (x, [-2, 1], [{END}, 100], [0, 1], [1, 2])",
        f"Slice (x, [-1], [-{END}], [0], [-2])",
        "Concat <axis = 0> (x, y, x)",
        f"Concat <axis = -1> ({', '.join(['x'] * 40)})",
        "a, b, c = Split <axis = 1, num_outputs = 3> (x)",
        "d, e = Split <axis = -1> (x, [2, 5])",
        "Tile (x, [2, 3])",
    )
    feeds = [{"x": normal(a, 7), "y": normal(b, 7, seed=1)} for a, b in [(6, 3), (1, 0), (0, 2)]]
    assert_compiles(graph, tmp_path, *feeds)


def test_values_that_follow_from_sizes(tmp_path):
    graph = cases(
        "float[A, B] x",
        "shape = Shape (x)",
        "_length = Gather (shape, 1)",
        "Range (0, _length, 1)",
        "Range (_length, -3, -2)",
        "ConstantOfShape <value = int32[1] {7}> (shape)",
        "Expand (2.5, shape)",
        "Expand (x, [3, 1, 1])",
        "Cast <to = 1> (_length)",
        "_end = Unsqueeze (_length, [0])",
        "_positions = Slice (table, [0], _end)",
        "Add (x, _positions)",
        "Trilu (x)",
        "Trilu <upper = 0> (x, -1)",
        "EyeLike <k = 1> (x)",
        table=normal(16),
    )
    assert_compiles(graph, tmp_path, *({"x": normal(*shape)} for shape in [(3, 5), (1, 1), (2, 16)]))


def test_gathers_take_negative_indices(tmp_path):
    graph = cases(
        "float[A, 4, 5] x, int64[A, 3, 2] i, int32[K] j",
        "Gather <axis = 1> (x, i)",
        "Gather <axis = -1> (x, j)",
        "Gather (x, -1)",
        "Gather <axis = 2> (x, [[0, -1], [4, 2]])",
        "Gather (table, j)",
        "GatherElements <axis = 2> (x, i)",
        "GatherND <batch_dims = 1> (x, i)",
        "GatherND (x, [[0, -1], [-1, 2]])",
        table=normal(5, 18),
    )
    feeds = [
        {"x": normal(a, 4, 5), "i": integers(-4, 4, a, 3, 2), "j": integers(-5, 5, k, dtype=np.int32)}
        for a, k in [(3, 9), (1, 0)]
    ]
    assert_compiles(graph, tmp_path, *feeds)


def test_padding(tmp_path):
    modes = ("constant", "edge", "reflect", "wrap")
    graph = cases(
        "float[A, B] x, float fill",
        *[f'Pad <mode = "{mode}"> (x, [1, 2, 2, 0])' for mode in modes],
        *[f'Pad <mode = "{mode}"> (x, [0, -1, 0, 2])' for mode in modes[:3]],
        "Pad (x, [3, 1], fill, [-1])",
    )
    fill = np.array(2.5, np.float32)
    assert_compiles(graph, tmp_path, {"x": normal(3, 4), "fill": fill}, {"x": normal(6, 19), "fill": fill})


def test_depth_and_space(tmp_path):
    graph = cases(
        "float[N, 8, H, W] x",
        "DepthToSpace <blocksize = 2> (x)",
        'DepthToSpace <blocksize = 2, mode = "CRD"> (x)',
        "SpaceToDepth <blocksize = 2> (x)",
    )
    assert_compiles(graph, tmp_path, {"x": normal(2, 8, 4, 6)}, {"x": normal(1, 8, 2, 2)})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(tmp_path, mode):
    transforms = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    variants = [f'coordinate_transformation_mode = "{transform}"' for transform in transforms]
    if mode == "nearest":
        variants += [f'nearest_mode = "{way}"' for way in ("floor", "ceil", "round_prefer_ceil")]
    if mode == "cubic":
        variants.append("exclude_outside = 1, cubic_coeff_a = -0.5")
    graph = cases(
        "float[1, 2, H, W] x",
        *[f'Resize <mode = "{mode}", {variant}> (x, , , [1, 2, 7, 3])' for variant in variants],
        *[f'Resize <mode = "{mode}", {variant}> (x, , [1.0, 1.0, 2.0, 1.5])' for variant in variants],
    )
    assert_compiles(graph, tmp_path, {"x": normal(1, 2, 4, 5)}, {"x": normal(1, 2, 9, 2)})


def test_calls_that_would_read_out_of_bounds_fail(tmp_path):
    graph = cases(
        "float[A] x, float[B] y, float[C, 2] z, int64[1] i, int64[1] j",
        "Add (x, y)",
        "Gather (z, i)",
        "Gather (single, j)",
        single=normal(1, 3),
    )
    artifact = compile_artifact(graph, tmp_path, require_full=True)
    good = {"x": normal(4), "y": normal(4), "z": normal(3, 2), "i": np.int64([-3]), "j": np.int64([-1])}
    for change, message in [
        ({"y": normal(3)}, "must broadcast"),
        ({"z": normal(0, 2)}, "empty axis"),
        ({"i": np.int64([3])}, "out of bounds"),
        ({"i": np.int64([-4])}, "out of bounds"),
        ({"j": np.int64([1])}, "out of bounds"),
    ]:
        with pytest.raises(Exception, match=message):
            artifact.run(good | change)
    artifact.run(good)
