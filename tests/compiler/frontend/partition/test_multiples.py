"""A hint that a size is a multiple: checked only at such sizes, and any other is a miss."""

import pytest

from kiln.artifact import verify_checksums
from kiln.base.errors import InvalidHintsError, InvalidOptionsError
from kiln.spec.hints import Extent, format_hints, parse_hints
from tests.support import compile_artifact, model
from tests.support.graphs import normal

HINTS = {"n": {"max": 200, "multiple": 32}}
CHAIN = "g (float[2, n] x) => (float[2, n] y) { a = Relu (x)  y = Tanh (a) }"


def test_the_ends_move_inward_and_the_canonical_form_reads_back():
    hints = parse_hints("n={min: 1, opt: 64, max: 200, multiple: 32}")
    assert hints == {"n": Extent(32, 64, 192, 32)} == parse_hints(format_hints(hints))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"max": 31}, "no size in"), ({"opt": 40}, "not a multiple of 32"), ({"multiple": 0}, "1 or more")],
)
def test_a_multiple_must_fit_its_range(fields, message):
    with pytest.raises(InvalidHintsError, match=message):
        parse_hints({"n": HINTS["n"] | fields})


def test_a_profile_must_be_a_multiple(tmp_path):
    with pytest.raises(InvalidOptionsError, match="in multiples of 32"):
        compile_artifact(model(CHAIN), tmp_path, hints=HINTS, profiles=[{"n": 40}])


@pytest.mark.parametrize("blocked", [[], ["Relu"]], ids=["a partition", "the guard"])
def test_only_multiples_are_checked_and_accepted(tmp_path, blocked):
    artifact = compile_artifact(model(CHAIN), tmp_path, hints=HINTS, blocklist_ops=blocked)
    assert {check.dimensions["n"] for check in artifact.report.checks} == {32, 64, 128, 192}
    assert verify_checksums(artifact.dir).shape_ranges["n"].multiple == 32
    artifact.assert_matches({"x": normal(2, 96)})
    with pytest.raises(Exception, match="is 40, but this model was compiled for multiples of 32"):
        artifact.run({"x": normal(2, 40)})


def test_another_size_can_fall_back(tmp_path):
    artifact = compile_artifact(model(CHAIN), tmp_path, hints=HINTS, on_shape_miss="fallback")
    assert artifact.report.partitions
    for size in (40, 96):
        artifact.assert_matches({"x": normal(2, size)})
