"""A whole Kiln as real processes, any of which can be killed, frozen and started again."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx2
import redis
from sqlalchemy import create_engine, text

from kiln.compiler.support.cache import cache_dir
from kiln.store.blobs import name_of
from tests.support.proxy import nginx_command
from tests.support.servers import free_port, not_installed, private_postgres, private_s3
from tests.support.service import KILN, eventually, live_processes

SETUPS = ("embedded", "cluster")
QUICK = {"KILN_LEASE_SECONDS": "4", "KILN_SWEEP_SECONDS": "0.25"}
PATIENCE = 120

# The database itself records each write that ends a job, or that changes how one ended.
_ENDS = """new.finished_at IS NOT NULL AND (old.finished_at IS NULL OR old.finished_at <> new.finished_at)
    OR old.finished_at IS NOT NULL AND old.state <> new.state"""
_RECORD = "INSERT INTO endings VALUES (new.id, new.state);"
_AUDIT = {
    "sqlite": [f"CREATE TRIGGER audit AFTER UPDATE ON jobs WHEN {_ENDS} BEGIN {_RECORD} END"],
    "postgresql": [
        f"CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {_RECORD} RETURN NULL; END'",
        f"CREATE TRIGGER audit AFTER UPDATE ON jobs FOR EACH ROW WHEN ({_ENDS}) EXECUTE FUNCTION audit()",
    ],
}


def leaders_under(parents):
    return [pid for pid, parent, group in live_processes() if parent in parents and group == pid]


def send(pid, signal_number):
    """Signal a descendant of this process, and say whether it was still there."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)
        return True
    return False


class Program:
    def __init__(self, command, log, environment):
        self.log = log
        self.process = None
        self._command = command
        self._environment = environment

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        if not self.alive:
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(
                    self._command, cwd=self.log.parent, env=self._environment, stdout=log, stderr=log
                )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.alive:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.kill()


