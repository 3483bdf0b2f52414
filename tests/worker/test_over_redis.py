"""`kiln api` and `kiln worker` as separate processes over a real Redis."""

import pytest
import redis

from tests.support.service import KILN, assert_job_gives_right_artifact, eventually, running, serving, submit

pytestmark = pytest.mark.slow


def test_a_job_runs_even_if_redis_loses_its_message(redis_url, model, tmp_path):
    shared = {
        "KILN_BROKER_URL": redis_url,
        "KILN_DATABASE_URL": f"sqlite:///{tmp_path}/jobs.db",
        "KILN_STORAGE_URL": (tmp_path / "blobs").as_uri(),
    }
    with (
        serving([*KILN, "api"], tmp_path / "api.log", **shared) as (_, http),
        redis.from_url(redis_url) as broker,
    ):
        location = submit(http, model)
        eventually(lambda: broker.llen("kiln.cpu"))
        broker.flushall()
        with running([*KILN, "worker"], tmp_path / "worker.log", **shared):
            assert assert_job_gives_right_artifact(http, location, tmp_path)["attempts"] == 1
    assert not (tmp_path / "kiln-data/queue.db").exists()
