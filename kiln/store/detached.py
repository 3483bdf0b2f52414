"""Calls to the blob store, which may hang. A pool's threads would keep the process from exiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def detached(call: Callable[[], Result]) -> Future[Result]:
    """Run it in a thread that nobody has to wait for."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="blob store", daemon=True).start()
    return outcome
