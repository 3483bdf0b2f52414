"""A compile on a GPU measures its schedules. The kernels are really timed, and the tests choose who wins."""

import re
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest

from kiln.compiler.backends import cuda
from kiln.compiler.fusion.tuning import Variant
from kiln.compiler.link.excerpts import Excerpt
from kiln.compiler.search import autotuning, gpu_trials
from kiln.compiler.support import nvcc
from kiln.target import gpu
from tests.support import compile_artifact, fixed_timer
from tests.support.decoders import grouped_attention
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal

pytestmark = pytest.mark.kernels

PRODUCT = cases("float[5, 64] x", "MatMul (x, w)", w=normal(64, 40))
OTHER_TILE = Variant(tile=1)


@contextmanager
def tuning_by_default(*candidates):
    """The last candidate with kernels of its own wins. Yields what was measured."""
    seen, measure = [], gpu_trials.measure

    def favouring_the_last(*arguments):
        found = measure(*arguments)
        seen.extend(found)
        assert all(seconds > 0 for each in found for seconds in each.seconds.values())
        return [replace(each, seconds={v: 0.5**n for n, v in enumerate(each.seconds)}) for each in found]

    with (
        patch.object(autotuning, "GPU_TUNE_SECONDS", 600),
        patch.object(autotuning, "GPU_CANDIDATES", (Variant(), *candidates)),
        patch.object(gpu_trials, "measure", favouring_the_last),
    ):
        yield seen


@pytest.fixture(autouse=True)
def _no_earlier_results(tmp_path, monkeypatch):
    prefix = autotuning._prefix
    unique = f"{tmp_path.parent.name}_{tmp_path.name}_{tmp_path.stat().st_ctime_ns}"
    monkeypatch.setattr(autotuning, "_prefix", lambda builder: f"{prefix(builder)}{unique}_")


def tuned_kernels(folder, graph=PRODUCT, **options):
    report = compile_artifact(graph, folder, target="cuda", **options).report
    assert not report.repairs and not report.fallback_nodes
    return report.kernel_counts.tuned


def test_it_is_the_default_and_its_results_belong_to_one_model_of_gpu(tmp_path, cuda_device):
    def test(_):
        with tuning_by_default(OTHER_TILE, Variant(task_scale=2)) as seen:
            assert tuned_kernels(tmp_path, tune_seconds=0) == tuned_kernels(tmp_path, verify=False) == 0
            assert not seen
            assert tuned_kernels(tmp_path) == 1
            [measured] = seen
            assert list(measured.seconds) == [Variant(), OTHER_TILE], "equal kernels are timed once"
            assert tuned_kernels(tmp_path) == 1
            assert len(seen) == 1, "the winner is cached"
            autotuning.gpu_for = lambda target: gpu.host_gpu()._replace(name="Another GPU")
            assert tuned_kernels(tmp_path, verify=False) == 0

    cuda_device(test)


def test_a_trial_builds_only_what_its_candidate_decides(tmp_path):
    graph = cases(
        "float[1, s, 512] x",
        "_a = MatMul (x, w)",
        "LayerNormalization (_a, gain)",
        "Sin (x)",
        "Cos (x)",
        w=normal(512, 24),
        gain=normal(24),
    )
    sources = tmp_path / "sources"
    unsplit, split = Variant(run_scale=100), Variant(run_scale=0.01)

    def test(_):
        build_fatbin = nvcc.build_fatbin

        def logged(source, *arguments):
            with sources.open("a") as file:
                print(len(set(re.findall(r"\bkernel_[0-9a-f]{20}", source.read_text()))), file=file)
            build_fatbin(source, *arguments)

        with tuning_by_default(unsplit, split) as seen, patch.object(nvcc, "build_fatbin", logged):
            assert tuned_kernels(tmp_path, graph, hints="s=1..3..4") > 0
        [measured] = seen
        assert measured.tried == 3 and len(measured.seconds) >= 2
        # With or without the sum of the splits in it, the normalisation is timed with the product.
        assert sorted(map(int, sources.read_text().split())) == [2] * len(measured.seconds) + [4, 4]

    emulated(tmp_path, test)  # whose cache of kernels is empty


def test_attention_is_timed_on_the_lengths_that_the_model_works_out(tmp_path, cuda_device):
    hints = "batch=1, new=1..1..4, past=0..24..24, total=1..24..24"
    step_seconds, fed = gpu_trials.step_seconds, tmp_path / "fed"

    def logged(artifacts, feeds, *arguments):
        fed.write_text(" ".join(feeds))
        return step_seconds(artifacts, feeds, *arguments)

    def test(_):
        with (
            tuning_by_default() as seen,
            patch.object(gpu_trials, "step_seconds", logged),
            patch.object(Excerpt, "identity", property(id)),  # so that the cost model's choice races itself
        ):
            tuned_kernels(tmp_path, grouped_attention(), hints=hints)
        assert any(each.seconds for each in seen if "Attention" in min(each.sites))
        assert set(re.findall(r"\bint\d+_\d+", fed.read_text())) == {"int64_24"}, "the mask, and no length"

    cuda_device(test)


def test_a_winner_that_is_wrong_or_slower_in_the_model_is_not_kept(tmp_path, cuda_device):
    schedule_program = cuda.schedule_program

    def loses_its_weights(program, tuning):
        schedule = schedule_program(program, tuning)
        zeros = {buffer: lambda pack=pack: 0 * pack() for buffer, pack in schedule.constants.items()}
        return replace(schedule, constants=zeros) if OTHER_TILE in tuning.variants.values() else schedule

    def test(_):
        with tuning_by_default(OTHER_TILE) as seen:
            with patch.object(cuda, "schedule_program", loses_its_weights):
                assert tuned_kernels(tmp_path) == 0
            assert tuned_kernels(tmp_path, timer=fixed_timer(0.5)) == 0
            assert [len(each.seconds) for each in seen] == [2, 2]

    cuda_device(test)


def test_a_budget_that_ends_at_once_builds_no_candidate(tmp_path, cuda_device):
    def test(_):
        with tuning_by_default(OTHER_TILE) as seen:
            assert tuned_kernels(tmp_path, tune_seconds=0.001) == 0
            assert not seen

    cuda_device(test)
