"""What `kiln` exports, against a real service."""

import gc
import logging
import resource
import shutil
import subprocess
import sys
import uuid

import numpy as np
import onnx
import onnxruntime
import pytest

import kiln
from tests.support import model as parse_model
from tests.support.relay import relaying
from tests.support.service import HINTS, PIXELS, WEIGHTS, assert_compiled_and_right, save_model

UNSERVED = "cuda-sm_121"  # so that the job stays queued


@pytest.fixture
def client(service):
    with kiln.Client(str(service.base_url)) as client:
        yield client


@pytest.fixture
def relay(service):
    with relaying(service.base_url) as relay:
        yield relay


@pytest.fixture
def relayed(relay):
    with kiln.Client(relay.url, retry_seconds=0.5) as client:
        yield client


def one_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Later tests fork.
    return options


def refusal(call):
    with pytest.raises(kiln.KilnError) as caught:
        call()
    return caught.value.code, caught.value.message


def test_the_public_names_import_no_tvm():
    script = "import sys, kiln; [getattr(kiln, name) for name in kiln.__all__]; print('tvm' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_job_goes_from_upload_to_session(client, tmp_path):
    model, seen = save_model(tmp_path, "weights/dense.bin"), {}
    np.savez(tmp_path / "real.npz", pixels=PIXELS)
    job = client.compile(
        str(model), {"rows": 4}, samples=tmp_path / "real.npz", keep="all", progress=seen.__setitem__
    )
    client.close()
    assert job.wait() is job
    assert (job.state, job.summary.verified, job.model_name) == ("succeeded", "model", "dense.onnx")
    assert job.summary == job.report().summary
    assert "Stage build" in job.log()
    assert job.cancel().state == "succeeded"
    assert_compiled_and_right(job.download(tmp_path / "a/b", progress=seen.__setitem__))
    assert seen == {"upload": 1, "download": 1}
    assert not list((tmp_path / "a/b").glob(".*"))


def test_a_download_is_as_private_as_the_model_and_spares_an_edited_file(client, model, tmp_path):
    model.chmod(0o640)
    job, out = client.compile(model, HINTS, keep="all"), tmp_path / "out"
    assert job.download(out) and not any(path.stat().st_mode & 0o007 for path in out.rglob("*.*"))
    (out / "config.pbtxt").write_text("mine")
    assert "config.pbtxt has changed" in refusal(lambda: client.job(job.id).download(out))[1]
    assert (out / "config.pbtxt").read_text() == "mine" and not list(out.glob(".*"))


