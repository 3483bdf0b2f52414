"""Attention is one kernel however it is spelled, and gives ORT's values."""

import pytest

from tests.compiler.attention_spellings import SPELLINGS
from tests.support import assert_compiles


def calls(artifact):
    return artifact.report.partitions[0].calls


def families(artifact):
    return [call.family for call in calls(artifact)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_one_kernel(tmp_path, name):
    spelling = SPELLINGS[name]
    artifact = assert_compiles(spelling.model, tmp_path, *spelling.every_feed(), hints=spelling.hints)
    print(name, families(artifact))
    assert families(artifact).count("attention") == 1
    assert not any("reduce" in family for family in families(artifact))
