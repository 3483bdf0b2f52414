import os

import pytest

from kiln.compiler.support.startup import quick_imports  # The package turns off ORT's telemetry.
from tests.support.devices import rerun_behind_the_stand_in
from tests.support.emulated_gpu import AnotherDriver

pytest_plugins = ["tests.support.fixtures", "tests.support.telling_reports"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Every build forks this process, so keep it as light as a compiler's."""
    with quick_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test-gpu` picks its tests by this mark."""
    for item in items:
        if "cuda_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """On a host with a GPU, a test that needs the emulator gets a process without NVIDIA's driver."""
    try:
        return (yield)
    except AnotherDriver:
        if "EMULATED_RERUN" in os.environ:
            raise
    rerun_behind_the_stand_in(pyfuncitem)
    return True


@pytest.fixture(scope="session", autouse=True)
def _no_deployment_settings():
    """A developer's KILN_* and AWS_* variables must not point a test at a real deployment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("KILN_", "AWS_")) and name != "KILN_CACHE_DIR":
                patch.delenv(name)
        yield
