"""Which workers are alive, and what they can compile for."""

from dataclasses import dataclass

from sqlalchemy import Engine, delete, insert, select, update

from kiln.store.database import Now
from kiln.store.schema import workers

_FORGET_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Announcement:
    name: str
    targets: list[str]
    # All that makes one worker's artifacts and timings differ from another's.
    fingerprint: dict[str, str | int]
    problem: str | None = None  # why it is unwell, and takes no jobs


class Workers:
    def __init__(self, engine: Engine, lease_seconds: float) -> None:
        self._engine = engine
        self._lease_seconds = lease_seconds

    def announce(self, worker: Announcement) -> None:
        """Say that the worker is alive. This holds for as long as a lease does."""
        values = {
            "targets": worker.targets,
            "fingerprint": worker.fingerprint,
            "problem": worker.problem,
            "seen_at": Now(),
        }
        with self._engine.begin() as connection:
            if not connection.execute(update(workers).filter_by(name=worker.name).values(values)).rowcount:
                connection.execute(insert(workers).values(name=worker.name, **values))

    def retire(self, name: str) -> None:
        with self._engine.begin() as connection:
            connection.execute(delete(workers).filter_by(name=name))

    def live(self) -> list[Announcement]:
        query = select(workers).where(workers.c.seen_at > Now() - self._lease_seconds)
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(workers.c.name))
            return [Announcement(row.name, row.targets, row.fingerprint, row.problem) for row in rows]

    def forget_dead(self) -> None:
        with self._engine.begin() as connection:
            connection.execute(delete(workers).where(workers.c.seen_at < Now() - _FORGET_AFTER_SECONDS))
