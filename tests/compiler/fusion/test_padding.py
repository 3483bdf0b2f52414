"""Padding that reaches no output is skipped, and every mask gives ONNX Runtime's values."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from kiln.base.errors import InvalidOptionsError
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.frontend import lower
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.fusion.padding import find_demand
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.link import phases
from kiln.compiler.measure import kernel_times
from kiln.compiler.support.disposable import attempt
from kiln.spec.request import CompileRequest
from tests.support import assert_equal_values, build, compile_artifact, model
from tests.support.graphs import integers, normal
from tests.support.targets import resolved

pytestmark = pytest.mark.kernels

WIDTH, LENGTH = 32, 21
FLOATS = "f = Cast<to=1>(mask)  wide = Unsqueeze(f, a12)"
# Each hides the keys of `s` in `m`.
MASKS = {
    "additive": f"{FLOATS}  o = Sub(one, wide)  bias = Mul(o, lowest)  m = Add(s, bias)",
    "finite": f"{FLOATS}  o = Sub(one, wide)  bias = Mul(o, small)  m = Add(s, bias)",
    "chosen": "e = Equal(mask, zero)  wide = Unsqueeze(e, a12)  m = Where(wide, lowest, s)",
    "from ids": "e = Equal(ids, zero)  wide = Unsqueeze(e, a12)  m = Where(wide, lowest, s)",
    "causal": "size = Shape<start=1>(mask)  n = Squeeze(size)  r = Range(zero, n, step)  c = Unsqueeze(r, a1)"
    "  past = LessOrEqual(r, c)  e = Cast<to=9>(mask)  wide = Unsqueeze(e, a12)  both = And(past, wide)"
    "  m = Where(both, s, lowest)",
    # As transformers exports it.
    "looked up": "size = Shape(mask)  rows = Gather(size, zero)  n = Gather(size, step)"
    "  r = Range(zero, rows, step)  c = Range(zero, n, step)  down = Unsqueeze(r, a1)"
    "  each_r = Expand(down, size)  each_c = Expand(c, size)  ri = Unsqueeze(each_r, a2)"
    "  ci = Unsqueeze(each_c, a2)  at = Concat<axis=2>(ri, ci)  e = Cast<to=9>(mask)  seen = GatherND(e, at)"
    "  wide = Unsqueeze(seen, a12)  m = Where(wide, s, lowest)",
}
WEAK_MASK = f"{FLOATS}  bias = Mul(wide, three)  m = Add(s, bias)"
KEPT = "p = Cast<to=1>(mask)  pooling = Unsqueeze(p, a2)"
HEADS = {
    "first": "y = Gather<axis=1>(x2, zero)",
    "last": "y = Slice(x2, back, far, a1)",
    "mean": f"{KEPT}  t = Mul(x2, pooling)  y = ReduceSum(t, a1)",
    "maximum": "k = Cast<to=9>(mask)  pooling = Unsqueeze(k, a2)  t = Where(pooling, x2, small)"
    "  y = ReduceMax(t, a1)",
    "product": "p = Cast<to=1>(mask)  pooling = Unsqueeze(p, a1)  y = MatMul(pooling, x2)",
}
UNMASKED_MEAN, TOKENS = "y = ReduceMean(x2, a1)", "y = Identity(x2)"


def encoder(mask=MASKS["additive"], head=HEADS["first"]):
    """Two layers, whose second matmul takes the rows and the positions as one axis."""
    *shared, masking = mask.split("  ")
    nodes = ["x0 = Gather(table, ids)", *shared]
    for n in range(2):
        nodes += [f"{x}{n} = MatMul(x{n}, w{x})  {x}{n}h = Reshape({x}{n}, heads)" for x in "qkv"]
        nodes += [
            f"q{n}t = Transpose<perm=[0,2,1,3]>(q{n}h)  k{n}t = Transpose<perm=[0,2,3,1]>(k{n}h)",
            f"v{n}t = Transpose<perm=[0,2,1,3]>(v{n}h)  s{n} = MatMul(q{n}t, k{n}t)",
            masking.replace("m = ", f"m{n} = ")
            .replace(" s,", f" s{n},")
            .replace("(s,", f"(s{n},")
            .replace(" s)", f" s{n})"),
            f"p{n} = Softmax(m{n})  h{n} = MatMul(p{n}, v{n}t)  b{n} = Transpose<perm=[0,2,1,3]>(h{n})",
            f"j{n} = Reshape(b{n}, flat)  g{n} = Gemm(j{n}, wo)  shape{n} = Shape(x{n})",
            f"u{n} = Reshape(g{n}, shape{n})  r{n} = Add(u{n}, x{n})",
            f"x{n + 1} = LayerNormalization(r{n}, gain)",
        ]
    constants = {f"w{x}": normal(WIDTH, WIDTH, seed=n) / 6 for n, x in enumerate("qkvo")}
    constants |= {
        "table": normal(50, WIDTH),
        "gain": normal(WIDTH),
        "heads": [0, 0, 2, 16],
        "flat": [-1, WIDTH],
    }
    constants |= {"a1": [1], "a2": [2], "a12": [1, 2], "back": [-1], "far": [2**40], "zero": 0, "step": 1}
    floats = {"one": 1, "three": 3, "small": -10000, "lowest": np.finfo(np.float32).min}
    constants |= {name: np.float32(value) for name, value in floats.items()}
    text = f"g (int64[b, n] ids, int64[b, n] mask) => (float y) {{ {'  '.join(nodes)}  {head} }}"
    made = model(text, initializers=constants)
    made.graph.output[0].type.tensor_type.ClearField("shape")
    return made


def batches(rows=6, length=LENGTH):
    """Right and left padding, holes, an empty row, a full one, a mask of other numbers, and no padding."""
    at = np.arange(length)
    kinds = [at < 5, at >= length - 3, at % 3 != 1, at < 0, at >= 0, at < 1]
    mask = np.array([kinds[row % len(kinds)] for row in range(rows)], np.int64)
    odd = mask.copy()
    odd[0, :5] = -1
    masks = (mask, odd, mask[::-1].copy(), np.ones_like(mask))
    return [{"ids": integers(1, 50, rows, length) * (each != 0), "mask": each} for each in masks]


def demand_of(graph, folder, hints="b=1..8,n=1..32"):
    onnx.save(graph, folder / "m.onnx")
    request = CompileRequest.parse(hints)
    loaded = load_graph(folder / "m.onnx", request.shape_hints, request.options)
    loaded = loaded.tied or loaded
    program = lower.lower_nodes(loaded, loaded.nodes, loaded.outputs)
    return find_demand(program, Tuning(resolved("cpu"), 2, loaded.usual), lambda _: True)


def skips(built, feeds):
    """Whether the call ran other kernels than those for a whole batch."""
    (times,) = attempt(lambda: kernel_times.step_seconds([built.dir], feeds, 1, 0, 1), 60)
    return not any(times[0][: len(built.kernels)]) and any(times[0])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("head", HEADS)
def test_the_proof_holds_however_the_mask_is_spelled(tmp_path, mask, head):
    # Ids say nothing of the mask that pools.
    is_provable = mask != "from ids" or head in ("first", "last")
    for hints in ("b=1..8,n=1..32", "b=6,n=21"):  # At fixed sizes, its ranges are constants.
        assert (demand_of(encoder(MASKS[mask], HEADS[head]), tmp_path, hints).share > 0.8) == is_provable


def test_padding_that_reaches_an_output_is_computed(tmp_path):
    assert demand_of(encoder(WEAK_MASK), tmp_path) is None
    for head in (UNMASKED_MEAN, TOKENS, "y = Gather<axis=1>(x2, a12)"):
        assert demand_of(encoder(head=head), tmp_path).share < phases.LEAST_PACKED_SHARE


@pytest.mark.parametrize(
    ("mask", "head", "hints"),
    [
        ("additive", "first", "b=6,n=21"),
        ("chosen", "mean", None),
        pytest.param("looked up", "first", "b=6,n=21", marks=pytest.mark.kernels),
        pytest.param("causal", "last", "b=1..8,n=1..32", marks=pytest.mark.kernels),
        pytest.param("finite", "product", "b=1,n=21", marks=pytest.mark.kernels),
        pytest.param("from ids", "first", "b=1..8,n=1..32", marks=pytest.mark.kernels),
        pytest.param("causal", "maximum", "b=6,n=21", marks=pytest.mark.kernels),
    ],
)
def test_every_mask_gives_the_originals_values(tmp_path, mask, head, hints):
    built = build(encoder(MASKS[mask], HEADS[head]), tmp_path, hints=hints)
    feeds = batches(1 if hints == "b=1,n=21" else 6)
    built.assert_matches(*feeds)
    assert skips(built, feeds[0]) and not skips(built, feeds[-1])


def test_both_forms_share_their_weights(tmp_path):
    sizes = []
    for passes in ([], ["padding"]):
        built = build(encoder(), tmp_path, hints="b=6,n=21", disable_passes=passes)
        sizes.append(onnx.load(built.dir / "model.onnx").graph.initializer[-1].dims)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
def test_lower_precisions_skip_it_too(tmp_path, precision):
    artifact = compile_artifact(encoder(head=HEADS["mean"]), tmp_path, hints="b=6,n=21", precision=precision)
    assert artifact.report.precision.nodes and not artifact.report.repairs
    assert {"padded", "left padding", "holes"} <= {check.label for check in artifact.report.checks}
    (times,) = attempt(lambda: kernel_times.step_seconds([artifact.dir], batches()[0], 1, 0, 1), 60)
    assert not any(times[0][: len(artifact.report.partitions[0].calls)]) and any(times[0])


def test_on_a_gpu(tmp_path, cuda_device, monkeypatch):
    monkeypatch.setattr(phases, "FEWEST_TOKENS_ON_A_GPU", 1)

    def test(_):
        built = build(
            encoder(head=HEADS["mean"]), tmp_path, hints="b=6,n=21", target="cuda", precision="fp32"
        )
        built.assert_matches(*batches(), *batches())
        assert skips(built, batches()[0])

    cuda_device(test)


def test_padded_outputs_are_exact_unless_asked_to_be_zero(tmp_path):
    exact = compile_artifact(encoder(head=TOKENS), tmp_path, hints="b=6,n=21")
    exact.assert_matches(*batches())
    assert exact.report.padding.gain_if_zeroed > 1.5 and exact.report.summary.speedup_padded

    zeroed = compile_artifact(encoder(head=TOKENS), tmp_path, hints="b=6,n=21", padded_outputs="zero")
    assert zeroed.report.padding.zeroed_outputs == ("y",) and zeroed.report.summary.verified == "model"
    assert not zeroed.report.fallback_nodes and not zeroed.report.repairs
    for feeds in batches():
        (expected,) = open_session(zeroed.original).run(None, feeds)
        assert_equal_values(zeroed.run(feeds)[0], np.where(feeds["mask"][..., None] == 0, 0, expected))
    sample = Path(tempfile.mkdtemp(dir=tmp_path), "padded.npz")
    np.savez(sample, **batches()[0])
    verified = verify_artifact(zeroed.dir, baseline=zeroed.original, samples=[sample])
    assert verified.values == "match" and not verified.warnings


def test_a_pooled_vector_as_long_as_the_rows_is_not_zeroed(tmp_path):
    pooled = encoder(head="y = ReduceMean<keepdims=0>(x2, a1)")
    artifact = compile_artifact(pooled, tmp_path, hints=f"b=2,n={WIDTH}", padded_outputs="zero")
    artifact.assert_matches(*batches(2, WIDTH))
    with pytest.raises(InvalidOptionsError, match="finds no input that hides padding"):
        compile_artifact(encoder(WEAK_MASK), tmp_path, padded_outputs="zero")


@pytest.mark.parametrize("head", ["first", "last"])
def test_the_last_layer_runs_on_the_row_that_is_read(tmp_path, head):
    flops = []
    for passes in (["padding"], ["padding", "unread_rows"]):
        built = build(
            encoder(head=HEADS[head]), tmp_path, hints="b=1..6..8,n=1..21..32", disable_passes=passes
        )
        flops.append(sum(kernel.flops for kernel in built.kernels))
        if "unread_rows" not in passes:
            built.assert_matches(*batches(), *batches(2, 1))
    assert flops[0] < 0.75 * flops[1]
