"""Folders of models, on this host and through a server, and the hook that loads them."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import kiln
from kiln.folder import read_source
from kiln.folder.variants import choose_models
from kiln.spec.hints import Extent
from kiln.spec.options import Options
from tests.support import model
from tests.support.graphs import normal
from tests.support.service import KILN

FEEDS = {"encoder": {"sound": normal(2, 600)}, "decoder": {"state": normal(3, 600)}}
GENAI = {"model": {"decoder": {"filename": "onnx/decoder.onnx", "session_options": {"log_id": "é"}}}}


def save(path, name, dimension, seed):
    text = f"g (float[{dimension}, 600] {name}) => (float[{dimension}, 600] y) {{ y = MatMul({name}, w) }}"
    graph = model(text, initializers={"w": normal(600, 600, seed=seed)})
    onnx.save(graph, path, save_as_external_data=True, location=f"{path.name}_data")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    (folder := repository / "snapshots/abc").mkdir(parents=True)
    for name in ("onnx", ".git", "1_Pooling"):
        (folder / name).mkdir()
    save(folder / "onnx/encoder.onnx", "sound", "frames", 1)
    save(folder / "onnx/decoder.onnx", "state", "tokens", 2)
    save(folder / "onnx/decoder_q4.onnx", "state", "tokens", 3)
    # As in a hub's cache.
    (blob := repository / "blobs/1234").parent.mkdir()
    (folder / "onnx/encoder.onnx_data").rename(blob)
    (folder / "onnx/encoder.onnx_data").symlink_to(blob)
    for name in ("tokenizer.json", "1_Pooling/config.json", ".git/HEAD"):
        (folder / name).write_text(name)
    (folder / "genai_config.json").write_text(json.dumps(GENAI))
    return folder


@pytest.fixture(scope="module")
def compiled(original, tmp_path_factory):
    return kiln.compile(original, "frames=1..4", keep="all", output=tmp_path_factory.mktemp("compiled"))


def assert_is_the_original_compiled(folder, original):
    assert sorted(path.name for path in folder.rglob("*.onnx")) == ["decoder.onnx", "encoder.onnx"]
    assert not list(folder.rglob("*.onnx_data")) and not list(folder.rglob(".*"))
    assert (folder / "1_Pooling/config.json").read_text() == "1_Pooling/config.json"
    options = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]["session_options"]
    assert options == {"log_id": "é", "custom_ops_library": "onnx/decoder.kernels.so"}
    for name, feeds in FEEDS.items():
        weights = np.fromfile(original / f"onnx/{name}.onnx_data", np.float32).reshape(600, 600)
        (found,) = kiln.load(folder / f"onnx/{name}.onnx").run(None, feeds)
        np.testing.assert_allclose(found, next(iter(feeds.values())) @ weights, atol=1e-3)


def test_a_folder_comes_back_in_its_own_layout(compiled, original, tmp_path):
    reports = compiled.reports()
    assert [len(report.partitions) for report in reports.values()] == [1, 1]
    assert_is_the_original_compiled(compiled.directory, original)
    assert_is_the_original_compiled(compiled.download(tmp_path / "copy"), original)
    with pytest.raises(kiln.KilnError, match="several artifacts"):
        kiln.load(compiled.directory / "onnx")


@pytest.mark.slow
def test_a_server_gives_the_same_and_a_later_compile_replaces_it(service, original, tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run([*KILN, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    compile_ = ("compile", original, "--server", str(service.base_url), "--keep", "all")
    assert "onnx/decoder_q4.onnx (not chosen; --variant" in run(*compile_)
    assert_is_the_original_compiled(tmp_path / "out", original)
    (tmp_path / "out/notes.txt").write_text("mine")
    with kiln.Client(str(service.base_url)) as client:
        client.compile(original, variant="Q4", only="dec*", keep="all").wait().download(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").rglob("*.onnx")] == ["decoder_q4.onnx"]
    assert not list((tmp_path / "out").rglob("encoder*.*so")) and (tmp_path / "out/notes.txt").exists()
    assert "decoder_q4.kernels.so" in (tmp_path / "out/genai_config.json").read_text()
    verified = json.loads(run("verify", "out", "--baseline", original, "--json"))["models"]
    assert verified["onnx/decoder_q4.onnx"]["values"] == "match"
    (tmp_path / "out/tokenizer.json").unlink()
    assert "lacks ['tokenizer.json']" in run("verify", "out", status=1)


def test_the_hook_needs_only_onnx_runtime(compiled, original, tmp_path):
    shutil.copy(compiled.directory / "onnx/kiln_autoload.py", tmp_path)
    program = """if True:
        import sys, pathlib, numpy, pytest
        sys.modules["kiln"] = sys.modules["onnx"] = None
        from onnxruntime import InferenceSession as Early, SessionOptions
        class Own(Early): pass
        import kiln_autoload
        kiln_autoload.autoload()
        folder, shared = pathlib.Path(sys.argv[1]), SessionOptions()
        shared.intra_op_num_threads = 1
        shared.add_session_config_entry("session.force_spinning_stop", "1")
        sessions = [
            Early(folder / "encoder.onnx", shared),
            Own(str(folder / "decoder.onnx"), sess_options=shared, providers=["CPUExecutionProvider"]),
            Early(path_or_bytes=folder / "encoder.onnx", sess_options=shared),
            Early(folder / "encoder.onnx"),
            Early(sys.argv[2], shared),
        ]
        for session in sessions:
            session.set_providers(["CPUExecutionProvider"])
            session.run(None, {session.get_inputs()[0].name: numpy.ones((1, 600), "f")})
        own = sessions[0].get_session_options()
        assert own.intra_op_num_threads == 1 and own.get_session_config_entry("session.force_spinning_stop")
        with pytest.raises(Exception, match="not a registered function"):
            Early((folder / "encoder.onnx").read_bytes(), shared)"""
    paths = [compiled.directory / "onnx", original / "onnx/decoder.onnx"]
    subprocess.run([sys.executable, "-c", program, *paths], cwd=tmp_path, check=True)


def test_kiln_has_the_hook_too(compiled, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", onnxruntime.InferenceSession.__init__)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with pytest.raises(Exception, match="not a registered function"):
        onnxruntime.InferenceSession(compiled.directory / "onnx/encoder.onnx", options)
    kiln.autoload()
    assert onnxruntime.InferenceSession(compiled.directory / "onnx/encoder.onnx", options).run(
        None, FEEDS["encoder"]
    )


def test_hints_samples_and_logs_go_to_the_models_that_have_their_names(
    compiled, original, tmp_path, monkeypatch
):
    def asked(shapes, samples=()):
        members = read_source(original, shapes, None, samples, Options()).members
        return [(each.submission.request.shape_hints, len(each.submission.samples)) for each in members]

    np.savez(tmp_path / "sample.npz", **FEEDS["encoder"])
    assert asked("tokens=5", tmp_path / "sample.npz") == [({"tokens": Extent.fixed(5)}, 0), ({}, 1)]
    monkeypatch.setenv("KILN_SHAPE_LOG", str(tmp_path / "log"))
    for name, feeds in FEEDS.items():
        kiln.load(compiled.directory / f"onnx/{name}.onnx").run(None, feeds)
    assert asked(tmp_path / "log") == [({"tokens": Extent.fixed(3)}, 0), ({"frames": Extent.fixed(2)}, 0)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shapes": "frame=3"}, "Did you mean 'frames'"),
        ({"variant": "q8"}, "Choose from .*q4"),
        ({"only": "vision"}, "No model matches"),
        ({"name": "x"}, "keep their own names"),
        ({"blocklist_nodes": ["nowhere"]}, "^onnx/decoder.onnx: "),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(original, tmp_path, arguments, cause):
    with pytest.raises(kiln.KilnError, match=cause):
        kiln.compile(original, output=tmp_path / "out", **arguments)
    assert not os.listdir(tmp_path)


def test_no_original_is_overwritten(compiled, original, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    for source, output, cause in [
        (original, original, "cannot replace the original"),
        (original, tmp_path, "tokenizer.json exists"),
        (compiled, tmp_path / "again", "compiled already"),
    ]:
        with pytest.raises(kiln.KilnError, match=cause):
            kiln.compile(source, output=output)


@pytest.mark.slow
def test_a_private_model_beside_files_that_are_named_like_its_artifacts(tmp_path):
    (source := tmp_path / "source").mkdir()
    save(source / "model.onnx", "sound", "frames", 1)
    os.link(source / "model.onnx_data", tmp_path / "hard link")
    (source / "model.onnx_data").chmod(0o600)
    own = ("manifest.json", "report.json", "config.pbtxt", "kernels.so")
    for name in own:
        (source / name).write_text("{}")
    np.savez(source / "real.npz", **FEEDS["encoder"])
    (source / "hints.txt").write_text("frames=1..4")

    def run(*arguments):
        return json.loads(subprocess.check_output([*KILN, *arguments, "--json"], cwd=tmp_path))

    samples = ("--samples", "source/real.npz")
    listed = run("compile", "source", *samples, "--shapes", "@source/hints.txt", "--keep", "all")
    out = tmp_path / "out"
    assert listed["copied"] == sorted(own) and all((out / name).read_text() == "{}" for name in own)
    assert listed["not_copied"].keys() == {"hints.txt", "model.onnx_data", "real.npz"}
    assert len(listed["models"]["model.onnx"]["partitions"]) == 1
    assert not any(path.stat().st_mode & 0o077 for path in out.glob("model.*") if path.is_file())
    assert "/model.kernels.so" in (out / "model.config.pbtxt").read_text()
    verified = run("verify", "out", "--baseline", "source", *samples)["models"]["model.onnx"]
    assert verified["values"] == "match" and verified["vectors"] and verified["checks"]
    assert run("explain", "source/model.onnx")["partitions"]
    weights = np.fromfile(source / "model.onnx_data", np.float32).reshape(600, 600)
    (found,) = kiln.load(out).run(None, FEEDS["encoder"])
    np.testing.assert_allclose(found, FEEDS["encoder"]["sound"] @ weights, atol=1e-3)


HUB = [f"onnx/{name}.onnx" for name in ("model", "model_q4", "model_q4f16", "model_qint8_avx512", "model_O2")]


@pytest.mark.parametrize(
    ("files", "variant", "chosen"),
    [
        (HUB, None, ["model"]),
        *((HUB, spelling, ["model_q4"]) for spelling in ("q4", " _Q4", "model_q4", "model_q4.onnx")),
        (HUB, "qint8_avx512", ["model_qint8_avx512"]),
        (["model_optimized.onnx"], None, ["model_optimized"]),
        (["a.onnx", "a.int8.onnx", "a_with_past.onnx"], "int8", ["a.int8", "a_with_past"]),
        *(
            (names, None, sorted(name.removesuffix(".onnx") for name in names))
            for names in (
                ["whisper_fp32_encoder.onnx", "whisper_fp32_decoder.onnx"],
                ["vae.onnx", "vae_quant_conv.onnx", "vae_conv.onnx"],
                ["facebook.onnx", "facebook_opt_125m.onnx"],
                ["stage_fp16_0.onnx", "stage_fp16_1.onnx"],
                ["a.fp16.onnx", "a_fp16.onnx"],
            )
        ),
        (["w_fp32_enc.onnx", "w_int8_enc.onnx", "w_fp32_dec.onnx"], None, ["w_fp32_dec", "w_fp32_enc"]),
        (["w_fp32_enc.onnx", "w_int8_enc.onnx", "w_fp32_dec.onnx"], "int8", ["w_fp32_dec", "w_int8_enc"]),
        (["m.onnx", "m_uint8f16.onnx", "m_q8f16.onnx", "m_qint8_avx512_vnni.onnx"], None, ["m"]),
        (["m.onnx", "m_int8_mine.onnx"], "int8_mine", ["m_int8_mine"]),
        (["en_US-amy-low.onnx", "en_US-amy-medium.onnx"], None, ["en_US-amy-low", "en_US-amy-medium"]),
    ],
)
def test_one_variant_of_each_model_is_chosen(files, variant, chosen):
    assert [
        os.path.basename(file).removesuffix(".onnx") for file in choose_models(files, variant, [])
    ] == chosen
