"""How the service's own processes log."""

import logging

_OWN_LOGGERS = ("kiln", "kiln_service", "kiln_worker")


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for name in _OWN_LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)
