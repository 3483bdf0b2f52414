"""fp16 and bf16, and the options that go with them."""

import math

import ml_dtypes
import numpy as np
import pytest

from kiln.base.errors import InvalidOptionsError, InvalidSamplesError, InvalidTargetError, VerificationError
from kiln.compiler.check import Tolerance
from kiln.compiler.check.judge.compare import compare
from kiln.compiler.commands.explain import explain_model
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.search.precision.halving import MOST_TRIALS, Halving
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, fixed_timer, model
from tests.support.precision_models import codes, error_of, layers, names, normal, save_samples, size_of
from tests.support.targets import runnable_names

FP32_ERROR = 1e-5  # An error above it shows that something was rounded.


@pytest.mark.parametrize(
    ("typed", "name"),
    [(" FP16", "fp16"), ("float16", "fp16"), ("Half", "fp16"), ("bfloat16", "bf16"), ("INT8", "int8")],
)
def test_spellings(typed, name):
    assert Options.parse({"precision": typed}) == Options.parse({"precision": name})


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        ("x86-64-v2", {"precision": "fp16"}, InvalidTargetError, "F16C"),
        ("cpu", {"precision": "tf32"}, InvalidTargetError, "Choose a CUDA target"),
        (
            "cpu",
            {"precision": "fp8"},
            InvalidOptionsError,
            "'fp32', 'tf32', 'fp16', 'bf16', 'int8', 'int4' or 'auto'",
        ),
        ("cpu", {"precision": ["fp16"]}, InvalidOptionsError, "precision"),
        ("cpu", {"precision_deny": "Conv"}, InvalidOptionsError, 'precision is "fp32"'),
        ("cpu", {"min_cosine": 0.99}, InvalidOptionsError, 'precision is "fp32"'),
        ("cpu", {"min_cosine": 99, "precision": "int8"}, InvalidOptionsError, "less than 1"),
        ("cpu", {"low_precision_io": True}, InvalidOptionsError, "no lower type"),
        ("cpu", {"low_precision_io": True, "precision": "bf16"}, InvalidOptionsError, "NumPy"),
        ("cpu", {"low_precision_io": True, "precision": "int8"}, InvalidOptionsError, "scales"),
    ],
)
def test_what_cannot_work_is_refused_without_a_model(target, options, error, words):
    with pytest.raises(error, match=words):
        CompileRequest.parse(None, target, options)


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_tall_products_of_weights_that_16_bits_hold_are_exact(tmp_path, precision, dtype):
    """Their row tiles share a widened panel. The long sums go in runs."""
    shapes = {"w": (2100, 70), "v": (70, 33), "filters": (20, 150, 3, 3)}
    network = model(
        """g (float[n, 2100] x, float[1, 150, 9, 9] image) => (float[n, 33] y, float[1, 20, 9, 9] z) {
            p = MatMul(x, w)
            y = MatMul(p, v)
            z = Conv<pads=[1, 1, 1, 1]>(image, filters)
        }""",
        initializers={
            name: normal(*shape).astype(dtype).astype(np.float32) for name, shape in shapes.items()
        },
    )
    target = next(level for level in runnable_names() if "bf16" not in level)  # That one rounds x too.
    options = {"precision": precision, "disable_passes": ["winograd"], "target": target}
    artifact = compile_artifact(network, tmp_path, hints={"n": {"min": 1, "opt": 64, "max": 70}}, **options)
    assert len(artifact.report.precision.nodes) == 3
    assert not artifact.report.fallback_nodes
    assert artifact.report.summary.max_error < FP32_ERROR


@pytest.mark.parametrize(("precision", "rtol", "hints"), [("fp16", 1e-2, "n=1..40"), ("bf16", 5e-2, "n=3")])
def test_weights_are_halved_within_tolerance(tmp_path, precision, rtol, hints):
    network = model(
        """g (int64[n] ids) => (float[n, 256] y) {
            [table] e = Gather(rows, ids)
            [first] p = MatMul(e, w)
            [soft] s = Softmax(p)
            [second] y = Gemm<transB=1>(s, v, b)
        }""",
        initializers={
            "rows": normal(300, 256),
            "w": normal(256, 256, scale=0.1),
            "v": normal(256, 256, seed=1),
            "b": normal(256, scale=0.1),
        },
    )
    artifact = compile_artifact(network, tmp_path, hints=hints, precision=precision)
    section = artifact.report.precision
    assert names(section.nodes) == ["table", "first", "second"]
    assert (section.name, section.rtol, section.fp32_nodes) == (precision, rtol, ())
    assert not artifact.report.fallback_nodes
    assert FP32_ERROR < section.max_error == artifact.report.summary.max_error < rtol
    assert FP32_ERROR < error_of(artifact, {"ids": np.array([7, 299, 0])}) < rtol
    assert size_of(artifact) < 0.55 * artifact.original.stat().st_size
    verification = verify_artifact(artifact.dir, baseline=artifact.original, threads=1)
    assert (verification.values, verification.warnings) == ("match", ())


