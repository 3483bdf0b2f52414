"""Random tree ensembles, as the attributes of each of the three ops."""

from dataclasses import dataclass

import numpy as np
import onnx

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
THRESHOLDS = (-np.inf, -1.5, -0.3, -0.0, 0.0, 1e-42, 0.1, 0.5, 1.0, 2.0, 3.0, np.inf)
MEMBERS = (-1.0, 0.0, 1.0, 2.0, 3.0, 70.0)  # ORT takes only integers.


@dataclass(frozen=True)
class Split:
    """A child is a split or a leaf, which is a dict from targets to weights. MEMBER takes a tuple."""

    feature: int
    mode: str
    threshold: float | tuple
    if_true: object
    if_false: object
    nan_is_true: bool = False


def random_tree(rng, splits, features, leaf, modes=MODES, thresholds=THRESHOLDS):
    """`leaf()` draws a leaf."""
    if not splits:
        return leaf()
    left, mode = rng.integers(splits), str(rng.choice(modes))
    children = (random_tree(rng, n, features, leaf, modes, thresholds) for n in (left, splits - 1 - left))
    members = tuple(rng.choice(MEMBERS, rng.integers(1, 5), replace=False).tolist())
    threshold = members if mode == "MEMBER" else float(rng.choice(thresholds))
    return Split(int(rng.integers(features)), mode, threshold, *children, bool(rng.integers(2)))


def _nodes(tree):
    """Breadth first, each with the position of its first child."""
    nodes = [tree]
    for node in nodes:
        yield node, len(nodes)
        if isinstance(node, Split):
            nodes += [node.if_true, node.if_false]


def _columns(names, rows):
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def by_id(trees, kind, dtype="float32", base=()):
    """For TreeEnsembleRegressor if `kind` is "target", and for TreeEnsembleClassifier if it is "class"."""
    nodes, votes = [], []
    for number, tree in enumerate(trees):
        for position, (node, child) in enumerate(_nodes(tree)):
            if isinstance(node, Split):
                test = f"BRANCH_{node.mode}", node.feature, float(node.threshold), int(node.nan_is_true)
                nodes.append((number, position, *test, child, child + 1))
            else:
                nodes.append((number, position, "LEAF", 0, 0.0, 0, 0, 0))
                votes += [(number, position, target, float(weight)) for target, weight in node.items()]
    fields = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    attributes = _columns([f"nodes_{name}" for name in fields.split()], nodes)
    attributes |= _columns([f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")], votes)
    attributes |= {"base_values": list(base)} if base else {}
    for name in ("nodes_values", f"{kind}_weights", "base_values"):
        if dtype == "float64" and name in attributes:
            attributes[f"{name}_as_tensor"] = _tensor(attributes.pop(name), dtype)
    return attributes


def by_position(trees, dtype="float32"):
    """For TreeEnsemble, whose trees have a split each and whose leaves have one vote."""
    splits, leaves, members = [], [], []

    def add(node):
        if not isinstance(node, Split):
            leaves.extend(node.items())
            return len(leaves) - 1, 1
        position, is_set = len(splits), node.mode == "MEMBER"
        members.extend([*node.threshold, np.nan] if is_set else [])
        splits.append(None)
        test = (*MODES, "MEMBER").index(node.mode), node.feature, 0 if is_set else node.threshold
        splits[position] = (*test, int(node.nan_is_true), *add(node.if_true), *add(node.if_false))
        return position, 0

    attributes = {"tree_roots": [add(tree)[0] for tree in trees]}
    fields = "modes featureids splits missing_value_tracks_true truenodeids trueleafs falsenodeids falseleafs"
    attributes |= _columns([f"nodes_{name}" for name in fields.split()], splits)
    attributes |= _columns(["leaf_targetids", "leaf_weights"], leaves)
    attributes |= {"membership_values": members} if members else {}
    types = {"nodes_modes": "uint8", "nodes_splits": dtype, "leaf_weights": dtype, "membership_values": dtype}
    return {name: _tensor(x, types[name]) if name in types else x for name, x in attributes.items()}


def _tensor(values, dtype):
    return onnx.numpy_helper.from_array(np.array(values, dtype))


def ensembles(op, nodes, features, dtype="float32"):
    """A model with one node of `op` for each dict of attributes. All read the input x."""
    element, names = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["label", "scores"]
    graph = onnx.GraphProto(
        name="g", input=[onnx.helper.make_tensor_value_info("x", element, ["n", features])]
    )
    for number, attributes in enumerate(nodes):
        outputs = [f"{name}{number}" for name in names[op != "TreeEnsembleClassifier" :]]
        graph.node.append(onnx.helper.make_node(op, ["x"], outputs, domain="ai.onnx.ml", **attributes))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    opsets = [
        onnx.helper.make_opsetid(*each)
        for each in (("", 20), ("ai.onnx.ml", 5 if op == "TreeEnsemble" else 3))
    ]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def edge_rows(count, features, dtype="float32"):
    """Values at and beside THRESHOLDS and MEMBERS, and NaN of both signs."""
    at = np.array(THRESHOLDS + MEMBERS, dtype)
    pool = np.concatenate([at, np.nextafter(at, at + 1), np.nextafter(at, at - 1), [np.nan, -np.nan]])
    return {"x": np.random.default_rng(count).choice(pool, (count, features)).astype(dtype)}
