"""Real kernels, each wrong in one small way. The checker must catch every one, and pass the right ones."""

import numpy as np
import pytest

from kiln.compiler.check import Checker, Tolerance, run_reference
from kiln.compiler.frontend.load import load_graph
from kiln.spec.request import CompileRequest
from tests.support import build, model
from tests.support.graphs import normal

# For each fault: the nodes that make an output `@`, and a change that breaks their kernel.
MUTANTS = {
    "a_sum_drops_its_last_term": ("@ = MatMul (x, w)", "w", "w_short"),
    "the_last_column_lacks_its_bias": ("@ = Gemm (x, w, bias)", "bias", "bias_short"),
    "a_constant_is_slightly_off": ("@ = LeakyRelu <alpha = 0.1> (x)", "0.1", "0.101"),
    "an_operand_is_rounded_to_bfloat16": ("@ = Mul (x, third)", "third", "coarse_third"),
    "scores_beside_boxes_are_lost": ("@1 = Sigmoid (x) @ = Mul (@1, boxes)", "boxes", "boxes_alone"),
    "logits_beside_a_mask_are_shifted": ("@ = Add (x, masked)", "masked", "masked_shifted"),
    "a_gelu_is_approximated": ('@ = Gelu <approximate = "none"> (x)', "none", "tanh"),
    "a_comparison_includes_equality": ("@ = Greater (x, z)", "Greater", "GreaterOrEqual"),
    "a_tie_takes_the_last_index": ("@ = ArgMax <axis = 1, select_last_index = 0> (x)", "= 0", "= 1"),
    "halves_round_up": ("@ = Round (x)", "@ = Round (x)", "@1 = Add (x, half) @ = Floor (@1)"),
    "the_sign_of_zero_is_nan": ("@ = Sign (x)", "@ = Sign (x)", "@1 = Abs (x) @ = Div (x, @1)"),
    "epsilon_is_lost": ("@ = LayerNormalization <epsilon = 1e-5> (x, ones)", "1e-5", "0.0"),
    "a_masked_row_is_nan": ("@1 = Where (mask, x, lowest) @ = Softmax (@1)", "lowest", "minus_infinity"),
    "a_root_magnifies_an_error_beside_zeros": (
        "@1 = Abs (x) @2 = ReduceSum (@1, zero) @ = Sqrt (@2)",
        "@ = Sqrt (@2)",
        "@3 = ReduceMax (@2, one) @4 = Mul (@3, tiny) @5 = Sub (@2, @4) @ = Sqrt (@5)",
    ),
    "a_long_input_is_cut_short": (
        "@1 = Slice (x, zero, far, zero) @ = ReduceMean (@1, zero)", "far", "sixty_four"
    ),
}  # fmt: skip
TYPES = {"a_comparison_includes_equality": "bool", "a_tie_takes_the_last_index": "int64"}
HINTS = {"n": {"min": 1, "opt": 8, "max": 70}}
LAST = np.arange(40) == 39
WEIGHTS = {
    "w": normal(40, 40),
    "w_short": normal(40, 40) * ~LAST[:, None],
    "bias": np.full(40, 0.05),
    "bias_short": 0.05 * ~LAST,
    "third": 1 / 3,
    "coarse_third": 0.333984375,
    "boxes": np.where(LAST, 0.1, 640),
    "boxes_alone": np.where(LAST, 0, 640),
    "masked": np.where(LAST, -1e9, 0),
    "masked_shifted": np.where(LAST, -1e9, 0.01),
    "half": 0.5,
    "tiny": 1e-9,
    "ones": np.ones(40),
    "lowest": np.finfo(np.float32).min,
    "minus_infinity": -np.inf,
}
INDICES = {"zero": [0], "one": [1], "far": [1000], "sixty_four": [64]}


def every_output(*, broken):
    outputs = ", ".join(f"{TYPES.get(name, 'float')}[?, ?] {name}" for name in MUTANTS)
    body = " ".join(
        (text.replace(old, new) if broken else text).replace("@", name)
        for name, (text, old, new) in MUTANTS.items()
    )
    constants = {name: np.asarray(value, np.float32) for name, value in WEIGHTS.items()} | INDICES
    text = f"g (float[n, 40] x, float[n, 40] z, bool[n, 40] mask) => ({outputs}) {{ {body} }}"
    return model(text, initializers=constants)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Checks the right build, with the outputs that are named taken from the broken one."""
    folder = tmp_path_factory.mktemp("mutants")
    right, wrong = (build(every_output(broken=broken), folder, hints=HINTS) for broken in (False, True))
    request = CompileRequest.parse(HINTS)
    graph = load_graph(right.original, request.shape_hints, request.options)
    reference = run_reference(graph, right.original, folder / "original", request.options, (), 1)
    checker = Checker(graph, reference, Tolerance())

    def load(names):
        ours, broken = (checker.artifact_runner(each.dir) for each in (right, wrong))
        return lambda feeds: ours.run(feeds) | {n: y for n, y in broken.run(feeds).items() if n in names}

    return lambda *names: checker.outputs_of(lambda: load(names))


def test_the_right_kernels_pass_without_an_allowance(check):
    outcome = check()
    assert (outcome.fault, outcome.amplifies) == (None, False)


@pytest.mark.parametrize("name", MUTANTS)
def test_the_checker_catches(check, name):
    outcome = check(name)
    assert outcome.comparable and f"'{name}' differs" in str(outcome.fault)


def test_only_a_region_of_zeros_shows_an_error_that_follows_the_neighbours(check):
    assert "in the silence check" in check("a_root_magnifies_an_error_beside_zeros").fault
