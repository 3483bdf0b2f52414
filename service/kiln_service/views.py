"""From a job's row to what a caller sees."""

import re

from sqlalchemy import RowMapping

from kiln.errors import KilnError, quote
from kiln.job import ArtifactLink, Job, State
from kiln.store import Store
from kiln.store.doorbell import queues_of
from kiln.store.jobs import JobFile, Role

_JOB_ID = re.compile("[0-9a-f]{32}")


def find_row(store: Store, job_id: str) -> RowMapping:
    row = store.jobs.get(job_id) if _JOB_ID.fullmatch(job_id) else None
    if row is None:
        raise KilnError(f"There is no job {quote(job_id)}. It may have expired.", code="job_not_found")
    return row


def show_job(store: Store, job_id: str) -> Job:
    row = find_row(store, job_id)
    return Job.model_validate(
        {
            **row,
            "waiting_reason": _waiting_reason(store, row) if row["state"] == State.QUEUED else None,
            "artifact": _artifact_link(store, job_id) if row["state"] == State.SUCCEEDED else None,
        }
    )


def find_result(store: Store, job_id: str, role: Role) -> JobFile:
    files = store.jobs.files(job_id, role) if _JOB_ID.fullmatch(job_id) else []
    if files:
        return files[0]
    row = find_row(store, job_id)
    if row["error"]:
        advice = row["error"]["message"]
    else:
        advice = "Send it again." if State(row["state"]).ended else f"Wait with /jobs/{job_id}?wait=60."
    raise KilnError(f"The job has no {role}: its state is {row['state']}. {advice}", code="job_not_succeeded")


def _artifact_link(store: Store, job_id: str) -> ArtifactLink:
    blob = find_result(store, job_id, Role.ARTIFACT).blob
    return ArtifactLink(url=f"/jobs/{job_id}/artifact", size=blob.size, sha256=blob.sha256)


def _waiting_reason(store: Store, row: RowMapping) -> str:
    live = store.workers.live()
    if not live:
        return "No worker is running. Start one with `kiln worker`."
    if any(row["queue"] in queues_of(worker.targets) for worker in live):
        return "Waiting for a free worker."
    return (
        f"No live worker runs the target {row['target']}. Start one that does, or send the job again with "
        "the option verify set to false."
    )
