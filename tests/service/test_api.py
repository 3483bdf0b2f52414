"""The API with no worker behind it."""

import hashlib
import re
import shutil
from pathlib import Path

import httpx2
import pytest

from kiln.spec.options import Options
from kiln.spec.report import Report, Summary
from kiln.spec.request import CompileRequest
from kiln.store.blobs import STAMP
from kiln.store.files import JobFile, Role
from kiln.store.workers import Announcement
from kiln_service.problems import CODES
from tests.support.service import submit
from tests.support.stand_in import MODEL, assert_problem


def text(name, value):
    return name, (None, value)


def stored_files(settings):
    return [path for path in settings.storage.rglob("*") if path.is_file() and path.name != STAMP]


def test_parts_in_any_order_and_any_chunks_are_stored(api, store):
    parts = [
        ("samples", ("a.npz", b"1")),
        ("options", ("options.json", b'\xef\xbb\xbf{"model_id": "caf\xc3\xa9"}\r\n')),
        ("data", ("./weights/größe.bin", b"\r\n--22")),
        MODEL,
        text("target", ""),
        text("data", ""),
        ("samples", ("a.npz", b"333")),
        text("shape_hints", "x:1x8"),
    ]
    encoded = httpx2.Request("POST", "/", files=parts)
    chunks = (bytes([byte]) for byte in encoded.read())
    response = api.post("/compile", content=chunks, headers={"content-type": encoded.headers["content-type"]})

    job = response.json()
    assert (response.status_code, response.headers["location"]) == (202, f"/jobs/{job['id']}")
    assert (job["state"], job["target"], job["model_id"], job["attempts"]) == ("queued", "cpu", "café", 0)
    files = store.jobs.files(job["id"], *Role)
    assert [(file.role, file.name, b"".join(store.blobs.read(file.blob.key))) for file in files] == [
        ("data", "weights/größe.bin", b"\r\n--22"),
        ("model", *MODEL[1]),
        ("samples", "a.npz", b"1"),
        ("samples", "a.npz", b"333"),
    ]
    stored = CompileRequest.model_validate_json(store.jobs.get(job["id"])["request"])
    assert stored == CompileRequest.parse("x:1x8", None, {"model_id": "café"})


