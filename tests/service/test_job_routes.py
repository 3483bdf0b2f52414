"""Listing, stopping, removing, retrying and the cache, on both databases."""

import json
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import event

from kiln import artifact
from kiln.spec.job import Notice
from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.files import Role
from kiln.store.leases import Standing
from kiln_service.app import create_app
from tests.support.folders import seal
from tests.support.stand_in import (
    FINGERPRINT,
    ZIP,
    accepted,
    announce,
    assert_problem,
    post,
    stored_blobs,
    succeed,
)

QUEUE_LIMIT = 20


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path / "data", database_url=url, max_queued_jobs=QUEUE_LIMIT)


def listed(api, **parameters):
    return [job["id"] for job in api.get("/jobs", params=parameters).json()["jobs"]]


def test_pages_are_newest_first_and_unmoved_by_new_and_deleted_jobs(api):
    ids = [accepted(api, options=json.dumps({"model_id": f"é {n % 2}"}))["id"] for n in range(5)][::-1]
    api.post(f"/jobs/{ids[2]}/cancel")
    assert listed(api, model_id="é 0") == ids[::2]
    assert listed(api, state="cancelled") == [ids[2]]
    assert listed(api, state="queued", model_id="é 0") == [ids[0], ids[4]]

    first = api.get("/jobs?limit=2").json()
    accepted(api)
    api.delete(f"/jobs/{ids[1]}")
    rest = api.get("/jobs", params={"limit": 3, "cursor": first["next_cursor"]}).json()
    assert [job["id"] for job in first["jobs"] + rest["jobs"]] == ids
    assert rest["next_cursor"] is None
    for query in ("cursor=x", "limit=0", "state=done", "model_id=%00"):
        assert_problem(api.get(f"/jobs?{query}"), 422, "invalid_request", query.split("=")[0])


def test_cancel_ends_a_queued_job_flags_a_running_one_and_leaves_an_ended_one(api, store):
    queued, running = accepted(api), accepted(api)
    for _ in range(2):
        response = api.post(f"/jobs/{queued['id']}/cancel")
        assert (response.status_code, response.json()["state"]) == (200, "cancelled")
    assert response.json()["finished_at"] < response.json()["expires_at"]
    assert store.leases.claim(queued["id"], "stand-in") is None

    lease = store.leases.claim(running["id"], "stand-in")
    assert api.post(f"/jobs/{running['id']}/cancel").status_code == 202
    assert store.leases.renew(lease, "build", 0.5) is Standing.CANCEL_REQUESTED

    done = succeed(store, accepted(api))
    assert api.post(f"/jobs/{done['id']}/cancel").json()["state"] == "succeeded"


def test_a_source_job_lends_its_upload_which_lasts_until_the_last_job_is_deleted(api, store):
    source = accepted(api, ("data", ("w/0.bin", b"1")), ("samples", ("a.npz", b"2")))
    second = accepted(api, source_job=f" {source['id']}\n", shape_hints="x:2")
    shared = store.jobs.files(source["id"], Role.MODEL, Role.DATA)
    assert store.jobs.files(second["id"], *Role) == shared

    assert api.delete(f"/jobs/{source['id']}").status_code == 204
    assert_problem(api.delete(f"/jobs/{source['id']}"), 404, "job_not_found")
    assert_problem(post(api, ("samples", ("a.npz", b"2")), source_job=source["id"]), 404, "job_not_found")
    assert stored_blobs(store) == {file.blob.key for file in shared}

    lease = store.leases.claim(second["id"], "stand-in")
    api.delete(f"/jobs/{second['id']}")
    assert store.leases.renew(lease, "build", 0.5) is Standing.LOST
    assert stored_blobs(store) == set()


def test_a_job_has_the_name_of_its_own_upload_even_from_the_cache(api, store):
    first = succeed(store, accepted(api, ("model", ("a/first.onnx", b"1")), ("data", ("w.bin", b"2"))))
    assert accepted(api, ("model", ("zwölf.onnx", b"1")), ("data", ("w.bin", b"2")))["cached"]
    accepted(api, source_job=first["id"], target="aarch64")
    names = [job["model_name"] for job in api.get("/jobs").json()["jobs"]]
    assert names == ["first.onnx", "zwölf.onnx", "first.onnx"]


