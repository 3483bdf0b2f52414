"""One small artifact under Wine: its values, and each of the host's duties."""

import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kiln.cli.summary import summary_rows
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.output.windows_runner import RunError
from kiln.compiler.support.wine import windows_path
from tests.support import compile_artifact, model
from tests.support.graphs import normal
from tests.support.windows import assert_matches_on_windows, assert_verified_under_wine, run_on_windows

pytestmark = pytest.mark.slow

LEVELS = ("x86-64-v2", "x86-64-v3")


def rows(count):
    return {"x": normal(count, 600) / 25}


@pytest.fixture(scope="module")
def built(needs_wine, tmp_path_factory):
    """It has a name and a data file, in a folder whose name is not ASCII."""
    text = "g (float[N, 600] x) => (float[N, 600] y) { p = MatMul(x, w) y = Tanh(p) }"
    return compile_artifact(
        model(text, initializers={"w": normal(600, 600)}),
        tmp_path_factory.mktemp("modèle 模型"),
        hints="N=1..8..4096",
        target=",".join(LEVELS),
        os="windows",
        name="small",
        run_timeout_ms=60_000,
    )


def logged_calls(log):
    _, line = log.read_text().splitlines()
    return dict(map(int, cell.split(":")) for cell in line.split("\t")[3:])


def test_it_is_verified_at_each_level_and_gives_onnxruntimes_values(windows, built):
    assert_verified_under_wine(built)
    assert (built.dir / "small.onnx.data").exists()
    assert all(level in dict(summary_rows(built.report))["Windows"] for level in LEVELS)
    assert_matches_on_windows(windows, built, rows(1), rows(77))


def test_the_compile_leaves_no_process_of_wines(built):
    def environment(process):
        try:
            return (process / "environ").read_bytes()
        except OSError:
            return b""

    own_prefix = b"WINEPREFIX=" + bytes(built.dir)
    assert not [each for each in Path("/proc").glob("[0-9]*") if own_prefix in environment(each)]
    assert not list(built.dir.glob(".*"))


def test_each_level_gives_the_bits_that_it_gives_on_linux(windows, built):
    found = [run_on_windows(windows, built, rows(8), KILN_CPU_LEVEL=level)[0][0] for level in (*LEVELS, "")]
    for level, ours in zip(LEVELS, found, strict=False):
        linux = Runner(built.dir / "small.onnx", 1, built.dir / "small.kernels.so", level=level)
        np.testing.assert_array_equal(ours, linux.run(rows(8))["y"])
    assert (found[0] != found[1]).any() and (found[2] == found[1]).all()


def test_a_run_stops_at_its_deadline(windows, built):
    with pytest.raises(RunError, match="stopped at its limit of 1 ms"):
        run_on_windows(windows, built, rows(4096), KILN_RUN_TIMEOUT_MS="1", KILN_CPU_LEVEL=LEVELS[0])


def test_a_size_outside_the_hints_is_named(windows, built):
    with pytest.raises(RunError, match=r"is 4097, outside the range 1\.\.4096"):
        run_on_windows(windows, built, rows(4097))


def test_processes_share_a_shape_log_and_merge_as_they_exit(windows, built, tmp_path):
    log = tmp_path / "größen 形状.log"

    def serve(size):
        run_on_windows(windows, built, *[rows(size)] * 5, KILN_SHAPE_LOG=windows_path(log))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, (3, 3, 9)))
    assert logged_calls(log) == {3: 10, 9: 5}


def test_a_locked_or_foreign_shape_log_is_left_alone(windows, built, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with (tmp_path / "locked.log").open("w") as locked:
        fcntl.lockf(locked, fcntl.LOCK_EX)  # Wine makes such a lock of Windows' own.
        for path in (notes, Path(locked.name)):
            run_on_windows(windows, built, rows(2), KILN_SHAPE_LOG=windows_path(path))
    assert notes.read_text() == "mine" and Path(locked.name).read_text() == ""


def test_a_profile_shows_the_threads_that_were_counted_or_chosen(windows, built, tmp_path):
    profile, cores = tmp_path / "профиль.txt", os.sched_getaffinity(0)

    def tasks(**variables):
        run_on_windows(
            windows, built, rows(512), threads=4, KILN_PROFILE_FILE=windows_path(profile), **variables
        )
        times, _, shares = (line.split() for line in profile.read_text().splitlines()[-3:])
        assert times[0] == "Partition0" and int(times[1]) > 0
        return int(shares[1])

    alone, many = tasks(KILN_THREADS="1"), tasks(KILN_THREADS="64")
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert tasks() == alone < many
    finally:
        os.sched_setaffinity(0, cores)
    assert profile.read_text().count("calls:") == 3
