import os

import pytest

from kiln.compiler.support.startup import quick_imports

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before any test imports ONNX Runtime

pytest_plugins = ["tests.support.fixtures"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Every build forks this process, so keep it as light as a compiler's."""
    with quick_imports():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _no_deployment_settings():
    """A developer's KILN_* and AWS_* variables must not point a test at a real deployment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("KILN_", "AWS_")) and name != "KILN_CACHE_DIR":
                patch.delenv(name)
        yield
