"""Models with text that is not UTF-8, which ONNX Runtime runs."""

import onnx
import pytest

from kiln.base.errors import InvalidModelError
from tests.support import compile_artifact, model
from tests.support.graphs import normal

TEXT = """ZZZZ (float[nZZZZ, 8] input) => (float[nZZZZ, 8] output) {
    [firstZZZZ] aZZZZ = MatMul(input, wZZZZ)  [secondZZZZ] b = Softsign(aZZZZ)  output = Tanh(b) }"""


def with_latin_1(replaced=b"ZZZZ"):
    made = model(TEXT, initializers={"wZZZZ": normal(8, 8)})
    made.producer_name = made.doc_string = made.graph.node[0].doc_string = "ZZZZ"
    made.metadata_props.add(key="author", value="ZZZZ")
    return onnx.load_from_string(made.SerializeToString().replace(replaced, replaced[:-1] + b"\xe9"))


@pytest.mark.parametrize("options", [{"blocklist_nodes": [r"secondZZZ\xe9"]}, {"precision": "int8"}])
def test_names_are_escaped_and_metadata_keeps_its_bytes(tmp_path, options):
    artifact = compile_artifact(with_latin_1(), tmp_path, **options)
    report = artifact.report
    assert report.summary.verified == "model" and report.partitions and not report.repairs
    assert [node.name for node in report.fallback_nodes] == options.get("blocklist_nodes", [])
    assert [entry.value for entry in onnx.load(artifact.dir / "model.onnx").metadata_props] == [b"ZZZ\xe9"]


def test_a_name_that_callers_feed_is_refused(tmp_path):
    with pytest.raises(InvalidModelError, match="input or output, which is not UTF-8"):
        compile_artifact(with_latin_1(b"input"), tmp_path)
