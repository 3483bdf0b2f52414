"""What the last release stored opens whole. That release writes it here, from its own commit."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kiln
from kiln.compiler.commands.verify import verify_artifact
from tests.support.service import HINTS, KILN, PIXELS, assert_compiled_and_right, save_model, serving

pytestmark = pytest.mark.install

RELEASE = "fb37557"
ROOT = Path(__file__).parents[1]


def test_its_data_folder_and_its_artifacts(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    (source := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    old = {"PYTHONPATH": os.pathsep.join(str(source / part) for part in ("", "service", "worker"))}
    model = save_model(tmp_path, "weights.bin")
    np.savez(tmp_path / "real.npz", pixels=PIXELS)
    asked = {"samples": tmp_path / "real.npz", "keep": "all", "idempotency_key": "first"}
    with (
        serving([*KILN, "serve"], tmp_path / "old.log", **old) as (_, http),
        kiln.Client(str(http.base_url)) as client,
    ):
        done = client.compile(model, HINTS, **asked).wait()
        assert "options" not in http.get(f"/jobs/{done.id}").json()  # So it is the release that runs.
        log, waiting = done.log(), client.compile(model, HINTS, target="cuda-sm_90")

    with (
        serving([*KILN, "serve"], tmp_path / "new.log") as (_, http),
        kiln.Client(str(http.base_url)) as client,
    ):
        job = client.job(done.id)
        assert (job.artifact, job.summary, job.log()) == (done.artifact, done.summary, log)
        assert (job.data_files, job.sample_files, job.options) == (
            ("weights.bin",),
            ("real.npz",),
            {"keep": "all"},
        )
        assert client.job(waiting.id).state == "queued" and job.report().partitions
        assert client.compile(model, HINTS, **asked).id == done.id
        again = http.post("/compile", files={"source_job": (None, job.id), "source_samples": (None, "all")})
        client.job(again.json()["id"]).wait()
        folder = job.download(tmp_path / "out")
    assert_compiled_and_right(folder)
    assert verify_artifact(folder, baseline=model).values == "match"
    program = (
        "import sys, kiln, onnxruntime; kiln.autoload(); onnxruntime.InferenceSession(sys.argv[1]); "
        "kiln.load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, folder / "model.onnx"], check=True)