class Deployment:
    """`embedded` is `kiln serve`. `cluster` is `kiln api` and `kiln worker` on Redis and PostgreSQL.

    `s3` is a cluster whose blobs are in moto, behind a `gate` that can be killed without losing them.
    """

    def __init__(self, setup, folder, stack, settings):
        self.folder = folder
        self.postgres = self.redis = self.gate = None
        self.workers = []
        self._stack = stack
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name == "KILN_CACHE_DIR" or not name.startswith(("KILN_", "AWS_"))
        }
        self._environment |= {"KILN_DATA_DIR": str(folder / "data"), **settings}
        database = f"sqlite:///{folder}/data/jobs.db"
        if setup == "s3":
            self._start_s3()
        if setup != "embedded":
            self._start_redis()
            self.postgres = stack.enter_context(private_postgres())
            database = self._environment["KILN_DATABASE_URL"] = self.postgres.new_database()
            self.add_worker()
        port = str(free_port())
        command = [*KILN, "serve" if setup == "embedded" else "api", "--host", "127.0.0.1", "--port", port]
        self.api = self._run(command, "api")
        client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=130, trust_env=False)
        self.http = stack.enter_context(client)
        self.engine = create_engine(database, pool_pre_ping=True)
        stack.callback(self.engine.dispose)
        self.heal()
        with self.engine.begin() as connection:
            connection.execute(text("CREATE TABLE endings (job_id TEXT, state TEXT)"))
            for statement in _AUDIT[self.engine.dialect.name]:
                connection.execute(text(statement))

    def _run(self, command, name):
        program = Program(command, self.folder / f"{name}.log", self._environment)
        self._stack.enter_context(closing(program)).start()
        return program

    def _start_redis(self):
        if not shutil.which("redis-server"):
            not_installed("redis-server")
        port = str(free_port())
        self.redis = self._run(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], "redis")
        self._environment["KILN_BROKER_URL"] = f"redis://127.0.0.1:{port}/0"

    def _start_s3(self):
        self.s3 = self._stack.enter_context(private_s3(self.folder / "moto.log"))
        self.bucket, port = self.s3.new_bucket(), free_port()
        self.gate = self._run(nginx_command(self.folder, port, self.s3.port), "gate")
        self._environment |= self.s3.environment | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "KILN_STORAGE_URL": f"s3://{self.bucket}",
        }

    def blob_names(self, prefix=""):
        if self.gate:
            return [name for name in self.s3.names(self.bucket) if name.startswith(prefix)]
        root = self.folder / "data/blobs"
        return [str(path.relative_to(root)) for path in (root / prefix).rglob("*") if path.is_file()]

    def damage(self, name, change):
        """`change` takes the stored bytes and returns others, or None to delete them."""
        path = self.folder / "data/blobs" / name
        if not self.gate:
            content = change(path.read_bytes())
            return path.unlink() if content is None else path.write_bytes(content)
        place = {"Bucket": self.bucket, "Key": name}
        content = change(self.s3.client.get_object(**place)["Body"].read())
        if content is None:
            return self.s3.client.delete_object(**place)
        return self.s3.client.put_object(Body=content, **place)

    def blob_of(self, job_id, role):
        (key,) = self.sql(
            "SELECT blob FROM job_files WHERE job_id = :id AND role = :role", id=job_id, role=role
        )
        return name_of(key)

    def add_worker(self):
        self.workers.append(self._run([*KILN, "worker"], f"worker-{uuid.uuid4().hex[:4]}"))
        return self.workers[-1]

    def remove_worker(self, worker):
        self.workers.remove(worker)
        worker.close()

    def heal(self):
        """Do what a process manager would: start whatever is dead. Returns once the API answers."""
        if self.postgres and self.postgres.process.poll() is not None:
            self.postgres.start()
        for program in filter(None, (self.gate, self.redis, self.api, *self.workers)):
            program.start()
            program.process.send_signal(signal.SIGCONT)
        eventually(self._answers, PATIENCE)

    def _answers(self):
        assert self.api.alive, self.api.log.read_text()
        with suppress(httpx2.TransportError):
            return self.http.get("/targets").is_success
        return False

    def flush_redis(self):
        def flushed():
            with (
                suppress(redis.ConnectionError),
                redis.from_url(self._environment["KILN_BROKER_URL"]) as broker,
            ):
                return broker.flushall()
            return False

        eventually(flushed)

    def worker_ids(self):
        embedded = leaders_under({self.api.process.pid}) if self.api.alive else []
        return embedded + [worker.process.pid for worker in self.workers if worker.alive]

    def fork_server_ids(self):
        return leaders_under(self.worker_ids())

    def child_ids(self):
        return leaders_under(self.fork_server_ids())

    def sql(self, query, **values):
        with self.engine.connect() as connection:
            return connection.scalars(text(query), values).all()

    def endings(self, job):
        return self.sql("SELECT state FROM endings WHERE job_id = :id", id=job["id"])

    def stored_blobs(self):
        return {path.name for path in self.folder.glob("data/blobs/??/*")}

    def logs(self):
        return "\n".join(
            f"{log.name}\n{log.read_text()[-4000:]}" for log in sorted(self.folder.glob("*.log"))
        )


def private_cache(folder):
    """A KILN_CACHE_DIR that a test may damage. It borrows zig's part, which is slow to build."""
    (cache_dir() / "zig").mkdir(parents=True, exist_ok=True)
    (folder / "cache").mkdir()
    (folder / "cache/zig").symlink_to(cache_dir() / "zig")
    return {"KILN_CACHE_DIR": str(folder / "cache")}


def zeros(content):
    return bytes(len(content))


def garbled(content):
    """A zip keeps its directory, so that the fault shows only when a member is unpacked."""
    return content[:100] + bytes(byte ^ 0x55 for byte in content[100:160]) + content[160:]


@contextmanager
def deployed(setup, folder, **settings):
    with ExitStack() as stack:
        yield Deployment(setup, folder, stack, settings)
