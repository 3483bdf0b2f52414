"""The parts of a deployment on several hosts, as plain processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest
import yaml
from sqlalchemy import text

from kiln.spec.settings import Settings
from kiln.store.blobs import STAMP
from kiln.store.database import open_database
from tests.support.servers import free_port, not_installed, postgres_programs, private_postgres
from tests.support.service import (
    KILN,
    assert_job_gives_right_artifact,
    eventually,
    running,
    save_model,
    serving,
    submit,
)

ROOT = Path(__file__).parents[1]
OPERATOR = {"KILN_POSTGRES_PASSWORD": "p@ss/w:rd #1", "KILN_API_KEYS": "team:key-of-the-team"}
EVERY_SETTING = "PGPASSWORD=mine\n" + "".join(f"KILN_{name.upper()}=mine\n" for name in Settings.model_fields)


def rewritten(value, rewrite):
    if isinstance(value, dict):
        return {name: rewritten(inner, rewrite) for name, inner in value.items()}
    if isinstance(value, list):
        return [rewritten(inner, rewrite) for inner in value]
    return rewrite(value) if isinstance(value, str) else value


def compose_services(kiln_env=""):
    def interpolate(value):
        return re.sub(r"\$\{(\w+)(?::-(.*)|:\?.*)?\}", lambda match: OPERATOR.get(match[1], match[2]), value)

    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    own = {"path": "kiln.env", "required": False}
    for service in services.values():
        texts = [
            kiln_env if file == own else (ROOT / file).read_text() for file in service.get("env_file", ())
        ]
        if from_files := dict(re.findall(r"^(\w+)=(.*)", "\n".join(texts), re.M)):
            service["environment"] = from_files | service.get("environment", {})
    return rewritten(services, interpolate)


def test_every_setting_in_kiln_env_wins():
    for name in ("api", "worker", "gpu-worker"):
        assert set(compose_services(EVERY_SETTING)[name]["environment"].values()) == {"mine"}


@pytest.mark.parametrize("kiln_env", ["", EVERY_SETTING], ids=["alone", "with kiln.env"])
def test_compose_reads_the_file_as_these_tests_do(tmp_path, kiln_env):
    def is_current(command):  # Compose 1 predates the file's syntax.
        version = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
        return version.returncode == 0 and not version.stdout.startswith("1.")

    candidates = (["docker", "compose"], ["docker-compose"])
    compose = next(
        (command for command in candidates if shutil.which(command[0]) and is_current(command)), None
    )
    if not compose:
        pytest.skip("Docker Compose is not installed")
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)  # Away from a developer's kiln.env.
    shutil.copytree(ROOT / "docker", tmp_path / "docker")
    if kiln_env:
        (tmp_path / "kiln.env").write_text(kiln_env)

    def config(*flags):
        command = [*compose, *flags, "config", "--format", "json"]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=os.environ | OPERATOR))[
            "services"
        ]

    assert set(config()) == {"api", "worker", "redis", "postgres"}
    theirs = config("--profile", "gpu")
    for name, ours in compose_services(kiln_env).items():
        assert theirs[name]["healthcheck"]["test"] == ours["healthcheck"]["test"]
        for field in ("command", "environment"):
            assert theirs[name].get(field) == ours.get(field)


def test_each_image_is_non_root_and_has_a_service():
    stages = dict(
        re.findall(r"^FROM \S+ AS (\S+)\n((?:.+\n)+)", (ROOT / "docker/Dockerfile").read_text(), re.M)
    )
    targets = [service["build"]["target"] for service in compose_services().values() if "build" in service]
    assert targets == ["api", "worker", "gpu-worker"]
    for target in targets:
        assert re.findall(r"^USER (\S+)", stages[target], re.M) == ["10001"]


@pytest.mark.slow
def test_the_compose_files_commands_compile_a_model(model, tmp_path):
    if not shutil.which("redis-server"):
        not_installed("redis-server")
    database = compose_services()["postgres"]["environment"]
    with ExitStack() as stack:
        postgres = stack.enter_context(private_postgres(database["POSTGRES_PASSWORD"]))
        postgres.new_database(database["POSTGRES_DB"])
        port = free_port()
        # What Docker would provide: a network, and each container's own folders with one shared volume.
        places = {"//redis:": "//127.0.0.1:", "@postgres:": "@127.0.0.1:", "0.0.0.0": "127.0.0.1"}
        places |= {"8000": port, "6379": free_port(), "5432": postgres.port}
        places |= {"/var/lib/kiln/blobs": tmp_path / "blobs"}
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"], str(postgres_programs())])
        (data_dir,) = re.findall(r"KILN_DATA_DIR=(\S+)", (ROOT / "docker/Dockerfile").read_text())

        def start(name):
            own = places | {data_dir: tmp_path / name}
            pattern = re.compile("|".join(map(re.escape, own)))
            service = rewritten(
                compose_services()[name] | {"image_environment": {"KILN_DATA_DIR": data_dir}},
                lambda value: pattern.sub(lambda match: str(own[match[0]]), value),
            )
            environment = service["image_environment"] | service.get("environment", {})
            environment |= {"PATH": path, "no_proxy": "127.0.0.1"}
            kind, *check = service["healthcheck"]["test"]

            def healthy():
                shell = kind == "CMD-SHELL"
                result = subprocess.run(check, shell=shell, env=os.environ | environment, capture_output=True)
                return result.returncode == 0

            if "command" in service:
                assert not healthy()
                stack.enter_context(running(service["command"], tmp_path / f"{name}.log", **environment))
            eventually(healthy, 120)

        for name in ("postgres", "redis", "api", "worker"):
            start(name)
        http = stack.enter_context(
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=130, trust_env=False)
        )
        assert http.get("/jobs").status_code == 401
        http.headers["Authorization"] = "Bearer key-of-the-team"
        assert_job_gives_right_artifact(http, submit(http, model), tmp_path)
    assert list((tmp_path / "blobs").glob("??/*"))
    assert not list(tmp_path.rglob("*.db"))


@pytest.mark.slow
def test_a_job_runs_over_redis_postgresql_and_s3(redis_url, postgres, s3, bucket, tmp_path):
    shared = {
        "KILN_BROKER_URL": redis_url,
        "KILN_DATABASE_URL": postgres.new_database(),
        "KILN_STORAGE_URL": f"s3://{bucket}/kiln",
    }
    model = save_model(tmp_path, "weights.bin")
    with (
        running([*KILN, "worker"], tmp_path / "worker.log", **shared),
        serving([*KILN, "api"], tmp_path / "api.log", **shared) as (_, http),
    ):
        assert http.get("/readyz").status_code == 200
        location = submit(http, model, [("data", ("weights.bin", (tmp_path / "weights.bin").read_bytes()))])
        job = assert_job_gives_right_artifact(http, location, tmp_path)
        rest = http.get(job["artifact"]["url"], headers={"Range": "bytes=100-"})
        assert (rest.status_code, rest.content) == (206, (tmp_path / "artifact.zip").read_bytes()[100:])
        assert http.get(f"{location}/report").json()["summary"] == job["summary"]

        def blobs():
            return [
                name for name in s3.names(bucket) if not name.startswith(("kiln/kernels/", f"kiln/{STAMP}"))
            ]

        assert len(blobs()) == 4
        assert http.delete(location).is_success
        eventually(lambda: not blobs())
    assert not (tmp_path / "kiln-data/blobs").exists()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
@pytest.mark.slow
def test_processes_that_start_at_once_all_get_the_schema(database, request, tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    if database == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
    # Forking after the imports makes them meet in the migration.
    race = """if True:
        import multiprocessing, sys
        from kiln.store.database import open_database
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(4)
        def start(): barrier.wait(); open_database(sys.argv[1])
        racers = [context.Process(target=start) for _ in range(4)]
        for racer in racers: racer.start()
        for racer in racers: racer.join()
        sys.exit(any(racer.exitcode for racer in racers))
    """
    subprocess.run([sys.executable, "-c", race, url], check=True, timeout=120)
    with open_database(url).connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM alembic_version")) == 1


def test_every_setting_is_documented():
    page = (ROOT / "docs/deployment.md").read_text()
    assert [name for name in Settings.model_fields if f"`KILN_{name.upper()}`" not in page] == []
