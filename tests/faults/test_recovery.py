"""What happens to a job when one of the processes around it is killed, frozen or stopped."""

import os
import signal
import time
from pathlib import Path

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from tests.support.deployment import PATIENCE, QUICK, send
from tests.support.jobs import (
    assert_ended_once,
    assert_no_process_left,
    assert_succeeded_once,
    catch,
    freeze_child,
    show,
    submit,
)
from tests.support.service import eventually, group_members

pytestmark = pytest.mark.faults
at_each_stage = pytest.mark.parametrize("stage", ["load", "build", "time"])
cluster_only = pytest.mark.parametrize("shared", ["cluster"], indirect=True)


@at_each_stage
def test_a_killed_api_loses_no_job(kiln, model, stage):
    running, waiting = catch(kiln, model, stage), submit(kiln, model)
    kiln.api.kill()
    if kiln.workers:
        os.kill(running.child, signal.SIGCONT)
    assert_no_process_left(running.child, PATIENCE)  # It finishes, or else it stops with `kiln serve`.
    kiln.heal()
    assert assert_succeeded_once(kiln, running.location)["attempts"] == 1
    assert_succeeded_once(kiln, waiting)


@at_each_stage
def test_a_killed_worker_takes_its_processes_along_and_its_job_runs_again(kiln, model, stage):
    running, waiting = catch(kiln, model, stage), submit(kiln, model)
    (worker,), (fork_server,) = kiln.worker_ids(), kiln.fork_server_ids()
    os.kill(worker, signal.SIGKILL)
    assert_no_process_left(running.child)
    assert_no_process_left(fork_server)
    kiln.heal()
    assert assert_succeeded_once(kiln, running.location)["attempts"] == 2
    assert assert_succeeded_once(kiln, waiting)["attempts"] == 1
    assert len(list(kiln.folder.glob("data/scratch/worker-*"))) == 1


@pytest.mark.parametrize(
    ("victim", "stage"), [("child", "load"), ("child", "build"), ("child", "time"), ("fork server", "build")]
)
def test_a_killed_compiler_fails_only_its_own_job(kiln, model, victim, stage):
    running, waiting = catch(kiln, model, stage), submit(kiln, model)
    os.kill(running.child if victim == "child" else kiln.fork_server_ids()[0], signal.SIGKILL)
    assert assert_ended_once(kiln, running.location)["error"]["code"] == "compiler_crashed"
    assert_no_process_left(running.child)
    assert_succeeded_once(kiln, waiting)


def test_a_fork_server_that_died_between_jobs_fails_none(kiln, model):
    (fork_server,) = eventually(kiln.fork_server_ids)
    os.kill(fork_server, signal.SIGKILL)
    assert_no_process_left(fork_server)
    assert_succeeded_once(kiln, submit(kiln, model))


@cluster_only
@at_each_stage
@pytest.mark.parametrize("fault", ["kill Redis", "FLUSHALL", "kill PostgreSQL"])
def test_losing_a_server_costs_no_attempt(kiln, model, fault, stage):
    running, waiting = catch(kiln, model, stage), submit(kiln, model)
    {"kill Redis": kiln.redis.kill, "FLUSHALL": kiln.flush_redis, "kill PostgreSQL": kiln.postgres.kill}[
        fault
    ]()
    os.kill(running.child, signal.SIGCONT)
    assert_no_process_left(running.child, PATIENCE)  # So the result is ready while the server is away.
    if fault == "kill Redis":  # The job's message is acknowledged while it is away.
        assert_succeeded_once(kiln, running.location)
        time.sleep(0.5)
    if (fault, stage) == ("kill PostgreSQL", "time"):
        time.sleep(float(QUICK["KILN_LEASE_SECONDS"]))
    kiln.heal()
    assert assert_succeeded_once(kiln, running.location)["attempts"] == 1
    assert assert_succeeded_once(kiln, waiting)["attempts"] == 1


@cluster_only
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["down", "frozen"])
def test_a_job_is_accepted_within_5_s_without_redis_and_runs_later(kiln, model, fault):
    kiln.redis.process.send_signal(fault)
    locations = []
    for _ in range(3):
        started = time.monotonic()
        locations.append(submit(kiln, model))
        assert time.monotonic() - started < 5
    assert show(kiln, locations[0])["state"] == "queued"
    kiln.heal()
    for location in locations:
        assert assert_succeeded_once(kiln, location)["attempts"] == 1


def pause_outside_a_transaction(kiln, worker):
    """SQLite has one lock for all rows, so there a worker that is frozen while it writes stops everyone."""

    def paused():
        os.kill(worker, signal.SIGSTOP)
        try:
            with kiln.engine.begin() as connection:
                connection.execute(
                    text("UPDATE workers SET name = name" if not kiln.postgres else "SELECT 1")
                )
        except OperationalError:
            os.kill(worker, signal.SIGCONT)
            return False
        return True

    eventually(paused, PATIENCE)