@pytest.mark.parametrize(
    ("options", "narrow"),
    [
        ({"precision_deny": ["m0", 4]}, ["m1"]),
        ({"precision_deny": "matmul", "precision_allow": "m1"}, ["m1"]),
        ({"precision_deny": "0-2", "precision_allow": "Tanh, m0"}, ["m0", "Tanh_1", "Tanh_3", "m2"]),
        ({"blocklist_nodes": "m1"}, ["m0", "m2"]),
    ],
)
def test_allow_wins_over_deny(tmp_path, options, narrow):
    (path := tmp_path / "m.onnx").write_bytes(layers().SerializeToString())
    report = explain_model(path, CompileRequest.parse(None, None, {"precision": "fp16", **options}))
    assert names(report.precision.nodes) == narrow


def test_an_entry_that_names_nothing_is_an_error(tmp_path):
    with pytest.raises(InvalidOptionsError, match=r"precision_deny names 'MatMull'.*Did you mean 'MatMul'"):
        compile_artifact(layers(), tmp_path, precision="fp16", precision_deny=["MatMull"])


def test_denied_nodes_are_exact(tmp_path):
    artifact = compile_artifact(layers(), tmp_path, hints="n=2", precision="bf16", precision_deny="MatMul")
    assert "nothing_narrowed" in codes(artifact.report)
    assert error_of(artifact, {"h0": normal(2, 64)}) < FP32_ERROR


def cancelling():
    """The third product's result is a small difference of large terms."""
    large = normal(32, 32, scale=100)
    weights = {f"w{n}": normal(32, 32, seed=n, scale=0.2) for n in range(3)}
    return model(
        """g (float[4, 32] x) => (float[4, 32] y) {
            [m0] a = MatMul(x, w0)
            [m1] b = MatMul(a, w1)
            twice = Concat<axis=1>(b, b)
            [cancels] c = MatMul(twice, opposed)
            [m2] y = MatMul(c, w2)
        }""",
        initializers=weights | {"opposed": np.vstack([large, normal(32, 32, seed=9, scale=0.3) - large])},
    )


def test_a_node_that_passes_the_tolerance_goes_back_to_fp32(tmp_path):
    report = (artifact := compile_artifact(cancelling(), tmp_path, precision="fp16")).report
    assert names(report.precision.nodes) == ["m0", "m1", "m2"]
    [returned] = report.precision.fp32_nodes
    assert (returned.name, returned.position, returned.code) == ("cancels", 3, "tolerance")
    assert (report.fallback_nodes, report.repairs) == ((), ())
    assert "kept_in_fp32" in codes(report)
    assert FP32_ERROR < error_of(artifact, {"x": normal(4, 32)}) < 1e-2


def test_a_forced_node_that_passes_the_tolerance_fails_the_job(tmp_path):
    with pytest.raises(VerificationError, match=r"\['cancels'\]. Remove some from precision_allow"):
        compile_artifact(cancelling(), tmp_path, precision="fp16", precision_allow="cancels")


def test_the_callers_tolerance_wins(tmp_path):
    artifact = compile_artifact(layers(count=2), tmp_path, hints="n=2", precision="bf16", rtol=1e-5, atol=0)
    assert names(artifact.report.precision.fp32_nodes) == ["m0", "m1"]
    assert artifact.report.summary.max_error < 1e-5


def test_weights_beyond_float16_stay_in_fp32_even_unverified(tmp_path):
    network = layers(w2=normal(64, 64, scale=1e5))
    artifact = compile_artifact(network, tmp_path, hints="n=2", precision="fp16", verify=False)
    assert [(node.name, node.code) for node in artifact.report.precision.fp32_nodes] == [("m2", "overflow")]
    assert error_of(artifact, {"h0": normal(2, 64)}) < 1e-2


def test_nodes_given_back_to_onnxruntime_are_listed(tmp_path):
    report = compile_artifact(
        layers(count=1), tmp_path, hints="n=2", precision="fp16", keep="faster", timer=fixed_timer(0.5)
    ).report
    assert not report.precision.nodes
    assert [node.code for node in report.precision.fp32_nodes] == ["on_onnxruntime"]


