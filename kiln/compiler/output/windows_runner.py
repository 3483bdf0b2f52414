"""Runs a model and its kernels.dll in ONNX Runtime's Windows build, by runtime/wine/run_model.c."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kiln.compiler.output.portable_check import DTYPES
from kiln.compiler.support import windows_onnxruntime, wine
from kiln.compiler.support.wine import Wine, WineError

_PATIENCE_SECONDS = 600.0
_WORD = 8
_ELEMENT_TYPES = {name: number for number, name in DTYPES.items()}


class RunError(Exception):
    """ONNX Runtime started, and then the library or the model failed."""


@dataclass(frozen=True)
class Call:
    feeds: Mapping[str, np.ndarray]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Answers:
    onnxruntime_version: str
    outputs: list[dict[str, np.ndarray]]  # for each call


@dataclass(frozen=True)
class WindowsRunner:
    wine: Wine
    program: Path
    onnxruntime: Path

    def run(
        self, model: Path, library: Path, calls: Sequence[Call], threads: int, **variables: str
    ) -> Answers:
        """In one session of a new process, which has these environment variables."""
        with tempfile.TemporaryDirectory(dir=self.wine.folder) as folder:
            asked, answered = Path(folder, "calls"), Path(folder, "answers")
            with asked.open("wb") as file:
                _write_calls(file, calls)
            answered.touch()
            command = (self.program, self.onnxruntime, model, library, str(threads), asked, answered)
            problem = self.wine.run(command, _PATIENCE_SECONDS, variables).problem
            if not answered.stat().st_size:
                raise WineError(f"ONNX Runtime's Windows build does not start under Wine ({problem})")
            if problem:
                raise RunError(problem)
            with answered.open("rb") as file:
                version = _read_text(file).decode()
                return Answers(
                    version, [{name: _read_tensor(file) for name in each.outputs} for each in calls]
                )


@contextmanager
def windows_runner(scratch: Path) -> Iterator[WindowsRunner]:
    """Raises WineError if this host cannot be one."""
    from kiln.compiler.link import toolchain  # Its package imports TVM.

    with wine.started(scratch) as running:
        program = toolchain.windows_program(toolchain.HOST_SOURCES / "wine" / "run_model.c")
        yield WindowsRunner(running, program, windows_onnxruntime.library(running.folder))


def _write_calls(file: BinaryIO, calls: Sequence[Call]) -> None:
    _write_numbers(file, len(calls))
    for call in calls:
        _write_numbers(file, len(call.feeds))
        for name, array in call.feeds.items():
            _write_text(file, name.encode())
            _write_numbers(file, _ELEMENT_TYPES[array.dtype.name], array.ndim, *array.shape)
            for text in map(str.encode, array.flat) if array.dtype == object else [array.tobytes()]:
                _write_text(file, text)
        _write_numbers(file, len(call.outputs))
        for name in call.outputs:
            _write_text(file, name.encode())


def _write_numbers(file: BinaryIO, *numbers: int) -> None:
    file.writelines(number.to_bytes(_WORD, "little") for number in numbers)


def _write_text(file: BinaryIO, text: bytes) -> None:
    _write_numbers(file, len(text))
    file.write(text)


def _read_number(file: BinaryIO) -> int:
    return int.from_bytes(file.read(_WORD), "little")


def _read_text(file: BinaryIO) -> bytes:
    return file.read(_read_number(file))


def _read_tensor(file: BinaryIO) -> np.ndarray:
    dtype = DTYPES[_read_number(file)]
    shape = [_read_number(file) for _ in range(_read_number(file))]
    if dtype == "object":
        return np.array([_read_text(file).decode() for _ in range(math.prod(shape))], object).reshape(shape)
    return np.frombuffer(_read_text(file), dtype).reshape(shape)
