"""A blob store belongs to one database, and no other removes anything from it."""

import logging
import shutil
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
from sqlalchemy import NullPool, create_engine, text

from kiln.spec.request import CompileRequest
from kiln.spec.settings import Settings, SettingsError
from kiln.store import Store, schema
from kiln.store.blobs import STAMP, name_of
from kiln.store.database import open_database
from kiln.store.files import JobFile, Role
from kiln.store.sweeper import delete_unnamed, expire, tidy
from tests.support.service import KILN, eventually, running, serving
from tests.support.stand_in import accepted, assert_problem, post, stored_blobs, succeed

PACK = f"kernels/{'a' * 16}/{'b' * 32}.zip"
DAY = 24 * 3600


class Site:
    """One place for blobs, and any number of databases."""

    def __init__(self, request, folder):
        self._folder = folder
        self._engines = []
        self._postgres = self._s3 = None
        self.url = str(folder / "blobs")
        if request.param == "postgresql and s3":
            self._postgres, self._s3 = request.getfixturevalue("schemas"), request.getfixturevalue("s3")
            self._bucket = request.getfixturevalue("bucket")
            self.url = f"s3://{self._bucket}/site"

    def database(self):
        return self._postgres() if self._s3 else f"sqlite:///{self._folder}/{uuid.uuid4().hex}"

    def settings(self, database=None):
        data_dir = self._folder / "data"
        return Settings(data_dir=data_dir, database_url=database or self.database(), storage_url=self.url)

    def open(self, database=None):
        store = Store.open(self.settings(database))
        self._engines.append(store.jobs._engine)
        return store

    def close(self):
        for engine in self._engines:
            engine.dispose()

    def names(self):
        if self._s3:
            return {name.removeprefix("site/") for name in self._s3.names(self._bucket)}
        root = self._folder / "blobs"
        return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}

    def write(self, name, content=b"content"):
        if self._s3:
            self._s3.client.put_object(Bucket=self._bucket, Key=f"site/{name}", Body=content)
        else:
            (self._folder / "blobs" / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / "blobs" / name).write_bytes(content)

    def remove(self, *names):
        for name in names:
            if self._s3:
                self._s3.client.delete_object(Bucket=self._bucket, Key=f"site/{name}")
            else:
                (self._folder / "blobs" / name).unlink()

    def backup(self, store, *, from_before_stamps=False):
        """A new database with the rows that `store` has now."""
        engine = open_database(url := self.database())
        with store.jobs._engine.connect() as source, engine.begin() as copy:
            copy.execute(schema.ownership.delete())
            for table in schema.metadata.sorted_tables:
                for row in source.execute(table.select()).mappings():
                    copy.execute(table.insert().values(dict(row)))
            if from_before_stamps:
                copy.execute(text("DROP TABLE ownership"))
                copy.execute(text("ALTER TABLE jobs DROP COLUMN compared"))
                copy.execute(text("UPDATE alembic_version SET version_num = '0002'"))
        engine.dispose()
        return url

    def before_stamps(self, store):
        """The database and the blobs as a release without stamps would have left them."""
        self.remove(STAMP)
        return self.backup(store, from_before_stamps=True)


@pytest.fixture(scope="module")
def schemas(postgres):
    """Makes what Kiln takes for a new database. A real one has hundreds of files."""
    engine = create_engine(url := postgres.new_database(), poolclass=NullPool)

    def new():
        with engine.begin() as connection:
            connection.execute(text(f"CREATE SCHEMA {(name := f's{uuid.uuid4().hex}')}"))
        return f"{url}?options=-csearch_path%3D{name}"

    return new


@pytest.fixture(params=["sqlite and a folder", pytest.param("postgresql and s3", marks=pytest.mark.slow)])
def site(request, tmp_path, monkeypatch, caplog):
    """Every blob counts as old, so whatever tidying would ever remove goes at once."""
    monkeypatch.setattr("kiln.store.sweeper.ORPHAN_GRACE_SECONDS", -60)
    caplog.set_level(logging.INFO, "kiln")
    site = Site(request, tmp_path)
    yield site
    site.close()


def add_job(store):
    writer = store.blobs.writer()
    writer.write(b"model")
    blob = writer.finish()
    job_id = store.jobs.create(CompileRequest(), [JobFile(Role.MODEL, "m", blob)], "kiln.cpu")
    return SimpleNamespace(id=job_id, key=blob.key, name=name_of(blob.key))


def sql(store, statement):
    with store.jobs._engine.begin() as connection:
        connection.execute(text(statement))


def assert_refused(site, database=None):
    before = site.names()
    with pytest.raises(SettingsError, match=r"is refused.*KILN_DATABASE_URL.*empty folder.*kiln adopt"):
        site.open(database)
    assert site.names() == before


def test_a_second_deployment_is_refused_even_while_the_first_has_no_blob(site):
    first = site.open()
    assert_refused(site)
    add_job(first)
    assert_refused(site)
    assert first.blobs.takes_writes()


