import itertools
from dataclasses import replace

import numpy as np
import pytest

from kiln.compiler.frontend.graph.trees import read_ensemble
from kiln.compiler.frontend.lower import refusal
from kiln.compiler.frontend.lower.forests import packed_forest
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.target import runnable_levels
from tests.support import assert_compiles, assert_equal_values, build, compile_artifact, model
from tests.support.graph_loading import load
from tests.support.qemu import run_emulated
from tests.support.trees import (
    MODES,
    THRESHOLDS,
    Split,
    by_id,
    by_position,
    edge_rows,
    ensembles,
    random_tree,
)

pytestmark = pytest.mark.kernels

REGRESSOR, CLASSIFIER = "TreeEnsembleRegressor", "TreeEnsembleClassifier"
FEATURES = 5
FLOAT64 = pytest.param("float64", marks=pytest.mark.kernels)


def forest(targets, sizes=(3, 0, 9, 1), low=-1.0, high=1.0, **shapes):
    """`targets(rng, tree)` gives those that a leaf votes for."""
    rng = np.random.default_rng(len(sizes))

    def tree(number, size):
        def leaf():
            return {int(target): rng.uniform(low, high) for target in targets(rng, number)}

        return random_tree(rng, size, FEATURES, leaf, **shapes)

    return list(itertools.starmap(tree, enumerate(sizes)))


def always(*targets):
    return lambda rng, tree: targets


def one_of(count):
    return lambda rng, tree: [rng.integers(count)]


def in_turn(count):
    return lambda rng, tree: [tree % count]


def every_path(dtype="float32"):
    """Trees to sweep whole and in part, more than walk in step, and rows on both sides of a panel."""
    trees = forest(always(0), (*range(12), 900), thresholds=(*THRESHOLDS, np.nan))
    votes = forest(always(0, 1, 2), (7, 900), modes=MODES[:4])
    nodes = [by_id(each, "target", dtype) | {"n_targets": n} for each, n in ((trees, 1), (votes, 3))]
    return ensembles(REGRESSOR, nodes, FEATURES, dtype), [
        edge_rows(n, FEATURES, dtype) for n in (331, 1, 9, 64)
    ]


