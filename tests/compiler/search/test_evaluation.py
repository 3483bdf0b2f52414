import pytest

from kiln.compiler.search import evaluation
from kiln.compiler.search.building import ArtifactBuilder
from tests.support import compile_artifact, model
from tests.support.graphs import normal

WEIGHTS = {"w": normal(64, 1 << 15)}  # enough for a head start


@pytest.fixture
def builds(monkeypatch):
    """The count of compiled nodes in each build that is started."""
    counts, building = [], ArtifactBuilder.building

    def counted(builder, groups, whole=None):
        counts.append(sum(len(group.nodes) for group in groups))
        return building(builder, groups, whole)

    monkeypatch.setattr(ArtifactBuilder, "building", counted)
    monkeypatch.setattr(evaluation, "core_count", lambda: 2)
    return counts


def test_the_build_that_runs_beside_the_original_is_the_artifact(tmp_path, builds):
    network = model("g (float[2, 64] x) => (float[2, n] y) { y = MatMul(x, w) }", initializers=WEIGHTS)
    artifact = compile_artifact(network, tmp_path)
    assert (builds, artifact.report.summary.verified) == ([1], "model")
    artifact.assert_matches({"x": normal(2, 64)})


def test_it_is_dropped_if_the_run_changes_the_plan(tmp_path, builds):
    network = model(
        "g (float[2, 64] x) => (float[2, n] y) { p = MatMul(x, w) y = Mul(p, void) }",
        initializers=WEIGHTS | {"void": normal() * float("nan")},
    )
    report = compile_artifact(network, tmp_path).report
    assert (builds, report.partitions) == ([2, 0], ())


def test_the_fp32_build_that_clears_the_kernels_is_not_made_again(tmp_path, monkeypatch):
    narrow_counts, artifact = [], ArtifactBuilder.artifact

    def counted(builder, plan):
        narrow_counts.append(len(builder.narrow))
        return artifact(builder, plan)

    monkeypatch.setattr(ArtifactBuilder, "artifact", counted)
    text = "g (float[2, 64] x) => (float[2, n] y) { y = MatMul(x, w) }"
    network = model(text, initializers={"w": normal(64, 64)})
    report = compile_artifact(network, tmp_path, precision="fp16", rtol=1e-5, atol=1e-9).report
    assert (narrow_counts, [node.code for node in report.precision.fp32_nodes]) == ([1, 0], ["tolerance"])
