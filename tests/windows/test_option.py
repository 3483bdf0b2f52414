"""The option `os`, and what an artifact says of its systems. Nothing here needs Wine."""

import json
import platform

import numpy as np
import onnxruntime
import pytest

import kiln
from kiln import artifact
from kiln.artifact import hook
from kiln.base.errors import ArtifactError, InvalidOptionsError, InvalidTargetError
from kiln.compiler import pipeline
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest
from kiln.target import Target
from tests.support import compile_artifact, model
from tests.support.folders import write

GRAPH = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


@pytest.mark.parametrize("given", ["Windows", " win ", "linux,windows", ["win64", "Linux", "windows"]])
def test_spellings_of_windows_are_one_request(given):
    assert Options.parse({"os": given}).os == ("linux", "windows")


@pytest.mark.parametrize("given", [None, "", [], "LINUX"])
def test_linux_alone_is_the_default(given):
    assert CompileRequest.parse(options={"os": given}).asked().options == {}


@pytest.mark.parametrize("given", ["macos", ["linux", "dos"], 3, {"windows": True}, [None]])
def test_another_system_is_refused(given):
    with pytest.raises(InvalidOptionsError, match="Option os cannot take"):
        Options.parse({"os": given})


@pytest.mark.parametrize("target", ["aarch64", "aarch64,aarch64-i8mm", "cuda", "cuda-sm_90"])
def test_windows_needs_an_x86_target(target):
    with pytest.raises(InvalidTargetError, match="Windows needs an x86-64 target"):
        CompileRequest.parse(target=target, options={"os": "windows"})


def test_cpu_is_refused_where_it_means_arm(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "resolve_target", lambda *_: Target.named("aarch64"))
    with pytest.raises(InvalidTargetError, match="x86-64 target, and this is aarch64"):
        compile_artifact(model(GRAPH), tmp_path, os="windows")


def test_an_earlier_manifest_serves_linux():
    earlier = json.dumps({"format_version": 1, "files": {}, "requires": {"target": "aarch64"}})
    assert artifact.Manifest.model_validate_json(earlier).requires.os == ("linux",)


def test_both_libraries_give_way_to_a_folders_own_dll(tmp_path):
    built = write(tmp_path / "built", dict.fromkeys(("model.onnx", "kernels.so", "kernels.dll"), "ours"))
    artifact.write_manifest(built, requires=artifact.HostRequirements(target="x86-64-v3"), tools={})
    folder = write(tmp_path / "folder", {"kernels.dll": "theirs"})
    moved = artifact.move_beside(artifact.Artifact(built), folder, ["kernels.dll"])
    assert [(moved / file).name for file in artifact.LIBRARY_FILES.values()] == [
        "model.kernels.so",
        "model.kernels.dll",
    ]
    assert (folder / "kernels.dll").read_text() == "theirs"
    artifact.verify_checksums(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("system", "advice"), [("windows", 'option os at "windows"'), ("macOS", "on Linux")])
def test_a_system_without_a_library_is_told_so(tmp_path, monkeypatch, system, advice):
    built = compile_artifact(model(GRAPH), tmp_path)
    assert [each.os for each in built.report.systems] == ["linux"] and not list(built.dir.glob("*.dll"))
    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", onnxruntime.InferenceSession.__init__)
    monkeypatch.setattr(hook, "SYSTEM", system)
    kiln.autoload()
    with pytest.raises(ArtifactError, match=f"no library for this system.*{advice}"):
        kiln.load(built.dir)
    with pytest.raises(RuntimeError, match=f"no library for this system.*{advice}"):
        onnxruntime.InferenceSession(built.dir / "model.onnx")
    own = onnxruntime.SessionOptions()
    own.register_custom_ops_library(str(built.dir / "kernels.so"))
    session = onnxruntime.InferenceSession(built.dir / "model.onnx", own)
    assert session.run(None, {"x": np.float32([1, -2])})[0].tolist() == [-1, 2]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="`cpu` is an Arm target here")
@pytest.mark.parametrize(("verify", "why"), [(False, "verify is false"), (True, "has no Wine")])
def test_a_dll_that_was_not_run_says_so(tmp_path, monkeypatch, verify, why):
    monkeypatch.setenv("PATH", str(tmp_path))
    built = compile_artifact(model(GRAPH), tmp_path, os="windows", verify=verify)
    linux, windows = built.report.systems
    assert linux.verified == verify and (windows.verified, windows.method) == (False, None)
    assert any(each.code == "os_not_verified" and why in each.message for each in built.report.warnings)
    manifest = artifact.verify_checksums(built.dir)
    assert manifest.requires.os == ("linux", "windows") and "kernels.dll" in manifest.files
