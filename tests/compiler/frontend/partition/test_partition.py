"""Grouping and contraction. Each partition is run as a function of its own nodes, so nothing is built."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.base.errors import CompileError, InvalidOptionsError
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import lower_nodes
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.frontend.partition import model_file
from kiln.compiler.frontend.partition.dataflow import reads, writes
from kiln.spec.request import CompileRequest
from tests.support import assert_equal_values, model

X = np.linspace(-2, 2, 6, dtype=np.float32).reshape(2, 3)
CHAIN = """chain (float[2, 3] x) => (float[2, 3] y) {
    [first] a = Relu (x)  [second] b = Tanh (a)  [third] c = Neg (b)  [fourth] y = Exp (c) }"""


@dataclass
class Zeros:
    nbytes: int = 64

    def write(self, file):
        file.write(bytes(self.nbytes))


def planned(proto, tmp_path, **options):
    onnx.save(proto, tmp_path / "original.onnx")
    request = CompileRequest.parse(None, None, {"keep": "all", **options})
    graph = load_graph(tmp_path / "original.onnx", request.shape_hints, request.options)
    refused = partition.judge(graph, partition.blocklisted(graph, request.options))
    return graph, partition.plan_partitions(graph, request.options, refused)


def outline(plan):
    return [
        [node.op_type for node in step.nodes] if isinstance(step, partition.Group) else step.op_type
        for step in plan.steps
    ]


def calls_for(graph, plan):
    inputs = [tuple(lower_nodes(graph, group.nodes, group.outputs).inputs) for group in plan.groups]
    return [
        partition.CustomNode("ai.kiln.test", f"Part{number}", {}, inputs[number], group.outputs, Zeros())
        for number, group in enumerate(plan.groups)
    ]


def as_function(group, call, imports):
    known = {value for node in group.nodes for value in reads(node) if value.constant is not None}
    known -= {value for node in group.nodes for value in writes(node)}
    nodes = [
        onnx.helper.make_node(
            "Constant", [], [value.name], value=onnx.numpy_helper.from_array(value.constant)
        )
        for value in known
    ]
    nodes += [ir.serde.serialize_node(node.source) for node in group.nodes]
    outputs = [value.name for value in call.outputs]
    return onnx.helper.make_function(call.domain, call.op_type, [*call.inputs, "_"], outputs, nodes, imports)


def assert_contracts(graph, plan, tmp_path, *feeds):
    calls = calls_for(graph, plan)
    partition.write_model(graph, partition.contract(graph, plan, calls), tmp_path)
    written = onnx.load(tmp_path / "model.onnx")
    pairs = zip(plan.groups, calls, strict=True)
    written.functions.extend(as_function(group, call, written.opset_import[:1]) for group, call in pairs)
    onnx.checker.check_model(written)
    ours, theirs = open_session(written.SerializeToString()), open_session(tmp_path / "original.onnx")
    for each in feeds:
        for actual, expected in zip(ours.run(None, each), theirs.run(None, each), strict=True):
            assert_equal_values(actual, expected)
    return written


@pytest.mark.parametrize(
    "options",
    [
        {"blocklist_ops": ["Tanh"]},
        {"blocklist_ops": "tanh"},
        {"blocklist_nodes": ["second"]},
        {"blocklist_nodes": [1]},
        {"blocklist_nodes": [" 1 - 1"]},
    ],
)
def test_a_blocklisted_node_splits_the_graph(tmp_path, options):
    graph, plan = planned(model(CHAIN), tmp_path, **options)
    assert outline(plan) == [["Relu"], "Tanh", ["Neg", "Exp"]]
    [reason] = plan.reasons.values()
    assert reason.code == "blocklisted" and next(iter(options)) in reason.remedy
    assert_contracts(graph, plan, tmp_path, {"x": X})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocklist_ops": ["Tan_h"]}, "Did you mean 'Tanh'"),
        ({"blocklist_nodes": ["secnod"]}, "Did you mean 'second'"),
        ({"blocklist_nodes": [4]}, "from 0 to 3"),
        ({"blocklist_nodes": ["2-1"]}, "lower position first"),
    ],
)
def test_a_blocklist_entry_must_name_something(tmp_path, options, message):
    with pytest.raises(InvalidOptionsError, match=message):
        planned(model(CHAIN), tmp_path, **options)


def test_min_ops_returns_small_groups(tmp_path):
    _, plan = planned(model(CHAIN), tmp_path, blocklist_ops=["Tanh"], min_ops=2)
    assert outline(plan) == ["Relu", "Tanh", ["Neg", "Exp"]]
    assert plan.reasons[plan.steps[0]].remedy == "Lower min_ops to 1."


def test_only_keep_all_keeps_groups_that_reshape_or_cast(tmp_path):
    text = """g (float[2, 3] x) => (double[1, 6] y) {
        a = Flatten <axis = 0> (x)  b = Tanh (a)  y = Cast <to = 11> (b) }"""
    assert len(planned(model(text), tmp_path, blocklist_ops=["Tanh"])[1].groups) == 2
    _, plan = planned(model(text), tmp_path, blocklist_ops=["Tanh"], keep="faster")
    assert [why.code for why in plan.reasons.values()] == ["cheap_producer", "blocklisted", "only_reshapes"]


def test_reading_only_the_shape_of_a_tensor_is_no_dependency(tmp_path):
    text = """g (float[n, 3] x) => (float[n, 3] y, float[n, 3] t) {
        a = Relu (x)  t = Tanh (a)  s = Shape (t)  y = Expand (a, s) }"""
    _, plan = planned(model(text), tmp_path, blocklist_ops=["Tanh"])
    assert outline(plan) == [["Relu", "Expand"], "Tanh"]


def test_sizes_for_onnx_runtime_come_from_a_partition_or_the_original_nodes(tmp_path):
    text = (
        "g (float[n, 3] x, float[1] v) => (float[n, 3] y) {{ a = {} (x)  s = Shape (a)  y = Expand ({}, s) }}"
    )
    _, plan = planned(model(text.format("Relu", "a")), tmp_path, blocklist_ops=["Expand"])
    assert outline(plan) == [["Relu", "Shape"], "Expand"]
    _, plan = planned(model(text.format("Relu", "v")), tmp_path, blocklist_ops=["Expand", "Relu"])
    assert outline(plan) == ["Relu", "Shape", "Expand"]
    assert plan.reasons[plan.steps[1]].code == "size_arithmetic"


@pytest.mark.parametrize(
    ("readers", "codes"),
    [
        ("q = Div (im, re)  y = Atan (q)", ["phase_is_read"]),
        ("scaled = Mul (im, half)  up = Greater (scaled, half)  y = Where (up, re, im)", ["phase_is_read"]),
        ("a = Mul (re, re) b = Pow (im, two) p = Add (a, b) c = Less (p, two) y = Where (c, p, a)", []),
    ],
)  # fmt: skip
def test_a_transform_stays_on_onnx_runtime_only_if_its_phase_is_read(tmp_path, readers, codes):
    text = f"""g (float[1, 60, 1] x) => (float[1, 9, 11, 1] y)
        <int64 hop = {{5}}, int64 frame = {{20}}, float half = {{0.5}}, float two = {{2}}> {{
        s = STFT (x, hop, "", frame)  re, im = Split <axis = 3, num_outputs = 2> (s)  {readers} }}"""
    _, plan = planned(model(text, opset=18), tmp_path)
    assert [(node.op_type, why.code) for node, why in plan.reasons.items()] == [
        ("STFT", each) for each in codes
    ]


def test_an_angle_is_followed_out_of_a_branch(tmp_path):
    text = """g (float[1, 60, 1] x, bool c) => (float[1, 9, 11, 2] y) <int64 hop = {5}, int64 frame = {20}> {
        s = STFT (x, hop, "", frame)
        r = If (c) <then_branch = a () => (float[1, 9, 11, 2] p) { p = Neg (s) },
                    else_branch = b () => (float[1, 9, 11, 2] q) { q = Exp (s) }>
        y = Atan (r) }"""
    _, plan = planned(model(text, opset=18), tmp_path)
    assert {node.op_type: why.code for node, why in plan.reasons.items()}["STFT"] == "phase_is_read"


def test_a_size_that_depends_on_data_orders_the_partitions(tmp_path):
    text = """g (float[6] x) => (float[1, m] y) {
        a = Relu (x)  i = NonZero (a)  s = Shape (i)  y = ConstantOfShape (s) }"""
    _, plan = planned(model(text), tmp_path)
    assert outline(plan) == [["Relu"], "NonZero", ["ConstantOfShape"]]
    assert plan.reasons[plan.steps[1]].code == "data_dependent_size"


def test_an_op_without_a_rule_is_reported_as_that_though_its_size_is_unknown(tmp_path):
    text = "g (float[n, 4] x) => (float[?, ?] y) { d = com.microsoft.CDist (x, x)  y = Neg (d) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    request = CompileRequest.parse()
    graph = load_graph(
        tmp_path / "m.onnx", request.shape_hints, request.options, observed={"d": ("float32", 2)}
    )
    ((node, why),) = partition.judge(graph, {}).items()
    assert any(source.value.producer is node for source in graph.symbols.values())
    assert why.code == "unsupported" and "no rule for com.microsoft.CDist" in why.message


def test_values_captured_by_a_subgraph_are_edges(tmp_path):
    text = """g (float[2, 3] x, bool c) => (float[2, 3] y) {
        a = Relu (x)  k = Neg (w)
        b = If (c) <then_branch = t () => (float[2, 3] p) { p = Add (a, k) },
                    else_branch = e () => (float[2, 3] q) { q = Mul (a, w) }>
        y = Sub (b, a) }"""
    graph, plan = planned(model(text, initializers={"w": X + 1}), tmp_path)
    assert outline(plan) == [["Relu"], "If", ["Sub"]]
    assert_contracts(graph, plan, tmp_path, *({"x": X, "c": np.array(flag)} for flag in (True, False)))


def test_every_kind_of_value_crosses_an_edge(tmp_path):
    text = """g (float[2, 3] x, float unused, float[0] none, float gain)
            => (float[2, 3] x, float[2, 3] w, float[2, 3] k, float[2, 3] a, float[0] e, float y) {
        k = Neg (w)  a = Mul (x, gain)  e = Relu (none)  m = Max (a, w)  b = Add (m, w)
        y = ReduceSum <keepdims = 0> (b) }"""
    proto = model(text, initializers={"w": X * 3, "gain": np.float32(2), "spare": X})
    onnx.helper.set_model_props(proto, {"licence": "MIT"})
    graph, plan = planned(proto, tmp_path, blocklist_ops=["Max"])
    feeds = {"x": X, "unused": np.zeros((), np.float32), "none": np.zeros(0, np.float32)}
    written = assert_contracts(graph, plan, tmp_path, feeds, {**feeds, "gain": np.array(5, np.float32)})
    assert written.graph.input == proto.graph.input and written.graph.output == proto.graph.output
    assert written.metadata_props == proto.metadata_props and written.ir_version == proto.ir_version
    assert "spare" not in {tensor.name for tensor in written.graph.initializer}


def test_large_tensors_go_to_an_aligned_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "LARGE_MODEL_BYTES", 2000)
    weights = {name: np.linspace(-1, 1, 333, dtype=np.float32) + n for n, name in enumerate("uv")}
    text = "g (float[333] x) => (float[333] y) { a = Max (x, u)  b = Relu (a)  y = Max (b, v) }"
    graph, plan = planned(model(text, initializers=weights), tmp_path, blocklist_ops=["Max"])
    assert_contracts(graph, plan, tmp_path, {"x": np.linspace(3, -3, 333, dtype=np.float32)})
    stored = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.initializer
    offsets = [entry.value for tensor in stored for entry in tensor.external_data if entry.key == "offset"]
    assert offsets == ["0", "4096", "8192"]  # The last is the partition's stamp.


def test_contraction_refuses_steps_out_of_order(tmp_path):
    graph, plan = planned(model(CHAIN), tmp_path, blocklist_ops=["Tanh"])
    backwards = partition.Partitioning(plan.steps[::-1], plan.reasons)
    with pytest.raises(CompileError, match="read before it is made"):
        partition.contract(graph, backwards, calls_for(graph, backwards))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.booleans()), min_size=1, max_size=14))
def test_random_graphs_get_the_fewest_acyclic_partitions(tmp_path_factory, recipe):
    # For each value, the most separate stretches of compiled nodes on a path to it: the lower bound.
    stretches, lines = [(0, False)], []
    for number, (left, right, blocked) in enumerate(recipe, 1):
        operands = (left % number, right % number)
        lines.append("v{} = {} (v{}, v{})".format(number, "Max" if blocked else "Sub", *operands))
        counts = (stretches[n][0] + (not blocked and not stretches[n][1]) for n in operands)
        stretches.append((max(counts), not blocked))
    outputs = ", ".join(f"float[2, 3] v{number}" for number in range(1, len(recipe) + 1))
    proto = model(f"g (float[2, 3] v0) => ({outputs}) {{ {' '.join(lines)} }}")
    folder = tmp_path_factory.mktemp("random")
    graph, plan = planned(proto, folder, blocklist_nodes=[n for n, step in enumerate(recipe) if step[2]])
    assert len(plan.groups) == max(count for count, _ in stretches)
    assert_contracts(graph, plan, folder, {"v0": X})