def test_an_older_store_goes_only_to_the_database_that_names_most_of_it(site):
    store = site.open()
    stray_job = add_job(store)
    stray = site.backup(store, from_before_stamps=True)
    store.jobs.remove(stray_job.id)
    jobs = [add_job(store), add_job(store)]
    own = site.before_stamps(store)
    assert_refused(site)
    assert_refused(site, stray)
    tidy(site.open(own))
    assert site.names() == {STAMP, stray_job.name, *(job.name for job in jobs)}
    assert_refused(site, stray)


def test_an_older_store_of_kernel_packs_goes_only_to_a_database_that_has_run_jobs(site):
    store = site.open()
    job = add_job(store)
    store.leases.claim(job.id, "worker")
    delete_unnamed(store, store.jobs.remove(job.id))
    site.write(PACK)
    own = site.before_stamps(store)
    assert_refused(site)
    assert site.open(own).blobs.writable()


def test_a_backup_from_before_the_stamp_opens_and_so_does_a_later_one(site):
    store = site.open()
    expired, kept = add_job(store), add_job(store)
    early = site.backup(store, from_before_stamps=True)
    delete_unnamed(store, store.jobs.remove(expired.id))
    upgraded = site.open(site.before_stamps(store))
    newer = [add_job(upgraded) for _ in range(3)]
    for backup in (early, site.backup(upgraded)):
        tidy(restored := site.open(backup))
        assert restored.blobs.writable()
        assert stored_blobs(restored) == {job.key for job in (kept, *newer)}


def test_a_database_that_went_back_a_release_opens_again(site):
    add_job(store := site.open())
    assert site.open(site.backup(store, from_before_stamps=True)).blobs.writable()


def test_an_old_backup_spares_newer_blobs_for_the_retention(site, caplog):
    store = site.open()
    old = add_job(store)
    backup = site.backup(store)
    newer = add_job(store)
    restored = site.open(backup)
    sql(restored, f"UPDATE ownership SET tidied_at = tidied_at - {3 * DAY}")
    for days in (0, 6):
        sql(restored, f"UPDATE ownership SET spares_until = spares_until - {days * DAY}")
        tidy(restored)
        assert stored_blobs(restored) == {old.key, newer.key}
    assert "does not name 1 blobs" in caplog.text and "removed in 168 hours" in caplog.text
    sql(restored, f"UPDATE ownership SET spares_until = spares_until - {2 * DAY}")
    tidy(restored)
    assert stored_blobs(restored) == {old.key}


def test_blobs_that_were_copied_without_the_stamp_are_stamped_again(site):
    add_job(store := site.open())
    site.remove(STAMP)
    assert site.open(site.backup(store)).blobs.writable() and STAMP in site.names()


@pytest.mark.parametrize("is_upgrade", [False, True])
def test_an_empty_store_is_not_taken_for_the_databases_own(site, caplog, is_upgrade):
    job = add_job(store := site.open())
    database = site.backup(store, from_before_stamps=is_upgrade)
    site.remove(STAMP, job.name)
    waiting = site.open(database)
    assert not waiting.blobs.takes_writes() and not site.names()
    assert "Mount it" in caplog.text
    site.write(job.name)
    assert waiting.blobs.takes_writes()


@pytest.mark.parametrize("stamp", [b"0" * 32, b"", bytes(33), b"\xff notes"])
def test_nothing_is_removed_or_written_once_the_stamp_is_anothers(site, stamp):
    job = add_job(store := site.open())
    sql(store, "UPDATE jobs SET expires_at = 0")
    site.write(PACK)
    site.write(name_of(orphan := uuid.uuid4().hex))
    site.write(STAMP, stamp)
    before = site.names()
    for step in (
        lambda: delete_unnamed(store, [orphan]),
        lambda: tidy(store),
        lambda: expire(store),
        lambda: store.blobs.expire_kernel_packs(-60),
        lambda: store.blobs.kernel_packs("a" * 16),
        store.blobs.writer,
    ):
        with pytest.raises(OSError, match="another database's"):
            step()
    assert not store.blobs.takes_writes()
    assert site.names() == before and store.jobs.get(job.id)
    assert_refused(site)


def test_a_database_that_is_reset_under_a_running_process_removes_nothing(site):
    job = add_job(store := site.open())
    sql(store, "DELETE FROM jobs")
    sql(store, "UPDATE ownership SET id = 'new', has_store = false")
    with pytest.raises(OSError, match="another database's"):
        delete_unnamed(store, [job.key])
    assert job.name in site.names()


def test_only_kilns_files_are_removed_and_each_removal_is_logged(site, caplog):
    foreign = {"probe", "notes.txt", "ab/notes.txt", f"ab/{'c' * 32}", "kernels/mine/backup.zip"}
    for name in foreign:
        site.write(name)
    job = add_job(store := site.open())
    site.write(PACK)
    site.write(orphan := name_of(uuid.uuid4().hex))
    assert store.blobs.takes_writes()
    sql(store, "UPDATE jobs SET expires_at = 0")
    expire(store)
    tidy(store)
    store.blobs.expire_kernel_packs(-60)
    assert site.names() == {STAMP, *foreign}
    for words in (f"Job {job.id} has expired", *(f"Removed {name} " for name in (job.name, orphan, PACK))):
        assert words in caplog.text


