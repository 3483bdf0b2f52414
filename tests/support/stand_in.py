"""The test takes a worker's place, so that it decides when a job starts and ends."""

from kiln.spec.report import Report, Summary
from kiln.store.files import JobFile, Role
from kiln.store.workers import Announcement

MODEL = ("model", ("m.onnx", b"bytes that the API never opens"))
FINGERPRINT = {"processor": "P", "threads": 2, "onnx-kiln": "1", "apache-tvm": "1", "onnxruntime": "1"}
ZIP = bytes(range(256)) * 4
REPORT = Report(summary=Summary(verified="model", speedup=1.5))


def post(http, *parts, headers=None, **fields):
    texts = [(name, (None, value)) for name, value in fields.items()]
    has_model = any(name in ("model", "source_job") for name, _ in (*parts, *texts))
    return http.post("/compile", files=[*parts, *texts, *([] if has_model else [MODEL])], headers=headers)


def accepted(http, *parts, **fields):
    response = post(http, *parts, **fields)
    assert response.status_code == 202, response.text
    return response.json()


def announce(store, **changes):
    store.workers.announce(Announcement("stand-in", ["cpu", "x86-64-v2"], FINGERPRINT | changes))


def succeed(store, job, lease=None, archive=ZIP, report=REPORT):
    announce(store)
    files = []
    for role, content in ((Role.ARTIFACT, archive), (Role.REPORT, report.model_dump_json().encode())):
        writer = store.blobs.writer()
        writer.write(content)
        files.append(JobFile(role, role.value, writer.finish()))
    assert store.leases.succeed(lease or store.leases.claim(job["id"], "stand-in"), report, files)
    return job


def assert_problem(response, status, code, words=""):
    assert response.headers["content-type"] == "application/problem+json", response.text
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert words in problem["detail"]


def stored_blobs(store):
    return set(store.blobs.older_than(-60))
