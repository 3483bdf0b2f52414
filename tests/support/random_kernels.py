"""Seeded graphs at ragged sizes, each with some feeds and its hints, for any backend."""

import numpy as np

from tests.support.graphs import cases, normal


def declare(name, shape, free=None):
    sizes = (str((free or {}).get(axis, size)) for axis, size in enumerate(shape))
    return f"float[{', '.join(sizes)}] {name}"


def usual_hints(**sizes):
    return {name: {"min": 0, "opt": size, "max": 4000} for name, size in sizes.items()} or None


def matmul(seed, values=normal):
    rng = np.random.default_rng(seed)
    m, k, n = (int(rng.integers(1, rng.choice(tops))) for tops in ([4, 20, 150], [6, 70, 2500], [4, 40, 300]))
    left_batch, right_batch = [((), ()), ((3,), ()), ((2, 3), (2, 3)), ((2, 1), (3,))][rng.integers(4)]
    constant = rng.random() < 0.5
    free = [name for name in ("m" if constant else "mkn") if rng.random() < 0.4]

    def shapes(m, k, n):
        return {"x": (*left_batch, m, k), "w": (*right_batch, k, n), "bias": (n,)}

    def arrays(**sizes):
        return {name: values(*shape, seed=len(name)) for name, shape in shapes(**sizes).items()}

    sizes = {"m": m, "k": k, "n": n}
    weights = {name: array for name, array in arrays(**sizes).items() if constant and name != "x"}
    declared = shapes(**sizes | {name: name for name in free})
    graph = cases(
        ", ".join(declare(name, shape) for name, shape in declared.items() if name not in weights),
        "_p = MatMul (x, w)",
        "_s = Add (_p, bias)",
        f"{rng.choice(['Relu', 'Softmax', 'Gelu'])} (_s)",
        **weights,
    )
    others = [sizes | {name: int(rng.integers(1, 45)) for name in free} for _ in range(3 * bool(free))]
    feeds = [
        {name: a for name, a in arrays(**each).items() if name not in weights} for each in (sizes, *others)
    ]
    return graph, feeds, usual_hints(**{name: sizes[name] for name in free})


def convolution(seed, values=normal):
    rng = np.random.default_rng(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    groups, channels, filters = [
        (1, rng.integers(1, 70), rng.integers(1, 70)),
        (1, rng.integers(16, 200), rng.integers(16, 80)),
        (rng.integers(2, 5), rng.integers(1, 20), rng.integers(1, 20)),
        (rng.integers(2, 70), 1, 1),
    ][rng.integers(4)]
    window, strides, dilations = (rng.integers(1, top, rank) for top in (5, 4, 3))
    if rng.random() < 0.4:
        window, strides, dilations = (
            np.full(rank, 3),
            np.full(rank, rng.choice([1, 1, 2])),
            np.ones(rank, int),
        )
    pads = rng.integers(0, 3, 2 * rank)
    least = (window - 1) * dilations + 1

    def image():
        return values(
            rng.integers(1, 3), groups * channels, *least + rng.integers(0, [90, 30, 6][rank - 1], rank)
        )

    x, w = image(), values(groups * filters, channels, *window)
    free = {0: "batch", **{2 + axis: f"side{axis}" for axis in range(rank)}} if rng.random() < 0.4 else {}
    given_weights = {"w": w} if rng.random() < 0.2 else {}
    attributes = {
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": pads.tolist(),
        "group": groups,
    }
    graph = cases(
        ", ".join([declare("x", x.shape, free), *(declare("w", w.shape) for _ in given_weights)]),
        f"_c = Conv <{', '.join(f'{name} = {value}' for name, value in attributes.items())}> (x, w, bias)",
        "_r = Relu (_c)",
        "Conv (_r, mix)",
        bias=values(len(w)),
        mix=values(5, len(w), *[1] * rank),
        **({} if given_weights else {"w": w}),
    )
    feeds = [{"x": each} | given_weights for each in (x, *(image() for _ in free))]
    return graph, feeds, usual_hints(**{name: x.shape[axis] for axis, name in free.items()})


def random_step(rng, name, rank, earlier):
    """One op on a tensor of this rank that is valid at any positive sizes, and the rank of its result."""
    axis, other = (int(a) for a in rng.integers(rank, size=2))
    pads = rng.integers(0, 3, 2 * rank).tolist()
    steps = [
        (f"Transpose <perm = {rng.permutation(rank).tolist()}> ({name})", rank),
        (f"Concat <axis = {axis}> ({name}, {earlier})", rank),
        (f"Pad ({name}, {pads})", rank),
        (f"Slice ({name}, [-1], [-9999], [{axis}], [{-rng.integers(1, 3)}])", rank),
        (f"Softmax <axis = {axis}> ({name})", rank),
        (f"ReduceMax ({name}, {sorted({axis, other})})", rank),
        (f"Flatten <axis = {axis}> ({name})", 2),
        (f"Unsqueeze ({name}, [{axis}])", rank + 1),
        (f"Gather <axis = {axis}> ({name}, [0, -1, 0])", rank),
        (f"Tile ({name}, {rng.integers(1, 3, rank).tolist()})", rank),
    ]
    return steps[rng.integers(len(steps))]


def views_and_reductions(seed):
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice([1, 2, 5, 8, 16, 19])) for _ in range(3)]
    free = {axis: f"d{axis}" for axis in range(3) if rng.random() < 0.35}
    lines, name, rank = [], "x", 3
    for step in range(6):
        axis = rng.integers(rank)
        lines.append(f"_m{step} = ReduceMean ({name}, [{axis}])")
        lines.append(f"_e{step} = {rng.choice(['Tanh', 'Neg'])} ({name})")
        lines.append(f"_s{step} = Sub ({name}, _m{step})")
        source = rng.choice([name, name, f"_e{step}", f"_s{step}"])
        text, rank = random_step(rng, source, rank, f"_e{step}")
        name = f"t{step}" if step == 5 or rng.random() < 0.2 else f"_t{step}"
        lines.append(f"{name} = {text}")
    others = [
        [int(rng.integers(1, 21)) if axis in free else size for axis, size in enumerate(shape)] for _ in free
    ]
    hints = {name: {"min": 1, "opt": shape[axis], "max": 20} for axis, name in free.items()} or None
    graph = cases(declare("x", shape, free), *lines)
    return graph, [{"x": normal(*each)} for each in (shape, *others)], hints