def assert_same_bits(built, feeds):
    compiled, original = built.session(), open_session(built.original)
    for each in feeds:
        for ours, theirs in zip(compiled.run(None, each), original.run(None, each), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_mode_gives_the_bits_of_onnxruntime(tmp_path, dtype):
    proto, feeds = every_path(dtype)
    assert_same_bits(assert_compiles(proto, tmp_path, *feeds), feeds)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_every_vector_width(tmp_path, target, dtype):
    proto, feeds = every_path(dtype)
    if target in [level.name for level in runnable_levels()]:
        return assert_same_bits(build(proto, tmp_path, target=target), feeds)
    if target == "x86-64-v4":
        pytest.skip("qemu has no AVX-512")
    artifact = compile_artifact(proto, tmp_path, target=target, verify=False, require_full=True)
    for each in feeds:
        results = run_emulated(artifact, each, "max")
        expected = open_session(artifact.original).run(list(results), each)
        for data, array in zip(results.values(), expected, strict=True):
            assert_equal_values(np.frombuffer(data, array.dtype, array.size).reshape(array.shape), array)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_on_a_gpu(tmp_path, cuda_device, dtype):
    proto, feeds = every_path(dtype)
    boosted = by_id(forest(in_turn(3)), "class", dtype) | {"classlabels_int64s": [4, 2, 9]}
    classifier = ensembles(CLASSIFIER, [boosted | {"post_transform": "SOFTMAX"}], FEATURES, dtype)
    cuda_device(lambda _: assert_same_bits(build(proto, tmp_path, target="cuda"), feeds))
    cuda_device(lambda _: assert_compiles(classifier, tmp_path, *feeds, target="cuda"))


def test_a_forest_that_overflows_the_cache_takes_several_panels_in_a_task(tmp_path):
    trees = forest(always(0), [3000] * 12, modes=MODES[:4])
    built = build(regressor(*trees), tmp_path)
    assert_same_bits(built, [edge_rows(count, FEATURES) for count in (20_001, 4100, 3, 0)])


def test_aggregates_and_transforms(tmp_path):
    sparse = by_id(forest(one_of(3)), "target", base=(0.5, -1.0, 2.0)) | {"n_targets": 3}
    shares = by_id(forest(always(0, 1), low=0.01, high=0.1), "target") | {"n_targets": 2}
    single = by_id(forest(always(0), low=0.01, high=0.1), "target", base=[0.01]) | {"n_targets": 1}
    nodes = [sparse | {"aggregate_function": name} for name in ("SUM", "AVERAGE", "MIN", "MAX")]
    nodes += [shares | {"post_transform": name} for name in ("LOGISTIC", "SOFTMAX", "PROBIT")]
    nodes += [single | {"post_transform": name} for name in ("LOGISTIC", "PROBIT")]
    nodes += [by_id(forest(one_of(3)), "target") | {"n_targets": 3, "post_transform": "SOFTMAX_ZERO"}]
    assert_compiles(ensembles(REGRESSOR, nodes, FEATURES), tmp_path, edge_rows(99, FEATURES))


def test_two_classes_follow_the_conventions_of_onnxruntime(tmp_path):
    forests = [
        forest(always(0), low=0, high=0.25),
        *(forest(x) for x in (always(0), always(1), always(0, 1))),
    ]
    settings = [*itertools.product(forests, [(), (0.1,), (0.1, -0.2)]), (forest(one_of(2), (9,)), ())]
    nodes = [
        by_id(trees, "class", base=base) | {"classlabels_int64s": [8, 5], "post_transform": transform}
        for trees, base in settings
        for transform in ("NONE", "LOGISTIC")
    ]
    build(ensembles(CLASSIFIER, nodes, FEATURES), tmp_path).assert_matches(edge_rows(99, FEATURES))


@pytest.mark.parametrize("dtype", [FLOAT64, "int64"])
def test_a_class_wins_only_with_a_vote_or_a_base_value(tmp_path, dtype):
    nodes = [
        by_id(forest(one_of(4), high=0), "class", dtype),
        by_id(forest(one_of(4), high=0), "class", dtype, base=(0.1, 0.0, -0.1, 0.2)),
        by_id(forest(in_turn(4)), "class", dtype) | {"post_transform": "SOFTMAX"},
    ]
    nodes = [each | {"classlabels_int64s": [7, -1, 3, 4]} for each in nodes]
    x = np.random.default_rng(0).integers(-2, 4, (70, FEATURES)).astype(dtype)
    assert_compiles(ensembles(CLASSIFIER, nodes, FEATURES, dtype), tmp_path, {"x": x})


@pytest.mark.parametrize("dtype", ["float32", FLOAT64])
def test_sets_of_members(tmp_path, dtype):
    trees = forest(one_of(2), (12, 1, 7), modes=(*MODES, *["MEMBER"] * 6))
    attributes = by_position(trees, dtype) | {"n_targets": 2}
    nodes = [attributes, attributes | {"aggregate_function": 3, "post_transform": 2}]
    assert_compiles(
        ensembles("TreeEnsemble", nodes, FEATURES, dtype), tmp_path, edge_rows(300, FEATURES, dtype)
    )


def regressor(*trees):
    return ensembles(REGRESSOR, [by_id(trees, "target") | {"n_targets": 1}], FEATURES)


def table_entries(proto, tmp_path):
    return packed_forest(read_ensemble(load(proto, tmp_path).nodes[0]), "add").splits.size


def test_a_lopsided_tree_takes_no_more_than_its_nodes(tmp_path):
    depth, tree = 600, {0: 0.0}
    for level in range(depth):
        tree = Split(0, "GT", level, tree, {0: level + 1.0})
    x = np.random.default_rng(0).uniform(-1, 2 * depth, (70, FEATURES)).astype(np.float32)
    assert_same_bits(build(regressor(tree), tmp_path), [{"x": x}, {"x": x[:3]}])
    assert table_entries(regressor(tree), tmp_path) == 4 * (2 * depth + 1)


def test_the_copies_of_a_subtree_in_a_chain_of_categories_are_stored_once(tmp_path):
    tree = {0: 1.0}
    for feature in range(3):
        inside, tree = tree, {0: 2.0 + feature}
        for member in (1.0, 3.0, 0.0, 0.5, 2.0):
            tree = Split(feature, "EQ", member, inside, tree, nan_is_true=member == feature)
    assert_same_bits(build(regressor(tree), tmp_path), [edge_rows(2000, FEATURES)])
    assert table_entries(regressor(tree), tmp_path) <= 4 * (3 * 11 + 4)


TWO_SPLITS = Split(0, "LEQ", 0, Split(1, "LT", 0, {0: 1}, {0: 2}), {0: 3})


def refusal_after(change, proto, tmp_path):
    """The change comes after loading, as ONNX Runtime would refuse most of them first."""
    graph = load(proto, tmp_path)
    (node,) = graph.nodes
    return refusal(graph, replace(node, attributes={**node.attributes, **change}))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 0]}, "form a cycle"),
        ({"nodes_falsenodeids": [2, 1, 0, 0, 0]}, "form a cycle"),
        ({"nodes_falsenodeids": [2, 9, 0, 0, 0]}, "does not exist"),
        ({"nodes_falsenodeids": [2, -1, 0, 0, 0]}, "id is out of range"),
        ({"nodes_nodeids": [0, 1, 2, 3, 3]}, "the same id"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "feature's index"),
        ({"nodes_featureids": [0, FEATURES, 0, 0, 0]}, "every feature"),
        ({"nodes_featureids": [0, 1]}, "2 entries instead of 5"),
        ({"nodes_modes": ["BRANCH_ODD"] * 5}, "no known mode"),
        ({"target_ids": [0, 1, 0]}, "target is out of range"),
        ({"target_nodeids": [2, 3, 3]}, "one weight for each leaf"),
    ],
)
def test_malformed_trees_are_declined(tmp_path, change, reason):
    assert reason in refusal_after(change, regressor(TWO_SPLITS), tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"nodes_trueleafs": [0, 0]}, "form a cycle"),
        ({"nodes_falsenodeids": [3, 1]}, "does not exist"),
        ({"tree_roots": [2]}, "root is out of range"),
    ],
)
def test_malformed_trees_of_opset_5_are_declined(tmp_path, change, reason):
    proto = ensembles("TreeEnsemble", [by_position([TWO_SPLITS]) | {"n_targets": 1}], 2)
    assert reason in refusal_after(change, proto, tmp_path)


