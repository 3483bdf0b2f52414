"""The process that imports the compiler once and forks a fresh child for each compile.

It never opens a model, so nothing passes from one compile to the next. It talks to its parent in lines:

    it says "0" when ready;  the parent names a workspace;  it says the child's id, and then its exit status
"""

import importlib
import json
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from kiln.compiler.support.startup import quick_imports
from kiln.runner import child
from kiln.runner.workspace import Workspace

_STDIN, _STDOUT, _STDERR = range(3)


def main(preload: list[str]) -> None:
    replies = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)  # What a library prints must not be taken for a reply.
    with quick_imports():
        for module in ("kiln.compiler.pipeline", *preload):
            with suppress(Exception):  # The child meets the same error, and reports it as its own.
                importlib.import_module(module)
    os.write(replies, b"0\n")
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            os.close(replies)
            _become_child(Workspace(Path(json.loads(line))))
        os.setpgid(pid, pid)  # The child does so too: the group must exist whichever runs first.
        os.write(replies, b"%d\n" % pid)
        os.write(replies, b"%d\n" % _exit_status(pid))
        select.select([_STDIN], [], [])  # By its next word, or its hang-up, the parent has killed the group.
        os.waitpid(pid, 0)


def _exit_status(pid: int) -> int:
    # WNOWAIT leaves the child unreaped, so its group's id is not reused before the parent kills the group.
    ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ending is not None
    return ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status


def _become_child(workspace: Workspace) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        _die_with_parent()
        with workspace.log.open("ab") as log, open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _STDIN)
            os.dup2(log.fileno(), _STDOUT)
            os.dup2(log.fileno(), _STDERR)
        status = child.main(workspace)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _die_with_parent() -> None:
    """Fork a watchdog that kills the whole group when the parent's end of standard input closes.

    PR_SET_PDEATHSIG would end the child alone, and leave its builds and linkers running.
    """
    if os.fork() == 0:
        try:
            hang_up = select.poll()
            hang_up.register(_STDIN, select.POLLHUP)
            hang_up.poll()
        finally:
            os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # The parent has gone.
        main(sys.argv[1:])
    os._exit(0)  # The parent is waiting, and unloading the compiler takes a while.
