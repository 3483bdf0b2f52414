"""An output folder loses nothing of its owner's, and is wholly old or wholly new."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import filelock  # noqa: F401  (A process that has dropped its privileges may not be able to import it.)
import pytest

import kiln
from kiln import artifact
from kiln.cli.interruption import saying_what_is_left
from tests.support.folders import assemble, place, seal, tree, verify, write

FORK = multiprocessing.get_context("fork")
OLD = {"onnx/a.onnx": "1", "b.onnx": "1", "same.txt": "same", "gone/x": "1", "turns": "1", "back/x": "1"}
NEW = {"onnx/a.onnx": "2", "b.onnx": "2", "same.txt": "same", "come/x": "2", "turns/x": "2", "back": "2"}
NOBODY = 65534
STRIDES = [11, pytest.param(1, marks=pytest.mark.faults)]


def in_a_process(work):
    process = FORK.Process(target=work)
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode


def at_step(number, folder, fault):
    """Call `fault` before this process's nth change to the folder's own files, or to its clean-up."""
    steps = itertools.count()

    def hook(event, arguments):
        is_change = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree")
        paths = [str(each) for each in arguments if str(each).startswith(str(folder))]
        if is_change and any("install.tmp/tmp" not in each for each in paths) and next(steps) == number:
            fault()

    sys.addaudithook(hook)


@pytest.fixture
def versions(tmp_path):
    """The new source, and the old and the new result."""
    for name, files in (("old", OLD), ("new", NEW)):
        assemble(write(tmp_path / f"{name} source", files), write(tmp_path / name, {"notes/mine": "mine"}))
    (tmp_path / "old/gone").chmod(0o750)
    return tmp_path / "new source", tmp_path / "old", tmp_path / "new"


@pytest.mark.parametrize("stride", STRIDES)
def test_a_kill_at_any_step_is_seen_and_mended(versions, tmp_path, stride):
    source, old, new = versions
    seen = set()
    for step in itertools.count(0, stride):
        out = shutil.copytree(old, tmp_path / str(step))

        def killed(number, out=out):
            at_step(number, out, lambda: os.kill(os.getpid(), signal.SIGKILL))
            assemble(source, out)

        if in_a_process(lambda step=step: killed(step)) == 0:
            break
        visible = {name: entry for name, entry in tree(out).items() if not name.startswith(".kiln-")}
        state = "old" if visible == tree(old) else "new" if visible == tree(new) else "mixed"
        seen.add(state)
        if state == "mixed":
            for check, path in itertools.product((verify, artifact.locate), ("", "onnx/a.onnx", "b.onnx")):
                with pytest.raises(kiln.KilnError, match="half replaced"):
                    check(out / path)
            in_a_process(lambda step=step: killed(1 + step // 2))  # while it rolls back
            with artifact.taking_turn(out):
                pass
            assert tree(out) == tree(old)
        assemble(source, out)
        assert tree(out) == tree(new)
    assert "mixed" in seen and (stride > 1 or seen == {"old", "mixed", "new"})


@pytest.mark.parametrize("fault", [KeyboardInterrupt, PermissionError])
@pytest.mark.parametrize("stride", STRIDES)
def test_after_a_fault_at_any_step_the_message_is_true(versions, tmp_path, fault, stride):
    source, old, new = versions
    outcomes = set()
    for step in itertools.count(2, stride):  # The first two make a folder that is there.
        out = shutil.copytree(old, tmp_path / str(step))

        def stopped(step=step, out=out):
            def fail():
                raise fault

            at_step(step, out, fail)
            try:
                with saying_what_is_left(out):
                    assemble(source, out)
            except (kiln.KilnError, OSError) as error:
                sys.exit(11 if "had changed" in str(error) else 10)

        if (status := in_a_process(stopped)) == 0 or (fault is PermissionError and (out / "come").exists()):
            break
        assert tree(out) == tree({10: old, 11: new}[status]), step
        outcomes.add(status)
    assert step > 30 and (stride > 1 or (11 in outcomes) == (fault is KeyboardInterrupt))


def test_what_is_put_there_after_a_kill_stays(versions):
    source, out, _ = versions

    def killed():
        at_step(20, out, lambda: os.kill(os.getpid(), signal.SIGKILL))
        assemble(source, out)

    in_a_process(killed)
    assert artifact.is_half_replaced(out) and not artifact.is_half_replaced(out / "notes")
    write(out, {"b.onnx": "mine"})
    with pytest.raises(kiln.KilnError, match=r"b\.onnx has changed"):
        assemble(source, out)
    assert (out / "b.onnx").read_text() == "mine"


@pytest.mark.parametrize("is_so_from_the_start", [True, False])
def test_a_read_only_subfolder_leaves_all_as_it_was(is_so_from_the_start):
    def work(home):
        if os.getuid() == 0:
            os.chown(home, NOBODY, NOBODY)
            os.setuid(NOBODY)
        assemble(write(home / "old", OLD), out := home / "out")
        before, source, placed = tree(out), write(home / "new", NEW), []
        mode = (out / "onnx").stat().st_mode
        (out / "onnx").chmod(0o555 if is_so_from_the_start else mode)

        def place_and_protect(member, folder):
            placed.append(place(member, folder))
            (out / "onnx").chmod(0o555)

        with pytest.raises(kiln.KilnError, match="onnx is read-only"):
            assemble(source, out, place_and_protect)
        (out / "onnx").chmod(mode)
        assert tree(out) == before and bool(placed) != is_so_from_the_start
        assemble(source, out)

    with tempfile.TemporaryDirectory() as home:
        assert in_a_process(lambda: work(Path(home))) == 0


def test_two_compiles_take_turns(versions, tmp_path):
    source, _, new = versions
    out, started, waiting = write(tmp_path / "out", {"notes/mine": "mine"}), FORK.Event(), FORK.Event()

    def slowly(member, folder):
        place(member, folder)
        started.set()
        assert waiting.wait(30)

    first = FORK.Process(target=lambda: assemble(tmp_path / "old source", out, slowly))
    first.start()
    assert started.wait(30)
    with artifact.taking_turn(out, lambda stage, share: waiting.set()):
        verify(out)
    assemble(source, out)
    first.join()
    assert first.exitcode == 0 and tree(out) == tree(new)


def test_many_writers_never_share_a_turn(tmp_path):
    def work():
        for _ in range(30):
            with artifact.taking_turn(tmp_path / "a/b"):
                (tmp_path / "held").mkdir()
                (tmp_path / "held").rmdir()

    processes = [FORK.Process(target=work) for _ in range(4)]
    for step in (FORK.Process.start, FORK.Process.join):
        list(map(step, processes))
    assert [each.exitcode for each in processes] == [0] * 4 and not list(tmp_path.rglob(".kiln-*"))


@pytest.mark.parametrize(
    "name",
    ["same.txt", "b.onnx", "b.config.pbtxt", "onnx/kiln_autoload.py", "b.manifest.json", "kiln_folder.json"],
)
def test_an_edited_file_is_refused_before_the_compile(versions, name):
    source, out, _ = versions
    is_listing = name.endswith(".json")
    write(
        out,
        {name: json.dumps({**json.loads((out / name).read_text()), "by": "me"}) if is_listing else "mine"},
    )
    before = tree(out)
    with pytest.raises(kiln.KilnError, match=f"{name} has changed since Kiln wrote it"):
        assemble(source, out, pytest.fail)
    assert tree(out) == before


def test_an_edit_during_the_compile_is_seen_and_one_out_of_the_way_stays(versions):
    source, out, _ = versions
    write(out, {"gone/x": "mine"})
    with pytest.raises(kiln.KilnError, match=r"\['gone/x'\] changed"):
        verify(out)
    with pytest.raises(kiln.KilnError, match=r"same\.txt has changed"):
        assemble(source, out, lambda *given: (place(*given), write(out, {"same.txt": "mine"})))
    assemble(write(source, {"same.txt": "mine"}), out)
    assert (out / "gone/x").read_text() == "mine"


@pytest.mark.parametrize("role", ["model", "samples", "shapes"])
@pytest.mark.parametrize("alias", [None, os.link, os.symlink])
def test_an_input_is_never_a_destination(tmp_path, role, alias):
    out, model = seal(tmp_path / "out", "n=1"), write(tmp_path, {"m.onnx": ""}) / "m.onnx"
    path, before = out / "test_vectors/0/input_0.pb", tree(out)
    if alias:
        alias(path, path := tmp_path / "alias")
    with pytest.raises(kiln.KilnError, match="is an input of this compile"):
        kiln.compile(**{"model": model, role: path}, output=out)
    assert tree(out) == before


def test_the_source_folder_is_never_a_destination(tmp_path):
    source = write(tmp_path / "source", {"a.onnx": "1", "source/new.txt": "1", "onnx/b.onnx": "1"})
    before = tree(write(tmp_path, {"link": source}))
    for output, cause in [
        ("", "is an input"),
        ("link", "replace the original"),
        ("source/onnx", "is part of"),
    ]:
        with pytest.raises(kiln.KilnError, match=cause):
            assemble(source, tmp_path / output)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("name", ["onnx", "b.onnx", "b.test_vectors/0", "same.txt", "gone"])
def test_nothing_is_written_or_removed_through_a_link(versions, tmp_path, name):
    source, out, _ = versions
    (elsewhere := tmp_path / "elsewhere").mkdir()
    before = tree(write(out, {name: (out / name).rename(elsewhere / "moved")}) and elsewhere)
    if name == "gone":
        assemble(source, out)
    else:
        with pytest.raises(kiln.KilnError, match="Move it"):
            assemble(source, out)
    assert tree(elsewhere) == before and (out / name).is_symlink()


@pytest.mark.parametrize("name", ["../victim", "link/victim", "pipe", "{}/victim"])
def test_a_manifest_in_the_output_reaches_nothing_else(tmp_path, name):
    out = write(seal(tmp_path / "out", "1"), {"link": Path(".."), "../victim": "1"})
    os.mkfifo(out / "pipe")
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["files"][name.format(tmp_path)] = manifest["files"]["model.onnx"]
    del manifest["own_sha256"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    if name in ("link/victim", "pipe"):
        artifact.install(seal(tmp_path / "new", "2"), out)
    else:
        with pytest.raises(kiln.KilnError, match="not from Kiln"):
            artifact.install(seal(tmp_path / "new", "2"), out)
    assert (tmp_path / "victim").read_text() == "1" and (out / "pipe").is_fifo()


def test_named_artifacts_share_a_folder_and_its_hook(tmp_path):
    out = tmp_path / "out"
    for number, name in enumerate(["a", "b", "model", "a"]):
        artifact.install(seal(tmp_path / "built", str(number), name), out, name)
        verify(out)
    assemble(write(tmp_path / "first", {"b.onnx": "4"}), out)
    assemble(write(tmp_path / "second", {"sub/c.onnx": "5"}), out)
    assert [(out / f"{name}.onnx").read_text() for name in ("a", "model")] == ["3", "2"]
    assert not list(out.glob("b.*")) and (out / "kiln_autoload.py").exists()
