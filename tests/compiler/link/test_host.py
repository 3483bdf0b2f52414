"""What the library promises to the process that loads it."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.target import LEVELS
from tests.support import assert_compiles, assert_equal_values, compile_artifact, model
from tests.support.graphs import normal
from tests.support.targets import runnable_names

pytestmark = pytest.mark.kernels


def perceptron(activation, seed):
    return model(
        f"""g (float[rows, 96] x) => (float[rows, 70] y) {{
            h = MatMul (x, first)  a = {activation} (h)  z = MatMul (a, second)  y = Softmax (z) }}""",
        initializers={"first": normal(96, 200, seed=seed) / 8, "second": normal(200, 70, seed=seed + 1) / 8},
    )


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return assert_compiles(perceptron("Relu", 1), tmp_path_factory.mktemp("host"), hints="rows=1..64..300")


def test_a_free_row_count_serves_every_size(artifact):
    ours, theirs = artifact.session(threads=2), open_session(artifact.original)
    for rows in (*range(1, 30), 64, 131, 300, 2):
        feeds = {"x": normal(rows, 96, seed=rows)}
        assert_equal_values(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])


def test_four_threads_share_a_session_beside_a_second_artifact(artifact, tmp_path):
    artifacts = [artifact, assert_compiles(perceptron("Tanh", 3), tmp_path)]
    sessions = [each.session(threads=3) for each in artifacts]
    feeds = [{"x": normal(rows, 96, seed=rows)} for rows in (1, 37, 200, 300)]
    expected = [[open_session(each.original).run(None, f)[0] for f in feeds] for each in artifacts]

    def call_repeatedly(thread):
        for turn in range(60):
            which, case = turn % 2, (thread + turn // 8) % len(feeds)
            assert_equal_values(sessions[which].run(None, feeds[case])[0], expected[which][case])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call_repeatedly, range(4)))


def misaligned(array, offset):
    memory = np.zeros(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.parametrize("offset", [4, 8, 20, 36])
def test_inputs_and_outputs_may_lie_anywhere(tmp_path, offset):
    graph = model(
        "g (float[9, 64] x) => (float[9, 64] y) { m = MatMul (x, w)  s = Add (m, x)  y = Sigmoid (s) }",
        initializers={"w": normal(64, 64)},
    )
    artifact = assert_compiles(graph, tmp_path)
    x, y = misaligned(normal(9, 64), offset), misaligned(np.zeros((9, 64), np.float32), offset)
    session = artifact.session()
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_equal_values(y, open_session(artifact.original).run(None, {"x": x})[0])


def test_a_size_outside_the_hints_names_the_dimension_and_spoils_nothing(artifact):
    session = artifact.session()
    with pytest.raises(Exception, match=r"'rows' is 301, outside the range 1\.\.300"):
        session.run(None, {"x": normal(301, 96)})
    assert session.run(None, {"x": normal(5, 96)})[0].sum() == pytest.approx(5)


def test_division_by_zero_is_an_error_and_the_extreme_quotient_is_no_crash(tmp_path):
    graph = model("g (int64[3] a, int64[3] b) => (int64[3] q) { q = Div (a, b) }")
    artifact = assert_compiles(graph, tmp_path, {"a": np.int64([7, -7, 9]), "b": np.int64([2, 2, -1])})
    with pytest.raises(Exception, match="division by zero"):
        artifact.run({"a": np.int64([1, 2, 3]), "b": np.int64([1, 0, 1])})
    assert artifact.run({"a": np.int64([-(2**63)] * 3), "b": np.int64([-1, 1, 2])})[0][2] == -(2**62)


def test_a_library_from_another_artifact_does_not_load(artifact, tmp_path):
    other = compile_artifact(model("g (float[4] x) => (float[4] y) { y = Relu (x) }"), tmp_path)
    with pytest.raises(Exception, match=r"ai\.kiln\..* is not a registered"):
        open_session(artifact.dir / MODEL_FILE, library=other.dir / LIBRARY_FILE)


def exported_symbols(library):
    if not shutil.which("nm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("binutils is not installed")
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return [line.split()[-1] for line in table.splitlines()]


def test_the_library_exports_only_its_entry_and_holds_no_name_from_the_model(tmp_path):
    graph = model(
        'g (float[telltale] "x\\"; abort();") => (float[telltale] y) { y = Relu ("x\\"; abort();") }'
    )
    library = assert_compiles(graph, tmp_path).dir / LIBRARY_FILE
    assert not any(text in library.read_bytes() for text in (b"telltale", b"abort();"))
    assert exported_symbols(library) == ["RegisterCustomOps"]


@pytest.mark.parametrize("target", LEVELS)
def test_every_target_builds_and_those_that_run_here_are_right(tmp_path, target):
    runs = target in runnable_names()
    artifact = compile_artifact(perceptron("Erf", 5), tmp_path, target=target, verify=runs, require_full=True)
    machine = int.from_bytes((artifact.dir / LIBRARY_FILE).read_bytes()[18:20], "little")
    assert machine == (183 if target.startswith("aarch64") else 62)
    if runs:
        artifact.assert_matches({"x": normal(23, 96)})
    elif target.startswith("x86") and runnable_names()[0].startswith("x86"):
        with pytest.raises(Exception, match=f"needs an {target}"):
            artifact.session()
