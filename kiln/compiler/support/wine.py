"""Runs Windows programs under Wine, in a prefix that lasts as long as they are needed."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_STARTING_SECONDS = 300.0
_LONGEST_MESSAGE = 600
# Wine offers to download what the first two need, and the last asks for printers.
_CONNECTING = "mscoree,mshtml,winhttp,wininet,winspool.drv"
_SHOWING = "winemenubuilder.exe,winex11.drv,winewayland.drv,winedbg.exe"


class WineError(Exception):
    """A program cannot be run here, which says nothing about the program."""


def is_installed() -> bool:
    return platform.machine() == "x86_64" and all(map(shutil.which, ("wine", "wineserver")))


def windows_path(path: Path) -> str:
    """Drive Z is the host's root."""
    return "Z:" + str(path.absolute()).replace("/", "\\")


@dataclass(frozen=True)
class Ending:
    status: int | None  # None if it ran out of time
    output: str

    @property
    def problem(self) -> str | None:
        if self.status is None:
            return "it did not end in time"
        said = " ".join(self.output.split())[-_LONGEST_MESSAGE:].rstrip(".")
        return (said or f"exit status {self.status}") if self.status else None


@dataclass(frozen=True)
class Wine:
    folder: Path

    def run(
        self,
        command: Sequence[str | Path],
        seconds: float,
        variables: Mapping[str, str] = {},
        *,
        overrides: str = "",
    ) -> Ending:
        """`overrides` say where further DLLs come from, as in WINEDLLOVERRIDES."""
        words = [windows_path(word) if isinstance(word, Path) else word for word in command]
        overrides = f"{_CONNECTING},{_SHOWING}=d;{overrides}"
        return self._call(["wine", *words], seconds, {"WINEDLLOVERRIDES": overrides, **variables})

    def stop(self) -> None:
        """Ends every process of this prefix, and no other."""
        for flag in ("-k", "-w"):
            self._call(["wineserver", flag], _STARTING_SECONDS, {})

    def _call(self, command: Sequence[str], seconds: float, variables: Mapping[str, str]) -> Ending:
        # No display, and nothing outside the folder to write to. The locale decides how file names are read.
        environment = {
            **{name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
            **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(self.folder)),
            "WINEPREFIX": str(self.folder / "prefix"),
            "WINEDEBUG": "-all",
            "LC_ALL": "C.UTF-8",
            "RES_OPTIONS": "attempts:0",  # Wine looks up the host's name, and may ask no server.
            "ORT_DISABLE_TELEMETRY": "1",
        }
        # A file, as Wine's own services would hold a pipe open.
        with tempfile.TemporaryFile(dir=self.folder) as output:
            try:
                status = subprocess.call(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self.folder,
                    env={**environment, **variables},
                    timeout=seconds,
                )
            except subprocess.TimeoutExpired:
                status = None
            except OSError as error:
                return Ending(1, str(error))
            output.seek(0)
            return Ending(status, output.read().decode(errors="replace"))


@contextmanager
def started(scratch: Path) -> Iterator[Wine]:
    """The prefix takes 0.7 GB in `scratch`. After a kill, Wine's processes end with its last program."""
    if not is_installed():
        raise WineError("this host has no Wine for x86-64")
    with tempfile.TemporaryDirectory(dir=scratch.absolute(), prefix="wine-") as folder:
        wine = Wine(Path(folder))
        try:
            if problem := wine.run(["wineboot", "--init"], _STARTING_SECONDS).problem:
                raise WineError(f"Wine does not start ({problem})")
            yield wine
        finally:
            wine.stop()
