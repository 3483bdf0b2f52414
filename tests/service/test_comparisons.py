"""Comparisons go through the queue of jobs, and stay out of sight of the routes for compiles."""

import json
import math
import subprocess

import numpy as np
import pytest
from fastapi.testclient import TestClient

from kiln.spec.comparison import Comparison, Contender, OutputDifference
from kiln.spec.job import Notice
from kiln.spec.report import Environment, Level, Report
from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.workers import Announcement
from kiln_service.app import create_app
from tests.support.service import KILN, PIXELS, eventually, finish, running, serving, submit
from tests.support.stand_in import FINGERPRINT, accepted, assert_problem, succeed


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path / "data", database_url=url, max_queued_jobs=2)


def built(api, store, *levels):
    report = Report(levels=tuple(Level(target=level, verified=True) for level in levels or ["x86-64-v2"]))
    return succeed(store, accepted(api, options='{"cache": false}'), report=report)["id"]


def ask(api, a, b, **more):
    return api.post("/comparisons", params={"a": a, "b": b, **more})


def test_a_comparison_is_no_job_to_the_other_routes(api, store):
    a, b = built(api, store), built(api, store)
    comparison = ask(api, a, b).json()
    assert (comparison["a"], comparison["b"], comparison["state"]) == (a, b, "queued")
    assert {job["id"] for job in api.get("/jobs").json()["jobs"]} == {a, b}
    for route in ("", "/report", "/artifact", "/log", "/events"):
        assert_problem(api.get(f"/jobs/{comparison['id']}{route}"), 404, "job_not_found")
    assert_problem(ask(api, a, comparison["id"]), 404, "job_not_found")
    assert_problem(api.get(f"/comparisons/{a}"), 404, "job_not_found")
    assert_problem(api.delete(f"/comparisons/{a}"), 404, "job_not_found")
    metrics = api.get("/metrics").text
    assert 'kiln_jobs{state="queued"} 0.0' in metrics
    assert 'kiln_queued_jobs{queue="kiln.x86-64-v2"} 1.0' in metrics
    assert api.delete(f"/comparisons/{comparison['id']}").status_code == 204
    assert_problem(api.get(f"/comparisons/{comparison['id']}"), 404, "job_not_found")


def test_a_pair_is_raced_once_unless_that_failed_or_is_asked_again(api, store):
    a, b = built(api, store), built(api, store)
    failed = ask(api, a, b).json()["id"]
    assert ask(api, a, b, again=True).json()["id"] == failed  # It has not ended.
    store.leases.fail(store.leases.claim(failed, "stand-in"), Notice(code="worker_lost", message="Lost."))
    assert api.get(f"/comparisons/{failed}").json()["error"]["code"] == "worker_lost"

    lease = store.leases.claim(ask(api, a, b).json()["id"], "stand-in")
    side = Contender(target="x86-64-v2", precision="fp32", size_bytes=1)
    host = Environment(processor="P", threads=1, onnxruntime_version="1")
    outputs = (OutputDifference(name="y", max_error=math.inf),)
    result = Comparison(
        a=side, b=side, inputs="generated", cases=1, races=(), outputs=outputs, environment=host
    )
    assert lease.compared == [a, b] and store.leases.succeed_comparing(lease, result)
    earlier = ask(api, a, b).json()
    assert (earlier["id"], earlier["result"]["outputs"][0]["max_error"]) == (lease.job_id, "Infinity")
    assert [ask(api, *pair, again=True).json()["state"] for pair in ((a, b), (b, a))] == ["queued", "queued"]
    assert_problem(ask(api, a, a), 429, "too_many_jobs")


def test_it_goes_to_a_worker_that_runs_both(api, store):
    old, new = built(api, store), built(api, store, "x86-64-v3", "x86-64-v4")
    assert_problem(ask(api, old, new), 409, "no_common_worker", "B needs x86-64-v3 or x86-64-v4")
    store.workers.announce(Announcement("newer", ["cpu", "x86-64-v3", "x86-64-v2"], FINGERPRINT))
    assert store.jobs.get(ask(api, old, new).json()["id"])["queue"] == "kiln.x86-64-v3"
    assert_problem(ask(api, old, accepted(api, target="aarch64")["id"]), 409, "job_not_succeeded")


def test_another_owners_jobs_and_comparisons_do_not_exist(tmp_path):
    settings = Settings(data_dir=tmp_path, api_keys="ann:a,bob:b")
    store = Store.open(settings)
    with TestClient(create_app(store, settings), headers={"Authorization": "Bearer a"}) as api:
        anns = built(api, store)
        location = ask(api, anns, anns).headers["location"]
        api.headers["Authorization"] = "Bearer b"
        assert_problem(ask(api, built(api, store), anns), 404, "job_not_found")
        assert_problem(api.get(location), 404, "job_not_found")
        assert_problem(api.delete(location), 404, "job_not_found")


def ended(http, location):
    return eventually(lambda: (seen := http.get(location).json())["finished_at"] and seen, 300)


@pytest.mark.slow
def test_a_worker_compares_on_the_samples_that_fit_both(service, model, tmp_path):
    def sample(rows):
        np.savez(tmp_path / "sample.npz", pixels=PIXELS[:rows])
        return "samples", ("sample.npz", (tmp_path / "sample.npz").read_bytes())

    options = '{"keep": "all", "precision": "bf16", "model_id": "narrow"}'
    a = finish(service, submit(service, model, [sample(4), sample(1)], shape_hints="rows:1..4"))["id"]
    b = finish(service, submit(service, model, [sample(4)], options=options))["id"]
    comparison = ended(service, ask(service, a, b).headers["location"])
    assert comparison["error"] is None
    result = comparison["result"]
    assert (result["inputs"], result["cases"], result["same_source"]) == ("samples", 1, True)
    assert (result["b"]["precision"], result["b"]["model_id"]) == ("bf16", "narrow")
    assert 0 < result["outputs"][0]["max_error"] < 0.05

    command = [*KILN, "compare", a, f"{service.base_url}/#/jobs/{b}", "--samples", tmp_path / "sample.npz"]
    local = json.loads(subprocess.check_output([*command, "--server", str(service.base_url), "--json"]))
    assert (local["outputs"], local["differences"]) == (result["outputs"], result["differences"])


@pytest.mark.slow
def test_a_job_that_is_deleted_meanwhile_fails_its_comparison(tmp_path):
    with serving([*KILN, "api"], tmp_path / "api.log") as (_, http):
        store = Store.open(Settings(data_dir=tmp_path / "kiln-data"))
        a, b = built(http, store), built(http, store)
        location = ask(http, a, b).headers["location"]
        http.delete(f"/jobs/{b}")
        with running([*KILN, "worker"], tmp_path / "worker.log"):
            error = ended(http, location)["error"]
    assert error["code"] == "job_not_found" and b in error["message"]
