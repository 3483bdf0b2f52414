"""Random graphs with random blocklists: the plan has no cycle, and the artifact has ORT's values."""

import os

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from kiln.compiler.frontend import partition
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import lower_nodes
from kiln.compiler.frontend.partition.dataflow import reads, writes
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.seeds import SEED

# For a longer search by hand: PROPERTY_SCALE=20 pytest tests/compiler/frontend/partition
SCALE = int(os.environ.get("PROPERTY_SCALE", "1"))

# Each makes a float[n, 4] named {y} from two others.
BLOCKS = (
    "{y} = Sub ({a}, {b})",
    "{y} = Max ({a}, {b}, row)",
    "{y} = Identity ({a})",
    "{y} = Softmax <axis = 0> ({a})",
    "{y}m = MatMul ({a}, square)  {y} = Tanh ({y}m)",
    "{y}k = Neg (row)  {y} = Mul ({a}, {y}k)",
    "{y}t = Transpose ({a})  {y}s = Shape ({b})  {y} = Reshape ({y}t, {y}s)",
    "{y}s = Shape ({a})  {y} = Expand (row, {y}s)",
    "{y}n = Size ({a})  {y}f = Cast <to = 1> ({y}n)  {y} = Div ({b}, {y}f)",
    "{y}r = ReduceMean <keepdims = 0> ({a})  {y} = Add ({b}, {y}r)",
    "{y}l, {y}r = Split <axis = 1, num_outputs = 2> ({a})  {y} = Concat <axis = 1> ({y}r, {y}l)",
    "{y}l, {y}r = Split <axis = 1, num_outputs = 2> ({a})  {y} = Concat <axis = 1> ({y}r, {y}r)",
    # A size that depends on data. It is read from the input, so that rounding cannot change it.
    "{y}p = Relu (v0)  {y}i = NonZero ({y}p)  {y}g = Gather (table, {y}i)"
    "  {y}r = ReduceSum <keepdims = 0> ({y}g)  {y}t = Sigmoid ({y}r)  {y} = Add ({b}, {y}t)",
    "{y}c = If (flag) <then_branch = t () => (float[n, 4] {y}p) {{ {y}p = Add ({a}, row) }},"
    " else_branch = e () => (float[n, 4] {y}q) {{ {y}q = Neg ({b}) }}>  {y} = Sub ({y}c, {a})",
)
WEIGHTS = {
    "row": np.float32([0.5, -1, 0.25, 1]),
    "table": np.linspace(-0.2, 0.3, 128, dtype=np.float32),
    "square": np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4),
}


@st.composite
def jobs(draw):
    """A model, its hints and its options."""
    count = draw(st.integers(3, 10))
    lines = []
    for number in range(1, count + 1):
        a, b = (f"v{number - draw(st.integers(1, number))}" for _ in "ab")
        lines.append(draw(st.sampled_from(BLOCKS)).format(y=f"v{number}", a=a, b=b))
    outputs = [count, *draw(st.lists(st.integers(0, count), max_size=4))]
    declared = ", ".join(f"float[n, 4] v{number}" for number in outputs)
    text = f"g (float[n, 4] v0, bool flag) => ({declared}) {{ {'  '.join(lines)} }}"
    proto = model(text, initializers=WEIGHTS)
    options = {
        "blocklist_nodes": draw(st.lists(st.integers(0, len(proto.graph.node) - 1), max_size=6)),
        "keep": draw(st.sampled_from(["all", "faster"])),
        "min_ops": draw(st.sampled_from([1, 1, 2])),
        "on_shape_miss": draw(st.sampled_from(["error", "fallback"])),
    }
    return proto, draw(st.sampled_from([None, "n=1..9", "n=5"])), options


def seeded(examples):
    quick = settings(
        max_examples=examples * SCALE,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    return lambda test: seed(SEED)(quick(test))


@seeded(60)
@given(jobs())
def test_each_step_of_a_plan_reads_only_what_is_made_before_it(tmp_path_factory, job):
    proto, hints, options = job
    path = tmp_path_factory.mktemp("plan") / "model.onnx"
    onnx.save(proto, path)
    request = CompileRequest.parse(hints, None, options)
    graph = load_graph(path, request.shape_hints, request.options)
    refused = partition.judge(graph, partition.blocklisted(graph, request.options))
    plan = partition.plan_partitions(graph, request.options, refused)

    constants = (value for node in graph.nodes for value in writes(node) if value.constant is not None)
    made = {"v0", "flag", *WEIGHTS, *(value.name for value in constants)}
    for step in plan.steps:
        if isinstance(step, partition.Group):
            assert not {node.origin for node in step.nodes} & set(options["blocklist_nodes"])
            program = lower_nodes(graph, step.nodes, step.outputs)
            assert set(program.inputs) <= made
            made.update(program.outputs)
        else:
            assert {value.name for value in reads(step)} <= made
            made.update(value.name for value in writes(step))
    assert {value.name for value in graph.outputs} <= made


@seeded(4)
@given(jobs())
@pytest.mark.slow
def test_random_graphs_with_random_blocklists_equal_onnx_runtime(tmp_path_factory, job):
    proto, hints, options = job
    artifact = compile_artifact(proto, tmp_path_factory.mktemp("build"), hints=hints, **options)
    assert artifact.report.summary.verified == "model"
    assert "repaired" not in {warning.code for warning in artifact.report.warnings}
    for rows in (5, 12) if hints is None or options["on_shape_miss"] == "fallback" else (5,):
        x = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
        for flag in (True, False):
            artifact.assert_matches({"v0": x, "flag": np.array(flag)})