@pytest.mark.parametrize(
    ("flipped", "precision", "passes"), [(1, "fp32", False), (2, "fp16", True), (3, "fp16", False)]
)
def test_a_few_labels_may_flip(flipped, precision, passes):
    labels = np.arange(200)
    assert compare(labels + (labels < flipped), labels, Tolerance(precision=precision)).passes == passes


@pytest.mark.parametrize(
    ("errors", "culprits", "most_trials"),
    [({41: 30.0}, {41}, 12), ({3: math.inf, 60: 2.0}, {3, 60}, 24)],
)
def test_lone_culprits_are_found_in_few_trials(errors, culprits, most_trials):
    def measure(nodes):
        return math.hypot(*(errors.get(node, 0.02) for node in nodes))

    halving = Halving(seconds=math.inf)
    runs = halving.culprits(range(64), measure(range(64)), measure)
    assert {node for run in runs for node in run.nodes} == culprits
    assert halving.trials <= most_trials


def test_the_nodes_that_do_least_work_for_their_error_go_back():
    errors, work = [0.8, 0.5, 0.5, 0.01], [1000, 10, 10, 1]

    def measure(nodes):
        return math.hypot(*(errors[node] for node in nodes))

    runs = Halving(math.inf, work.__getitem__).culprits(range(4), measure(range(4)), measure)
    assert sorted(run.nodes for run in runs) == [(1,), (2,)]


def test_an_evenly_spread_error_costs_only_some_nodes():
    halving = Halving(seconds=math.inf)
    runs = halving.culprits(range(256), 1.2, lambda nodes: 1.2 * math.sqrt(len(nodes) / 256))
    assert 256 * (1 - 1 / 1.2**2) < sum(len(run.nodes) for run in runs) < 140
    assert halving.trials <= MOST_TRIALS + 1


EDGES = """g (float[n, 64] x, int64[n] ids, float[2] unused) =>
    (float[n, 64] y, int64[n] same, float[n, 64] x) {
    [m0] p = MatMul(x, w)
    y = Add(p, x)
    same = Neg(ids)
}"""


def test_low_precision_io(tmp_path):
    network = model(EDGES, initializers={"w": normal(64, 64, scale=0.1)})
    feeds = {"x": normal(5, 64), "ids": np.arange(5), "unused": normal(2)}
    artifact = compile_artifact(
        network,
        tmp_path,
        hints="n=1..8",
        samples=save_samples(tmp_path, feeds),
        precision="fp16",
        low_precision_io=True,
        on_shape_miss="fallback",
    )
    report, session = artifact.report, artifact.session()
    assert [(each.name, each.dtype) for each in (*report.inputs, *report.outputs)] == [
        *[("x", "float16"), ("ids", "int64"), ("unused", "float16")],
        *[("y", "float16"), ("same", "int64"), ("x", "float16")],
    ]
    assert (names(report.precision.nodes), report.fallback_nodes) == (["m0"], ())
    for rows in (5, 20):  # within the hints, and beyond them
        feeds = {"x": normal(rows, 64), "ids": np.arange(rows), "unused": normal(2)}
        expected = open_session(artifact.original).run(None, feeds)[0]
        actual = session.run(None, feeds | {name: feeds[name].astype(np.float16) for name in ("x", "unused")})
        assert actual[0].dtype == np.float16
        np.testing.assert_allclose(actual[0], expected, atol=2e-3 * abs(expected).max())
    verification = verify_artifact(artifact.dir, baseline=artifact.original, threads=1)
    assert (verification.values, verification.warnings) == ("match", ())


def test_low_precision_io_with_an_inner_output(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(layers().SerializeToString())
    options = {"precision": "fp16", "low_precision_io": True, "outputs": "p1"}
    report = explain_model(path, CompileRequest.parse(None, None, options))
    assert [(each.name, each.dtype) for each in report.outputs] == [("p1", "float16")]


def test_low_precision_io_refuses_what_float16_cannot_hold(tmp_path):
    options = {"hints": "n=2", "precision": "fp16", "low_precision_io": True}
    with pytest.raises(InvalidOptionsError, match="'y' passes the range of float16"):
        compile_artifact(layers(w2=normal(64, 64, scale=1e5)), tmp_path, **options)
    samples = save_samples(tmp_path, {"h0": normal(2, 64, scale=1e6)})
    with pytest.raises(InvalidSamplesError, match="do not fit its type, float16"):
        compile_artifact(layers(), tmp_path, samples=samples, **options)
