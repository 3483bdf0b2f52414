"""Which database a blob store belongs to. To any other, every blob in it would look like garbage.

The store holds a stamp, which is its database's identity. Without one that matches, a database gets

- a store that is empty, if it has never had one;
- a store with no stamp, if it names most of the blobs;
- a stamped store, if it is a backup from before there were stamps;
- any store, if the operator says so.
"""

import errno
import logging
import threading
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Engine, Row, exists, select, update
from sqlalchemy.exc import SQLAlchemyError

from kiln.spec.settings import SettingsError
from kiln.store.blobs import ORPHAN_GRACE_SECONDS, Blobs
from kiln.store.database import Now
from kiln.store.detached import detached
from kiln.store.schema import job_files, jobs, ownership, turns

_STARTING_SECONDS = 5

logger = logging.getLogger(__name__)


class WrongStoreError(OSError):
    """Clients may be shown its `strerror`. `advice` is for the operator."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(errno.EIO, problem)
        self.advice = advice


class EmptyStoreError(WrongStoreError):
    """It may be a mount point whose volume is yet to come."""


@dataclass(frozen=True)
class Census:
    """Counts of blobs."""

    named: int
    unnamed: int
    missing: int


class Ownership:
    def __init__(self, engine: Engine, blobs: Blobs, retention_seconds: float) -> None:
        self._engine = engine
        self._blobs = blobs
        self._confirmed: str | None = None
        self._settling = threading.Lock()
        self.database = engine.url.database  # A path or a name, and so no password.
        self.sparing_seconds = max(retention_seconds, ORPHAN_GRACE_SECONDS)
        self.refusal: WrongStoreError | None = None

    def confirm(self) -> str:
        """Return the stamp if it is this database's, and else raise OSError. A mount can change any time."""
        if (stamp := self._blobs.stamp()) is not None and stamp == self._confirmed:
            return stamp
        return self.reconfirm()

    def reconfirm(self) -> str:
        """As `confirm`, but it asks the database too, which may have been replaced."""
        earlier = self.refusal
        try:
            return self._settle()
        except WrongStoreError as error:
            if earlier is None or earlier.advice != error.advice:
                logger.error("%s", error.advice)
            raise

    def confirm_at_start(self) -> None:
        """A process starts without its store, but not with another's."""
        try:
            detached(self._settle).result(_STARTING_SECONDS)
        except EmptyStoreError as error:
            logger.error("%s", error.advice)
        except WrongStoreError as error:
            raise SettingsError(error.advice) from None
        except OSError as error:
            cause = error.strerror or "it is slow to answer"
            logger.warning("Jobs wait until the stamp of %s is confirmed: %s", self._blobs.place, cause)

    def holds(self, seconds: float) -> bool:
        """Whether the stamp is right. Of a store that is slower than this, its last answer counts."""
        outcome = detached(self.confirm)
        return outcome.exception() is None if wait([outcome], seconds).done else self._confirmed is not None

    def disowns(self, key: str) -> bool:
        """Whether the store's own database names no such blob. One statement, so that no other answers."""
        unnamed = select(ownership.c.id).where(~exists().where(job_files.c.blob == key))
        with self._engine.connect() as connection:
            database: str | None = connection.scalar(unnamed)
        return database is not None and (database == self._confirmed or database == self.reconfirm())

    def begin_tidying(self, longest_pause: float) -> bool:
        """Whether orphans may go. Those from a longer pause hint at a backup that was restored."""
        pause = self._ask(Now() - ownership.c.tidied_at)
        if pause > longest_pause:
            self._spare(len(set(self._blobs.newer_than(pause)) - self._named()))
        self._set(tidied_at=Now())
        return bool(self._ask(ownership.c.spares_until < Now()))

    def census(self) -> Census:
        held, named = set(self._blobs.keys()), self._named()
        return Census(len(held & named), len(held - named), len(named - held))

    def adopt(self, census: Census) -> None:
        """Take the store, whoever had it."""
        self._stamp(census, replaces=True)
        self._settle()

    def _settle(self) -> str:
        with self._settling:
            try:
                self._confirmed, self.refusal = self._agree(), None
            except SQLAlchemyError as error:
                raise OSError(errno.EIO, "the database cannot say whose the blob store is") from error
            except WrongStoreError as error:
                self._confirmed, self.refusal = None, error
                raise
            return self._confirmed

    def _agree(self) -> str:
        # The row first: whoever sets `has_store` has written the stamp by then.
        row, stamp = self._row(), self._blobs.stamp()
        if stamp != row.id:
            self._confirmed = None
            self._claim(stamp, row.has_store)
            row, stamp = self._row(), self._blobs.stamp()  # Another process may have been quicker.
        if stamp != row.id:
            raise self._refuse(stamp, row.has_store)
        if not row.has_store:
            self._set(has_store=True)
        return str(row.id)

    def _claim(self, stamp: str | None, has_store: bool) -> None:
        if stamp is None:
            census = self.census()
            if census.named > census.unnamed or (census == Census(0, 0, 0) and self._may_begin(has_store)):
                self._stamp(census, replaces=False)
        elif not has_store:
            census = self.census()
            if stamp.isalnum() and self._ask(exists().where(jobs.c.id == stamp)):  # See revision 0003.
                self._spare(census.unnamed)
                self._set(id=stamp)
            elif census.named and not census.unnamed:  # Whoever stamped it has nothing to lose.
                self._stamp(census, replaces=True)

    def _may_begin(self, has_store: bool) -> bool:
        """Kernel packs are all that is left when every job has expired, and a new database made none."""
        return not has_store and (not self._blobs.has_kernel_packs() or self._ask(select(turns).exists()))

    def _stamp(self, census: Census, *, replaces: bool) -> None:
        self._spare(census.unnamed)
        with suppress(FileExistsError):
            self._blobs.write_stamp(self._row().id, replaces=replaces)
            logger.info("The blob store %s now belongs to the database %s", self._blobs.place, self.database)

    def _spare(self, unnamed: int) -> None:
        """Leave the operator as long to notice a mistake as their jobs would have been kept."""
        if unnamed:
            self._set(spares_until=Now() + self.sparing_seconds)
            logger.warning(
                "The database %s does not name %d blobs in %s. Another one, or a newer backup, may. "
                "They are removed in %g hours",
                *(self.database, unnamed, self._blobs.place, self.sparing_seconds / 3600),
            )

    def _refuse(self, stamp: str | None, has_store: bool) -> WrongStoreError:
        place = self._blobs.place
        if stamp is None and not any(self._blobs.keys()) and (has_store or self._named()):
            return EmptyStoreError(
                "the blob store lacks its database's files",
                f"The blob store {place} lacks the stamp and the files of the database {self.database}, so "
                "jobs wait. Mount it, copy them there, or correct KILN_STORAGE_URL. To go on without them, "
                "run `kiln adopt` with these settings.",
            )
        why = (
            f"it has no stamp, and the database {self.database} names too few of its files"
            if stamp is None
            else f"its stamp is not that of the database {self.database}"
        )
        return WrongStoreError(
            "the blob store is another database's",
            f"The blob store {place} is refused: {why}. Nothing was removed. Set KILN_DATABASE_URL or "
            "KILN_DATA_DIR to the store's own database, or KILN_STORAGE_URL to an empty folder or prefix. "
            "If its database is gone for good, or is this one, run `kiln adopt` with these settings.",
        )

    def _named(self) -> set[str]:
        with self._engine.connect() as connection:
            return set(connection.scalars(select(job_files.c.blob)))

    def _row(self) -> Row[*tuple[Any, ...]]:
        with self._engine.connect() as connection:
            return connection.execute(select(ownership)).one()

    def _ask(self, question: ColumnElement[Any]) -> Any:
        with self._engine.connect() as connection:
            return connection.scalar(select(question))

    def _set(self, **values: Any) -> None:
        with self._engine.begin() as connection:
            connection.execute(update(ownership).values(values))
