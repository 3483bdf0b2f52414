import random

import pytest

from tests.conformance import operators
from tests.conformance.__main__ import shortfall
from tests.conformance.batches import faults, is_compiled
from tests.conformance.cases import node_cases
from tests.conformance.judging import COMPILED, FAILED, LEFT, WRONG, Verdict, judge
from tests.support.seeds import SEED


@pytest.fixture(scope="module")
def suite():
    return {case.name: case for case in node_cases()}


@pytest.mark.kernels
def test_a_seeded_sample_is_right_without_repair(suite):
    verdicts = {}
    for case in random.Random(SEED).sample(list(suite.values()), 20):
        if (reference := case.reference()) is not None:
            verdicts[case.name] = judge(case, reference)
    assert not {name: each for name, each in verdicts.items() if each.outcome not in (COMPILED, LEFT)}
    assert sum(each.outcome == COMPILED for each in verdicts.values()) > len(verdicts) / 2


def test_a_different_value_is_wrong_and_a_fallback_is_not_compiled(suite):
    relu, strings = suite["test_relu"], suite["test_string_concat"]
    assert judge(relu, [relu.reference()[0] + 0.01]).outcome == WRONG
    assert judge(strings, strings.reference()).outcome == LEFT


def test_a_batch_names_the_cases_that_are_wrong_or_do_not_build(suite, tmp_path):
    batch = [suite[name] for name in ("test_relu", "test_add", "test_sub", "test_string_concat")]
    assert [is_compiled(case, tmp_path) for case in batch] == [True, True, True, False]
    references = {case.name: case.reference() for case in batch}
    references["test_add"] = [references["test_add"][0] + 0.01]
    assert list(faults(batch, references, tmp_path)) == ["test_add", "test_string_concat"]


def test_a_run_passes_only_with_no_faults_and_enough_compiled():
    good = [Verdict(COMPILED), Verdict(LEFT)]
    assert shortfall(good, good, least_compiled=1) is None
    assert "at least 2" in shortfall(good, good, least_compiled=2)
    assert "2 cases" in shortfall([*good, Verdict(WRONG)], [Verdict(FAILED)], least_compiled=1)
    assert "No case" in shortfall([], [], least_compiled=0)


def test_the_page_of_operators_is_current():
    page = operators.PAGE.read_text(encoding="utf-8")
    assert page == operators.page(), "Run: python -m tests.conformance.operators"
