"""Every plain node case that Kiln compiles has ORT's values. `make conformance` compiles each case whole."""

import pytest

from tests.conformance.__main__ import LEAST_COMPILED
from tests.conformance.batches import batches, faults, is_compiled
from tests.conformance.cases import node_cases
from tests.support.devices import real_gpu

pytestmark = pytest.mark.kernels


def assert_right(target, folder, step=1):
    cases = [case for case in node_cases() if not case.expanded]
    references = {case.name: case.reference() for case in cases}
    compiled = [case for case in cases if references[case.name] is not None and is_compiled(case, folder)]
    assert len(compiled) >= LEAST_COMPILED
    found = {}
    for batch in batches(compiled[::step]):
        found |= faults(batch, references, folder, target)
    assert not found, found


def test_every_compiled_case_is_right(tmp_path):
    assert_right("cpu", tmp_path)


def test_compiled_cases_are_right_on_a_gpu(tmp_path, cuda_device):
    """A real GPU takes them all. The emulator takes a few, as it builds each kernel slowly."""
    step = 1 if real_gpu() else 100
    cuda_device(lambda _: assert_right("cuda", tmp_path, step), seconds=2 * 3600)
