import numpy as np
import onnx
import onnx_ir as ir
import pytest

from kiln.base.errors import CompileError, InvalidModelError, InvalidOptionsError, LimitExceededError
from kiln.compiler.frontend.load import load_graph
from kiln.spec.options import Options
from tests.support import compile_artifact, model
from tests.support.graph_loading import assert_agrees_with_ort, feeds_at, load, parse, run_everything

WEIGHTS = np.arange(1024, dtype=np.float32)
ADD = "g (float[1024] x) => (float[1024] y) { y = Add(x, w) }"
FUNCTION = '<domain: "local", opset_import: ["": 20, "local": 1]>'


def load_file(path):
    return load_graph(path, {}, Options())


def with_external_data(folder, **entries):
    model = parse(ADD, w=WEIGHTS)
    (folder / "w.bin").write_bytes(bytes(8) + WEIGHTS.tobytes())
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": "w.bin", "offset": "8"} | entries).items():
        tensor.external_data.add(key=key, value=value)
    return model


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"\x08\x09", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (parse(ADD, w=WEIGHTS).SerializeToString()[:2000], "cut short"),
        (parse("g (float x) => (y) { y = local.Mystery(x) }").SerializeToString(), "cannot load.*Mystery"),
    ],
    ids=["empty", "html", "no graph", "pointer", "truncated", "unknown op"],
)
def test_a_bad_file_names_the_cause(content, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidModelError, match=cause):
        load_file(tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["model.json", "model.ort", "model"])
def test_the_extension_does_not_pick_the_parser(name, tmp_path):
    (tmp_path / name).write_bytes(parse(ADD, w=WEIGHTS).SerializeToString())
    assert load_file(tmp_path / name).outputs[0].shape == (1024,)


def test_external_data_is_read_in_place(tmp_path):
    weights = load(with_external_data(tmp_path), tmp_path).nodes[0].inputs[1].constant
    np.testing.assert_array_equal(weights, WEIGHTS)
    assert not weights.flags.owndata


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "other.bin"}, "'other.bin', which is missing"),
        ({"location": "../w.bin"}, "outside the model's folder"),
        ({"offset": "12"}, "has 4,104 bytes"),
        ({"offset": "soon"}, "damaged"),
    ],
)
def test_bad_external_data_names_the_cause(entries, cause, tmp_path):
    with pytest.raises(InvalidModelError, match=cause):
        load(with_external_data(tmp_path, **entries), tmp_path)


def test_overlapping_external_data_cannot_inflate_a_model(tmp_path):
    model = with_external_data(tmp_path)
    for index in range(20):
        model.graph.initializer.append(model.graph.initializer[0])
        model.graph.initializer[-1].name = f"copy{index}"
    with pytest.raises(LimitExceededError, match="overlap"):
        load(model, tmp_path)


def test_a_tiny_file_cannot_declare_huge_tensors(tmp_path):
    model = parse(ADD, w=WEIGHTS)
    model.graph.initializer[0].dims[:] = [2**30, 1024]
    with pytest.raises(InvalidModelError, match="does not hold that data"):
        load(model, tmp_path)
    with pytest.raises(LimitExceededError, match="64 GiB"):
        load(parse("g () => (y) { y = ConstantOfShape(s) }", s=[2**40]), tmp_path)


def test_functions_that_double_are_refused_before_inlining(tmp_path):
    levels = [
        f"{FUNCTION} f{n} (a) => (c) {{ b = local.f{n + 1}(a) c = local.f{n + 1}(b) }}" for n in range(40)
    ]
    with pytest.raises(LimitExceededError, match="once its functions are inlined"):
        load(" ".join(["g (float x) => (y) { y = local.f0(x) }", *levels]), tmp_path)


