"""A quick slice of `make fuzz`, and proof that it can fail."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from kiln.compiler.frontend.lower import all_rules, registry
from kiln.compiler.frontend.lower.rules import convolution
from kiln.compiler.ir.expr import call, select
from tests.fuzz.campaign import fuzz
from tests.fuzz.cases import Case
from tests.fuzz.draft import Draft, name_of
from tests.fuzz.drawing import draw_case
from tests.fuzz.generators import GENERATORS
from tests.fuzz.generators.motifs import magnified_convolution
from tests.fuzz.judging import ROUNDING
from tests.fuzz.trials import try_all
from tests.support.devices import real_gpu
from tests.support.seeds import seeds


def test_every_rule_has_a_generator():
    assert set(GENERATORS) == set(map(name_of, all_rules()))


def assert_no_findings(target, step):
    findings, chosen = [], seeds(0, len(all_rules()))[::step]
    tally = fuzz(chosen, findings.append, target=target)
    assert not findings, "\n\n".join(findings)
    assert tally.graphs["compared"] >= 0.8 * len(chosen), tally.summary()


@pytest.mark.slow
def test_random_graphs_give_the_answers_of_onnxruntime():
    assert_no_findings("cpu", step=4)


@pytest.mark.kernels
def test_random_graphs_on_a_gpu(cuda_device):
    """A real GPU takes a graph for each rule. The emulator takes a few, as it builds each kernel slowly."""
    step = 1 if real_gpu() else 20
    cuda_device(lambda _: assert_no_findings("cuda", step), seconds=3600)


def test_the_noise_of_a_transform_shows_through_float16_that_would_overflow(tmp_path):
    """The true sum is 0, which Kiln gives. ORT's error is a few units in the last place of the bins."""
    g = Draft(0, 17)
    x = g.operand([1, 12, 1], "float16", constant=False)
    bins = g.add("STFT", x, g.constant(3), None, g.constant(6), onesided=0)
    total = g.add("ReduceSum", bins, axes=[-2, -3])
    signal = np.ones((1, 12, 1), np.float16)
    signal[0, [2, 5]] = -65504
    case = Case(0, tuple(g.nodes), (total.name,), g.tensors, g.constants, ({x.name: signal},))
    (verdict,) = try_all([case], tmp_path, "cpu")
    assert verdict.feeds == {ROUNDING: 1}, verdict.fault


@pytest.mark.slow
@pytest.mark.parametrize("is_guarded", [True, False])
def test_winograd_into_an_op_that_magnifies_its_error_is_caught(is_guarded, tmp_path, monkeypatch):
    if not is_guarded:
        monkeypatch.setattr(convolution, "tolerating_noise", lambda graph: graph.nodes)
    g = Draft(2, 17)
    result = magnified_convolution(g)
    case = Case(0, tuple(g.nodes), (result.name,), g.tensors, g.constants, (g.feeds[-1],))
    (verdict,) = try_all([case], tmp_path, "cpu")
    assert (verdict.fault is None) == is_guarded


BROKEN = {
    "Abs": lambda x: select(x < 0, -x, select(x > 0, x, 0)),  # It loses NaN.
    "Softsign": lambda x: x / (1.0001 + call("abs", x)),
}


@pytest.mark.parametrize("op", BROKEN)
@pytest.mark.slow
def test_a_broken_rule_is_caught_and_shrunk_to_its_node(op, monkeypatch):
    rules = all_rules()
    position = [rule.op_type for rule in rules].index(op)
    broken = replace(rules[position], function=lambda b, node: b.map(BROKEN[op], node.tensor(0)))
    monkeypatch.setitem(registry._rules, ("", op), [broken])
    cases = (draw_case(position + turn * len(rules)) for turn in range(100))
    longer = (
        case.seed for case in cases if len(case.nodes) > 1 and case.nodes[0].inputs[0].dtype == "float32"
    )
    findings = []
    next(seed for seed in longer if fuzz([seed], findings.append).findings)
    (text,) = findings
    shrunk = onnx.parser.parse_model(text[text.index("\n<") : text.rindex("}") + 1])
    assert [node.op_type for node in shrunk.graph.node] == [op]
