"""What takes a real socket: `kiln api` with keys, in a process of its own on loopback."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPResponse
from types import SimpleNamespace

import httpx2
import hypothesis
import pytest
import schemathesis
from schemathesis import checks

from kiln.base.errors import KilnError
from kiln.client import Client
from kiln.spec.job import Notice
from kiln.spec.settings import Settings
from kiln.store import Store
from tests.support.service import KILN, eventually, serving
from tests.support.stand_in import MODEL, accepted, stored_blobs, succeed

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer s3cret"}
UPLOAD = httpx2.Request("POST", "/", files=[MODEL, ("data", ("w.bin", bytes(5000)))])
BODY = UPLOAD.read()
UNCACHED = '{"cache": false}'
FRAMING_HEADERS = {"content-length", "transfer-encoding"}


@contextmanager
def live_api(folder, **environment):
    log = folder / "api.log"
    with serving([*KILN, "api"], log, KILN_API_KEYS="ann:s3cret", **environment) as (process, http):
        http.headers.update(KEY)
        store = Store.open(Settings(data_dir=folder / "kiln-data"))
        yield SimpleNamespace(process=process, http=http, log=log, store=store)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with live_api(tmp_path_factory.mktemp("live"), KILN_UPLOAD_STALL_SECONDS="2") as live:
        yield live


@contextmanager
def begun_upload(live, sent, headers=KEY):
    """A connection that has sent its headers and only `sent` of its body."""
    headers = {"Content-Type": UPLOAD.headers["content-type"], "Content-Length": len(BODY)} | headers
    lines = ["POST /compile HTTP/1.1", "Host: localhost", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
    with socket.create_connection(("127.0.0.1", live.http.base_url.port), timeout=60) as connection:
        connection.sendall("\r\n".join(lines).encode() + sent)
        yield connection


def answer_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def events_of(response):
    return (
        json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line.startswith("data:")
    )


@pytest.mark.parametrize(
    ("headers", "code"), [({}, "unauthorized"), (KEY | {"Content-Length": 2**50}, "limit_exceeded")]
)
def test_a_refusal_comes_before_any_of_the_body(live, headers, code):
    with begun_upload(live, b"", headers) as connection:
        assert answer_on(connection)[1]["code"] == code


@pytest.mark.parametrize("stalls", [False, True])
def test_an_upload_that_is_cut_off_or_stalls_makes_no_job_and_leaves_no_file(live, stalls):
    jobs, blobs = live.http.get("/jobs").json()["jobs"], stored_blobs(live.store)
    with begun_upload(live, BODY[:-1000]) as connection:
        eventually(lambda: stored_blobs(live.store) > blobs)
        if stalls:
            assert answer_on(connection)[1]["code"] == "upload_stalled"
    eventually(lambda: stored_blobs(live.store) == blobs)
    assert len(live.http.get("/jobs").json()["jobs"]) == len(jobs)


def test_events_and_long_polls_follow_a_job_to_its_end(live):
    job = accepted(live.http, options=UNCACHED)
    url = f"/jobs/{job['id']}"
    with ThreadPoolExecutor(5) as pool, live.http.stream("GET", f"{url}/events") as response:
        polls = [pool.submit(live.http.get, f"{url}?wait=100") for _ in range(5)]
        assert response.headers["content-type"].startswith("text/event-stream")
        events = events_of(response)
        assert next(events)["state"] == "queued"
        lease = live.store.leases.claim(job["id"], "stand-in")
        assert any(event["state"] == "running" for event in events)
        live.store.leases.renew(lease, "build", 0.5)
        assert next(events)["stage"] == "build"
        assert not any(poll.done() for poll in polls)
        succeed(live.store, job, lease)
        assert [event["state"] for event in events] == ["succeeded"]
        assert {poll.result(60).json()["state"] for poll in polls} == {"succeeded"}


def test_deleting_a_job_ends_the_waits_for_it_and_the_log_is_json_with_its_id(live):
    job_id = accepted(live.http, options=UNCACHED)["id"]
    with ThreadPoolExecutor(1) as pool, live.http.stream("GET", f"/jobs/{job_id}/events") as response:
        poll = pool.submit(live.http.get, f"/jobs/{job_id}?wait=100")
        live.http.delete(f"/jobs/{job_id}")
        assert {event["state"] for event in events_of(response)} == {"queued"}
        assert poll.result(60).status_code == 404
    records = [json.loads(line) for line in live.log.read_text().splitlines()]
    assert [record["owner"] for record in records if record.get("job_id") == job_id] == ["ann", "ann"]
    assert "s3cret" not in live.log.read_text()


def test_the_client_sends_the_key_from_the_environment(live, model, monkeypatch):
    with Client(str(live.http.base_url), "wrong") as client, pytest.raises(KilnError, match="KILN_API_KEY"):
        client.compile(model)
    monkeypatch.setenv("KILN_API_KEY", "s3cret\n")
    with Client(str(live.http.base_url)) as client:
        assert client.compile(model).owner == "ann"


def test_a_shutdown_ends_waits_finishes_an_upload_and_drops_one_that_takes_too_long(tmp_path):
    with live_api(tmp_path, KILN_SHUTDOWN_SECONDS="4") as live:
        job = accepted(live.http)
        with (
            begun_upload(live, BODY[:-1000]) as quick,
            begun_upload(live, BODY[:-1000]),
            live.http.stream("GET", f"/jobs/{job['id']}/events") as response,
        ):
            eventually(lambda: len(stored_blobs(live.store)) == 5)
            live.process.terminate()
            assert [event["state"] for event in events_of(response)] == ["queued"]
            quick.sendall(BODY[-1000:])
            status, late = answer_on(quick)
            assert live.process.wait(60) == 0
        assert (status, live.store.jobs.get(late["id"])["state"]) == (202, "queued")
        assert len(stored_blobs(live.store)) == 3


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(live):
    # Only jobs that have ended: a wait for any other would last.
    jobs = [accepted(live.http, options=UNCACHED) for _ in range(3)]
    succeed(live.store, jobs[0])
    live.store.leases.fail(live.store.leases.claim(jobs[1]["id"], "w"), Notice(code="c", message="m"))
    live.http.post(f"/jobs/{jobs[2]['id']}/cancel")
    schema = schemathesis.openapi.from_dict(live.http.get("/openapi.json").json())
    schema.validate()
    checks.load_all_checks()
    wanted = checks.CHECKS.get_by_names(
        [
            "not_a_server_error",
            "status_code_conformance",
            "content_type_conformance",
            "response_schema_conformance",
        ]
    )
    statuses = set()
    strategies = hypothesis.strategies
    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in sorted(operations, key=lambda operation: operation.method.upper() == "DELETE"):
        has_inputs = "{" in operation.path or operation.path in ("/jobs", "/compile")
        modes = list(schemathesis.GenerationMode) if has_inputs else [schemathesis.GenerationMode.POSITIVE]

        @hypothesis.settings(
            max_examples=60 if operation.path == "/compile" else 20,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(
            case=strategies.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]),
            job=strategies.sampled_from([0, 1, 2, None]),
        )
        def probe(case, job):
            if job is not None and "job_id" in (case.path_parameters or {}):
                case.path_parameters["job_id"] = jobs[job]["id"]
            # With a made-up one of these it is no HTTP message, and never reaches the application.
            for name in [name for name in case.headers or {} if name.lower() in FRAMING_HEADERS]:
                del case.headers[name]
            response = case.call(base_url=str(live.http.base_url), headers=KEY, max_redirects=0)
            statuses.add(response.status_code)
            case.validate_response(response, checks=wanted)

        probe()
    assert statuses >= {200, 202, 204, 404, 409, 422}
