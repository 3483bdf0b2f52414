"""What happens to a job, and to its processes, when something dies or is stopped."""

import os
import signal
from pathlib import Path

from sqlalchemy import update

from kiln.store import schema
from kiln.store.database import open_database
from tests.service.support import (
    KILN,
    assert_job_gives_right_artifact,
    eventually,
    finish,
    group_members,
    running,
    serving,
    session_started_by,
    submit,
)

QUICK = {"KILN_LEASE_SECONDS": "3", "KILN_SWEEP_SECONDS": "0.2"}


def freeze_compiler(worker):
    """Hold the job in mid-run, however fast the compiler is. Returns the compile child's id."""
    child = session_started_by(worker)
    eventually(lambda: len(group_members(child)) > 1)  # Its watchdog is up.
    os.kill(child, signal.SIGSTOP)
    return child


def test_serve_replaces_a_killed_worker_and_the_job_runs_again(model, tmp_path):
    with serving([*KILN, "serve"], tmp_path / "serve.log", **QUICK) as (server, http):
        location = submit(http, model)
        worker = session_started_by(server.pid)
        child = freeze_compiler(worker)
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not group_members(child))

        assert assert_job_gives_right_artifact(http, location, tmp_path)["attempts"] == 2
        assert http.get(f"{location}/log").text.count("Attempt ") == 2

        replacement = session_started_by(server.pid)
        server.kill()
        eventually(lambda: not group_members(replacement))
    assert list((tmp_path / "kiln-data/scratch").glob("worker-*")) == []


def test_a_worker_outlives_a_crash_obeys_a_cancel_and_hands_back_its_job(api, settings, model, tmp_path):
    command = [*KILN, "worker", "--data-dir", settings.data_dir]
    with running(command, tmp_path / "worker.log", KILN_DATABASE_URL=settings.database, **QUICK) as worker:
        crashed = submit(api, model)
        child = freeze_compiler(worker.pid)
        assert b"KILN_DATABASE_URL" not in Path(f"/proc/{child}/environ").read_bytes()
        os.kill(child, signal.SIGKILL)
        assert finish(api, crashed)["error"]["code"] == "compiler_crashed"
        eventually(lambda: not group_members(child))

        cancelled = submit(api, model)
        child = freeze_compiler(worker.pid)
        with open_database(settings.database).begin() as connection:
            connection.execute(update(schema.jobs).values(cancel_requested=True))
        assert finish(api, cancelled)["state"] == "cancelled"
        eventually(lambda: not group_members(child))

        handed_back = submit(api, model)
        child = freeze_compiler(worker.pid)
        worker.terminate()
        assert worker.wait(20) == 0
        eventually(lambda: not group_members(child))

    job = api.get(handed_back).json()
    assert (job["state"], job["attempts"], job["worker"]) == ("queued", 0, None)
    assert api.get("/targets").json() == {"targets": []}