def test_of_two_stamps_the_first_stays(site):
    blobs = site.open().blobs
    first = blobs.stamp()
    with pytest.raises(FileExistsError):
        blobs.write_stamp("second", replaces=False)
    assert (blobs.stamp(), site.names()) == (first, {STAMP})


def test_a_server_without_conditional_writes_is_stamped(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    assert Store.open(Settings(data_dir=tmp_path, storage_url=f"s3://{bucket}")).blobs.writable()


def test_a_store_that_was_away_at_the_start_is_judged_when_it_comes(s3, bucket, tmp_path):
    own, stray = (
        Store.open(Settings(data_dir=tmp_path / name, storage_url=f"s3://{bucket}-late")) for name in "ab"
    )
    assert not own.ownership.holds(30)
    s3.client.create_bucket(Bucket=f"{bucket}-late")
    job = add_job(own)
    assert not stray.ownership.holds(30)
    with pytest.raises(OSError, match="another database's"):
        delete_unnamed(stray, [job.key])
    assert stored_blobs(own) == {job.key}


def test_while_the_mount_is_empty_no_result_counts_as_lost(api, store, settings, tmp_path):
    url = f"/jobs/{succeed(store, accepted(api))['id']}/artifact"
    settings.storage.rename(tmp_path / "unmounted")
    settings.storage.mkdir()
    for response in (api.get(url), post(api)):
        assert_problem(response, 503, "unavailable")
    assert_problem(api.get("/readyz"), 503, "unavailable", "lacks its database's files")
    (tmp_path / "unmounted").rename(settings.storage)
    assert api.get(url).status_code == api.get("/readyz").status_code == 200
    assert accepted(api)["cached"]


@pytest.mark.slow
def test_of_two_deployments_that_start_at_once_one_gets_the_store(site, tmp_path):
    # Forking after the imports makes them meet.
    race = """if True:
        import multiprocessing, sys
        from kiln.spec.settings import Settings, SettingsError
        from kiln.store import Store
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(6)
        def start(database):
            store = Store.connect(Settings(storage_url=sys.argv[1], database_url=database))
            barrier.wait()
            try: store.ownership.confirm_at_start()
            except SettingsError: sys.exit(7)
            store.blobs.writer().finish()
        racers = [context.Process(target=start, args=[database]) for database in sys.argv[2:] * 3]
        for racer in racers: racer.start()
        for racer in racers: racer.join()
        print(*(racer.exitcode for racer in racers), sep="", end="")
    """
    command = [sys.executable, "-c", race, site.url, site.database(), site.database()]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120) in ("070707", "707070")


@pytest.mark.slow
def test_a_stray_worker_is_refused_until_it_is_given_the_store(store, settings, tmp_path, monkeypatch):
    job = add_job(store)
    monkeypatch.setenv("KILN_STORAGE_URL", str(settings.storage))

    def kiln(*arguments, answer=""):
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run([*KILN, *arguments], input=answer, **options)

    refused = kiln("worker")
    assert refused.returncode == 1 and "kiln adopt" in refused.stderr
    declined = kiln("adopt", answer="n\n")
    assert declined.returncode == 1 and "The other 1 would be removed in 168 hours" in declined.stdout
    assert store.blobs.writable()
    assert kiln("adopt", "--yes").returncode == 0
    assert not store.blobs.writable()
    adopter = Store.open(Settings(data_dir=tmp_path / "kiln-data"))
    monkeypatch.setattr("kiln.store.sweeper.ORPHAN_GRACE_SECONDS", -60)
    tidy(adopter)
    assert stored_blobs(adopter) == {job.key}


@pytest.mark.slow
def test_a_worker_takes_no_job_while_its_mount_is_swapped(tmp_path):
    other = Store.open(Settings(data_dir=tmp_path / "other"))
    (mount := tmp_path / "mount").symlink_to(tmp_path / "kiln-data/blobs")
    with (
        serving([*KILN, "api"], tmp_path / "api.log") as (_, http),
        running([*KILN, "worker"], tmp_path / "worker.log", KILN_STORAGE_URL=str(mount)),
    ):
        eventually(lambda: http.get("/targets").json()["targets"], 120)
        mount.unlink()
        mount.symlink_to(other.blobs.place)
        location = f"/jobs/{accepted(http)['id']}"
        eventually(lambda: "another database's" in http.get(location).json()["waiting_reason"])
        assert http.get(f"{location}/log").text == ""
        mount.unlink()
        mount.symlink_to(tmp_path / "kiln-data/blobs")
        assert http.get(location, params={"wait": 120}).json()["error"]["code"] == "invalid_model"


def test_a_database_whose_blobs_are_lost_goes_on_once_it_adopts_an_empty_store(store, settings):
    add_job(store)
    shutil.rmtree(settings.storage)
    again = Store.open(settings)
    assert not again.blobs.writable()
    again.ownership.adopt(again.ownership.census())
    assert store.blobs.writable()
