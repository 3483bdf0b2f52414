"""Sending a job, catching it in mid-compile, and judging how it ended."""

import hashlib
import json
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln import artifact
from kiln.runner.workspace import Workspace
from kiln.spec.job import State
from tests.support.deployment import PATIENCE, send
from tests.support.service import HINTS, assert_compiled_and_right, eventually, group_members

_STAGES = ("start", "load", "reference", "partition", "build", "check", "time", "write", "store")


@dataclass(frozen=True)
class Caught:
    location: str
    child: int


def post(kiln, model, hints=HINTS, **options):
    fields = {"shape_hints": hints, "options": json.dumps({"keep": "all", "cache": False} | options)}
    return kiln.http.post("/compile", files={"model": (model.name, model.read_bytes())}, data=fields)


def submit(kiln, model, **options):
    response = post(kiln, model, **options)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def show(kiln, location):
    return kiln.http.get(location).raise_for_status().json()


def ended(kiln, location):
    job = kiln.http.get(location, params={"wait": PATIENCE}).raise_for_status().json()
    assert State(job["state"]).ended, job
    return job


def catch(kiln, model, stage="load", **options):
    """Send a job, and leave its child frozen in `stage` or just after it."""
    for _ in range(5):  # On a loaded machine a job can slip through between two looks.
        location = submit(kiln, model, **options)
        if child := freeze_child(kiln, location, stage):
            return Caught(location, child)
    raise AssertionError(f"No job was caught in the stage {stage}")


def freeze_child(kiln, location, stage="load"):
    """Let the job's child run in short slices until it reaches `stage`. None if the job ends first."""
    deadline = time.monotonic() + PATIENCE
    while not (children := kiln.child_ids()):
        if State(show(kiln, location)["state"]).ended:
            return None
        assert time.monotonic() < deadline, show(kiln, location)
        time.sleep(0.01)
    (child,) = children
    while send(child, signal.SIGSTOP) and _process_state(child) not in "ZX":
        if _process_state(child) == "T":
            if (reached := _stage_of(child)) in _STAGES and _STAGES.index(reached) >= _STAGES.index(stage):
                return child
            send(child, signal.SIGCONT)
        assert time.monotonic() < deadline, show(kiln, location)
        time.sleep(0.002)
    ended(kiln, location)
    return None


def _process_state(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "X"


def _stage_of(child):
    log = Path(f"/proc/{child}/fd/1").readlink()
    workspace = Workspace(log.parent)
    if log == workspace.log:
        workspace.read_events()
    return workspace.progress.stage


def assert_no_process_left(child, seconds=30):
    eventually(lambda: not group_members(child), seconds)


def assert_ended_once(kiln, location):
    """The job has ended once, with a whole and right artifact, or else with none. Returns the job."""
    job = ended(kiln, location)
    assert kiln.endings(job) == [job["state"]], job
    results = kiln.sql("SELECT role FROM job_files WHERE job_id = :id AND role <> 'model'", id=job["id"])
    assert sorted(results) == (["artifact", "report"] if job["state"] == "succeeded" else []), job
    assert bool(job["error"] and job["error"]["message"]) == (job["state"] == "failed"), job
    if job["state"] == "succeeded":
        archive = kiln.http.get(job["artifact"]["url"]).content
        assert hashlib.sha256(archive).hexdigest() == job["artifact"]["sha256"]
        with tempfile.TemporaryDirectory(dir=kiln.folder) as folder:
            Path(folder, "artifact.zip").write_bytes(archive)
            artifact.unpack(Path(folder, "artifact.zip"), Path(folder, "out"))
            assert_compiled_and_right(Path(folder, "out"))
    return job


def assert_succeeded_once(kiln, location):
    job = assert_ended_once(kiln, location)
    assert job["state"] == "succeeded", (job, kiln.http.get(f"{location}/log").text)
    return job
