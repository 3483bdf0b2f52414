"""A session for checking. It may start threads or load kernels, so use it only in a disposable process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kiln.compiler.check.inputs import Feeds
from kiln.compiler.graph.runtime import Session, open_session


@dataclass(frozen=True)
class Runner:
    model: Path
    threads: int
    library: Path | None = None
    optimize: bool = True
    is_random: bool = False

    @cached_property
    def session(self) -> Session:
        return self._open()

    def run(self, feeds: Feeds) -> dict[str, Any]:
        # A seeded op's draws move on with each run, so only a new session repeats them.
        session = self._open() if self.is_random else self.session
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, _taken_by(session, feeds)), strict=True))

    def bound(self, feeds: Feeds) -> Callable[[], object]:
        """One bare run, to be timed."""
        return partial(self.session.run, None, _taken_by(self.session, feeds))

    def _open(self) -> Session:
        return open_session(self.model, library=self.library, threads=self.threads, optimize=self.optimize)


def _taken_by(session: Session, feeds: Feeds) -> Feeds:
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    return {value.name: feeds[value.name] for value in inputs if value.name in feeds}
