"""Progress on standard error: bars on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console, RenderableType

from kiln.cli.terminal import printable, say
from kiln.spec.submission import DOWNLOAD, UPLOAD, Progress

_TUNE = "tune"
_STEPS_OF_A_TRANSFER = 4


class _Lines:
    """A line for each stage, and a few for each transfer."""

    def __init__(self) -> None:
        self._last: tuple[str, int] | None = None

    def __call__(self, stage: str, share: float) -> None:
        step = stage, int(share * _STEPS_OF_A_TRANSFER) if stage in (UPLOAD, DOWNLOAD) else 0
        if step != self._last:
            self._last = step
            say(f"{share:4.0%} {printable(stage)}", err=True)


class _Bars(rich.progress.Progress):
    """A bar for each of upload, compile, tuning and download. The search fills its own by the clock."""

    def __init__(self, tune_seconds: float) -> None:
        self._bars: dict[str, rich.progress.TaskID] = {}
        self._tune_seconds = tune_seconds
        self._tuning_since: float | None = None
        super().__init__(
            rich.progress.TextColumn("{task.description:9}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[stage]}", markup=False),
            console=Console(stderr=True, markup=False, emoji=False, highlight=False),
            transient=True,
            refresh_per_second=4,  # It shares the cores with the compiler's timing.
        )

    def __call__(self, stage: str, share: float) -> None:
        name = stage if stage in (UPLOAD, DOWNLOAD) else "compile"
        if name == DOWNLOAD and "compile" in self._bars:
            self._show("compile", 1)
        self._show(name, share, "" if name == stage else printable(stage))
        if stage == _TUNE and self._tune_seconds:
            if not self._tuning_since:
                self._show("tuning", 0)
                self._tuning_since = time.monotonic()
        elif self._tuning_since:
            self._tuning_since = None
            self._show("tuning", 1)

    def get_renderable(self) -> RenderableType:
        if since := self._tuning_since:
            self._show("tuning", min((time.monotonic() - since) / self._tune_seconds, 0.99))
        return super().get_renderable()

    def _show(self, name: str, share: float, stage: str = "") -> None:
        if name not in self._bars:
            self._bars[name] = self.add_task(name, total=1, stage=stage)
        self.update(self._bars[name], completed=share, stage=stage)


@contextmanager
def showing_progress(tune_seconds: float = 0) -> Iterator[Progress]:
    if not (sys.stderr.isatty() and Console(stderr=True).is_interactive):
        yield _Lines()
        return
    with _Bars(tune_seconds) as bars:
        yield bars