def test_imputer_and_one_hot_encoder(tmp_path):
    text = """g (float[n, 3] x, int64[n, m] k) => (float[] a, float[] b, int64[] c, float[] d, float[] e) {
        a = ai.onnx.ml.Imputer <imputed_value_floats = [7.0, 8.0, 9.0], replaced_value_float = nan> (x)
        b = ai.onnx.ml.Imputer <imputed_value_floats = [7.0], replaced_value_float = 0.5> (x)
        c = ai.onnx.ml.Imputer <imputed_value_int64s = [7, 8], replaced_value_int64 = 2> (k)
        d = ai.onnx.ml.OneHotEncoder <cats_int64s = [2, 0, -1, 2]> (x)
        e = ai.onnx.ml.OneHotEncoder <cats_int64s = [3, 1]> (k) }"""
    feeds = [edge_rows(40, 3) | {"k": np.arange(40 * m).reshape(40, m) % 5} for m in (2, 3)]
    assert_compiles(model(text), tmp_path, *feeds)


@pytest.mark.parametrize("categories", ["5, 70", "5"])
def test_an_unknown_category_fails_the_call_without_zeros(tmp_path, categories):
    text = f"""g (int64[n] x) => (float[] y) {{
        y = ai.onnx.ml.OneHotEncoder <cats_int64s = [{categories}], zeros = 0> (x) }}"""
    built = assert_compiles(model(text), tmp_path)
    with pytest.raises(Exception, match="out of bounds"):
        built.run({"x": np.array([5, 6])})
