import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text, update

from kiln.spec.job import Notice
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from kiln.spec.settings import Settings, SettingsError
from kiln.store import schema
from kiln.store.database import open_database
from kiln.store.files import JobFile, Role
from kiln.store.leases import MAX_ATTEMPTS, Standing
from kiln.store.sweeper import expire, ring_again, sweep, tidy
from kiln.store.workers import Announcement

QUEUE = "kiln.cpu"


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path / "data", database_url=url)


@pytest.fixture
def engine(store, settings):
    engine = open_database(settings.database)
    yield engine
    engine.dispose()


@pytest.fixture
def job(store, model):
    return store.jobs.create(CompileRequest(), [JobFile(Role.MODEL, "m", store.blobs.put(model))], QUEUE)


def change(engine, **values):
    with engine.begin() as connection:
        connection.execute(update(schema.jobs).values(values))


def expire_lease(store, engine):
    change(engine, lease_expires_at=0)
    sweep(store)
    expire(store)


def messages(store):
    with store.doorbell.app.connection_for_write() as connection:
        return connection.default_channel.queue_declare(QUEUE).message_count


def test_migrations_build_the_declared_schema(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_database_from_a_newer_kiln_is_refused(engine, settings):
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SettingsError, match="Upgrade Kiln"):
        open_database(settings.database)


def test_one_of_many_claims_wins(store, job):
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda n: store.leases.claim(job, f"worker-{n}"), range(8)))
    (winner,) = filter(None, leases)
    row = store.jobs.get(job)
    assert (row["state"], row["attempts"], row["worker"]) == ("running", 1, winner.worker)


def test_a_renewed_lease_survives_the_sweeper(store, engine, job):
    lease = store.leases.claim(job, "a")
    change(engine, lease_expires_at=0)
    assert store.leases.renew(lease, "build", 0.5, "one\0line\n") is Standing.HELD
    sweep(store)
    expire(store)
    row = store.jobs.get(job)
    assert (row["state"], row["stage"], row["progress"]) == ("running", "build", 0.5)
    assert store.jobs.log(job) == "Attempt 1 on a\none\ufffdline\n"


def test_a_worker_that_lost_its_lease_can_write_nothing(store, engine, job, model):
    stale = store.leases.claim(job, "a")
    expire_lease(store, engine)
    fresh = store.leases.claim(job, "a")
    before = store.jobs.get(job), store.jobs.log(job)
    result = [JobFile(Role.ARTIFACT, "zip", store.blobs.put(model))]

    assert store.leases.renew(stale, "late", 0.9, "late") is Standing.LOST
    assert not store.leases.succeed(stale, Report(), result)
    assert not store.leases.fail(stale, Notice(code="late", message="late"))
    assert not store.leases.release(stale)
    assert not store.leases.release(replace(fresh, worker="b"))
    assert (store.jobs.get(job), store.jobs.log(job)) == before
    assert store.jobs.files(job, Role.ARTIFACT) == []

    assert store.leases.succeed(fresh, Report(), result)
    assert not store.leases.succeed(fresh, Report(), result)
    assert store.jobs.files(job, Role.ARTIFACT) == result
    assert store.leases.claim(job, "b") is None


def test_a_job_that_keeps_losing_its_worker_fails(store, engine, job):
    for attempt in range(1, MAX_ATTEMPTS + 1):
        assert store.leases.claim(job, "a").attempt == attempt
        expire_lease(store, engine)
    row = store.jobs.get(job)
    assert (row["state"], row["error"]["code"]) == ("failed", "worker_lost")


def test_a_release_spends_no_attempt(store, job):
    assert store.leases.release(store.leases.claim(job, "a"))
    assert store.leases.claim(job, "b").attempt == 1


def test_a_cancelled_job_is_not_requeued(store, engine, job):
    lease = store.leases.claim(job, "a")
    change(engine, cancel_requested=True)
    assert store.leases.renew(lease, "build", 0) is Standing.CANCEL_REQUESTED
    expire_lease(store, engine)
    assert store.jobs.get(job)["state"] == "cancelled"


def test_the_sweeper_rings_once_for_a_job_that_was_never_rung_for(store, engine, job):
    sweep(store)
    expire(store)
    sweep(store)
    expire(store)
    assert messages(store) == 1
    change(engine, rung_at=0)
    ring_again(store, 1, ["kiln.aarch64"])
    assert messages(store) == 1
    ring_again(store, 1, [QUEUE])
    assert messages(store) == 2
    tidy(store)
    assert messages(store) == 2


def test_expiry_removes_a_job_but_keeps_a_blob_that_another_names(store, engine, job, model):
    result = JobFile(Role.ARTIFACT, "zip", store.blobs.put(model))
    store.leases.succeed(store.leases.claim(job, "a"), Report(), [result])
    sweep(store)
    expire(store)
    assert store.jobs.get(job)
    change(engine, expires_at=0)
    (upload,) = store.jobs.files(job, Role.MODEL)
    other = store.jobs.create(CompileRequest(), [upload], QUEUE)
    sweep(store)
    expire(store)
    assert (store.jobs.get(job), store.jobs.log(job)) == (None, "")
    assert not store.blobs.path(result.blob.key).exists()
    assert store.jobs.get(other)
    assert store.blobs.path(upload.blob.key).exists()


def test_tidying_removes_only_old_blobs_that_no_job_names(store, settings, job, model):
    named = store.blobs.path(store.jobs.files(job, Role.MODEL)[0].blob.key)
    orphan, arriving = (store.blobs.path(store.blobs.put(model).key) for _ in range(2))
    foreign = orphan.with_name("notes.txt")
    foreign.touch()
    for path in (named, orphan, foreign):
        os.utime(path, (0, 0))
    tidy(store)
    assert set(settings.storage.glob("*/*")) == {named, arriving, foreign}


def test_a_blob_is_hashed_on_the_way(store, model):
    blob = store.blobs.put(model)
    assert (blob.size, blob.sha256) == (model.stat().st_size, hashlib.sha256(model.read_bytes()).hexdigest())


def test_a_silent_worker_is_not_live(store, engine):
    worker = Announcement("a", ["cpu"], {"threads": 2})
    store.workers.announce(worker)
    with engine.begin() as connection:
        connection.execute(update(schema.workers).values(seen_at=0))
    assert store.workers.live() == []
    store.workers.announce(worker)
    assert store.workers.live() == [worker]


@pytest.mark.parametrize("name", ["KILN_PORT", "KILN_STORAGE_URL", "KILN_BROKER_URL"])
def test_a_bad_setting_is_named_and_its_value_is_not_shown(monkeypatch, name):
    monkeypatch.setenv(name, "ftp://user:hunter2@127.0.0.1/x")
    with pytest.raises(SettingsError, match=name) as caught:
        Settings.load()
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize("url", ["/srv/my blobs", "file:///srv/my%20blobs", " /srv/my blobs\n"])
def test_storage_is_a_path_or_a_file_url(url):
    assert str(Settings(storage_url=url).storage) == "/srv/my blobs"
