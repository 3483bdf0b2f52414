"""Which broker a message goes to, and whose certificate it trusts."""

import shutil

import pytest
import redis

from kiln.spec.settings import Settings, SettingsError
from kiln.store.doorbell import Doorbell
from tests.support.servers import free_port, not_installed, self_signed
from tests.support.service import eventually, running


def test_a_certificate_is_verified_unless_the_url_says_otherwise(tmp_path):
    server = shutil.which("redis-server") or not_installed("redis-server")
    port, (certificate, key) = free_port(), self_signed(tmp_path)
    command = [server, "--bind", "127.0.0.1", "--port", "0", "--save", "", "--tls-port", str(port)]
    command += ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with running(command, tmp_path / "redis.log"):
        eventually(lambda: "Ready to accept" in (tmp_path / "redis.log").read_text())
        queries = ("", f"?ssl_ca_certs={certificate}", "?ssl_cert_reqs=none")
        rung = [Doorbell(f"rediss://127.0.0.1:{port}/0{query}").ring("job", "queue") for query in queries]
        assert rung == [False, True, True]
        assert not Doorbell(f"rediss://localhost:{port}/0{queries[1]}").ring("job", "queue")  # another name
    with pytest.raises(SettingsError, match="ssl_cert_reqs"):
        Settings.load(broker_url="rediss://127.0.0.1/0?ssl_cert_reqs=requird")


@pytest.mark.parametrize("variable", ["CELERY_BROKER_URL", "CELERY_BROKER_WRITE_URL"])
def test_another_programs_broker_is_ignored(redis_url, monkeypatch, variable):
    monkeypatch.setenv(variable, redis_url.replace("/0", "/1"))
    assert Doorbell(redis_url).ring("job", "queue")
    with redis.from_url(redis_url) as broker:
        assert broker.llen("queue") == 1
