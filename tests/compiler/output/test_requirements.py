import onnx
import onnxruntime
import pytest

from kiln import artifact
from kiln.compiler.output.requirements import oldest_onnxruntime
from tests.support import compile_artifact, model


@pytest.mark.parametrize(
    ("ir_version", "opsets", "release"),
    [
        (7, {"": 13, "com.microsoft": 1}, "1.17"),
        (10, {"": 18}, "1.18"),
        (9, {"ai.onnx": 22}, "1.21"),
        (10, {"": 21, "ai.onnx.ml": 5}, "1.21"),
        (10, {"": 23}, "1.23"),
        (14, {"": 28}, onnxruntime.__version__.rpartition(".")[0]),
    ],
)
def test_the_oldest_runtime_follows_the_ir_version_and_the_opsets(ir_version, opsets, release):
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    assert oldest_onnxruntime(onnx.ModelProto(ir_version=ir_version, opset_import=imports)) == release


def test_the_manifest_asks_for_a_runtime_that_loads_the_model(tmp_path):
    built = compile_artifact(model("g (float[3] x) => (float[3] y) { y = Neg (x) }", opset=21), tmp_path)
    assert artifact.read_manifest(built.dir).requires.onnxruntime == "1.18"
