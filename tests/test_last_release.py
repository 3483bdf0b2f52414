"""What earlier releases stored opens whole. Each writes it here, from its own commit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kiln
from kiln.artifact import read_manifest
from kiln.compiler.commands.verify import verify_artifact
from kiln.spec.report import Summary
from kiln.spec.settings import Settings, SettingsError
from kiln.store import Store
from tests.support.service import (
    HINTS,
    KILN,
    PIXELS,
    assert_compiled_and_right,
    eventually,
    finish,
    running,
    save_model,
    serving,
)

pytestmark = pytest.mark.install

# With each, the options to ask for: the later one stored digests of options that the first lacks.
RELEASES = {"fb37557": {"keep": "all"}, "a428a8f": {"keep": "all", "run_timeout_ms": 60_000}}
ROOT = Path(__file__).parents[1]


def environment_of(release, folder):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    (source := folder / "release").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(source / part) for part in ("", "service", "worker"))}


def test_its_compiled_folder(tmp_path):
    (source := tmp_path / "source").mkdir()
    save_model(source, "weights.bin")
    np.savez(source / "real.npz", pixels=PIXELS)
    (source / "tokenizer.json").write_text("{}")
    (source / "genai_config.json").write_text('{"model": {"decoder": {"filename": "dense.onnx"}}}')
    command, out = [*KILN, "compile", "source", "--shapes", HINTS, "--keep", "all"], tmp_path / "out"
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment_of("a428a8f", tmp_path), check=True)
    assert (out / "real.npz").exists()  # So it is the release that wrote it.
    verified = subprocess.check_output([*KILN, "verify", out, "--baseline", source, "--json"])
    assert json.loads(verified)["models"]["dense.onnx"]["values"] == "match"
    subprocess.run([sys.executable, "-c", "import kiln; kiln.load('out')"], cwd=tmp_path, check=True)
    manifest = read_manifest(out, "dense")
    assert (manifest.source_sha256, manifest.model_id, manifest.asked) == (None, None, None)
    retrained = shutil.copytree(source, tmp_path / "retrained")
    (retrained / "weights.bin").write_bytes((source / "weights.bin").read_bytes()[::-1])
    refused = subprocess.run(
        [*KILN, "verify", out, "--baseline", retrained], capture_output=True, check=False
    )
    assert refused.returncode == 1 and b"not the model that was compiled" in refused.stderr
    compared = json.loads(subprocess.check_output([*KILN, "compare", out, out, "--json"]))
    assert (compared["same_source"], compared["differences"], compared["outputs"][0]["max_error"]) == (
        None,
        None,
        0,
    )

    (out / "tokenizer.json").write_text("[]")
    with pytest.raises(kiln.KilnError, match=r"tokenizer\.json differs from the original's"):
        kiln.compile(source, output=out)
    (out / "tokenizer.json").write_text("{}")
    subprocess.run(command, cwd=tmp_path, check=True)
    assert not (out / "real.npz").exists()
    subprocess.run([*KILN, "verify", out, "--baseline", source], check=True)
    refused = subprocess.run(
        [*KILN, "verify", out, "--baseline", retrained], capture_output=True, check=False
    )
    assert refused.returncode == 1 and b"its SHA-256 is" in refused.stderr


@pytest.mark.parametrize(("release", "options"), RELEASES.items(), ids=RELEASES)
def test_its_data_folder_and_its_artifacts(tmp_path, release, options):
    old = environment_of(release, tmp_path)
    model = save_model(tmp_path, "weights.bin")
    np.savez(tmp_path / "real.npz", pixels=PIXELS)
    parts = {"model": model, "data": tmp_path / "weights.bin", "samples": tmp_path / "real.npz"}
    files = {part: (path.name, path.read_bytes()) for part, path in parts.items()}
    with serving([*KILN, "serve"], tmp_path / "old.log", **old) as (_, http):
        fields = {"shape_hints": HINTS, "options": json.dumps(options)}
        posted = http.post("/compile", files=files, data=fields, headers={"Idempotency-Key": "first"})
        done = finish(http, posted.headers["location"])
        log = http.get(f"/jobs/{done['id']}/log").text
        waiting = http.post("/compile", files=files, data={"target": "cuda-sm_90"}).json()
    data = tmp_path / "kiln-data"
    with running([*KILN, "worker"], tmp_path / "killed.log", **old) as worker:
        (left_behind,) = eventually(lambda: list(data.glob("scratch/worker-*/lock")), 120)
        worker.kill()
    backup, stored = (data / "jobs.db").read_bytes(), set(data.glob("blobs/*/**/*"))
    with pytest.raises(SettingsError, match="is refused"):
        Store.open(Settings(data_dir=tmp_path / "stray", storage_url=str(data / "blobs")))

    with (
        serving([*KILN, "serve"], tmp_path / "new.log") as (_, http),
        kiln.Client(str(http.base_url)) as client,
    ):
        job = client.job(done["id"])
        assert (job.artifact.model_dump(), job.log()) == (done["artifact"], log)
        assert job.summary == Summary.model_validate(done["summary"])
        assert (job.data_files, job.sample_files, job.options) == (("weights.bin",), ("real.npz",), options)
        assert client.job(waiting["id"]).state == "queued" and job.report().partitions
        retry = client.compile(model, HINTS, samples=parts["samples"], idempotency_key="first", **options)
        assert retry.id == job.id
        again = http.post("/compile", files={"source_job": (None, job.id), "source_samples": (None, "all")})
        client.job(again.json()["id"]).wait()
        folder = job.download(tmp_path / "out")
    assert stored <= set(data.rglob("*")) and not left_behind.parent.exists()
    assert [path for path in (data, *data.rglob("*")) if path.stat().st_mode & 0o007] == []
    (data / "jobs.db").write_bytes(backup)
    assert Store.open(Settings(data_dir=data)).blobs.writable()
    assert read_manifest(folder).format_version == 1  # So it is the release that wrote it.
    assert_compiled_and_right(folder)
    assert verify_artifact(folder, baseline=model).values == "match"
    program = (
        "import sys, kiln, onnxruntime; kiln.autoload(); onnxruntime.InferenceSession(sys.argv[1]); "
        "kiln.load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, folder / "model.onnx"], check=True)