@pytest.mark.parametrize(
    ("parts", "status", "code", "words"),
    [
        ([text("target", "cpu")], 422, "invalid_request", "one part named model"),
        ([MODEL, MODEL], 422, "invalid_request", "one part named model"),
        ([text("model", "m.onnx")], 422, "invalid_request", "put an @"),
        ([("model", ("m.onnx", b""))], 422, "invalid_model", "is empty"),
        ([MODEL, text("shape_hint", "x:1")], 422, "invalid_request", "Did you mean 'shape_hints'"),
        ([MODEL, text("shape_hints", "x:1xx")], 422, "invalid_shape_hints", "x"),
        ([MODEL, text("options", '{"kepe": "all"}')], 422, "invalid_options", "kepe"),
        ([MODEL, text("options", "{}".encode("utf-16"))], 422, "invalid_request", "UTF-8"),
        ([MODEL, text("target", "z80")], 422, "invalid_target", "z80"),
        ([MODEL, text("target", "cpu"), text("target", "cpu")], 422, "invalid_request", "twice"),
        ([MODEL, ("data", ("../w.bin", b"1"))], 422, "invalid_request", "inside the model's folder"),
        ([MODEL, ("data", ("/w.bin", b"1"))], 422, "invalid_request", "inside the model's folder"),
        ([MODEL, ("data", ("m.onnx", b"1"))], 422, "invalid_request", "Two files claim"),
        ([MODEL, ("data", ("w", b"1")), ("data", ("w/0", b"1"))], 422, "invalid_request", "Two files claim"),
        ([MODEL, text("options", " " * (2**20 + 1))], 413, "limit_exceeded", "options"),
        ([("model", ("m.onnx", bytes(3 * 2**20)))], 413, "limit_exceeded", "KILN_MAX_UPLOAD_BYTES"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_file(api, settings, parts, status, code, words):
    assert_problem(api.post("/compile", files=parts), status, code, words)
    assert stored_files(settings) == []


def test_a_body_of_unstated_length_is_limited_too(api, settings):
    encoded = httpx2.Request("POST", "/", files=[("model", ("m.onnx", bytes(3 * 2**20)))])
    headers = {"content-type": encoded.headers["content-type"]}
    assert_problem(
        api.post("/compile", content=iter([encoded.read()]), headers=headers), 413, "limit_exceeded"
    )
    assert stored_files(settings) == []


def test_a_body_without_its_closing_boundary_makes_no_job(api, settings):
    encoded = httpx2.Request("POST", "/", files=[MODEL, ("data", ("w.bin", bytes(200)))])
    headers = {"content-type": encoded.headers["content-type"]}
    assert_problem(
        api.post("/compile", content=encoded.read()[:-100], headers=headers), 400, "invalid_multipart"
    )
    assert stored_files(settings) == []


def test_every_error_is_a_problem_document(api, model):
    location = submit(api, model)
    assert_problem(api.post("/compile", json={}), 415, "unsupported_media_type", "curl -F")
    no_boundary = {"content-type": "multipart/form-data"}
    assert_problem(api.post("/compile", content=b"x", headers=no_boundary), 400, "invalid_multipart")
    assert_problem(api.get("/compile"), 405, "method_not_allowed")
    assert_problem(api.get("/nowhere"), 404, "not_found")
    assert_problem(api.get(f"{location}?wait=soon"), 422, "invalid_request", "wait")
    for route in ("", "/artifact", "/report", "/log"):
        assert_problem(api.get(f"/jobs/{'0' * 32}{route}"), 404, "job_not_found")
    for route in ("/artifact", "/report"):
        assert_problem(api.get(location + route), 409, "job_not_succeeded", "queued")


def test_a_waiting_job_says_what_it_waits_for(api, store, model):
    checked = submit(api, model, target="aarch64")
    unchecked = submit(api, model, target="aarch64", options='{"verify": false}')
    assert "No worker is running" in api.get(f"{checked}?wait=0.2").json()["waiting_reason"]

    store.workers.announce(Announcement("a", ["cpu", "x86-64-v2"], {}))
    assert "No live worker runs the target aarch64" in api.get(checked).json()["waiting_reason"]
    assert api.get(unchecked).json()["waiting_reason"] == "Waiting for a free worker."
    served = [{"name": "cpu", "workers": 1}, {"name": "x86-64-v2", "workers": 1}]
    assert api.get("/targets").json() == {"targets": served, "unwell": []}


def test_an_artifact_has_ranges_a_head_and_its_hash_as_etag(api, store, model):
    location = submit(api, model)
    lease = store.leases.claim(location.removeprefix("/jobs/"), "a")
    report = Report(summary=Summary(verified="model", speedup=1.5))
    store.leases.succeed(lease, report, [JobFile(Role.ARTIFACT, "zip", store.blobs.put(model))])
    content = model.read_bytes()
    sha256 = hashlib.sha256(content).hexdigest()

    job = api.get(location).json()
    url = f"{location}/artifact"
    assert job["artifact"] == {"url": url, "size": len(content), "sha256": sha256}
    assert job["summary"]["speedup"] == 1.5
    assert api.get(url, headers={"range": "bytes=10-"}).content == content[10:]
    head = api.head(url).headers
    assert (head["etag"], head["content-length"]) == (f'"{sha256}"', str(len(content)))
    assert api.get(url, headers={"if-none-match": head["etag"]}).status_code == 304


def test_without_its_blob_folder_the_service_is_alive_but_not_ready(api, settings):
    assert api.get("/readyz").status_code == 200
    shutil.rmtree(settings.storage)
    assert api.get("/healthz").status_code == 200
    assert_problem(api.get("/readyz"), 503, "unavailable")
    assert_problem(api.post("/compile", files=[MODEL]), 507, "storage_failed")


def test_the_openapi_document_describes_the_upload(api):
    body = api.get("/openapi.json").json()["paths"]["/compile"]["post"]["requestBody"]
    parts = body["content"]["multipart/form-data"]["schema"]["properties"]
    assert set(parts) == {
        "model",
        "data",
        "source_job",
        "source_data",
        "source_samples",
        "samples",
        "shape_hints",
        "target",
        "options",
    }


def test_the_openapi_document_describes_every_option_parameter_response_and_field_of_a_job(api):
    document = api.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert list(schemas["Options"]["properties"]) == list(Options.model_fields)
    assert not {"/", "/docs"} & set(document["paths"])
    for operation in (operation for methods in document["paths"].values() for operation in methods.values()):
        for item in (operation, *operation.get("parameters", ()), *operation["responses"].values()):
            assert item["description"] not in ("", "Successful Response"), operation["operationId"]
    assert [name for name, schema in schemas.items() if "description" not in schema] == []
    for name in (
        "Options",
        "Job",
        "JobPage",
        "Summary",
        "Notice",
        "ArtifactLink",
        "Problem",
        "Limits",
        "Report",
    ):
        for field, schema in schemas[name]["properties"].items():
            assert "description" in schema or "$ref" in schema, (name, field)


def test_the_openapi_document_and_the_docs_have_every_error_code(api):
    document = api.get("/openapi.json").text
    page = (Path(__file__).parents[2] / "docs/http-api.md").read_text()
    for code, (status, _) in CODES.items():
        assert f"`{code}`" in document
        assert re.search(rf"^\| {status} \|[^|]*`{code}`", page, re.MULTILINE), code


def test_every_field_in_the_openapi_document_is_described(api):
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    fields = (
        (name, *field) for name, schema in schemas.items() for field in schema.get("properties", {}).items()
    )
    assert [(name, field) for name, field, schema in fields if not schema.get("description")] == []
