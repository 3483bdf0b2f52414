"""Requests keep the digests that the last release stored for them."""

import pytest

from kiln.spec.request import CompileRequest
from kiln.store.digests import cache_key, request_digest

UNTUNED = "a13edafd5b78abf0098fb727e7e8c60d28d4eceeb07075a867620329056c1e3b"


def request(**options):
    return CompileRequest.parse(None, "cuda-sm_90", options)


@pytest.mark.parametrize(
    ("seconds", "stored"),
    [(None, UNTUNED), (0, UNTUNED), (5, "47f3c346b12b70e6addd4d4bbab9e414821af8e8382be7238db50b2f702ac2c8")],
)
def test_a_retry_is_recognised_after_an_upgrade(seconds, stored):
    assert request_digest(request(tune_seconds=seconds), []) == stored


def test_an_untuned_artifact_does_not_answer_for_the_default():
    assert cache_key("", request(), []) != cache_key("", request(tune_seconds=0), [])
