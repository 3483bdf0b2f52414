"""The promises that depend on settings, each in a deployment of its own."""

import os
import signal
import time

import onnx
import pytest

from tests.faults import chaos
from tests.support.deployment import QUICK, SETUPS, deployed
from tests.support.jobs import assert_ended_once, assert_succeeded_once, catch, show, submit
from tests.support.service import eventually

pytestmark = [pytest.mark.faults, pytest.mark.parametrize("setup", SETUPS)]


def test_with_default_settings_a_killed_workers_job_runs_within_30_s_despite_a_backlog(
    setup, model, tmp_path
):
    with deployed(setup, tmp_path) as kiln:
        running = catch(kiln, model)
        for _ in range(80):
            submit(kiln, model)
        os.kill(kiln.worker_ids()[0], signal.SIGKILL)
        killed = time.monotonic()
        eventually(lambda: running.child not in kiln.child_ids())
        eventually(lambda: kiln.heal() or time.sleep(0.2) or show(kiln, running.location)["attempts"] == 2)
        assert time.monotonic() - killed < 30
        assert_succeeded_once(kiln, running.location)


def test_a_job_past_the_memory_cap_fails_and_ended_jobs_expire(setup, model, tmp_path):
    greedy = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        outer (float[rows, 1] pixels) => (float total) {
            row = Transpose(pixels)
            square = Mul(pixels, row)
            waves = Sin(square)
            total = ReduceSum<keepdims = 0>(waves)
        }""")
    onnx.save(greedy, tmp_path / "greedy.onnx")
    limits = {"KILN_MAX_MEMORY_BYTES": str(3 * 2**30), "KILN_RETENTION_HOURS": str(5 / 3600)}
    with deployed(setup, tmp_path, **QUICK, **limits) as kiln:
        failed = submit(kiln, tmp_path / "greedy.onnx", hints="pixels:32768x1")  # 4 GiB in one tensor.
        job = assert_ended_once(kiln, failed)
        assert job["state"] == "failed", (job, kiln.http.get(f"{failed}/log").text)
        assert job["error"]["code"] == "out_of_memory", job
        assert "KILN_MAX_MEMORY_BYTES" in job["error"]["message"]
        location = submit(kiln, model)
        assert_succeeded_once(kiln, location)
        assert kiln.stored_blobs()

        eventually(lambda: not kiln.stored_blobs())
        assert kiln.http.get(location).status_code == 404
        assert kiln.sql("SELECT id FROM jobs") == kiln.sql("SELECT id FROM job_logs") == []


def test_a_short_run_of_chaos(setup, tmp_path):
    tallies = chaos.run(setup, 12, 1, tmp_path)
    assert tallies["endings"].total() == 12
    assert tallies["faults"].total() > 0
