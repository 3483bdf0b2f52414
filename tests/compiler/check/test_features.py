import subprocess
import sys

import numpy as np
import onnx
import pytest

from kiln.base.errors import InvalidSamplesError
from kiln.compiler.check.cases.inputs import THRESHOLDS, InputGenerator
from kiln.compiler.frontend.graph import trees
from kiln.compiler.frontend.load.samples import read_samples
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_compiles, compile_artifact, model
from tests.support.graph_loading import load
from tests.support.trees import Split, by_id, ensembles

TREE = Split(
    4, "LEQ", 250.0, Split(0, "LT", 0.5, {0: 0.1}, {0: 0.7}), Split(2, "GT", 0.5, {0: 0.9}, {0: 0.2})
)


def pipeline():
    """As scikit-learn writes one. The trees read the colour, the size and the last column of x."""
    proto = model("""g (float[n, 3] x, string[n, 1] colour, int64[n, 1] size)
            => (string[n] label, seq(map(string, float)) shares)
            <int64[1] last = {2}, int64[2] flat = {-1, 2}> {
        by_colour = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "grün"], zeros = 0> (colour)
        by_size = ai.onnx.ml.OneHotEncoder <cats_int64s = [36, 42], zeros = 0> (size)
        colours = Reshape (by_colour, flat)  sizes = Reshape (by_size, flat)
        price = ai.onnx.ml.ArrayFeatureExtractor (x, last)
        known = ai.onnx.ml.Imputer <imputed_value_floats = [9.0], replaced_value_float = nan> (price)
        scaled = ai.onnx.ml.Scaler <offset = [1000.0], scale = [0.5]> (known)
        features = Concat <axis = 1> (colours, sizes, scaled)
        label, scores = ai.onnx.ml.TreeEnsembleClassifier <classlabels_strings = ["no", "sí"]> (features)
        shares = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "sí"]> (scores) }""")
    attributes = by_id([TREE], "class").items()
    proto.graph.node[-2].attribute.extend(onnx.helper.make_attribute(*each) for each in attributes)
    return proto


def test_draws_follow_thresholds_and_categories_back_to_the_inputs(tmp_path):
    generator = InputGenerator(load(pipeline(), tmp_path))
    usual, edges = generator.feeds({}), generator.feeds({}, THRESHOLDS)
    for feeds in (usual, edges):
        assert set(feeds["colour"].flat) == {"red", "grün"} and set(feeds["size"].flat) == {36, 42}
    assert usual["x"][:, 2].min() < 1500 < usual["x"][:, 2].max()
    beside = np.nextafter(np.float32(1500), np.float32([0, 1500, 2000, np.nan]))
    np.testing.assert_array_equal(np.unique(edges["x"][:, 2]), beside)
    assert abs(edges["x"][:, :2]).max() < 10


def test_trees_are_compiled_before_string_labels_and_a_zipmap(tmp_path):
    artifact = compile_artifact(pipeline(), tmp_path, keep="faster")
    report = artifact.report
    assert {"CategoryMapper", "ZipMap"} <= {node.op_type for node in report.fallback_nodes}
    assert "trees" in [call.family for call in report.partitions[0].calls] and not report.repairs
    assert THRESHOLDS in [check.label for check in report.checks]
    assert "checks_skipped" not in [warning.code for warning in report.warnings]
    feeds = InputGenerator(load(pipeline(), tmp_path)).feeds({}, seed=5)
    (labels, shares), expected = artifact.run(feeds), open_session(artifact.original).run(None, feeds)
    assert set(labels) == {"no", "sí"} and list(labels) == list(expected[0]) and shares == expected[1]


@pytest.mark.parametrize(("name", "wrong"), [("BRANCH_LEQ", trees.Mode.LT), ("BRANCH_NEQ", trees.Mode.GT)])
def test_a_fault_at_a_threshold_or_at_nan_is_caught(tmp_path, monkeypatch, name, wrong):
    monkeypatch.setitem(trees._NAMED_MODES, name, wrong)
    tree = Split(0, "LEQ", 12.5, {0: 1}, {0: 2}), Split(0, "NEQ", -np.inf, {0: 1}, {0: 2})
    proto = ensembles("TreeEnsembleRegressor", [by_id(tree, "target") | {"n_targets": 1}], 1)
    with pytest.raises(AssertionError, match="in the thresholds check"):
        assert_compiles(proto, tmp_path)


@pytest.mark.slow
def test_tied_classes_fail_no_check_and_give_no_warning(tmp_path):
    """As in a random forest of two classes, whose sum of fifty hundredths depends on their order."""
    stumps = [Split(feature, "LEQ", 0, {0: 0.0}, {0: 0.01}) for feature in range(100)]
    proto = ensembles(
        "TreeEnsembleClassifier", [by_id(stumps, "class") | {"classlabels_int64s": [0, 1]}], 100
    )
    artifact = compile_artifact(proto, tmp_path)
    assert artifact.report.partitions and not artifact.report.repairs
    command = [sys.executable, "-m", "kiln", "verify", artifact.dir, "--baseline", artifact.original]
    assert "Warning" not in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_sample_of_python_objects_gets_advice_that_works(tmp_path):
    graph = load(model("g (string[n] x) => (string[n] y) { y = Identity (x) }"), tmp_path)
    words, path = np.array(["red", "grün"], object), tmp_path / "sample.npz"
    np.savez(path, x=words)
    with pytest.raises(InvalidSamplesError, match=r"'x' as Python objects.*astype\(str\)"):
        read_samples(graph, [path])
    np.savez(path, x=words.astype(str))
    assert list(read_samples(graph, [path])[0].feeds["x"]) == list(words)
