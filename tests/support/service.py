"""A small model, and real Kiln processes to send it to."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import numpy as np
import onnx
import onnxruntime

from kiln import artifact
from kiln.spec.report import Report

KILN = (sys.executable, "-m", "kiln")
HINTS = "pixels:4x16"
KEEP_ALL = '{"keep": "all"}'

_RANDOM = np.random.default_rng(0)
WEIGHTS = _RANDOM.standard_normal((16, 32), np.float32)
PIXELS = _RANDOM.standard_normal((4, 16), np.float32)


def save_model(folder, location=None):
    """Write relu(pixels @ WEIGHTS), with the weights in the external file `location` if one is given."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 20]>
        dense (float[rows, 16] pixels) => (float[rows, 32] scores) {
            product = MatMul(pixels, weights)
            scores = Relu(product)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    (folder / (location or "dense.onnx")).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "dense.onnx", save_as_external_data=bool(location), location=location)
    return folder / "dense.onnx"


def assert_compiled_and_right(folder):
    report = Report.model_validate_json((folder / "report.json").read_bytes())
    assert len(report.partitions) == 1, report.fallback_nodes
    assert not report.fallback_nodes
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / "kernels.so"))
    (scores,) = onnxruntime.InferenceSession(folder / "model.onnx", options).run(None, {"pixels": PIXELS})
    np.testing.assert_allclose(scores, np.maximum(PIXELS @ WEIGHTS, 0), rtol=1e-5, atol=1e-5)


def submit(http, model, parts=(), **fields):
    files = [("model", (model.name, model.read_bytes())), *parts]
    response = http.post("/compile", files=files, data={"shape_hints": HINTS, "options": KEEP_ALL} | fields)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def finish(http, location):
    return http.get(location, params={"wait": 120}).json()


def assert_job_gives_right_artifact(http, location, folder):
    job = finish(http, location)
    assert job["state"] == "succeeded", (job["error"], http.get(f"{location}/log").text)
    (folder / "artifact.zip").write_bytes(http.get(job["artifact"]["url"]).content)
    artifact.unpack(folder / "artifact.zip", folder / "out")
    assert_compiled_and_right(folder / "out")
    return job


def eventually(probe, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s: {probe}"
        time.sleep(0.02)
    return result


@contextmanager
def running(command, log, **environment):
    """Run a process in the log's folder, and stop it afterwards."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, cwd=log.parent, env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()
        print(log.read_text())  # pytest shows it if the test failed.


@contextmanager
def serving(command, log, port=0, **environment):
    """Run `kiln serve` or `kiln api` on loopback. Port 0 is a free one. Yields the process and a client."""
    with running([*command, "--host", "127.0.0.1", "--port", str(port)], log, **environment) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on (http://\S+:\d+)\D", log.read_text())

        with httpx2.Client(base_url=eventually(address)[1], timeout=130, trust_env=False) as http:
            yield process, http


def live_processes():
    """The id, parent and group of each process that has not ended."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, group = path.read_text().rpartition(")")[2].split()[:3]
            if state != "Z":
                yield int(path.parent.name), int(parent), int(group)


def group_members(leader):
    return [pid for pid, _, group in live_processes() if group == leader]
