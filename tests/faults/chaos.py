"""Run jobs under seeded random faults, and check that each one that was accepted ends exactly once."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx2
from sqlalchemy.exc import DBAPIError

from tests.support.deployment import QUICK, SETUPS, deployed, send
from tests.support.jobs import assert_ended_once, post
from tests.support.service import eventually, live_processes, save_model

_BACKLOG = 4  # Few enough that faults meet uploads too, until the last job.
_STALL_SECONDS = 300
_PAUSE_SECONDS = float(QUICK["KILN_LEASE_SECONDS"]) + 1
# What a fault may turn any job into, and what else each kind of job may end as.
_BY_FAULT = {"compiler_crashed", "worker_lost"}
_EXPECTED = {"good": {"succeeded"}, "bad": {"invalid_model"}, "cancelled": {"cancelled", "succeeded"}}


class Faults:
    """Each fault returns whether it found a victim."""

    def __init__(self, kiln, seed):
        self._kiln = kiln
        self._random = random.Random(f"faults {seed}")
        self.tally = Counter()
        self.seen = set()
        self._faults = {
            "kill API": partial(self._kill, kiln.api),
            "kill worker": partial(self._signal, kiln.worker_ids, signal.SIGKILL),
            "stop worker": partial(self._signal, kiln.worker_ids, signal.SIGTERM),
            "pause worker": partial(self._pause, kiln.worker_ids),
            "kill fork server": partial(self._signal, kiln.fork_server_ids, signal.SIGKILL),
            "kill child": partial(self._signal, kiln.child_ids, signal.SIGKILL),
        }
        if kiln.redis:
            self._faults |= {
                "kill Redis": partial(self._kill, kiln.redis),
                "freeze Redis": partial(self._pause, lambda: [kiln.redis.process.pid]),
                "FLUSHALL": lambda: kiln.flush_redis() or True,
                "kill PostgreSQL": partial(self._kill, kiln.postgres),
            }

    def inject_until(self, is_done):
        while True:
            # In shuffled rounds, so that even a short run meets many kinds.
            for name in self._random.sample(sorted(self._faults), len(self._faults)):
                self._let_jobs_end(self._random.randint(0, 12), is_done)
                time.sleep(self._random.random())
                self.seen.update(self._kiln.fork_server_ids(), self._kiln.child_ids())
                if is_done():
                    return
                self.tally[name] += self._faults[name]()
                time.sleep(0.5)
                self._kiln.heal()

    def _let_jobs_end(self, count, is_done):
        """Pacing by jobs, not by the clock, gives a slow machine as many faults as a fast one."""
        query = "SELECT count(*) FROM endings"
        goal = self._kiln.sql(query)[0] + count
        while not is_done() and self._kiln.sql(query)[0] < goal:
            time.sleep(0.2)
            self._kiln.heal()  # A worker that was told to stop, or started without its database, exits late.

    def _kill(self, program):
        program.kill()
        return True

    def _choose(self, find):
        share, deadline = self._random.random(), time.monotonic() + 3
        while not (pids := find()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return pids[int(share * len(pids))] if pids else None

    def _signal(self, find, number):
        pid = self._choose(find)
        return pid is not None and send(pid, number)

    def _pause(self, find):
        if (pid := self._choose(find)) is None or not send(pid, signal.SIGSTOP):
            return False
        try:
            time.sleep(_PAUSE_SECONDS)
        finally:
            send(pid, signal.SIGCONT)
        return True


def _unfinished(kiln):
    with suppress(DBAPIError):
        return kiln.sql("SELECT count(*) FROM jobs WHERE finished_at IS NULL")[0]
    return _BACKLOG


def _send_jobs(kiln, count, seed):
    """Returns the kind of each accepted job by its location, once all jobs have ended."""
    good, bad = save_model(kiln.folder), kiln.folder / "notes.onnx"
    bad.write_text("These are my notes, not a model.\n")
    kinds = random.Random(f"jobs {seed}").choices(list(_EXPECTED), weights=(18, 1, 1), k=count)
    accepted = {}
    for kind in kinds:
        location = eventually(partial(_offer, kiln, bad if kind == "bad" else good), _STALL_SECONDS)
        accepted[location] = kind
        if kind == "cancelled":
            with suppress(httpx2.TransportError):
                kiln.http.post(f"{location}/cancel")
    eventually(lambda: not _unfinished(kiln), _STALL_SECONDS)
    return accepted


def _offer(kiln, model):
    if _unfinished(kiln) < _BACKLOG:
        with suppress(httpx2.TransportError):
            response = post(kiln, model)
            assert response.status_code in (202, 503), response.text
            if response.status_code == 202:
                return response.headers["location"]
    time.sleep(0.1)
    return None


def run(setup, count, seed, folder):
    """Returns the tallies. Raises AssertionError if a job was lost, ended twice or ended wrongly."""
    with deployed(setup, folder, **QUICK) as kiln, ThreadPoolExecutor(1) as pool:
        if setup == "cluster":
            kiln.add_worker()
        faults = Faults(kiln, seed)
        sending = pool.submit(_send_jobs, kiln, count, seed)
        faults.inject_until(sending.done)
        endings, attempts = Counter(), Counter()
        for location, kind in sending.result().items():
            job = assert_ended_once(kiln, location)
            ending = job["error"]["code"] if job["error"] else job["state"]
            assert ending in _EXPECTED[kind] | _BY_FAULT, (kind, job)
            endings[ending] += 1
            attempts[job["attempts"]] += 1
        crashes = faults.tally["kill child"] + faults.tally["kill fork server"]
        assert endings["compiler_crashed"] <= crashes, "A compile crashed that nothing had killed"
    eventually(lambda: faults.seen.isdisjoint(group for _, _, group in live_processes()))
    return {"endings": endings, "jobs by attempts": attempts, "faults": faults.tally}


def main():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="picks the jobs and the order of the faults")
    parser.add_argument("--setup", choices=SETUPS, help="both if not given")
    arguments = parser.parse_args()
    for setup in [arguments.setup] if arguments.setup else SETUPS:
        folder, started = Path(tempfile.mkdtemp(prefix="kiln-chaos-")), time.monotonic()
        print(f"{setup}: {arguments.jobs} jobs, seed {arguments.seed}. If it fails, logs stay in {folder}")
        sys.stdout.flush()
        tallies = run(setup, arguments.jobs, arguments.seed, folder)
        print(f"  Every job ended exactly once, in {time.monotonic() - started:.0f} s")
        for title, tally in tallies.items():
            print(f"  {title}: {', '.join(f'{name}: {count}' for name, count in sorted(tally.items()))}")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