@pytest.mark.parametrize("opset", [20, 21])
def test_inlined_nodes_remember_their_call(opset, tmp_path):
    text = f"""g (float[n] x) => (y) {{ dead = Exp(x) a = local.outer(x) y = local.inner(a) }}
               {FUNCTION} outer (p) => (r) {{ q = local.inner(p) r = Relu(q) }}
               {FUNCTION} inner (p) => (q) {{ q = Neg(p) }}"""
    graph = load(parse(text, opset=opset), tmp_path)
    assert [(node.op_type, node.origin) for node in graph.nodes] == [("Neg", 1), ("Relu", 1), ("Neg", 2)]
    assert [node.op_type for node in graph.uploaded] == ["Exp", "outer", "inner"]
    assert len({node.name for node in graph.nodes}) == 3
    assert not any(node.metadata_props for node in graph.source.graph)
    assert_agrees_with_ort(graph, run_everything(graph, feeds_at(graph)))


def test_inlining_binds_attributes_and_reaches_into_branches(tmp_path):
    text = f"""g (bool c, float[2] x) => (y, z) {{
                 y, unused = local.pick<slope=0.5>(c, x) z, b = local.pick(c, y) }}
               {FUNCTION} pick <slope: float = 0.25> (c, p) => (r, q) {{
                 q = Neg(p)
                 r = If(c) <then_branch = a () => (float[2] t) {{ t = local.leak<alpha: float = @slope>(q) }},
                            else_branch = b () => (float[2] e) {{ e = Relu(p) }}>
               }}
               {FUNCTION} leak <alpha> (p) => (q) {{ q = LeakyRelu<alpha: float = @alpha>(p) }}"""
    graph = load(text, tmp_path)
    assert [node.op_type for node in graph.outer_nodes] == ["Neg", "If", "Neg", "If"]
    assert not graph.source.functions
    real = run_everything(graph, {"c": np.array(True), "x": np.float32([8, -8])})
    assert (real["y"].tolist(), real["z"].tolist()) == ([-4, 8], [4, -2])


def test_nodes_out_of_order_are_sorted(tmp_path):
    graph = load("g (float[2] x) => (y) { y = Neg(r) r = Relu(x) }", tmp_path)
    assert [(node.op_type, node.origin) for node in graph.nodes] == [("Relu", 1), ("Neg", 0)]


def test_choosing_outputs_prunes_the_rest(tmp_path):
    model = parse("g (float[1024] x) => (y) { hidden = Relu(x) y = Add(hidden, w) }", w=WEIGHTS)
    graph = load(model, tmp_path, outputs="hidden")
    assert [node.op_type for node in graph.nodes] == ["Relu"]
    assert not graph.source.graph.initializers
    onnx.checker.check_model(ir.to_proto(graph.source))
    with pytest.raises(InvalidOptionsError, match="Did you mean 'hidden'"):
        load(model, tmp_path, outputs="hiden")


@pytest.mark.parametrize(("ir_version", "overridable"), [(3, False), (4, True)])
def test_an_initializer_that_a_caller_may_override_is_not_constant(ir_version, overridable, tmp_path):
    model = parse("g (float[1024] w) => (y) { y = Neg(w) }", opset=8, ir_version=ir_version, w=WEIGHTS)
    graph = load(model, tmp_path)
    assert graph.outputs[0].is_known != overridable
    assert [value.name for value in graph.inputs] == list(graph.overridable) == ["w"] * overridable


def test_sparse_weights_become_dense(tmp_path):
    model = parse(ADD)
    entries = onnx.numpy_helper.from_array(np.float32([5]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([2]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(entries, indices, [1024]))
    assert load(model, tmp_path).nodes[0].inputs[1].constant[:4].tolist() == [0, 0, 5, 0]


def test_a_deep_graph_needs_no_recursion(tmp_path):
    chain = " ".join(f"v{n + 1} = Relu(v{n})" for n in range(3000))
    assert len(load(f"g (float[n] v0) => (v3000) {{ {chain} }}", tmp_path).nodes) == 3000


def test_a_missing_locale_is_the_hosts_fault(tmp_path):
    text = """g (string[N] x) => (string[?] y) {
        y = StringNormalizer<case_change_action = "LOWER", locale = "xx_XX.UTF-8">(x) }"""
    with pytest.raises(CompileError, match=r"needs the locale 'xx_XX.UTF-8'") as caught:
        compile_artifact(model(text), tmp_path)
    assert caught.value.code == "missing_locale"
