"""What a worker tells the job's row while it runs, and what it learns from it."""

import codecs

from kiln.store.leases import Lease, Leases, Standing
from kiln_worker.workspace import Workspace

MAX_LOG_BYTES = 2**20


class Heartbeat:
    def __init__(self, leases: Leases, lease: Lease, workspace: Workspace) -> None:
        self._leases = leases
        self._lease = lease
        self._workspace = workspace
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._bytes_read = 0
        self._unsent = ""
        self.standing = Standing.HELD

    def beat(self) -> None:
        """Renew the lease, save progress and new log text, and read the cancel flag."""
        self._read_log()
        progress = self._workspace.read_progress()
        self.standing = self._leases.renew(self._lease, progress.stage, progress.share, self._unsent)
        self._unsent = ""

    def _read_log(self) -> None:
        with self._workspace.log.open("rb") as log:
            log.seek(self._bytes_read)
            fresh = log.read(MAX_LOG_BYTES - self._bytes_read)
        self._bytes_read += len(fresh)
        self._unsent += self._decoder.decode(fresh)
        if fresh and self._bytes_read == MAX_LOG_BYTES:
            self._unsent += f"\nThe log is cut here, at {MAX_LOG_BYTES} bytes.\n"
