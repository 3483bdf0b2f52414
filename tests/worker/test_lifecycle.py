"""The commonest faults, on `kiln serve`. `make test-faults` has the rest, on both set-ups."""

import os
import signal

import pytest

from tests.support.deployment import QUICK, deployed
from tests.support.jobs import assert_ended_once, assert_no_process_left, assert_succeeded_once, catch

pytestmark = pytest.mark.slow


def test_serve_outlives_its_compiler_and_its_worker_and_leaves_no_process(model, tmp_path):
    with deployed("embedded", tmp_path, **QUICK) as kiln:
        crashed = catch(kiln, model)
        os.kill(crashed.child, signal.SIGKILL)
        assert assert_ended_once(kiln, crashed.location)["error"]["code"] == "compiler_crashed"
        assert_no_process_left(crashed.child)

        retried = catch(kiln, model)
        os.kill(kiln.worker_ids()[0], signal.SIGKILL)
        assert_no_process_left(retried.child)
        assert assert_succeeded_once(kiln, retried.location)["attempts"] == 2
        assert kiln.http.get(f"{retried.location}/log").text.count("Attempt ") == 2

        (worker,), (fork_server,) = kiln.worker_ids(), kiln.fork_server_ids()
        kiln.api.kill()
        assert_no_process_left(worker)
        assert_no_process_left(fork_server)
    assert list(tmp_path.glob("data/scratch/worker-*")) == []
