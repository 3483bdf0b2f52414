"""A compile on a host whose cache is damaged or full, or whose timing lock is another's."""

import errno
import os
import resource
import subprocess
from pathlib import Path

import pytest

from kiln.base.errors import DiskError
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.compiler.pipeline import compile_model
from kiln.compiler.support import cache
from kiln.spec.request import CompileRequest
from kiln.store.folder import FolderBlobs
from tests.support.service import HINTS, KILN, assert_compiled_and_right

pytestmark = pytest.mark.faults

REQUEST = CompileRequest.parse(HINTS, None, {"keep": "all"})


def test_every_file_in_the_cache_may_be_emptied(model, tmp_path):
    command = [*KILN, "compile", model, "--shapes", HINTS, "--keep", "all", "-o", tmp_path / "out"]
    (users := tmp_path / "cache/zig/lib").mkdir(parents=True)
    for _ in range(2):
        subprocess.run(command, env=os.environ | {"KILN_CACHE_DIR": str(tmp_path / "cache")}, check=True)
        assert_compiled_and_right(tmp_path / "out")
        for path in (tmp_path / "cache").rglob("*"):
            if path.is_file() and path.suffix in (".o", ".a", ".so"):
                path.write_bytes(b"")
    assert users.exists()


def test_a_full_cache_disk_is_named_and_no_node_is_blamed(model, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    write = cache.cached_file

    def on_a_full_disk(name, writer):
        is_kernel = name.startswith("kernel_")
        return write(name, (lambda _: Path("/dev/full").write_bytes(b"code")) if is_kernel else writer)

    monkeypatch.setattr(cache, "cached_file", on_a_full_disk)
    with pytest.raises(DiskError, match=f"{os.strerror(errno.ENOSPC)} in KILN_CACHE_DIR"):
        compile_model(model, REQUEST, tmp_path / "out")


def test_a_full_folder_is_not_ready(tmp_path):
    blobs, limits = FolderBlobs(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        is_ready = blobs.writable()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not is_ready and blobs.writable() and not os.listdir(tmp_path)


def test_a_wait_for_the_timing_lock_is_shown_and_booked_to_no_stage(model, tmp_path):
    stopwatch, stages = Stopwatch(lock=tmp_path / "lock"), []
    stopwatch.lock.touch()
    with subprocess.Popen(
        ["flock", stopwatch.lock, "-c", "echo; read _; sleep 4"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        holder.stdout.readline()

        def progress(stage, share):
            stages.append(stage)
            if stage == "waiting":
                holder.stdin.close()

        report = compile_model(model, REQUEST, tmp_path / "out", progress=progress, stopwatch=stopwatch)
    assert stages[:4] == ["load", "reference", "waiting", "reference"]
    assert next(each.seconds for each in report.stages if each.name == "reference") < 4
