"""`kiln.autoload()` loads a library only for a model that has its ops, and always the current one."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import kiln
from tests.support import compile_artifact, model

X = np.float32([[-1, 2]])


def graph(op):
    return model(f"g (float[1, 2] x) => (float[1, 2] y) {{ y = {op}(x) }}")


def run(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": X})[0]


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    return [compile_artifact(graph(op), tmp_path_factory.mktemp(op)).dir for op in ("Neg", "Abs")]


@pytest.fixture(autouse=True)
def hook(monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", onnxruntime.InferenceSession.__init__)
    kiln.autoload()


def test_a_library_runs_only_for_a_model_that_imports_its_domain(artifacts, tmp_path):
    folder = shutil.copytree(artifacts[0], tmp_path / "out")
    domain = onnx.load(folder / "model.onnx").opset_import[-1].domain

    def plant(name):
        source = f'#include <stdio.h>\nconst char *d = "{name}";\n'
        source += '__attribute__((constructor)) void ran() { fclose(fopen(MARK, "w")); }'
        command = ["g++", "-xc++", "-shared", "-fPIC", f'-DMARK="{tmp_path}/ran"', "-", "-o", "kernels.so"]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)

    plant("ai.kiln." + "0" * 20)
    with pytest.raises(Exception, match="not a registered function"):
        run(folder / "model.onnx")
    plant(domain)
    plain = graph("Abs")
    plain.doc_string = domain
    onnx.save(plain, folder / "model.onnx")
    assert (run(folder / "model.onnx") == abs(X)).all() and not (tmp_path / "ran").exists()
    shutil.copy(artifacts[0] / "model.onnx", folder)
    with pytest.raises(Exception, match="RegisterCustomOps"):
        run(folder / "model.onnx")
    assert (tmp_path / "ran").exists()


def test_a_recompiled_folder_is_loaded_anew(artifacts, tmp_path):
    folder = shutil.copytree(artifacts[0], tmp_path / "out")
    earlier = onnxruntime.InferenceSession(folder / "model.onnx")
    shutil.copytree(artifacts[1], folder, dirs_exist_ok=True)
    assert (run(folder / "model.onnx") == abs(X)).all()
    assert (earlier.run(None, {"x": X})[0] == -X).all()


@pytest.mark.parametrize("content", [b"", b"\xff" * 64, b"\x3a" + b"\xff" * 9 + b"\x01", b"\x42\x7fshort"])
def test_a_damaged_model_gets_onnxruntimes_own_error(artifacts, tmp_path, content):
    folder = shutil.copytree(artifacts[0], tmp_path / "out")
    (folder / "model.onnx").write_bytes(content)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(folder / "model.onnx")


@pytest.mark.slow
def test_a_temporary_folder_may_forbid_execution(artifacts, tmp_path):
    """A mount of its own needs a namespace of its own."""
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o noexec none "$TMPDIR" && "$@"',
        "-",
    ]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    if not shutil.which("unshare") or subprocess.call([*mount, "true"], env=environment):
        pytest.skip("this host allows no private mount")
    program = (
        "import numpy, onnxruntime, os, runpy, tempfile\n"
        "runpy.run_path('kiln_autoload.py')\n"
        "session = onnxruntime.InferenceSession('model.onnx')\n"
        "print(session.run(None, {'x': numpy.float32([[-1, 2]])})[0].tolist())\n"
        "assert os.path.abspath('kernels.so') in open('/proc/self/maps').read()\n"
        "assert not [name for name in os.listdir(tempfile.gettempdir()) if name.startswith('kiln')]"
    )
    command = [*mount, sys.executable, "-B", "-c", program]
    assert subprocess.check_output(command, cwd=artifacts[0], env=environment) == b"[[1.0, -2.0]]\n"