def test_more_data_files_than_may_be_open(client, tmp_path):
    names = [f"w{n}" for n in range(120)]
    text = f"g (float[4] x) => (float[4] y) {{ y = Sum(x, {', '.join(names)}) }}"
    network = parse_model(text, initializers=dict.fromkeys(names, np.ones(4, np.float32)))
    onnx.save(
        network,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    script = "import kiln, sys; print(kiln.Client(sys.argv[1]).compile(sys.argv[2]).wait().state)"
    output = subprocess.check_output(
        [sys.executable, "-c", script, client.url, tmp_path / "m.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert output == b"succeeded\n"
    (tmp_path / "w7").unlink()
    code, message = refusal(lambda: client.compile(tmp_path / "m.onnx"))
    assert (code, "w7' does not exist" in message) == ("invalid_model", True)


def test_waiting_times_out_and_cancelling_ends_it(client, model):
    label = uuid.uuid4().hex
    job = client.compile(model, target=UNSERVED, model_id=label)
    code, message = refusal(lambda: job.wait(0.05))
    assert (code, UNSERVED in message) == ("wait_timeout", True)
    assert [each.id for each in client.jobs(state="queued", model_id=label)] == [job.id]
    assert client.job(job.id).cancel().state == "cancelled"
    assert refusal(job.report)[0] == "cancelled"


def test_errors_keep_their_codes(client, model, tmp_path):
    assert refusal(lambda: client.compile(model, kep="all")) == (
        "invalid_options",
        "Unknown option 'kep'. Did you mean 'keep'?",
    )
    assert (
        refusal(lambda: client.compile(model, "pixel:4x16").download(tmp_path / "out"))[0]
        == "invalid_shape_hints"
    )
    assert not (tmp_path / "out").exists()
    assert "ports end" in refusal(lambda: kiln.Client("localhost:80000"))[1]
    for job_id in ("nothing", "", "..", "../limits", "a?b#c"):
        assert refusal(lambda job_id=job_id: client.job(job_id))[0] in ("job_not_found", "not_found")


def test_a_lost_answer_makes_no_second_job(client, relay, relayed, model):
    label = uuid.uuid4().hex
    relay.alter = lambda request, offset, chunk: chunk if len(relay.requests) > 2 else None
    job = relayed.compile(model, target=UNSERVED, model_id=label)
    assert len(relay.requests) == 3
    assert [each.cancel().id for each in client.jobs(model_id=label)] == [job.id]


def test_a_download_goes_on_after_every_break(relay, relayed, model, tmp_path):
    job = relayed.compile(model, HINTS, keep="all").wait()
    relay.alter = lambda request, offset, chunk: chunk if offset < job.artifact.size // 3 else None
    assert_compiled_and_right(job.download(tmp_path / "out"))
    assert sum(b"range: bytes=" in request.lower() for request in relay.requests) >= 1


def test_a_later_download_takes_up_an_earlier_one(relay, relayed, model, tmp_path):
    job, out = relayed.compile(model, HINTS, keep="all").wait(), tmp_path / "out"
    relay.alter = lambda request, offset, chunk: None if offset > 5000 or b"Range" in request else chunk
    assert refusal(lambda: job.download(out))[0] == "server_unreachable"
    [partial] = out.iterdir()
    size, relay.alter = partial.stat().st_size, lambda request, offset, chunk: chunk
    assert_compiled_and_right(job.download(out))
    assert f"bytes={size}-".encode() in relay.requests[-1]
    assert not partial.exists()


def test_an_altered_download_is_refused(relay, relayed, model, tmp_path):
    job = relayed.compile(model, HINTS, keep="all").wait()
    relay.alter = lambda request, offset, chunk: chunk.replace(b"pixels", b"Pixels")
    code, message = refusal(lambda: job.download(tmp_path / "out"))
    assert (code, "SHA-256" in message) == ("invalid_artifact", True)
    assert not (tmp_path / "out").exists()


def test_load_gives_what_is_in_the_folder_now(client, model, tmp_path):
    other = onnx.load(model)
    other.graph.node[1].op_type = "Neg"
    onnx.save(other, tmp_path / "other.onnx")
    first, second = (client.compile(path, HINTS, keep="all") for path in (model, tmp_path / "other.onnx"))
    out, product = tmp_path / "out", PIXELS @ WEIGHTS
    sessions = [(kiln.load(first.download(out), one_thread()), np.maximum(product, 0))]
    sessions.append((kiln.load(second.download(out), one_thread()), -product))
    shutil.copytree(first.download(tmp_path / "aside"), out, dirs_exist_ok=True)  # This overwrites in place.
    sessions.append((kiln.load(str(out), one_thread()), np.maximum(product, 0)))
    for session, expected in sessions:
        np.testing.assert_allclose(session.run(None, {"pixels": PIXELS})[0], expected, rtol=1e-5, atol=1e-5)
    (out / "kernels.so").write_bytes((out / "kernels.so").read_bytes()[:4096])
    assert refusal(lambda: kiln.load(out))[0] == refusal(lambda: kiln.load(tmp_path))[0] == "invalid_artifact"


def test_a_local_compile_serves_the_same_script(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kiln")
    stages = []
    job = kiln.compile(model, HINTS, keep="all", progress=lambda stage, share: stages.append(stage))
    assert job.wait().summary == job.report().summary
    assert {"load", "build", "check"} <= set(stages)
    assert "Stage build" in caplog.text
    assert_compiled_and_right(job.download(tmp_path / "out"))
    session, temporary = kiln.load(job, one_thread()), job.directory
    del job
    gc.collect()
    assert not temporary.exists()
    np.testing.assert_allclose(
        session.run(None, {"pixels": PIXELS})[0], np.maximum(PIXELS @ WEIGHTS, 0), atol=1e-5
    )


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("raise ImportError('no TVM')", "internal_error", "Traceback"),
        ("raise OSError(28, 'No space left')", "storage_failed", "No space left"),
        ("raise MemoryError", "out_of_memory", "smaller shapes"),
        ("import os; os.write(2, b'last words'); os._exit(3)", "compiler_crashed", "last words"),
    ],
)
def test_a_local_compile_says_how_its_child_failed(model, tmp_path, monkeypatch, fault, code, words):
    (tmp_path / "onnxruntime.py").write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    found, message = refusal(lambda: kiln.compile(model))
    assert (found, words in message) == (code, True), message


def test_a_local_compile_keeps_its_deadline(model, tmp_path):
    code, _ = refusal(lambda: kiln.compile(model, output=tmp_path / "a/b", timeout_seconds=0.01))
    assert code == "deadline_exceeded"
    assert not (tmp_path / "a").exists()
