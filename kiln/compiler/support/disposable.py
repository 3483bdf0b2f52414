"""Run work in forked processes, so that a crash or a hang is a result like any other.

The child inherits the graph and its weights without a copy, and only results are pickled. The caller must
have no other threads, so it never opens a multi-threaded ONNX Runtime session itself.
"""

import ctypes
import faulthandler
import logging
import multiprocessing
import os
import resource
import signal
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from typing import Literal, NoReturn, TypeVar

from kiln.base.disk import DISK_ERRORS
from kiln.base.errors import DiskError

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger("kiln")

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 600


class UnusableGpuError(Exception):
    """The driver or the device is at fault, and not the work."""


@dataclass(frozen=True)
class Failure:
    """Why a piece of work gave no result. A `disk` failure is the host's fault, and is raised."""

    kind: Literal["error", "memory", "gpu", "crash", "timeout", "disk"]
    message: str
    trace: str = ""


def attempt(work: Callable[[], Result], seconds: float) -> Result | Failure:
    return attempt_each(lambda _: work(), [None], seconds)[0]


def attempt_each(
    work: Callable[[Item], Result], items: Sequence[Item], seconds: float, *, restarts: bool = False
) -> list[Result | Failure]:
    return list(attempts(work, items, seconds, restarts=restarts))


def attempts(
    work: Callable[[Item], Result], items: Sequence[Item], seconds: float, *, restarts: bool = False
) -> Generator[Result | Failure, None, None]:
    """Apply `work` to each item, within `seconds` each. One process serves until it dies; then the next.

    With `restarts`, any error ends a process too. A kernel's fault leaves a CUDA context unusable.
    """
    done = 0
    while done < len(items):
        with _serving(work, items[done:], seconds) as results:
            for result in results:
                done += 1
                yield result
                if restarts and isinstance(result, Failure):
                    break


@contextmanager
def in_background(work: Callable[[], Result], seconds: float) -> Iterator[Callable[[], Result | Failure]]:
    """As `attempt`, while the block runs. The block may wait for the result; its end kills the process."""
    with _serving(lambda _: work(), [None], seconds) as results:
        yield lambda: next(results)


def _unless_disk_failure(result: Result | Failure) -> Result | Failure:
    if isinstance(result, Failure) and result.kind == "disk":
        raise DiskError(f"Cannot write to disk ({result.message}). Free some space and try again.")
    if isinstance(result, Failure) and result.trace:
        log.debug("%s", result.trace)
    return result


def share_out(work: Callable[[Item], object], items: Sequence[Item], processes: int) -> None:
    """Apply `work` to each item for its side effects, in so many processes. Their failures are dropped."""
    turn = multiprocessing.get_context("fork").Value("q", 0)
    parent = os.getpid()

    def take_turns() -> None:
        while True:
            with turn.get_lock():
                number, turn.value = turn.value, turn.value + 1
            if number >= len(items):
                return
            with suppress(Exception):
                work(items[number])

    children = []
    for _ in range(min(processes, len(items))):
        if (child := os.fork()) == 0:
            _live_for(parent, take_turns)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)


@contextmanager
def _serving(
    work: Callable[[Item], Result], items: Sequence[Item], seconds: float
) -> Iterator[Iterator[Result | Failure]]:
    """One process, and its results until it is done or dead."""
    receiver, sender = Pipe(duplex=False)
    parent = os.getpid()
    child = os.fork()
    if child == 0:
        _live_for(parent, partial(_serve, work, items, sender))
    sender.close()

    @cache
    def exit_status() -> int:
        receiver.close()
        os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def results() -> Iterator[Result | Failure]:
        try:
            for _ in items:
                if not receiver.poll(seconds):
                    yield Failure("timeout", f"no answer in {seconds:.3g} s")
                    return
                yield _unless_disk_failure(receiver.recv())
        except (EOFError, OSError):
            status = exit_status()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            yield Failure("crash", f"the process died ({cause})")

    try:
        yield results()
    finally:
        exit_status()


def _live_for(parent: int, task: Callable[[], None]) -> NoReturn:
    """The whole life of a forked process."""
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # A crash here is expected and reported: it needs neither a core file nor a dump on stderr.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        if os.getppid() == parent:  # Or else it died before the signal was armed.
            task()
    finally:
        os._exit(1)  # Never return into the parent's stack or run its exit handlers.


def _serve(work: Callable[[Item], Result], items: Sequence[Item], sender: Connection) -> None:
    for item in items:
        try:
            sender.send(work(item))
        except Exception as error:
            sender.send(_describe(error))


def _describe(error: Exception) -> Failure:
    if isinstance(error, OSError) and error.errno in DISK_ERRORS:
        return Failure("disk", error.strerror or "")
    if isinstance(error, UnusableGpuError):
        return Failure("gpu", " ".join(str(error).split()))
    message = " ".join(f"{type(error).__name__}: {error}".split())
    trace = "".join(traceback.format_exception(error))
    return Failure("memory" if isinstance(error, MemoryError) else "error", message[:_LONGEST_MESSAGE], trace)
