"""Scan and Loop, compiled whole."""

import numpy as np
import pytest

from kiln.compiler.frontend import lower, partition
from kiln.compiler.ir.program import Loop
from tests.support import assert_compiles, build, compile_artifact, model
from tests.support.graph_loading import load
from tests.support.graphs import normal

SCAN = """g (float[b, 24] start, float[b, t, 24] x, float[t, 3] gains)
        => (float[b, 24] last, float[3] total, float[b, t, 24] every, float[t, 3] sums)
        <float[3] zero = {0, 0, 0}> {
    last, total, every, sums = Scan <num_scan_inputs = 2, scan_input_axes = [1, 0],
        scan_input_directions = [0, 1], scan_output_axes = [-2, 0], scan_output_directions = [0, 1],
        body = s (float[b, 24] h, float[3] sum, float[b, 24] row, float[3] gain)
            => (float[b, 24] next, float[3] more, float[b, 24] out, float[3] seen) {
        shift = Sin (start)  product = MatMul (h, w)  mixed = Sum (product, row, shift)  next = Tanh (mixed)
        more = Add (sum, gain)  out = Softmax (next)  seen = Identity (sum) }> (start, zero, x, gains) }"""

LOOP = """g (float[t, 5] x, float[1, 4, 6, 6] image)
        => (float[5] last, float[t, 5] every, float[1, 4, 6, 6] y)
        <bool go = {1}, int64 first = {0}, int64 three = {3}, float[5] zero = {0, 0, 0, 0, 0}> {
    sizes = Shape (x)  steps = Gather (sizes, first)
    last, every = Loop (steps, go, zero) <body = l (int64 i, bool on, float[5] sum)
            => (bool still, float[5] more, float[5] out) {
        still = Identity (on)  row = Gather (x, i)  weight = Cast <to = 1> (i)
        scaled = Mul (row, weight)  more = Add (sum, scaled)  out = Neg (more) }>
    y = Loop (three, go, image) <body = m (int64 j, bool on2, float[1, 4, 6, 6] a)
            => (bool still2, float[1, 4, 6, 6] next) {
        still2 = Identity (on2)  c = Conv <pads = [1, 1, 1, 1]> (a, filters)  next = Tanh (c) }> }"""


def test_a_scan_with_axes_directions_and_two_states(tmp_path):
    feeds = {"start": normal(2, 24), "x": normal(2, 9, 24), "gains": normal(9, 3)}
    assert_compiles(model(SCAN, initializers={"w": normal(24, 24) / 8}), tmp_path, feeds)


def test_loops_over_a_size_and_over_a_constant(tmp_path):
    proto = model(LOOP, initializers={"filters": normal(4, 4, 3, 3) / 8})
    feeds = [{"x": normal(steps, 5), "image": normal(1, 4, 6, 6)} for steps in (7, 0, 1)]
    assert_compiles(proto, tmp_path, *feeds)


def test_a_blocked_node_splits_the_body_of_a_scan(tmp_path):
    proto = model(SCAN, initializers={"w": normal(24, 24) / 8})
    artifact = compile_artifact(proto, tmp_path, hints="b=2,t=9", blocklist_ops="Tanh")
    assert sorted(node.op_type for node in artifact.report.fallback_nodes) == ["Scan", "Tanh"]
    assert [each.nodes[0].body for each in artifact.report.partitions] == ["Scan_0/body"] * 2
    artifact.assert_matches({"start": normal(2, 24), "x": normal(2, 9, 24), "gains": normal(9, 3)})


@pytest.mark.parametrize(
    ("trips", "body", "reason"),
    [
        (3, "top = ReduceMax <keepdims = 0> (a)  still = Less (top, one)  next = Exp (a)", "trip count"),
        (3, "still = Identity (on)  next = Concat <axis = 0> (a, a)", "size of 'y'"),
    ],
)
def test_a_loop_that_cannot_be_compiled_whole_says_why(tmp_path, trips, body, reason):
    graph = load(
        f"""g (float[4] x) => (float[m] y) <bool go = {{1}}, int64 trips = {{{trips}}}, float one = {{1}}> {{
            y = Loop (trips, go, x) <body = l (int64 i, bool on, float[k] a) => (bool still, float[l] next) {{
                {body} }}> }}""",
        tmp_path,
    )
    [(node, why)] = partition.judge(graph, {}).items()
    assert (node.op_type, why.code) == ("Loop", "control_flow") and reason in why.message


UNREAD_STACK = """g (float[64] x, float[t] k) => (float[64] y) {
    y, unread = Scan <num_scan_inputs = 1,
        body = s (float[64] v, float e) => (float[64] next, float[64] out) {
        sum = Add (v, e)  next = Tanh (sum)  out = Neg (sum) }> (x, k) }"""

LAST_STATES = """g (float[t, 3, 5] x, int32[3] lengths) => (float[2, 3, 8] h, float[2, 3, 8] c) {
    unread, h, c = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, , lengths) }"""


def last_states():
    proto = model(LAST_STATES, initializers={"w": normal(2, 32, 5), "r": normal(2, 32, 8) / 4})
    return proto, [{"x": normal(steps, 3, 5), "lengths": np.int32([steps, 1, 2])} for steps in (7, 4)]


def history_shape(proto, tmp_path):
    graph = load(proto, tmp_path)
    program = lower.lower_nodes(graph, graph.nodes[-1:], graph.outputs)
    [loop] = [op for op in program.ops if isinstance(op, Loop)]
    return loop.output.shape


def test_a_scan_keeps_two_states_and_no_stack_that_is_not_read(tmp_path):
    assert history_shape(model(UNREAD_STACK), tmp_path) == (2 * 64,)
    feeds = [{"x": normal(64), "k": normal(steps)} for steps in (7, 4, 1)]
    assert_compiles(model(UNREAD_STACK), tmp_path, *feeds)


def test_an_lstm_keeps_two_states_if_only_the_last_is_read(tmp_path):
    proto, feeds = last_states()
    assert history_shape(proto, tmp_path)[0] == 2
    assert_compiles(proto, tmp_path, *feeds)


def test_states_take_turns_on_a_gpu(tmp_path, cuda_device):
    def test(_):
        proto, feeds = last_states()
        build(proto, tmp_path, target="cuda").assert_matches(*feeds)

    cuda_device(test)