def test_retries_under_one_idempotency_key_make_one_job(api, store):
    key = {"Idempotency-Key": "build 7"}
    with ThreadPoolExecutor(6) as pool:
        (job_id,) = set(pool.map(lambda _: accepted(api, headers=key)["id"], range(6)))
    assert_problem(post(api, headers=key, options='{"model_id": "b"}'), 422, "idempotency_key_reused")
    assert_problem(post(api, ("model", ("m.onnx", b"other")), headers=key), 422, "idempotency_key_reused")
    assert_problem(post(api, headers={"Idempotency-Key": "x" * 256}), 422, "invalid_request")
    succeed(store, {"id": job_id})
    assert accepted(api, headers=key)["id"] == job_id
    assert listed(api) == [job_id]
    assert stored_blobs(store) == {file.blob.key for file in store.jobs.files(job_id, *Role)}


def test_the_limit_on_queued_jobs_is_exact_and_spares_retries(api, store):
    key = {"Idempotency-Key": "first"}
    first = accepted(api, headers=key)
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda _: post(api).status_code, range(QUEUE_LIMIT + 7)))
    assert (statuses.count(202), statuses.count(429)) == (QUEUE_LIMIT - 1, 8)
    assert len(stored_blobs(store)) == api.get("/limits").json()["max_queued_jobs"] == QUEUE_LIMIT
    assert_problem(post(api), 429, "too_many_jobs", "KILN_MAX_QUEUED_JOBS")
    assert accepted(api, headers=key)["id"] == first["id"]
    api.post(f"/jobs/{first['id']}/cancel")
    accepted(api)


def test_a_change_in_any_part_of_the_cache_key_is_a_miss_and_nothing_else_is(api, store, model):
    changed = onnx.load(model)
    weights = onnx.numpy_helper.to_array(changed.graph.initializer[0]).copy()
    weights[3, 5] += 1e-6
    changed.graph.initializer[0].raw_data = weights.tobytes()
    original = {
        "model": [("m.onnx", model.read_bytes())],
        "data": [("a", b"1"), ("b", b"2")],
        "samples": [("s.npz", b"3"), ("t.npz", b"4")],
        "shape_hints": [(None, "x:1x8,y:2x3")],
        "options": [(None, '{"min_ops": 2}')],
    }

    def send(**changes):
        return accepted(
            api, *((name, part) for name, parts in (original | changes).items() for part in parts)
        )

    first = succeed(store, send())
    blobs = stored_blobs(store)
    for same in (
        {},
        {"model": [("renamed.onnx", model.read_bytes())]},
        {"data": original["data"][::-1]},
        {"shape_hints": [(None, '{"y": [2, 3], "x": [1, 8]}')], "target": [(None, "CPU")]},
        {"options": [(None, '{"timeout_seconds": 5, "keep": "faster", "min_ops": 2}')]},
        {"model": [], "data": [], "source_job": [(None, first["id"])]},
    ):
        hit = send(**same)
        assert (hit["cached"], hit["state"], hit["attempts"]) == (True, "succeeded", 0), same
    assert stored_blobs(store) == blobs

    for different in (
        {"model": [("m.onnx", changed.SerializeToString())]},
        {"data": [("a", b"1"), ("b", b"0")]},
        {"data": [("a", b"2"), ("b", b"1")]},
        {"samples": [("s.npz", b"3"), ("t.npz", b"0")]},
        {"samples": original["samples"][::-1]},
        {"shape_hints": [(None, "x:1x9,y:2x3")]},
        {"target": [(None, "x86-64-v2")]},
        {"options": [(None, '{"min_ops": 3}')]},
        {"options": [(None, '{"min_ops": 2, "cache": false}')]},
    ):
        assert send(**different)["state"] == "queued", different
    for part in FINGERPRINT:
        announce(store, **{part: "other"})
        assert send()["state"] == "queued", part

    api.delete(f"/jobs/{first['id']}")
    assert api.get(hit["artifact"]["url"]).content == ZIP
    assert api.get(f"/jobs/{hit['id']}/report").json()["summary"] == hit["summary"]


