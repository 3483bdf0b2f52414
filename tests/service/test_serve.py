"""Jobs through a real `kiln serve` and the real compiler."""

import io
import json

import numpy as np
import onnx
import pytest

from kiln.compiler.support.nvcc import nvcc_version
from kiln.target.gpu import host_gpu
from tests.support.service import PIXELS, assert_job_gives_right_artifact, finish, save_model, submit


def test_bad_jobs_name_their_cause_and_the_next_job_runs(service, model, tmp_path):
    notes = tmp_path / "notes.onnx"
    notes.write_text("These are my notes, not a model.\n")
    not_a_model = submit(service, notes)
    bad_hint = submit(service, model, shape_hints="nope:4x16")
    too_slow = submit(service, model, options='{"timeout_seconds": 0.01, "cache": false}')
    good = submit(service, model, options='{"keep": "all", "cache": false}')

    error = finish(service, not_a_model)["error"]
    assert error["code"] == "invalid_model"
    assert "ONNX" in error["message"]
    assert "scratch" not in error["message"]
    assert error["message"] in service.get(f"{not_a_model}/log").text
    assert error["message"] in service.get(f"{not_a_model}/artifact").json()["detail"]

    error = finish(service, bad_hint)["error"]
    assert error["code"] == "invalid_shape_hints"
    assert "nope" in error["message"]
    assert "pixels" in error["message"]

    assert finish(service, too_slow)["error"]["code"] == "deadline_exceeded"

    job = assert_job_gives_right_artifact(service, good, tmp_path)
    assert (job["attempts"], job["progress"], job["error"]) == (1, 1, None)
    assert job["created_at"] <= job["started_at"] <= job["finished_at"] < job["expires_at"]
    assert job["summary"]["verified"] == "model"
    assert service.get(f"{good}/report").json()["summary"] == job["summary"]
    again = assert_job_gives_right_artifact(service, submit(service, model), tmp_path)
    assert (again["cached"], again["artifact"]["sha256"]) == (True, job["artifact"]["sha256"])
    assert "cpu" in [target["name"] for target in service.get("/targets").json()["targets"]]


def test_external_data_by_base_name_and_samples_reach_the_compiler(service, tmp_path):
    model = save_model(tmp_path, "weights/dense.bin")
    sample = io.BytesIO()
    np.savez(sample, pixels=PIXELS)
    parts = [
        ("data", ("dense.bin", (tmp_path / "weights/dense.bin").read_bytes())),
        ("samples", ("real.npz", sample.getvalue())),
    ]
    location = submit(service, model, parts)
    assert_job_gives_right_artifact(service, location, tmp_path)
    assert any("sample" in check["label"] for check in service.get(f"{location}/report").json()["checks"])


def test_a_model_cannot_name_data_outside_its_job(service, tmp_path):
    model = save_model(tmp_path, "dense.bin")
    outside = tmp_path / "dense.bin"  # The right weights, so only a refusal to read them fails the job.
    proto = onnx.load(model, load_external_data=False)
    (entry,) = (entry for entry in proto.graph.initializer[0].external_data if entry.key == "location")
    for entry.value in (str(outside), "../" * 30 + str(outside).lstrip("/")):
        model.write_bytes(proto.SerializeToString())
        error = finish(service, submit(service, model))["error"]
        assert error["code"] == "invalid_model"
        assert "folder" in error["message"]


@pytest.mark.skipif(host_gpu() is not None, reason="this host has a GPU")
def test_cuda_jobs_go_to_the_workers_that_can_take_them(service, tmp_path):
    model = save_model(tmp_path)
    for target, options in (("cuda-sm_90", {}), ("cuda", {"verify": False})):
        location = submit(service, model, target=target, options=json.dumps(options))
        assert f"nvcc and a GPU that runs {target}" in service.get(location).json()["waiting_reason"]
        service.post(f"{location}/cancel")
    unchecked = submit(service, model, target="cuda-sm_90", options='{"verify": false}')
    if nvcc_version():
        job = finish(service, unchecked)
        assert (job["state"], job["summary"]["verified"], job["summary"]["speedup"]) == (
            "succeeded",
            "no",
            None,
        )
    else:
        assert "cuda extra" in service.get(unchecked).json()["waiting_reason"]
