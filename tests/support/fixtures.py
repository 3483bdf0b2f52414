"""Fixtures that any test can ask for."""

import os
import shutil
import socket
from functools import partial

import pytest
from fastapi.testclient import TestClient

from kiln.base.errors import KilnError
from kiln.compiler.support import nvcc
from kiln.spec.settings import Settings
from kiln.store import Store
from kiln_service.app import create_app
from tests.support.devices import real_gpu, run_on_device
from tests.support.servers import private_postgres, private_s3
from tests.support.service import KILN, eventually, running, save_model, serving


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path)


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data", max_upload_bytes=3 * 2**20)


@pytest.fixture
def store(settings):
    return Store.open(settings)


@pytest.fixture
def api(store, settings):
    """The API in this process, with no worker."""
    with TestClient(create_app(store, settings), base_url="http://localhost") as client:
        yield client


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A client of one `kiln serve` that tests share."""
    with serving([*KILN, "serve"], tmp_path_factory.mktemp("service") / "serve.log") as (_, http):
        yield http


@pytest.fixture
def redis_url(tmp_path):
    if not shutil.which("redis-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(command, tmp_path / "redis.log"):
        eventually(lambda: "Ready to accept" in (tmp_path / "redis.log").read_text())
        yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture(scope="session")
def postgres():
    """One server that tests share. Each takes `postgres.new_database()`."""
    with private_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with private_s3(tmp_path_factory.mktemp("s3") / "moto.log") as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """The name of an empty bucket, which this process and its children can reach."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return s3.new_bucket()


@pytest.fixture
def needs_nvcc():
    try:
        nvcc.find_nvcc()
    except KilnError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nvcc is not installed: pip install '.[cuda]'")


@pytest.fixture
def cuda_device(request, tmp_path):
    """`cuda_device(test)` runs test(counter) on this host's GPU, or else on the emulator."""
    if real_gpu():
        request.getfixturevalue("needs_nvcc")
    return partial(run_on_device, tmp_path)