def test_a_paused_worker_that_wakes_with_a_result_cannot_overwrite_the_newer_attempt(kiln, model):
    running = catch(kiln, model)
    (worker,) = kiln.worker_ids()
    blobs_before = kiln.stored_blobs()
    pause_outside_a_transaction(kiln, worker)
    try:
        os.kill(running.child, signal.SIGCONT)
        eventually(lambda: running.child not in group_members(running.child), PATIENCE)
        other = kiln.add_worker()
        job = assert_succeeded_once(kiln, running.location)
        log = kiln.http.get(f"{running.location}/log").text
        kiln.remove_worker(other)
    finally:
        os.kill(worker, signal.SIGCONT)
    eventually(lambda: f"{job['id']} is no longer this worker's" in kiln.logs())

    assert job["attempts"] == 2
    assert assert_succeeded_once(kiln, running.location) == job
    assert kiln.http.get(f"{running.location}/log").text == log
    eventually(lambda: len(kiln.stored_blobs() - blobs_before) == 2)  # One artifact and one report.
    assert_succeeded_once(kiln, submit(kiln, model))


def test_a_job_that_always_kills_its_worker_stops_after_three_attempts(kiln, model):
    running = catch(kiln, model)
    child = running.child
    for attempt in (1, 2, 3):
        assert show(kiln, running.location)["attempts"] == attempt
        os.kill(kiln.worker_ids()[0], signal.SIGKILL)
        assert_no_process_left(child)
        kiln.heal()
        child = freeze_child(kiln, running.location)
    assert child is None
    job = assert_ended_once(kiln, running.location)
    assert (job["attempts"], job["error"]["code"]) == (3, "worker_lost")
    assert_succeeded_once(kiln, submit(kiln, model))


def test_a_graceful_shutdown_spends_no_attempt(kiln, model):
    running = catch(kiln, model, "build")
    (fork_server,) = kiln.fork_server_ids()
    program = kiln.workers[0] if kiln.workers else kiln.api
    program.process.terminate()
    assert program.process.wait(30) in (0, -signal.SIGTERM)
    assert_no_process_left(running.child)
    assert_no_process_left(fork_server)
    assert kiln.sql("SELECT attempts FROM jobs WHERE state = 'queued'") == [0]
    kiln.heal()
    assert assert_succeeded_once(kiln, running.location)["attempts"] == 1


@at_each_stage
def test_cancel_ends_a_compile_within_3_s(kiln, model, stage):
    running = catch(kiln, model, stage)
    started = time.monotonic()
    kiln.http.post(f"{running.location}/cancel").raise_for_status()
    assert assert_ended_once(kiln, running.location)["state"] == "cancelled"
    assert_no_process_left(running.child)
    assert time.monotonic() - started < 3


def test_deleting_a_running_job_leaves_no_process_and_no_file(kiln, model):
    blobs_before = kiln.stored_blobs()
    running = catch(kiln, model, "build")
    kiln.http.delete(running.location).raise_for_status()
    assert_no_process_left(running.child, 3)
    eventually(lambda: not list(kiln.folder.glob("data/scratch/worker-*/*/")))
    named = set(kiln.sql("SELECT blob FROM job_files"))
    assert kiln.stored_blobs() - blobs_before <= named


def test_the_deadline_ends_a_compile_within_3_s(kiln, model):
    assert_succeeded_once(kiln, submit(kiln, model))  # The fork server is ready.
    running = catch(kiln, model, timeout_seconds=3)
    job = assert_ended_once(kiln, running.location)
    assert_no_process_left(running.child, 0.5)
    assert job["error"]["code"] == "deadline_exceeded"
    (seconds,) = kiln.sql("SELECT finished_at - started_at FROM jobs WHERE id = :id", id=job["id"])
    assert 3 <= seconds < 6


def test_each_job_has_a_new_child_without_the_services_settings(kiln, model):
    children = set()
    for _ in range(2):
        running = catch(kiln, model)
        children.add(running.child)
        names = [
            entry.partition(b"=")[0]
            for entry in Path(f"/proc/{running.child}/environ").read_bytes().split(b"\0")
        ]
        assert b"PATH" in names
        assert {name for name in names if name.startswith(b"KILN_")} <= {b"KILN_CACHE_DIR"}
        files = [str(path.readlink()) for path in Path(f"/proc/{running.child}/fd").iterdir()]
        assert not [file for file in files if file.startswith("socket:") or file.endswith(".db")]
        send(running.child, signal.SIGCONT)
        assert_succeeded_once(kiln, running.location)
    assert len(children) == 2
