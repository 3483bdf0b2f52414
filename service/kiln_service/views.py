"""From a job's row to what a caller sees."""

import json
import re
from collections.abc import Sequence

from sqlalchemy import RowMapping

from kiln.base.errors import KilnError
from kiln.spec.comparison import ComparisonJob
from kiln.spec.job import WAITING, ArtifactLink, Job, State
from kiln.spec.options import Options
from kiln.store import Store
from kiln.store.admission import JobNotFoundError
from kiln.store.blobs import Blob
from kiln.store.doorbell import UNVERIFIED_CUDA_QUEUE, queues_of
from kiln.store.files import Role
from kiln.store.workers import Announcement
from kiln.target import Target
from kiln_service.access import Caller

_JOB_ID = re.compile("[0-9a-f]{32}")
_DEFAULT_OPTIONS = Options().model_dump(mode="json")


def find_row(store: Store, caller: Caller, job_id: str, *, is_comparison: bool = False) -> RowMapping:
    """Another owner's job, or one of the other kind, looks just like one that does not exist."""
    row = store.jobs.get(job_id) if _JOB_ID.fullmatch(job_id) else None
    if row is None or not caller.sees(row["owner"]) or bool(row["compared"]) != is_comparison:
        raise JobNotFoundError(job_id)
    return row


def show_job(store: Store, caller: Caller, job_id: str) -> Job:
    return show_jobs(store, [find_row(store, caller, job_id)])[0]


def show_jobs(store: Store, rows: Sequence[RowMapping]) -> list[Job]:
    live = store.workers.live() if any(row["state"] == State.QUEUED for row in rows) else []
    return [
        Job.model_validate(
            {
                **row,
                **_asked(row["request"]),
                "owner": row["owner"] or None,
                "data_files": (row["file_names"] or {}).get(Role.DATA, ()),
                "sample_files": (row["file_names"] or {}).get(Role.SAMPLES, ()),
                "waiting_reason": _waiting_reason(row, live),
                "artifact": _artifact_link(row) if row["artifact_sha256"] else None,
            }
        )
        for row in rows
    ]


def show_comparison(store: Store, caller: Caller, job_id: str) -> ComparisonJob:
    row = find_row(store, caller, job_id, is_comparison=True)
    a, b = row["compared"]
    reason = _waiting_reason(row, store.workers.live())
    return ComparisonJob.model_validate(
        {**row, "a": a, "b": b, "waiting_reason": reason, "result": row["summary"]}
    )


def find_result(store: Store, caller: Caller, job_id: str, role: Role) -> Blob:
    row = find_row(store, caller, job_id)
    if files := store.jobs.files(job_id, role):
        return files[0].blob
    if row["error"]:
        advice = row["error"]["message"]
    else:
        advice = "Send it again." if State(row["state"]).ended else f"Wait with /jobs/{job_id}?wait=60."
    raise KilnError(f"The job has no {role}: its state is {row['state']}. {advice}", code="job_not_succeeded")


def serving(queue: str, live: Sequence[Announcement]) -> list[Announcement]:
    return [worker for worker in live if queue in queues_of(worker)]


def _asked(request_json: str) -> dict[str, object]:
    request = json.loads(request_json)
    is_tuned = Target.named(request["target"]).device.has_tensor_cores
    defaults = _DEFAULT_OPTIONS if is_tuned else _DEFAULT_OPTIONS | {"tune_seconds": 0}
    options = {
        name: value for name, value in request["options"].items() if value not in (None, defaults.get(name))
    }
    return {"shape_hints": request["shape_hints"], "options": options}


def _artifact_link(row: RowMapping) -> ArtifactLink:
    url = f"/jobs/{row['id']}/artifact"
    return ArtifactLink(url=url, size=row["artifact_size"], sha256=row["artifact_sha256"])


def _waiting_reason(row: RowMapping, live: Sequence[Announcement]) -> str | None:
    if row["state"] != State.QUEUED:
        return (
            "Another compile on the worker's host is being timed, or needs to be."
            if row["stage"] == WAITING
            else None
        )
    if not live:
        return f"No worker is running. Start one that runs the target {row['target']} with `kiln worker`."
    if workers := serving(row["queue"], live):
        if all(worker.problem for worker in workers):
            return (
                f"Every worker that could take it is unwell: {workers[0].problem}. It starts when one "
                "is well."
            )
        return f"Waiting for a free worker. {row['handed_back'] or ''}".strip()
    if row["compared"]:
        return f"No live worker runs the target {row['target']}. Start one that does."
    if row["queue"] == UNVERIFIED_CUDA_QUEUE:
        return "No live worker has nvcc. Install Kiln's cuda extra and g++ on one, and start it again."
    if Target.named(row["target"]).device.needs_nvcc:
        return (
            f"No live worker has nvcc and a GPU that runs {row['target']}. Start one that has, or send "
            "the job again for an architecture, such as cuda-sm_90, with the option verify set to false."
        )
    return (
        f"No live worker runs the target {row['target']}. Start one that does, or send the job again with "
        "the option verify set to false."
    )
