import fcntl
import itertools

import numpy as np
import onnx
import pytest

from kiln.base.errors import CompileError, InvalidOptionsError, InvalidSamplesError
from kiln.compiler import check
from kiln.compiler.check import Case
from kiln.compiler.check.cases.inputs import InputGenerator
from kiln.compiler.check.cases.namesakes import NAMESAKE_LABELS
from kiln.compiler.check.cases.sizes import MOST_ELEMENTS, generated_sizes
from kiln.compiler.frontend.analysis.sizes import with_usual_sizes
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.load.samples import read_samples
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.spec.request import CompileRequest
from tests.support import model

ENCODER = """g (int64[batch, seq] ids, int64[batch, seq] attention_mask) => (float[batch, seq] y) {
    flat = Identity (ids)  e = Gather (table, flat)  m = Cast <to = 1> (attention_mask)  y = Mul (e, m) }"""


def loaded(tmp_path, text=ENCODER, hints=None, **options):
    onnx.save(model(text, initializers={"table": np.arange(50, dtype=np.float32)}), tmp_path / "m.onnx")
    request = CompileRequest.parse(hints, None, options)
    return load_graph(tmp_path / "m.onnx", request.shape_hints, request.options), request.options


def reference(tmp_path, graph, options, samples=()):
    graph = with_usual_sizes(graph, options, samples)
    return check.run_reference(graph, tmp_path / "m.onnx", tmp_path / "original", options, samples, 1)


def dimensions(found):
    return {answer.case.label: answer.case.dimensions for answer in found.answers if not answer.case.is_hard}


def test_ids_fill_their_table_and_masks_end_in_zeros(tmp_path):
    feeds = InputGenerator(loaded(tmp_path, hints="batch=8,seq=200")[0]).feeds({})
    assert (feeds["ids"].min(), feeds["ids"].max()) == (0, 49)
    assert feeds["attention_mask"][:, 0].all() and not feeds["attention_mask"][:, -1].any()


def test_the_hard_styles_have_equal_operands_constant_rows_and_a_row_masked_whole(tmp_path):
    text = """g (float[6, 40] a, float[6, 40] b, bool[6, 40] m) => (float[6, 40] y) { y = Where (m, a, b) }"""
    generator = InputGenerator(loaded(tmp_path, text)[0])
    ties, constant = generator.feeds({}, "ties"), generator.feeds({}, "constant")
    assert (ties["a"] == ties["b"]).all() and {0, 0.5, -2.5} < set(ties["a"].flat)
    assert not np.ptp(constant["a"], axis=1).any() and len(set(constant["a"].flat)) == 3
    assert not constant["m"][0].any() and constant["m"][1:].any()


def test_an_original_that_cannot_allocate_is_out_of_memory(tmp_path):
    text = """g (uint8[1] x) => (float y) <int64[1] huge = {1000000000000000}, int64[1] one = {1}> {
        n = Cast <to = 7> (x)  m = Max (n, one)  size = Mul (m, huge)
        all = ConstantOfShape (size)  y = ReduceSum <keepdims = 0> (all) }"""
    with pytest.raises(CompileError) as raised:
        reference(tmp_path, *loaded(tmp_path, text))
    assert raised.value.code == "out_of_memory"


def test_a_hard_case_on_which_the_original_never_ends_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("kiln.compiler.check.original.answering.HARD_CASE_SECONDS", 1)
    text = """g (float[3, 8] x) => (float[3, 8] y) <bool yes = {1}, float one = {1}> {
        a = Abs (x)
        y = Loop (, yes, a) <body = b (int64 i, bool c, float[3, 8] v) => (bool again, float[3, 8] w) {
            w = Add (v, v)  least = ReduceMin <keepdims = 0> (w)  again = Less (least, one) }> }"""
    found = reference(tmp_path, *loaded(tmp_path, text))
    assert [answer.case.label for answer in found.answers] == ["usual"] and not found.skipped


def test_a_range_is_checked_at_its_ends_and_at_an_awkward_size(tmp_path):
    hints = {"batch": "1..8", "seq": {"min": 1, "opt": 64, "max": 512}}
    assert dimensions(reference(tmp_path, *loaded(tmp_path, hints=hints))) == {
        "usual": {"batch": 1, "seq": 64},
        "smallest": {"batch": 1, "seq": 1},
        "largest": {"batch": 8, "seq": 512},
        "awkward": {"batch": 3, "seq": 37},
        "broadcast": {"batch": 3, "seq": 37, "batch in attention_mask": 1, "seq in attention_mask": 1},
        "first broadcast": {"batch": 1, "seq": 1, "batch in attention_mask": 3, "seq in attention_mask": 37},
    }


def test_the_largest_shape_stays_within_the_memory_budget(tmp_path):
    graph, _ = loaded(tmp_path, hints="batch=1..1000000,seq=1..1000000")
    batch, sequence = generated_sizes(graph)["largest"][0].values()
    assert MOST_ELEMENTS / 8 < batch * sequence <= MOST_ELEMENTS


