"""Spreads a long command's work over this host's cores."""

import ctypes
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

from kiln.target import CPU, Target

_PR_SET_PDEATHSIG = 1


def map_on_cores(work, items, target):
    """As `map`, in forked workers. For a GPU there are none, as contexts that open together stall."""
    workers = min(len(os.sched_getaffinity(0)), len(items))
    if workers < 2 or Target.named(target).device != CPU:
        yield from map(work, items)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _die_with_parent) as pool:
        yield from pool.map(work, items)


def _die_with_parent():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
