"""The files of a job: which blob plays which role."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import Connection, insert

from kiln.store.blobs import Blob
from kiln.store.schema import job_files


class Role(StrEnum):
    MODEL = "model"
    DATA = "data"
    SAMPLES = "samples"
    ARTIFACT = "artifact"
    REPORT = "report"


@dataclass(frozen=True)
class JobFile:
    role: Role
    name: str
    blob: Blob


def attach_files(connection: Connection, job_id: str, files: Sequence[JobFile]) -> None:
    counts: Counter[Role] = Counter()
    rows = []
    for file in files:
        place = {"job_id": job_id, "role": file.role, "position": counts[file.role], "name": file.name}
        rows.append(place | {"blob": file.blob.key, "size": file.blob.size, "sha256": file.blob.sha256})
        counts[file.role] += 1
    if rows:
        connection.execute(insert(job_files), rows)
