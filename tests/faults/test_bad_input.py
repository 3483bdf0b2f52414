"""What people send by mistake gets a refusal that names the cause, from a real API and worker."""

import gzip
import io
import pickle
import tarfile
import zipfile

import onnx
import onnxruntime
import pytest

from tests.support.service import WEIGHTS, finish, save_model

pytestmark = pytest.mark.faults

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 2048\n"


def refusal(service, *files, **fields):
    answer = service.post("/compile", files=list(files), data=fields)
    error = finish(service, answer.headers["location"])["error"] if answer.is_success else answer.json()
    message = error.get("message") or error["detail"]
    assert error["code"].startswith("invalid_") and "/scratch/" not in message, error
    return message


def tarred(model):
    with tarfile.open(model.with_suffix(".tar"), "w") as archive:
        archive.add(model, model.name)
    return model.with_suffix(".tar").read_bytes()


def in_ort_format(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(model.with_suffix(".ort"))
    onnxruntime.InferenceSession(model, options)
    return model.with_suffix(".ort").read_bytes()


KINDS = {
    "gzip": lambda model: gzip.compress(model.read_bytes()),
    "tar": tarred,
    ".ort": in_ort_format,
    "safetensors": lambda _: (9).to_bytes(8, "little") + b'{"a": {}}',
    "pickle": lambda _: pickle.dumps({"weights": WEIGHTS}),
    "HTML": lambda _: b"\n<!DOCTYPE html>\n<html><body>model.onnx at main</body></html>",
    "LFS": lambda _: LFS_POINTER,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_another_kind_is_named(service, model, kind):
    assert kind in refusal(service, ("model", ("model.onnx", KINDS[kind](model))))


def test_data_that_is_a_pointer_or_lies_below_the_model(service, tmp_path):
    model = save_model(tmp_path, "w.bin").read_bytes()
    assert "git lfs pull" in refusal(service, ("model", ("m.onnx", model)), ("data", ("w.bin", LFS_POINTER)))
    below = save_model(tmp_path, "m.onnx/w.bin").read_bytes()
    for name in ("w.bin", "m.onnx/w.bin"):
        assert "m.onnx" in refusal(service, ("model", ("m.onnx", below)), ("data", (name, WEIGHTS.tobytes())))


@pytest.mark.parametrize("name", [b"pixels", b"w.bin"])
def test_a_name_that_is_not_utf_8(service, tmp_path, name):
    model = save_model(tmp_path, "w.bin").read_bytes().replace(name, b"\xff" + name[1:])
    assert onnx.load_from_string(model).graph.node
    assert "not UTF-8" in refusal(
        service, ("model", ("m.onnx", model)), ("data", ("w.bin", WEIGHTS.tobytes()))
    )


@pytest.mark.parametrize("depth", [50, 330, 500, 900, 5000])
@pytest.mark.parametrize("part", ["shape_hints", "options"])
def test_deep_nesting(service, model, part, depth):
    for opening, closing in (('{"profiles":', "}"), ("[", "]")):
        nested = f'{{"profiles": {opening * depth}1{closing * depth}}}'
        assert refusal(service, ("model", ("m.onnx", model.read_bytes())), **{part: nested})


@pytest.mark.parametrize(
    "header", [b"{'descr': '<f4', (((", b"{[]: 1}", b"{'descr': (), 'fortran_order': False, 'shape': (1,)}"]
)
def test_a_damaged_npy_header(service, model, header):
    sample = io.BytesIO()
    with zipfile.ZipFile(sample, "w") as archive:
        archive.writestr("pixels.npy", b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header)
    files = ("model", ("m.onnx", model.read_bytes())), ("samples", ("s.npz", sample.getvalue()))
    assert "not an .npz of plain arrays" in refusal(service, *files)
