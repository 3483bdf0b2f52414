"""Downloads in parts, and uploads that cannot be stored."""

import resource
from contextlib import contextmanager

import pytest
from sqlalchemy import event

from kiln.store import Store
from tests.support.stand_in import ZIP, accepted, assert_problem, post, stored_blobs, succeed


@pytest.fixture(params=["folder", "s3"])
def any_store(request, settings):
    url = f"s3://{request.getfixturevalue('bucket')}" if request.param == "s3" else None
    return Store.open(settings.model_copy(update={"storage_url": url}))


class TestRanges:
    @pytest.fixture
    def store(self, any_store):
        return any_store

    def test_a_download_can_be_resumed(self, api, store):
        url = f"/jobs/{succeed(store, accepted(api))['id']}/artifact"
        etag = api.head(url).headers["etag"]
        for wanted, first, last in [
            ("0-0", 0, 0),
            ("1000-", 1000, 1023),
            ("-24", 1000, 1023),
            ("5-9999", 5, 1023),
        ]:
            response = api.get(url, headers={"Range": f"bytes={wanted}", "If-Range": etag})
            assert (response.status_code, response.content) == (206, ZIP[first : last + 1])
            assert response.headers["content-range"] == f"bytes {first}-{last}/1024"
        for ignored in (
            {"Range": "bytes=0-1,5-6"},
            {"Range": "lines=1-"},
            {"Range": "bytes=5-", "If-Range": '"another"'},
            {"If-None-Match": '"another"'},
        ):
            response = api.get(url, headers=ignored)
            assert (response.status_code, response.content) == (200, ZIP)
        for outside in ("1024-", "-0", "9-3"):
            response = api.get(url, headers={"Range": f"bytes={outside}"})
            assert_problem(response, 416, "range_not_satisfiable")
            assert response.headers["content-range"] == "bytes */1024"
        assert api.get(url, headers={"If-None-Match": f'"another", W/{etag}'}).status_code == 304


@contextmanager
def files_limited_to(size):
    """Writes past this size fail in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_makes_no_job_and_leaves_no_file(api, store):
    with files_limited_to(2**21):
        response = post(api, ("data", ("a", b"fits")), ("data", ("b", bytes(2**21 + 1))))
    assert_problem(response, 507, "storage_failed")
    assert (api.get("/jobs").json()["jobs"], stored_blobs(store)) == ([], set())
    accepted(api)


def test_a_full_database_makes_no_job_and_leaves_no_file(api, store):
    event.listen(
        store.jobs._engine, "checkout", lambda sqlite, *_: sqlite.execute("PRAGMA max_page_count = 1")
    )
    response = post(api, options=f'{{"outputs": ["{"y" * 100_000}"]}}')
    assert_problem(response, 507, "storage_failed")
    assert (api.get("/jobs").json()["jobs"], stored_blobs(store)) == ([], set())


def test_too_many_files_are_refused(api, store, monkeypatch):
    monkeypatch.setattr("kiln_service.form.MAX_FILES", 3)
    accepted(api, *[("samples", ("a.npz", b"1"))] * 2)
    before = stored_blobs(store)
    assert_problem(post(api, *[("samples", ("a.npz", b"1"))] * 3), 413, "limit_exceeded", "3 files")
    assert stored_blobs(store) == before


@pytest.mark.parametrize("name", ["../../m.onnx", "/tmp/m.onnx", "..", "m" * 300])
def test_the_names_of_a_model_and_its_samples_never_become_paths(api, store, name):
    job = accepted(api, ("model", (name, b"1")), ("samples", (name, b"2")))
    assert {file.name for file in store.jobs.files(job["id"], "model", "samples")} <= {
        "m.onnx",
        "model",
        "samples",
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"options": '{"model_id": "\\ud800"}'},
        {"options": '{"blocklist_nodes": ["\\ud800"]}'},
        {"options": '{"\\ud800": 1}'},
        {"options": '{"tune_seconds": NaN}'},
        {"shape_hints": '{"\\ud800": [1]}'},
        {"shape_hints": "x:" + "9" * 5000},
        {"shape_hints": "[" * 100_000},
    ],
)
def test_text_that_cannot_be_stored_is_refused(api, store, fields):
    assert post(api, **fields).status_code == 422
    assert stored_blobs(store) == set()
