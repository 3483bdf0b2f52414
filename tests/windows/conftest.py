import os
import platform

import pytest

from kiln.compiler.output.windows_runner import windows_runner
from kiln.compiler.support import wine


@pytest.fixture(scope="session")
def needs_wine():
    if platform.machine() != "x86_64":
        pytest.skip("Wine runs Windows programs for x86-64 only on such a processor")
    if not wine.is_installed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Wine is not installed")


@pytest.fixture(scope="session")
def windows(needs_wine, tmp_path_factory):
    with windows_runner(tmp_path_factory.mktemp("wine")) as runner:
        yield runner
