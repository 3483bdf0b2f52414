"""A CUDA context is slow to make and stalls other processes, so few are made."""

import ctypes
import gc
import os

import pytest

from kiln.base.errors import KilnError
from kiln.compiler.check import Checker
from tests.support import compile_artifact
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal

pytestmark = pytest.mark.kernels

SPLIT = cases("float[3, 40] x", "_a = Softmax (x)", "_b = Sin (_a)", "LogSoftmax (_b)")


def test_a_process_and_a_rounds_checks_each_make_one(tmp_path):
    log, made = tmp_path / "contexts", []

    def count():
        return len(log.read_text().split()) if log.exists() else 0

    def test(_):
        os.environ["EMULATED_CONTEXT_LOG"] = str(log)
        check = Checker.partitions_and_model

        def counting(*arguments):
            before, outcomes = count(), check(*arguments)
            made.append(count() - before)
            return outcomes

        Checker.partitions_and_model = counting
        artifact = compile_artifact(SPLIT, tmp_path, target="cuda", blocklist_ops="Sin")
        assert (len(artifact.report.partitions), artifact.report.summary.verified, made) == (2, "model", [1])

        before = count()
        for _ in range(3):
            artifact.assert_matches({"x": normal(3, 40)})
            gc.collect()
        assert count() == before + 1

    emulated(tmp_path, test)


def test_a_fork_that_cannot_start_cuda_says_why(tmp_path):
    def test(_):
        ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "init_error").value = 3
        with pytest.raises(KilnError, match="fork of a process that has started CUDA"):
            compile_artifact(SPLIT, tmp_path, target="cuda")

    emulated(tmp_path, test)