def test_generated_sizes_satisfy_the_graphs_equalities(tmp_path):
    text = """g (float[1, past] a, float[1, new] b, float[1, total] c) => (float[1, total] y) {
        both = Concat <axis = 1> (a, b)  y = Add (both, c) }"""
    found = reference(tmp_path, *loaded(tmp_path, text))
    assert len(dimensions(found)) == 7
    assert all(each["past"] + each["new"] == each["total"] for each in dimensions(found).values())


def test_profiles_replace_generated_sizes(tmp_path):
    found = reference(tmp_path, *loaded(tmp_path, profiles=[{"seq": 9}, {"batch": 4, "seq": 1}]))
    equal = {label: sizes for label, sizes in dimensions(found).items() if label not in NAMESAKE_LABELS}
    assert equal == {"profile 1": {"batch": 1, "seq": 9}, "profile 2": {"batch": 4, "seq": 1}}


@pytest.mark.parametrize(("profile", "message"), [({"sq": 2}, "Did you mean 'seq'"), ({"seq": 9}, "1..8")])
def test_a_profile_must_fit_the_model(tmp_path, profile, message):
    with pytest.raises(InvalidOptionsError, match=message):
        reference(tmp_path, *loaded(tmp_path, hints="seq=1..8", profiles=[profile]))


def test_sizes_that_the_original_rejects_are_skipped(tmp_path):
    text = "g (float[1, n] x) => (float[1] y) <int64 i = {100}> { y = Gather <axis = 1> (x, i) }"
    found = reference(tmp_path, *loaded(tmp_path, text))
    assert set(dimensions(found)) == {"usual", "largest"}
    assert "rejects" in found.skipped["smallest"]


def test_the_median_sample_is_the_usual_shape(tmp_path):
    graph, options = loaded(tmp_path)
    paths = [tmp_path / f"{length}.npz" for length in (30, 2, 7)]
    for path in paths:
        shape = (1, int(path.stem))
        np.savez(path, ids=np.zeros(shape, np.int32), attention_mask=np.ones(shape))
    samples = read_samples(graph, paths)
    assert "'seq': 7" in with_usual_sizes(graph, options, samples).warnings[0].message
    first = reference(tmp_path, graph, options, samples).answers[0].case
    assert (first.label, first.dimensions) == ("sample 3", {"batch": 1, "seq": 7})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": [[1]]}, "lacks the input 'attention_mask'"),
        ({"id": [[1]], "attention_mask": [[1]]}, "Did you mean 'ids'"),
        ({"ids": [[1, 2]], "attention_mask": [[1, 1, 1]]}, "the original rejects"),
        ({"ids": [1], "attention_mask": [1]}, r"the shape \[1\]"),
        ({"ids": [[1.5]], "attention_mask": [[1]]}, "do not fit its type"),
        ({"ids": np.array([[None]]), "attention_mask": [[1]]}, "as Python objects"),
        ({"ids": [[50]], "attention_mask": [[1]]}, "the original rejects"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, arrays, message):
    graph, options = loaded(tmp_path)
    np.savez(tmp_path / "sample.npz", **arrays)
    with pytest.raises(InvalidSamplesError, match=message):
        reference(tmp_path, graph, options, read_samples(graph, [tmp_path / "sample.npz"]))


def test_timing_alternates_the_order_and_takes_the_median_ratio():
    order, seconds = [], iter([2, 1, 1, 30, 3, 1])

    def timer(side, run):
        order.append(side)
        return next(seconds)

    timing = Stopwatch(timer).race(lambda: None, lambda: None, Case("usual", {}, {}), budget=1)
    assert order == ["original", "compiled", "compiled", "original", "original", "compiled"]
    assert (timing.speedup, timing.pairs) == (3, 3)


@pytest.mark.parametrize(
    ("original", "budget", "decides", "pairs"),
    [
        ([2.0], 1000, True, 9),
        ([1.0, 2.0, 3.0], 1000, True, 41),
        ([2.0], 1, True, 3),
        ([2.0], 1, False, 1),
        ([0.5], 1, False, 3),
    ],
    ids=["steady", "noisy", "slow", "slow at another shape", "a loss at another shape"],
)
def test_timing_stops_once_the_ratio_has_settled_or_the_budget_is_spent(original, budget, decides, pairs):
    times = itertools.cycle(original)
    stopwatch = Stopwatch(lambda side, run: next(times) if side == "original" else 1.0)
    assert stopwatch.race(list, list, Case("usual", {}, {}), budget, decides).pairs == pairs


def test_builds_share_the_lock_that_timing_takes_alone(tmp_path):
    stopwatch = Stopwatch(lock=tmp_path / "timing.lock")
    with stopwatch.sharing(), stopwatch.sharing(), stopwatch.lock.open() as other:
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with stopwatch.alone(), stopwatch.lock.open() as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
