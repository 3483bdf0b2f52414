"""The algorithms for 1-D and transposed convolutions, and for those with few filters or narrow groups."""

import numpy as np
import pytest

from kiln.compiler.backends.cpu.machine import MACHINES
from kiln.compiler.fusion.tuning import Variant
from tests.support import build, model
from tests.support.graphs import normal
from tests.support.targets import resolved

pytestmark = pytest.mark.kernels


def convolution(op, attributes, image, weights, filters):
    text = f"""g (float[{image}] x) => (float[{", ".join("?" * len(weights))}] y) {{
        c = {op}<{attributes}>(x, w, bias) y = Tanh(c) }}"""
    return model(text, initializers={"w": normal(*weights) / 16, "bias": normal(filters, seed=1)})


@pytest.mark.parametrize(("taps", "gap", "choice"), [(3, 1, 0), (5, 2, 0), (7, 3, 1), (11, 1, 0), (6, 1, 2)])
def test_winograd_on_a_signal(tmp_path, taps, gap, choice):
    attributes = f"dilations = [{gap}], pads = [{taps // 2 * gap}, {taps * gap}]"
    graph = convolution("Conv", attributes, "batch, 70, length", (72, 70, taps), 72)
    hints = {"length": {"min": 1, "opt": 4000, "max": 5000}}
    built = build(graph, tmp_path, hints=hints, variant=Variant(algorithm=choice))
    assert "map+matmul+reduce" in built.families
    for batch, length in [(1, 1), (2, 37), (1, 300)]:
        built.assert_matches({"x": normal(batch, 70, length)})


@pytest.mark.parametrize(("filters", "groups"), [(1, 1), (2, 2)])
def test_few_filters_are_dot_products(tmp_path, filters, groups):
    attributes = f"pads = [3, 2], group = {groups}"
    graph = convolution("Conv", attributes, f"2, {37 * groups}, length", (filters, 37, 7), filters)
    built = build(graph, tmp_path)
    assert not any("matmul" in family for family in built.families)
    for length in (2, 41):
        built.assert_matches({"x": normal(2, 37 * groups, length)})


@pytest.mark.parametrize(
    ("attributes", "channels", "share_of_a_vector"),
    [
        ("pads = [1, 1, 1, 1]", 4, 2),
        ("pads = [0, 3, 1, 2], strides = [2, 2]", 3, 1),
        ("dilations = [1, 3]", 2, 2),
    ],
)
def test_narrow_groups_slide_a_window_and_keep_apart(tmp_path, attributes, channels, share_of_a_vector):
    groups, members = 5, MACHINES[resolved("cpu").name].lanes // share_of_a_vector
    filters, image = groups * members, f"2, {groups * channels}, 5, width"
    graph = convolution("Conv", f"{attributes}, group = {groups}", image, (filters, channels, 3, 3), filters)
    built = build(graph, tmp_path)
    assert not any("matmul" in family for family in built.families)
    for width in (7, 12, 19, 24, 45):
        x = normal(2, groups * channels, 5, width)
        x[1, channels] = np.nan
        built.assert_matches({"x": x})


@pytest.mark.parametrize(
    ("attributes", "weights", "groups"),
    [
        ("strides = [8], pads = [4, 4]", (6, 5, 16), 1),
        ("strides = [2], pads = [3, 0], output_padding = [1]", (6, 5, 2), 2),
        ("strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 3]", (6, 5, 4, 3), 1),
        ("strides = [2], pads = [1, 1], output_padding = [1]", (6, 1, 3), 6),
        ("strides = [2, 3]", (6, 5, 3, 4), 3),
    ],
)
def test_transposed_convolutions(tmp_path, attributes, weights, groups):
    sides = ["height", "width"][: len(weights) - 2]
    image = ", ".join(["2", "6", *sides])
    graph = convolution(
        "ConvTranspose", f"{attributes}, group = {groups}", image, weights, weights[1] * groups
    )
    built = build(graph, tmp_path)
    for size in (3, 11):
        built.assert_matches({"x": normal(2, 6, *[size] * len(sides))})
