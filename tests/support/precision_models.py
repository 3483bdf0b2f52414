"""Small models for the tests of `precision`."""

import numpy as np

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import model


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def layers(width=64, count=3, opset=20, **weights):
    """A chain of MatMul nodes named m0, m1, ..., each but the last followed by a Tanh."""
    steps = "".join(f"[m{n}] p{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(p{n}) " for n in range(count - 1))
    steps += "[m{0}] y = MatMul(h{0}, w{0})".format(count - 1)
    text = f"g (float[n, {width}] h0) => (float[n, {width}] y) {{ {steps} }}"
    drawn = {f"w{n}": normal(width, width, seed=n, scale=width**-0.5) for n in range(count)}
    return model(text, opset=opset, initializers=drawn | weights)


def names(nodes):
    return [node.name for node in nodes]


def codes(report):
    return [warning.code for warning in report.warnings]


def error_of(artifact, feeds):
    """Against the fp32 original, as a share of its first output's peak."""
    expected = open_session(artifact.original).run(None, feeds)[0]
    return abs(artifact.run(feeds)[0] - expected).max() / abs(expected).max()


def size_of(artifact):
    return sum(path.stat().st_size for path in artifact.dir.glob("model.onnx*"))


def save_samples(folder, *feeds):
    paths = [folder / f"sample_{number}.npz" for number in range(len(feeds))]
    for path, each in zip(paths, feeds, strict=True):
        np.savez(path, **each)
    return paths
