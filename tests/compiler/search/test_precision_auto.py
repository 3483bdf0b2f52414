"""The precision "auto". Its races run on a timer that knows which build is which."""

import numpy as np
import pytest

from kiln.base.errors import InvalidOptionsError, InvalidSamplesError
from kiln.compiler import check
from kiln.compiler.measure import races
from kiln.compiler.search.candidates import suitable_precisions
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graph_loading import load

RANDOM = np.random.default_rng(0)
RERANKER = model(
    """g (float[n, 64] x) => (float[n, 1] y) {
        [hidden] h = MatMul(x, w)
        [head] s = MatMul(h, v)
        y = Add(s, mean)
    }""",
    initializers={
        "w": RANDOM.normal(0, 0.125, (64, 64)).astype(np.float32),
        "v": RANDOM.normal(0, 0.04, (64, 1)).astype(np.float32),
        "mean": np.float32(-11),
    },
)


def rows(count, size=16):
    random = np.random.default_rng(count)
    return [{"x": random.normal(size=(size, 64)).astype(np.float32)} for _ in range(count)]


def compiled(tmp_path, feeds, **options):
    samples = [tmp_path / f"{number}.npz" for number in range(len(feeds))]
    for path, each in zip(samples, feeds, strict=True):
        np.savez(path, **each)
    return compile_artifact(RERANKER, tmp_path, samples=samples, **options)


def with_speeds(monkeypatch, **speeds):
    """Real runs, at these speeds over the original's."""
    time_model = races.time_model

    def speed_of(build):
        return speeds.get(build.parent.name, 1.5) if build else 1.0

    def timed(checker, directory, stopwatch, **more):
        def timer(side, run):
            run()
            return 1 / speed_of(directory if side == "compiled" else more.get("rival"))

        return time_model(checker, directory, type(stopwatch)(timer, stopwatch.lock), **more)

    monkeypatch.setattr(races, "time_model", timed)


@pytest.mark.slow
def test_the_fastest_within_the_budget_wins_on_one_run_of_the_original(tmp_path, monkeypatch):
    with_speeds(monkeypatch, fp32=1.5, fp16=1.5, bf16=1.2, int8=3, int4=9)
    originals, run_reference = [], check.run_reference

    def counting(graph, upload, *more, **options):
        originals.append(upload.is_relative_to(tmp_path) and ".kiln-" not in str(upload))
        return run_reference(graph, upload, *more, **options)

    monkeypatch.setattr(check, "run_reference", counting)
    artifact = compiled(tmp_path, rows(16), precision="auto", min_rank_correlation=0.995)
    report, found = artifact.report, {each.precision: each for each in artifact.report.candidates}
    assert sum(originals) == 1
    assert [name for name, each in found.items() if each.chosen] == ["int8"] == [report.precision.name]
    assert report.partitions and not report.fallback_nodes
    assert [found[name].code for name in ("fp32", "fp16", "int8")] == ["slower", "within_noise", None]
    assert found["int8"].size_bytes < found["fp32"].size_bytes
    assert (found["fp32"].timing.speedup, found["int8"].timing.speedup) == pytest.approx((1.5, 3))
    assert found["int8"].rank_correlation == report.summary.rank_correlation > 0.995
    assert (found["int4"].code, found["int4"].timing) == ("accuracy", None)
    assert found["int4"].rank_correlation < 0.9975 and "min_rank_correlation" in found["int4"].reason

    (fresh,) = rows(1, 2000)
    weights = {each.name: each for each in RERANKER.graph.initializer}
    w, v = (np.frombuffer(weights[name].raw_data, np.float32).reshape(64, -1) for name in "wv")
    ranks = [each.ravel().argsort().argsort() for each in (artifact.run(fresh)[0], fresh["x"] @ w @ v)]
    assert 0.995 < np.corrcoef(*ranks)[0, 1] < 1


@pytest.mark.slow
def test_fp32_wins_if_nothing_else_holds_the_budget(tmp_path, monkeypatch):
    with_speeds(monkeypatch, fp32=1.1)
    artifact = compiled(tmp_path, rows(4), precision="auto", min_cosine=1 - 1e-12, precision_deny="head")
    fp32, *others = artifact.report.candidates
    assert fp32.chosen and artifact.report.precision is None and artifact.report.partitions, others
    assert {each.code for each in others} == {"accuracy"}
    artifact.assert_matches(*rows(1))


def test_a_large_mean_hides_no_error_from_the_default_budget(tmp_path):
    """Inputs that lie close together leave differences that are smaller than one step of int8."""
    close = [{"x": 1 + np.linspace(0, 9, 64, dtype=np.float32) + 0.03 * each["x"]} for each in rows(4)]
    section = compiled(tmp_path, close, precision="int8", atol=1).report.precision
    assert section.fp32_nodes and "cosine" in section.fp32_nodes[0].reason


def test_a_limit_that_the_samples_cannot_measure_is_refused(tmp_path):
    with pytest.raises(InvalidSamplesError, match="min_rank_correlation cannot be measured"):
        compiled(tmp_path, rows(2, 3), precision="int8", min_rank_correlation=0.9)


@pytest.mark.parametrize(
    ("target", "batch", "expected"),
    [
        ("x86-64-v3", 512, "fp32 int8"),
        ("x86-64-v3", 1, "fp32 fp16 int8 int4"),
        ("x86-64-v2", 1, "fp32 bf16 int8 int4"),
        ("x86-64-v4-bf16", 512, "fp32 bf16 int8"),
        ("cuda-sm_90", 512, "fp32 tf32 fp16 bf16 int8"),
    ],
)
def test_the_candidates_suit_the_target_and_the_model(tmp_path, target, batch, expected):
    graph = load(RERANKER, tmp_path, f"n={batch}")
    request = CompileRequest.parse(None, target, {"precision": "auto"})
    assert list(suitable_precisions(graph, request)) == expected.split()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "auto", "verify": False}, "checks and times each"),
        ({"precision": "auto", "low_precision_io": True}, "which precision wins"),
        ({"min_top1_agreement": 0.9}, "remove min_top1_agreement"),
        ({"precision": "auto", "min_rank_correlation": 99}, "less than or equal to 1"),
    ],
)
def test_options_that_do_not_go_together(options, words):
    with pytest.raises(InvalidOptionsError, match=words):
        Options.parse(options)
