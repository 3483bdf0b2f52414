"""Run jobs under seeded random faults, and check that each one that was accepted ends exactly once."""

import argparse
import random
import resource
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

from tests.support.deployment import QUICK, deployed, garbled, private_cache, send, zeros
from tests.support.jobs import assert_ended_once, post
from tests.support.service import eventually, live_processes, save_model

_JOBS = {"s3": 700, "cluster": 150, "embedded": 150}
_OUTAGE_SECONDS = 8  # past the lease, the database's timeout and the retries of a request to S3
_BACKLOG = 4  # Few enough that faults meet uploads too, until the last job.
_JOBS_BETWEEN_FAULTS = 24  # at most, and fewer in a short run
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
        self.damaged = {}  # for a job's id, the role of its damaged blob
        self._faults = {
            "kill API": partial(self._kill, kiln.api),
            "kill worker": partial(self._signal, kiln.worker_ids, signal.SIGKILL),
            "stop worker": partial(self._signal, kiln.worker_ids, signal.SIGTERM),
            "pause worker": partial(self._pause, kiln.worker_ids),
            "kill fork server": partial(self._signal, kiln.fork_server_ids, signal.SIGKILL),
            "kill child": partial(self._signal, kiln.child_ids, signal.SIGKILL),
            "damage an upload": partial(self._damage, "queued", "model"),
            "damage an artifact": partial(self._damage, "succeeded", "artifact"),
            "damage shared kernels": self._damage_kernels,
        }
        if kiln.redis:
            self._faults |= {
                "kill Redis": partial(self._kill, kiln.redis),
                "freeze Redis": partial(self._pause, lambda: [kiln.redis.process.pid]),
                "FLUSHALL": lambda: kiln.flush_redis() or True,
                "kill PostgreSQL": partial(self._kill, kiln.postgres),
                "freeze PostgreSQL": self._freeze_postgres,
                "fill a worker's disk": self._fill_disk,
            }
        if kiln.gate:
            self._faults |= {
                "S3 refuses": lambda: self._kill(kiln.gate) and (time.sleep(_OUTAGE_SECONDS) or True),
                "freeze S3": partial(self._pause, lambda: [kiln.gate.process.pid]),
            }

    def inject_until(self, is_done, most_jobs_between):
        while True:
            # In shuffled rounds, so that even a short run meets many kinds.
            for name in self._random.sample(sorted(self._faults), len(self._faults)):
                self._let_jobs_end(self._random.randint(0, most_jobs_between), is_done)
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

    def _freeze_postgres(self):
        self._kiln.postgres.signal_all(signal.SIGSTOP)
        time.sleep(_OUTAGE_SECONDS)
        self._kiln.postgres.signal_all(signal.SIGCONT)
        return True

    def _fill_disk(self):
        worker = self._choose(self._kiln.worker_ids)
        for size, seconds in ((300, _PAUSE_SECONDS), (resource.RLIM_INFINITY, 0)):
            with suppress(ProcessLookupError, TypeError):
                resource.prlimit(worker, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            time.sleep(seconds)
        return worker is not None

    def _damage(self, state, role):
        query = "SELECT id FROM jobs WHERE state = :state ORDER BY created_at DESC LIMIT 1"
        for job_id in set(self._kiln.sql(query, state=state)).difference(self.damaged):
            self.damaged[job_id] = role
            self._kiln.damage(self._kiln.blob_of(job_id, role), self._random.choice([zeros, lambda _: None]))
            return True
        return False

    def _damage_kernels(self):
        for pack in self._kiln.blob_names("kernels"):
            self._kiln.damage(pack, garbled)
        for path in self._kiln.folder.glob("cache/kernels/*/*.seen"):
            path.unlink()
        for path in self._kiln.folder.glob("cache/kernels/*/kernel_*.o"):
            path.write_bytes(b"")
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
    with deployed(setup, folder, **QUICK, **private_cache(folder)) as kiln, ThreadPoolExecutor(1) as pool:
        if setup != "embedded":
            kiln.add_worker()
        faults = Faults(kiln, seed)
        sending = pool.submit(_send_jobs, kiln, count, seed)
        faults.inject_until(sending.done, min(_JOBS_BETWEEN_FAULTS, count // 4))
        endings, attempts = Counter(), Counter()
        for location, kind in sending.result().items():
            damaged = faults.damaged.get(location.rpartition("/")[2])
            if damaged == "artifact":
                assert kiln.http.get(f"{location}/artifact").json()["code"] == "result_lost"
                endings["succeeded, and then damaged"] += 1
                continue
            job = assert_ended_once(kiln, location)
            ending = job["error"]["code"] if job["error"] else job["state"]
            assert ending in _EXPECTED[kind] | _BY_FAULT | ({"storage_failed"} if damaged else set()), (
                kind,
                job,
            )
            endings[ending] += 1
            attempts[job["attempts"]] += 1
        crashes = faults.tally["kill child"] + faults.tally["kill fork server"]
        assert endings["compiler_crashed"] <= crashes, "A compile crashed that nothing had killed"
    eventually(lambda: faults.seen.isdisjoint(group for _, _, group in live_processes()))
    return {"endings": endings, "jobs by attempts": attempts, "faults": faults.tally}


def main():
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, help="for each set-up; by default 1,000 in all")
    parser.add_argument("--seed", type=int, default=0, help="picks the jobs and the order of the faults")
    parser.add_argument("--setup", choices=_JOBS, help="all if not given")
    arguments = parser.parse_args()
    for setup in [arguments.setup] if arguments.setup else _JOBS:
        count = arguments.jobs or _JOBS[setup]
        folder, started = Path(tempfile.mkdtemp(prefix="kiln-chaos-")), time.monotonic()
        print(f"{setup}: {count} jobs, seed {arguments.seed}. If it fails, logs stay in {folder}")
        sys.stdout.flush()
        tallies = run(setup, count, arguments.seed, folder)
        print(f"  Every job ended exactly once, in {time.monotonic() - started:.0f} s")
        for title, tally in tallies.items():
            print(f"  {title}: {', '.join(f'{name}: {count}' for name, count in sorted(tally.items()))}")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
