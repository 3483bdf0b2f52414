"""Every plain node case that Kiln compiles has ORT's values. `make conformance` compiles each case whole."""

import pytest

from tests.conformance.__main__ import LEAST_COMPILED
from tests.conformance.batches import batches, faults, is_compiled
from tests.conformance.cases import node_cases

pytestmark = pytest.mark.kernels


def test_every_compiled_case_is_right(tmp_path):
    cases = [case for case in node_cases() if not case.expanded]
    references = {case.name: case.reference() for case in cases}
    compiled = [case for case in cases if references[case.name] is not None and is_compiled(case, tmp_path)]
    assert len(compiled) >= LEAST_COMPILED
    found = {}
    for batch in batches(compiled):
        found |= faults(batch, references, tmp_path)
    assert not found
