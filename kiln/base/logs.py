"""How the service's own processes log: text on a terminal, and one JSON object a line elsewhere."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pythonjsonlogger.json import JsonFormatter

_OWN_LOGGERS = ("kiln", "kiln_service", "kiln_worker")

_job_id: ContextVar[str | None] = ContextVar("job_id", default=None)


def log_to_stderr(log_format: str = "auto") -> None:
    handler = logging.StreamHandler()
    if log_format == "json" or (log_format == "auto" and not sys.stderr.isatty()):
        renamed = {"levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter([*renamed, "message"], rename_fields=renamed, timestamp="time"))
        handler.addFilter(_add_job_id)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.captureWarnings(True)
    for name in _OWN_LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)


@contextmanager
def about_job(job_id: str) -> Iterator[None]:
    """Give a `job_id` field to what this thread or task logs in the block."""
    token = _job_id.set(job_id)
    try:
        yield
    finally:
        _job_id.reset(token)


def _add_job_id(record: logging.LogRecord) -> bool:
    if job_id := _job_id.get():
        record.job_id = job_id
    return True
