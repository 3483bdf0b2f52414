"""Outputs that are bound over inputs get the values that they would have in buffers of their own."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, build, compile_artifact, model
from tests.support.graphs import normal

CELL = model(
    """g (float[b, 128] h, float[b, 128] x) => (float[b, 128] next, float[b, 128] y)
    <int64[1] from = {0}, int64[1] to = {127}, int64[1] last = {128}, int64[1] axis = {1}> {
    a = MatMul (h, w)  z = Add (a, x)  next = Mul (z, h)
    old = Slice (h, from, to, axis)  new = Slice (x, to, last, axis)  y = Concat <axis = 1> (new, old) }""",
    initializers={"w": normal(128, 128) / 11},
)
# Where each tensor starts, in halves of a tensor's size.
PLACES = [
    {"h": 0, "x": 2, "next": 0, "y": 4},
    {"h": 0, "x": 2, "next": 2, "y": 0},
    {"h": 0, "x": 2, "next": 1, "y": 3},
    {"h": 1, "x": 4, "next": 0, "y": 2},
]


def assert_same_in_one_buffer(built, session, feeds, starts):
    """`starts` has the position in the buffer of every output, and of the inputs that lie there too."""
    names = [output.name for output in session.get_outputs()]
    expected = dict(zip(names, open_session(built.original).run(None, feeds), strict=True))
    tensors = feeds | expected
    memory = np.zeros(max(start + tensors[name].size for name, start in starts.items()), np.float32)
    views = {n: memory[at : at + tensors[n].size].reshape(tensors[n].shape) for n, at in starts.items()}
    binding = session.io_binding()
    for name, value in feeds.items():
        view = views.setdefault(name, value)
        view[...] = value
        binding.bind_input(name, "cpu", 0, view.dtype, view.shape, view.ctypes.data)
    for name in names:
        binding.bind_output(name, "cpu", 0, np.float32, views[name].shape, views[name].ctypes.data)
    session.run_with_iobinding(binding)
    for name in names:
        assert_equal_values(views[name], expected[name])


def check_the_cell(folder, target, row_counts):
    built = build(CELL, folder, target=target)
    session = built.session(threads=2)
    for rows in row_counts:
        feeds = {"h": normal(rows, 128), "x": normal(rows, 128, seed=1)}
        for places in PLACES:
            starts = {name: halves * rows * 64 for name, halves in places.items()}
            assert_same_in_one_buffer(built, session, feeds, starts)


def test_outputs_may_lie_over_any_part_of_the_inputs(tmp_path):
    check_the_cell(tmp_path, "cpu", [1, 300])


@pytest.mark.kernels
def test_outputs_may_lie_over_the_inputs_of_a_gpu(tmp_path, cuda_device):
    cuda_device(lambda _: check_the_cell(tmp_path, "cuda", [2]))


@pytest.mark.parametrize("shift", [0, 8])
def test_the_past_of_a_cache_may_have_another_reader(tmp_path, shift):
    graph = model(
        """g (float[2, 2, 3, 8] x, float[2, 2, 9, 8] past, int64[2] start)
        => (float[2, 2, 9, 8] present, float[2, 2, 9, 8] change) {
        present = TensorScatter (past, x, start)  change = Sub (present, past) }""",
        opset=24,
    )
    built = build(graph, tmp_path)
    feeds = {"x": normal(2, 2, 3, 8), "past": normal(2, 2, 9, 8, seed=1), "start": np.int64([0, 5])}
    assert_same_in_one_buffer(built, built.session(), feeds, {"past": 0, "present": shift, "change": 400})


@pytest.mark.parametrize(
    "reader",
    [
        "a = Neg (x)  b = Softsign (a)  y = Mul (b, h)",
        "a = Neg (x)  y = PRelu (a, h)",
        "y = Softsign (h)",
    ],
    ids=["a later partition", "a later node on ONNX Runtime", "a node beside the partition"],
)
def test_a_state_is_overwritten_only_after_its_readers_elsewhere(tmp_path, reader):
    graph = model(
        f"g (float[8] h, float[8] x) => (float[8] next, float[8] y) {{ next = Add (h, x)  {reader} }}"
    )
    on_ort = "PRelu" if "PRelu" in reader else "Softsign"
    artifact = compile_artifact(graph, tmp_path, blocklist_ops=on_ort, verify=False)
    assert [node.op_type for node in artifact.report.fallback_nodes] == [on_ort]
    feeds = {"h": normal(8), "x": normal(8, seed=1)}
    for session in (open_session(artifact.original), artifact.session()):
        assert_same_in_one_buffer(artifact, session, feeds, {"h": 0, "next": 0, "y": 8})
