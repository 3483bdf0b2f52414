"""kiln_autoload.so, preloaded into a C++ program that links ONNX Runtime and registers nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import compile_artifact, model

X = np.float32([[-1, 2]])
RUNTIME = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.1.*"))


def small(op):
    return model(f"g (float[n, 2] x) => (float[n, 2] y) {{ y = {op}(x) }}")


def large(seed):
    """Its weights are in a data file, and its library is the same for every seed."""
    random = np.random.default_rng(seed)
    shapes = {"u": (2, 600), "v": (600, 600), "w": (600, 2)}
    return model(
        "g (float[n, 2] x) => (float[n, 2] y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }",
        initializers={
            name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()
        },
    )


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    models = {"neg": small("Neg"), "abs": small("Abs"), "first": large(1), "second": large(2)}
    found = {name: compile_artifact(each, tmp_path_factory.mktemp(name)) for name, each in models.items()}
    assert all(each.report.partitions for each in found.values())
    return found


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "libonnxruntime.so.1").symlink_to(RUNTIME)
    source = Path(__file__).with_name("support") / "ort_program.cpp"
    command = ["g++", "-std=c++17", source, RUNTIME, f"-Wl,-rpath,{folder}", "-o", folder / "program"]
    subprocess.run(command, check=True)

    def run(hooks, *arguments, cwd=None, **variables):
        preload = ":".join(os.fspath(each / "kiln_autoload.so") for each in hooks)
        environment = os.environ | {"LD_PRELOAD": preload, **variables}
        done = subprocess.run(
            [folder / "program", *arguments], env=environment, cwd=cwd, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def assert_results(printed, *originals):
    expected = [onnxruntime.InferenceSession(each).run(None, {"x": X})[0][0] for each in originals]
    assert "error" not in printed, printed
    np.testing.assert_allclose(np.loadtxt(printed.splitlines(), ndmin=2), expected, rtol=1e-4)


def test_one_hook_serves_every_artifact_and_leaves_other_models_alone(program, artifacts, tmp_path):
    neg, other, first = artifacts["neg"], artifacts["abs"], artifacts["first"]
    assert "not a registered function/op" in program([], "path", neg.dir / "model.onnx")
    (tmp_path / "linked.onnx").symlink_to(other.dir / "model.onnx")
    printed = program(
        [neg.dir],
        *("path", neg.dir / "model.onnx", "path", tmp_path / "linked.onnx", "path", neg.dir / "model.onnx"),
        *("packed", first.dir / "model.onnx", "path", first.original, "bytes", other.original),
    )
    assert_results(printed, *(each.original for each in (neg, other, neg, first, first, other)))


def test_a_program_may_register_the_library_itself(program, artifacts):
    neg = artifacts["neg"]
    assert_results(program([neg.dir], "registered", neg.dir / "model.onnx"), neg.original)


def test_a_model_in_memory_finds_its_library_and_its_own_weights(program, artifacts, tmp_path):
    neg, first, second = artifacts["neg"], artifacts["first"], artifacts["second"]
    assert (first.dir / "kernels.so").read_bytes() == (second.dir / "kernels.so").read_bytes()
    shutil.copytree(first.dir, tmp_path / "out")
    shutil.copytree(second.dir, tmp_path / "out/onnx")
    shutil.copy(neg.dir / "model.onnx", tmp_path / "moved.onnx")
    models = (second.dir / "model.onnx", first.dir / "model.onnx", tmp_path / "moved.onnx")
    arguments = ["cd", "/", *(word for each in models for word in ("bytes", each))]
    for hooks, variables in (([neg.dir], {}), ([], {"KILN_ARTIFACT_PATH": f"nowhere::{neg.dir}"})):
        printed = program([Path("out"), *hooks], *arguments, cwd=tmp_path, **variables)
        assert_results(printed, second.original, first.original, neg.original)


def test_a_library_that_is_not_found_is_explained(program, artifacts, tmp_path):
    lone = shutil.copy(artifacts["abs"].dir / "model.onnx", tmp_path)
    shutil.copy(artifacts["neg"].dir / "kernels.so", tmp_path)
    by_path, in_memory = program([artifacts["neg"].dir], "path", lone, "bytes", lone).splitlines()
    assert "no kernels.so beside the model belongs to it" in by_path and "KILN_ARTIFACT_PATH" in in_memory


def test_a_library_runs_only_for_a_model_that_imports_its_domain(program, artifacts, tmp_path):
    folder = shutil.copytree(artifacts["neg"].dir, tmp_path / "out")
    (tmp_path / "loud.c").write_text(
        "#include <stdlib.h>\n__attribute__((constructor)) void f(void) { abort(); }"
    )
    subprocess.run(
        ["gcc", "-shared", "-fPIC", tmp_path / "loud.c", "-o", folder / "a.kernels.so"], check=True
    )
    os.mkfifo(folder / "pipe.kernels.so")
    onnx.save(small("Abs"), plain := folder / "plain.onnx")
    printed = program([folder], "path", plain, "bytes", plain, "bytes", folder / "model.onnx")
    assert_results(printed, plain, plain, artifacts["neg"].original)


@pytest.mark.parametrize("way", ["path", "bytes"])
def test_a_damaged_model_gets_onnxruntimes_own_error(program, artifacts, tmp_path, way):
    arguments = [way, tmp_path / "missing.onnx"]
    for number, content in enumerate(
        [b"", b"\x42\xff\xff\xff\xff\xff\xff\xff\xff\xff\x7f", b"\x42\x08ai.kiln."]
    ):
        (tmp_path / f"{number}.onnx").write_bytes(content)
        arguments += [way, tmp_path / f"{number}.onnx"]
    printed = program([artifacts["neg"].dir], *arguments)
    assert printed.count("error: ") == 4 and printed == program([], *arguments)


def test_a_program_without_onnxruntime_is_untouched(artifacts):
    hook = artifacts["neg"].dir / "kiln_autoload.so"
    done = subprocess.run(
        ["sh", "-c", "echo $0 | cat", "fine"], env={"LD_PRELOAD": hook}, capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"fine\n", b"")
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", "--format=just-symbols", hook], text=True
    )
    assert sorted(symbols.split()) == ["OrtGetApiBase", "PyInit_kiln_autoload", "kiln_autoload_folder"]


def test_importing_its_name_in_the_artifacts_folder_gives_the_python_hook(artifacts):
    script = """if True:
        import kiln_autoload, numpy, onnxruntime
        kiln_autoload.autoload()
        print(*onnxruntime.InferenceSession("model.onnx").run(None, {"x": numpy.float32([[-1, 2]])})[0][0])
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=artifacts["neg"].dir, text=True)
    assert_results(printed, artifacts["neg"].original)
