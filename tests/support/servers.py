"""Private servers on free loopback ports."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import psycopg
import pytest
from botocore.config import Config

from tests.support.service import eventually, live_processes, running


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def not_installed(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def self_signed(folder):
    """A certificate for 127.0.0.1, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def postgres_programs():
    """The folder of PostgreSQL's server programs, which Debian keeps off the path."""
    on_path = shutil.which("initdb")
    found = [Path(on_path).resolve()] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].parent if found else not_installed("PostgreSQL")


def postgres_account():
    """Arguments for `subprocess`, since PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    user = pwd.getpwnam("postgres")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


class Postgres:
    """After `kill` or `stop`, `start` brings it back with the same port and data."""

    def __init__(self, folder, password=None):
        self.port = free_port()
        self.process = None
        self._folder = folder
        self._password = password
        self._programs = postgres_programs()
        self._as_owner = {"cwd": folder, **postgres_account()}
        command = [self._programs / "initdb", "--pgdata=data", "--username=kiln", "--no-sync", "--no-locale"]
        command += ["--encoding=UTF8", f"--auth={'scram-sha-256' if password else 'trust'}"]
        if password:
            (folder / "password").write_text(password)
            command += ["--pwfile=password"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as_owner)

    def start(self):
        # Without fsync, a commit still outlives `kill -9`; only a power cut would lose it.
        command = [self._programs / "postgres", "-D", "data", "-F", "-k", "", "-h", "127.0.0.1"]
        command += ["-p", str(self.port), "-c", "dynamic_shared_memory_type=mmap", "-N", "300"]
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        eventually(self._answers, 120)

    def signal_all(self, number):
        self.process.send_signal(number)
        for pid in [pid for pid, parent, _ in live_processes() if parent == self.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        """`kill -9` the server and its backends, each of which leads a group of its own."""
        self.process.send_signal(signal.SIGSTOP)  # Or it would start more meanwhile.
        backends = {pid for pid, parent, _ in live_processes() if parent == self.process.pid}
        for pid in backends:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        eventually(lambda: backends.isdisjoint(pid for pid, _, _ in live_processes()))

    def stop(self):
        if self.process:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(60)

    def new_database(self, name=None):
        """Create an empty database, and return its KILN_DATABASE_URL."""
        name = name or f"kiln_{uuid.uuid4().hex}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://kiln@127.0.0.1:{self.port}/{name}"

    def _connect(self):
        url = f"postgresql://kiln@127.0.0.1:{self.port}/postgres"
        return psycopg.connect(url, password=self._password, autocommit=True, connect_timeout=10)

    def _answers(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        with suppress(psycopg.OperationalError), self._connect():
            return True
        return False


@contextmanager
def private_postgres(password=None):
    postgres_programs()
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="kiln-postgres-") as folder:
        if account := postgres_account():
            os.chown(folder, account["user"], account["group"])
        server = Postgres(Path(folder), password)
        try:
            server.start()
            yield server
        finally:
            server.stop()


class S3:
    """moto's server. Every client gets its endpoint and dummy keys, so none goes looking for real ones."""

    def __init__(self, port):
        self.port = port
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            config=Config(proxies={}),
        )

    def new_bucket(self):
        name = f"kiln-{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=name)
        return name

    def names(self, bucket):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]

    def unfinished_uploads(self, bucket):
        return self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])


@contextmanager
def private_s3(log):
    port = free_port()
    server = S3(port)
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with running(command, log, **server.environment) as process:
        eventually(lambda: process.poll() is not None or "Running on" in log.read_text(), 120)
        assert process.poll() is None, log.read_text()
        yield server
