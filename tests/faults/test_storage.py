"""Storage that is away, frozen, full or damaged, on PostgreSQL, Redis and moto."""

import json
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from sqlalchemy import text

import kiln as package
from tests.support.deployment import PATIENCE, QUICK, deployed, garbled, private_cache, zeros
from tests.support.jobs import assert_ended_once, assert_succeeded_once, catch, post, show, submit
from tests.support.service import HINTS, eventually, save_model

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def shared(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("s3")
    with deployed("s3", folder, **QUICK, **private_cache(folder), KILN_SHUTDOWN_SECONDS="2") as kiln:
        assert_succeeded_once(kiln, submit(kiln, model))
        yield kiln


@contextmanager
def without_workers(kiln):
    """Jobs wait meanwhile."""
    for worker in kiln.workers:
        worker.close()
    yield
    kiln.heal()


def job_id(location):
    return location.rpartition("/")[2]


def move_waiting_jobs(kiln, queue):
    with kiln.engine.begin() as connection:
        connection.execute(text("UPDATE jobs SET queue = :queue WHERE state = 'queued'"), {"queue": queue})


def test_jobs_and_uploads_wait_for_s3_and_then_succeed(kiln, model):
    with without_workers(kiln):
        locations = [submit(kiln, model) for _ in range(12)]
        kiln.gate.kill()
        kiln.workers[0].start()
        with ThreadPoolExecutor(1) as pool, package.Client(str(kiln.http.base_url)) as client:
            upload = pool.submit(client.compile, model, HINTS, keep="all", cache=False)
            eventually(
                lambda: "blob store cannot be reached" in (show(kiln, locations[0])["waiting_reason"] or "")
            )
            assert post(kiln, model).status_code == kiln.http.get("/readyz").status_code == 503
            time.sleep(10)
            assert {show(kiln, location)["state"] for location in locations} == {"queued"}
            kiln.heal()
            locations.append(f"/jobs/{upload.result().id}")
    assert {assert_succeeded_once(kiln, location)["attempts"] for location in locations} == {1}


def test_a_finished_compile_waits_for_s3(kiln, model):
    running = catch(kiln, model)
    kiln.gate.kill()
    os.kill(running.child, signal.SIGCONT)
    eventually(lambda: show(kiln, running.location)["stage"] == "store")
    time.sleep(8)
    kiln.heal()
    assert_succeeded_once(kiln, running.location)
    assert kiln.http.get(f"{running.location}/log").text.count("Attempt") == 1


def test_a_worker_that_cannot_write_leaves_the_jobs_to_the_other(kiln, model):
    def limit(size):
        for pid in victims:
            if os.path.exists(f"/proc/{pid}"):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    running = catch(kiln, model)
    victims = [*kiln.worker_ids(), *kiln.fork_server_ids(), running.child]
    limit(300)
    os.kill(running.child, signal.SIGCONT)
    (unwell,) = eventually(lambda: kiln.http.get("/targets").json()["unwell"])
    assert "File too large" in unwell["problem"]
    assert "kiln_unwell_workers 1.0" in kiln.http.get("/metrics").text
    assert "unwell" in show(kiln, running.location)["waiting_reason"]
    other = kiln.add_worker()
    jobs = [
        assert_succeeded_once(kiln, each)
        for each in [running.location, *[submit(kiln, model) for _ in range(6)]]
    ]
    assert unwell["name"] not in {job["worker"] for job in jobs}
    kiln.remove_worker(other)
    victims = victims[:1]
    limit(resource.RLIM_INFINITY)
    assert assert_succeeded_once(kiln, submit(kiln, model))["worker"] == unwell["name"]


@pytest.mark.parametrize("change", [zeros, lambda _: None], ids=["zeroed", "deleted"])
def test_a_damaged_upload_is_neither_compiled_nor_cached(kiln, tmp_path, change):
    model = save_model(tmp_path, "weights.bin")

    def send():
        files = [
            ("model", ("m.onnx", model.read_bytes())),
            ("data", ("weights.bin", (tmp_path / "weights.bin").read_bytes())),
        ]
        options = json.dumps({"keep": "all", "min_ops": 1, "max_batch_size": 5 if change is zeros else 6})
        return kiln.http.post("/compile", files=files, data={"shape_hints": HINTS, "options": options}).json()

    with without_workers(kiln):
        first = send()
        kiln.damage(kiln.blob_of(first["id"], "data"), change)
    error = kiln.http.get(f"/jobs/{first['id']}", params={"wait": PATIENCE}).json()["error"]
    assert error["code"] == "storage_failed" and "'weights.bin' is lost" in error["message"]
    again = send()
    assert not again["cached"]
    assert kiln.http.get(f"/jobs/{again['id']}", params={"wait": PATIENCE}).json()["state"] == "succeeded"


@pytest.mark.parametrize("change", [zeros, lambda _: None], ids=["zeroed", "deleted"])
def test_a_lost_artifact_is_compiled_again(kiln, model, change):
    options = {"cache": True, "max_batch_size": 7 if change is zeros else 8}
    first = assert_succeeded_once(kiln, submit(kiln, model, **options))
    assert show(kiln, submit(kiln, model, **options))["cached"]
    kiln.damage(kiln.blob_of(first["id"], "artifact"), change)
    assert not assert_succeeded_once(kiln, submit(kiln, model, **options))["cached"]
    answer = kiln.http.get(first["artifact"]["url"])
    assert (answer.status_code, answer.json()["code"]) == (410, "result_lost")


def test_damaged_kernels_in_the_store_and_on_the_host_are_rebuilt(kiln, model):
    packs = kiln.blob_names("kernels")
    entries = [path for path in kiln.folder.glob("cache/kernels/*/*") if path.suffix != ".sha256"]
    assert packs and any(path.name.startswith("kernel_") for path in entries)
    for pack in packs:
        kiln.damage(pack, garbled)
    for path in entries:
        path.unlink() if path.suffix == ".seen" else path.write_bytes(b"")
    assert assert_succeeded_once(kiln, submit(kiln, model))["attempts"] == 1
    assert "is damaged, and is not used" in kiln.logs()


def test_with_s3_frozen_the_rest_answers_and_deadlines_and_shutdown_hold(kiln, model):
    done = assert_succeeded_once(kiln, submit(kiln, model))
    with without_workers(kiln):
        hasty, patient = submit(kiln, model, timeout_seconds=2), submit(kiln, model)
        # A worker takes no job before it has seen the stamp, so these are out of its sight until then.
        move_waiting_jobs(kiln, "nowhere")
        kiln.workers[0].start()
        eventually(lambda: kiln.http.get("/targets").json()["targets"], PATIENCE)
        kiln.gate.process.send_signal(signal.SIGSTOP)
        move_waiting_jobs(kiln, "kiln.cpu")
        with ExitStack() as stack:
            for number in range(90):
                caller = stack.enter_context(socket.create_connection(("127.0.0.1", kiln.http.base_url.port)))
                caller.sendall(f"GET {done['artifact']['url']} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
                if number % 2:
                    caller.close()
            statuses = {
                route: kiln.http.get(route, timeout=6).status_code
                for route in ("/jobs", "/metrics", "/readyz")
            }
            assert statuses == {"/jobs": 200, "/metrics": 200, "/readyz": 503}
            assert assert_ended_once(kiln, hasty)["error"]["code"] == "deadline_exceeded"
            assert (
                kiln.sql("SELECT finished_at - started_at FROM jobs WHERE id = :id", id=job_id(hasty))[0] < 5
            )
            eventually(lambda: show(kiln, patient)["state"] == "running")
            for program in (kiln.workers[0], kiln.api):
                program.process.terminate()
                assert program.process.wait(8) in (0, -signal.SIGTERM)
    assert assert_succeeded_once(kiln, patient)["attempts"] == 1


def test_with_postgresql_frozen_every_request_gets_503_within_10_s(kiln, model):
    def timed(route):
        started = time.monotonic()
        return kiln.http.get(route).status_code, time.monotonic() - started < 10

    location = submit(kiln, model)
    assert_succeeded_once(kiln, location)
    kiln.postgres.signal_all(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(60) as pool:
            assert set(pool.map(timed, [location, "/jobs", "/readyz"] * 20)) == {(503, True)}
        time.sleep(1.5)
        assert timed("/jobs") == (503, True)
    finally:
        kiln.postgres.signal_all(signal.SIGCONT)
        time.sleep(2)  # For a second after a timeout, the service opens no new connection.
    kiln.heal()
    assert_succeeded_once(kiln, submit(kiln, model))


@pytest.mark.parametrize("state", ["25006", "25P03"])
def test_a_standby_and_an_ended_transaction_are_outages(kiln, model, state):
    raising = f"BEGIN RAISE EXCEPTION ''away'' USING ERRCODE = ''{state}''; END"
    with kiln.engine.begin() as connection:
        connection.execute(text(f"CREATE FUNCTION away() RETURNS trigger LANGUAGE plpgsql AS '{raising}'"))
        connection.execute(
            text("CREATE TRIGGER away BEFORE INSERT OR UPDATE ON jobs EXECUTE FUNCTION away()")
        )
    try:
        assert post(kiln, model).status_code == kiln.http.get("/readyz").status_code == 503
    finally:
        with kiln.engine.begin() as connection:
            connection.execute(text("DROP FUNCTION away CASCADE"))
    assert_succeeded_once(kiln, submit(kiln, model))


def test_owners_take_turns_and_each_ones_jobs_stay_in_order(kiln, model):
    with without_workers(kiln):
        many, one = [submit(kiln, model) for _ in range(6)], submit(kiln, model)
        with kiln.engine.begin() as connection:
            connection.execute(text("UPDATE jobs SET owner = 'other' WHERE id = :id"), {"id": job_id(one)})
    eventually(lambda: not kiln.sql("SELECT id FROM jobs WHERE finished_at IS NULL"), PATIENCE)
    order = kiln.sql("SELECT id FROM jobs WHERE started_at IS NOT NULL ORDER BY started_at DESC LIMIT 7")[
        ::-1
    ]
    assert order.index(job_id(one)) <= 1
    assert [each for each in order if each != job_id(one)] == list(map(job_id, many))
