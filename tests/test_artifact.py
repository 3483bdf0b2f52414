import hashlib
import json
import math
import os
import zipfile

import pytest

from kiln.artifact import HostRequirements, ShapeRange, pack, unpack, verify_checksums, write_manifest
from kiln.base.errors import ArtifactError
from kiln.base.file_names import suits_windows
from kiln.spec.report import Check, FallbackNode, Report, Summary

FILES = {"model.onnx": b"graph", "kernels.so": b"machine code", "debug/lowered.txt": b"ir"}


def zipped(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    ranges = {"batch": ShapeRange(min=1, max=8)}
    write_manifest(
        folder, requires=HostRequirements(target="aarch64"), tools={"kiln": "1"}, shape_ranges=ranges
    )
    pack(folder, folder.with_suffix(".zip"))
    return folder.with_suffix(".zip")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "manifest.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_files_and_manifest_survive_the_zip(tmp_path):
    manifest = unpack(zipped(tmp_path / "built"), tmp_path / "new" / "out")
    assert contents(tmp_path / "new" / "out") == FILES
    assert manifest.files["model.onnx"].sha256 == hashlib.sha256(b"graph").hexdigest()
    assert (manifest.requires.target, manifest.shape_ranges["batch"].max) == ("aarch64", 8)
    assert manifest.format_version == 2


def test_file_times_do_not_change_the_zip(tmp_path):
    first = zipped(tmp_path / "built")
    os.utime(tmp_path / "built" / "model.onnx", (1e9, 1e9))
    pack(tmp_path / "built", tmp_path / "second.zip")
    assert first.read_bytes() == (tmp_path / "second.zip").read_bytes()


def test_a_new_artifact_replaces_the_old_without_writing_into_its_files(tmp_path):
    out = tmp_path / "out"
    unpack(zipped(tmp_path / "old"), out)
    (out / "notes.txt").write_bytes(b"mine")
    newer = {"model.onnx": b"graph 2", "kernels.so": b"faster code"}
    with (out / "kernels.so").open("rb") as loaded:
        unpack(zipped(tmp_path / "new", newer), out)
        assert loaded.read() == b"machine code"
    assert contents(out) == {**newer, "notes.txt": b"mine"}


def test_the_callers_own_model_is_not_overwritten(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "model.onnx").write_bytes(b"the original")
    with pytest.raises(ArtifactError, match=r"model\.onnx exists"):
        unpack(zipped(tmp_path / "built"), out)
    assert contents(out) == {"model.onnx": b"the original"}


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: data.replace(b"graph", b"grapH")])
def test_a_damaged_download_leaves_the_earlier_artifact(tmp_path, damage):
    archive = zipped(tmp_path / "built")
    unpack(archive, tmp_path / "out")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(ArtifactError, match="not a whole artifact"):
        unpack(archive, tmp_path / "out")
    assert contents(tmp_path / "out") == FILES


def test_changed_and_missing_files_are_named(tmp_path):
    built = tmp_path / "built"
    zipped(built)
    (built / "model.onnx").write_bytes(b"grapH")
    with pytest.raises(ArtifactError, match=r"'model\.onnx' does not match"):
        verify_checksums(built)
    (built / "kernels.so").unlink()
    with pytest.raises(ArtifactError, match=r"lacks 'kernels\.so'"):
        verify_checksums(built)
    with pytest.raises(ArtifactError, match="has no manifest"):
        verify_checksums(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 99, "files": "reshaped"}, "Upgrade Kiln"),
        ({"files": {"../outside": {"size": 0, "sha256": ""}}}, "inside the artifact"),
    ],
)
def test_an_unusable_manifest_is_refused(tmp_path, change, cause):
    manifest = {"format_version": 1, "requires": {"target": "aarch64"}, **change}
    with zipfile.ZipFile(tmp_path / "artifact.zip", "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
    with pytest.raises(ArtifactError, match=cause):
        unpack(tmp_path / "artifact.zip", tmp_path / "out")


def test_a_report_is_strict_json_and_tolerates_newer_fields():
    report = Report(
        summary=Summary(verified="model", max_error=math.inf),
        fallback_nodes=[FallbackNode(name="rnn", op_type="LSTM", position=3, reason="No rule lowers it.")],
        checks=[Check(dimensions={"n": 2}, input_shapes={"x": (2, 3)}, max_error=1e-6)],
    )
    document = json.loads(report.model_dump_json(), parse_constant=pytest.fail)
    assert Report.model_validate({**document, "added_later": 1}) == report


def test_names_that_windows_would_misread_are_known():
    misread = [
        "..\\x",
        "\\\\host\\x",
        "C:x",
        "a:stream",
        "a/NUL",
        "com1.onnx",
        "aux .bin",
        "a./b",
        "a ",
        "a?",
    ]
    assert not any(map(suits_windows, misread))
    assert all(map(suits_windows, ["a b/console.onnx", ".hidden", "com10", "model.nul", "\u6a21\u578b.onnx"]))
