"""What a folder's compile takes along, and what it says of the rest."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import kiln
from kiln import artifact
from tests.support.folders import assemble, read, seal, tree, verify, write
from tests.support.service import PIXELS, save_model


def test_nothing_private_is_copied_and_each_has_its_reason(tmp_path):
    source = write(
        tmp_path / "source",
        {
            **dict.fromkeys(
                ["kiln.env", "hints.txt", ".env", "../outside/id", "kiln-data/blobs/1"], "secret"
            ),
            **dict.fromkeys(["a/1.txt", "b/2.txt", "shared/3.txt"], "public"),
            "folder": Path("../outside"),
            "file": Path("../outside/id"),
            "settings": Path("kiln.env"),
            "unhidden": Path(".env"),
            "dangling": Path("nowhere"),
            "loop": Path("loop"),
            "a/b": Path("../b"),
            "b/a": Path("../a"),
            "alias": Path("shared"),
            "alias.txt": Path("a/1.txt"),
        },
    )
    save_model(source)
    for name, arrays in {"passed": "pixels", "forgotten": "pixels", "voices": "alice"}.items():
        np.savez(source / f"{name}.npz", **{arrays: PIXELS})
    os.link(source / "passed.npz", source / "hard")
    os.mkfifo(source / "pipe")
    out = source / "out"
    for _ in range(2):
        folder = assemble(source, out, samples=source / "passed.npz", settings=[source / "hints.txt"])
    job = kiln.FolderJob(folder, {})
    assert job.copied == ("a/1.txt", "alias.txt", "alias/3.txt", "b/2.txt", "shared/3.txt", "voices.npz")
    assert job.not_copied == {
        **dict.fromkeys(["kiln.env", "hints.txt", "settings"], "Kiln's settings"),
        **dict.fromkeys(["passed.npz", "forgotten.npz", "hard"], "a sample"),
        **dict.fromkeys(["folder", "file"], "a link that leads outside the folder"),
        **dict.fromkeys(["dangling", "loop"], "a link that leads nowhere"),
        **dict.fromkeys(["a/b", "b/a"], "a link in a circle of folders"),
        "kiln-data": "a Kiln service's data",
        "unhidden": "a link to something hidden",
        ".env": "hidden",
        "pipe": "not a plain file",
        "out": "the output",
    }
    assert not job.not_copied.keys() & tree(out).keys()


def test_modes_are_kept(tmp_path):
    modes = {"notes": 0o600, "run.sh": 0o755, "fixed": 0o444, "closed/notes": 0o644}
    source, out = write(tmp_path / "source", dict.fromkeys(["m.onnx", *modes], "")), tmp_path / "out"
    for name, mode in {**modes, "": 0o755, "closed": 0o700}.items():
        (source / name).chmod(mode)
    assemble(source, out)
    assert {name: (out / name).stat().st_mode & 0o777 for name in modes} == modes
    assert (out / "closed").stat().st_mode & 0o777 == 0o700
    (out / "closed").chmod(0o755)
    assemble(source, out)
    assert (out / "closed/notes").stat().st_mode & 0o777 == 0o600
    source.chmod(0o700)
    assemble(source, tmp_path / "another")
    assert (tmp_path / "another").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "own",
    [
        ["manifest.json"],
        ["report.json", "config.pbtxt", "kiln_autoload.py"],
        ["manifest.json", "model.manifest.json", "kernels.so"],
        ["model.manifest.json", "model.report.json"],
        ["test_vectors", "report.json/1"],
        ["a.manifest.json", "a.report.json"],
    ],
)
def test_the_folders_own_files_keep_their_names(tmp_path, own):
    source = write(tmp_path / "source", {"model.onnx": "1", "a.onnx": "1", **dict.fromkeys(own, "{}")})
    for _ in range(2):
        assemble(source, out := tmp_path / "out")
        verify(out)
    assert all((out / name).read_text() == "{}" for name in own)
    assert [each.name for each in artifact.artifacts_in(out)] == ["a", "model"]
    for each in artifact.artifacts_in(out):
        assert all("compiled" in (each / file).read_text() for file in ("kernels.so", "report.json"))
    for name in own:
        (source / name).unlink()
    assemble(source, out)
    assemble(source, tmp_path / "fresh")
    assert tree(out) == tree(tmp_path / "fresh")


def test_only_an_artifacts_own_files_are_left_out(tmp_path):
    for folder, name in (("onnx", "fast"), ("earlier", "model")):
        seal(tmp_path / folder, "1", name)
    folder = read(write(tmp_path, {"onnx/model.onnx": "1", "onnx/vocab.txt": "1"}))
    assert (folder.models, folder.copies) == (("onnx/model.onnx",), ("onnx/vocab.txt",))
    assert {"earlier", "onnx/fast.onnx", "onnx/fast.test_vectors"} < folder.not_copied.keys()
    with pytest.raises(kiln.KilnError, match="compiled already"):
        read(tmp_path / "earlier")


def test_a_folder_of_links_to_models_elsewhere_names_the_cause(tmp_path):
    write(tmp_path, {"m.onnx": "1", "source/m.onnx": Path("../m.onnx")})
    with pytest.raises(kiln.KilnError, match="is a link that leads outside"):
        read(tmp_path / "source")


@pytest.mark.parametrize(
    ("others", "variant", "models", "opened"),
    [
        (["model"], None, ["model", "model_q4"], "model_q4"),
        (["model_fp16"], None, ["model_q4"], "model_q4"),
        (["model", "model_fp16"], "fp16", ["model_fp16"], "model_fp16"),
    ],
)
def test_genais_config_names_a_compiled_model(tmp_path, others, variant, models, opened):
    files = {f"{name}.onnx": "1" for name in ("model_q4", *others)}
    files["genai_config.json"] = json.dumps({"model": {"decoder": {"filename": "./model_q4.onnx"}}})
    folder = assemble(write(tmp_path / "source", files), tmp_path / "out", variant=variant)
    assert folder.models == tuple(f"{name}.onnx" for name in models) and folder.opens_in_genai
    decoder = json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["decoder"]
    assert Path(decoder["filename"]) == Path(f"{opened}.onnx")
    assert decoder["session_options"] == {"custom_ops_library": f"{opened}.kernels.so"}


@pytest.mark.parametrize(("system", "library"), [("windows", "kernels.dll"), ("linux", "kernels.so")])
def test_genais_config_names_this_systems_library(tmp_path, monkeypatch, system, library):
    monkeypatch.setattr("kiln.folder.model_folder._SYSTEM", system)
    files = {"model.onnx": "1", "genai_config.json": '{"model": {"decoder": {"filename": "model.onnx"}}}'}

    def place(member, folder):
        seal(write(folder, {"kernels.dll": "code"}), "compiled")

    assemble(write(tmp_path / "source", files), tmp_path / "out", place)
    decoder = json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["decoder"]
    assert decoder["session_options"] == {"custom_ops_library": library}
