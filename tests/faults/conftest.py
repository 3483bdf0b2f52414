import pytest

from tests.support.deployment import QUICK, SETUPS, deployed
from tests.support.jobs import assert_succeeded_once, submit
from tests.support.service import save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=SETUPS)
def shared(request, tmp_path_factory, model):
    with deployed(request.param, tmp_path_factory.mktemp(request.param), **QUICK) as kiln:
        assert_succeeded_once(kiln, submit(kiln, model))  # Fills the caches, which takes long only once.
        yield kiln


@pytest.fixture
def kiln(shared):
    """A deployment that the module's tests share, mended after each."""
    yield shared
    print(shared.logs())
    shared.heal()
    for job_id in shared.sql("SELECT id FROM jobs WHERE finished_at IS NULL"):
        shared.http.post(f"/jobs/{job_id}/cancel")
