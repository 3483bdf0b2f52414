"""The check of outputs that are bound over inputs."""

from dataclasses import replace

import numpy as np
import pytest

from kiln.compiler.check import Checker, Tolerance, run_reference
from kiln.compiler.check.cases.inputs import InPlace
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.load import load_graph
from kiln.spec.request import Options
from tests.support import build, model

# ORT reverses in one node, which overwrites what it still reads, unless a later node writes the output.
UNSAFE = "y = Gather (x, backwards)"
SAFE = "reversed = Gather (x, backwards)  y = Neg (reversed)"


def checked(nodes, folder):
    text = f"g (float[64] x) => (float[64] y) {{ {nodes} }}"
    built = build(model(text, initializers={"backwards": np.arange(64)[::-1]}), folder)
    graph = load_graph(built.original, {}, Options())
    reference = run_reference(graph, built.original, folder / "original", Options(), (), 1)
    return built, Checker(graph, reference, Tolerance())


@pytest.mark.parametrize(("nodes", "label"), [(SAFE, "usual"), (UNSAFE, None)])
def test_one_partition_must_be_safe_whether_or_not_the_original_is(nodes, label, tmp_path, monkeypatch):
    built, checker = checked(nodes, tmp_path)
    assert checker.reference.safe_in_place == label
    assert checker.model(built.dir).fault is None
    run = Runner.run

    def run_overwriting(runner, feeds):
        """As a kernel would whose first writes land on what it reads last."""
        if isinstance(feeds, InPlace):
            feeds = {"x": np.concatenate([run(runner, dict(feeds))["y"][:32], feeds["x"][32:]])}
        return run(runner, feeds)

    monkeypatch.setattr(Runner, "run", run_overwriting)
    assert "'y' changes in the usual check" in checker.model(built.dir).fault
    assert replace(checker, binds_in_place=False).model(built.dir).fault is None