@pytest.mark.parametrize("name", ["model", "encoder"])
def test_a_cached_job_has_its_own_label_in_its_manifest(api, store, tmp_path, name):
    (built := tmp_path / "built").mkdir()
    artifact.pack(seal(built, "kernels", name), tmp_path / "built.zip")
    first = accepted(api, options=json.dumps({"name": name}))
    succeed(store, first, archive=(tmp_path / "built.zip").read_bytes())
    hit = accepted(api, options=json.dumps({"name": name, "model_id": "n\u00e4chste"}))
    assert hit["cached"]
    for job, label in ((hit, "n\u00e4chste"), (api.get(f"/jobs/{first['id']}").json(), None)):
        (tmp_path / "own.zip").write_bytes(api.get(job["artifact"]["url"]).content)
        manifest = artifact.unpack(tmp_path / "own.zip", tmp_path / "out")
        assert (manifest.model_id, manifest.files) == (label, artifact.read_manifest(built, name).files)
        artifact.require_unedited(tmp_path / "out" / artifact.named("manifest.json", name))


def test_a_cached_job_keeps_the_names_of_its_own_samples(api, store):
    succeed(store, accepted(api, ("samples", ("first.npz", b"1")), ("samples", ("second.npz", b"2"))))
    hit = accepted(api, ("samples", ("mine.npz", b"1")), ("samples", ("also.npz", b"2")))
    assert (hit["cached"], hit["sample_files"]) == (True, ["mine.npz", "also.npz"])


def test_failures_are_not_cached_and_metrics_count_what_happened(api, store):
    announce(store)
    failed = accepted(api)
    store.leases.fail(
        store.leases.claim(failed["id"], "stand-in"), Notice(code="compile_failed", message="No.")
    )
    succeed(store, accepted(api))
    accepted(api)
    accepted(api, target="aarch64")
    api.get("/jobs/a-secret")
    api.get("/another-secret")

    text = api.get("/metrics").text
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert [values["kiln_jobs", state] for state in ("queued", "running", "succeeded", "failed")] == [
        1,
        0,
        2,
        1,
    ]
    assert [values["kiln_submissions_total", outcome] for outcome in ("queued", "cached")] == [3, 1]
    assert values["kiln_http_requests_total", "GET", "/jobs/{job_id}", "404"] == 1
    assert values["kiln_queued_jobs", "kiln.aarch64"] == values["kiln_workers", "cpu"] == 1
    assert "secret" not in text


def test_no_request_reads_every_job_or_sorts_them(tmp_path):
    settings = Settings(data_dir=tmp_path, api_keys="ann:a,root:r", admins="root")
    store = Store.open(settings)
    plans = []

    @event.listens_for(store.jobs._engine, "before_cursor_execute")
    def explain(connection, cursor, statement, parameters, *_):
        if statement.startswith(("SELECT", "UPDATE", "DELETE")) and "jobs" in statement:
            steps = cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters).fetchall()
            plans.append((statement, " ".join(step[-1] for step in steps)))

    with TestClient(create_app(store, settings), headers={"Authorization": "Bearer a"}) as api:
        job = accepted(api, headers={"Idempotency-Key": "1"})
        accepted(api)
        api.get(f"/jobs/{job['id']}?wait=0.01")
        cursor = api.get("/jobs?limit=1").json()["next_cursor"]
        for key, query in (
            ("a", ""),
            ("a", "state=queued"),
            ("a", "model_id=m"),
            ("r", ""),
            ("r", "state=failed"),
        ):
            assert api.get(
                f"/jobs?cursor={cursor}&{query}", headers={"Authorization": f"Bearer {key}"}
            ).is_success
        api.post(f"/jobs/{job['id']}/cancel")
        api.delete(f"/jobs/{job['id']}")
    assert len(plans) > 20
    for statement, plan in plans:
        assert "SCAN" not in plan, statement
        assert "TEMP B-TREE" not in plan or "jobs_by_cache_key" in plan, statement
