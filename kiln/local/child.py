"""The process that `process.py` starts. It sends progress and log records, and then a report or an error."""

import ctypes
import faulthandler
import logging
import logging.handlers
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from types import SimpleNamespace

from kiln.base.errors import KilnError
from kiln.compiler.support.startup import quick_imports

_PR_SET_PDEATHSIG = 1


def main(parent: Connection) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    faulthandler.enable()
    logger = logging.getLogger("kiln")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.handlers.QueueHandler(SimpleNamespace(put_nowait=parent.send)))
    submission, out_dir = parent.recv()
    try:
        # Imported here, so that an installation without TVM is reported like any other fault.
        with quick_imports():
            from kiln.compiler.pipeline import compile_model

        report = compile_model(
            submission.model,
            submission.request,
            out_dir,
            samples=submission.samples,
            progress=lambda stage, share: parent.send((stage, share)),
        )
        parent.send(report)
    except KilnError as error:
        parent.send(error)
    except OSError as error:
        parent.send(KilnError(f"The compiler cannot use a file: {error}", code="storage_failed"))
    except MemoryError:
        parent.send(KilnError("The compiler ran out of memory. Hint smaller shapes.", code="out_of_memory"))
    except Exception:
        parent.send(KilnError(f"The compiler failed, which is a bug in Kiln.\n{traceback.format_exc()}"))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
