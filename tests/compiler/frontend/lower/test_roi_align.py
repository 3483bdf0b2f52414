import numpy as np
import pytest

from tests.support import assert_compiles
from tests.support.graphs import cases, integers, normal

INPUTS = "{0}[n, 3, h, w] x, {0}[k, 4] boxes, int64[k] images"
# Inside, inverted, empty, over every edge, and smaller than a pixel.
BOXES = [[1, 2, 6.5, 5], [6, 5, 2, 1], [3, 3, 3, 3], [-4, -3.3, 30, 21], [0.2, 0.1, 0.6, 0.9]]


def feeds(n, h, w, k, dtype=np.float32):
    return {
        "x": normal(n, 3, h, w, dtype=dtype),
        "boxes": np.array(BOXES, dtype)[:k],
        "images": integers(0, n, k),
    }


def align(attributes):
    return f"RoiAlign <output_height=2, output_width=3, spatial_scale=0.6, {attributes}> (x, boxes, images)"


@pytest.mark.parametrize(
    ("opset", "element", "dtype"),
    [(10, "float", np.float32), (16, "double", np.float64), (21, "float", np.float32)],
)
def test_every_mode_at_free_sizes(opset, element, dtype, tmp_path):
    lines = [align("sampling_ratio=2"), align('sampling_ratio=3, mode="max"')]
    lines.append(align(f'sampling_ratio=0, mode="{"max" if opset == 16 else "avg"}"'))
    if opset >= 16:
        lines.append(align('sampling_ratio=1, coordinate_transformation_mode="output_half_pixel"'))
    calls = [feeds(*sizes, dtype) for sizes in [(2, 7, 9, 5), (1, 1, 4, 4), (3, 12, 5, 0)]]
    artifact = assert_compiles(cases(INPUTS.format(element), *lines, opset=opset), tmp_path, *calls)
    for outside in (-1, 2):
        with pytest.raises(Exception, match="out of bounds"):
            artifact.run(calls[0] | {"images": np.full(5, outside)})


def test_a_batch_index_is_checked_where_there_is_one_image(tmp_path):
    built = cases("float[1, 3, 7, 9] x, float[5, 4] boxes, int64[5] images", align("sampling_ratio=2"))
    artifact = assert_compiles(built, tmp_path, feeds(1, 7, 9, 5))
    with pytest.raises(Exception, match="out of bounds"):
        artifact.run(feeds(1, 7, 9, 5) | {"images": np.full(5, 1)})
