"""Turn a build that has passed into the artifact: gather its files, and add the report and the manifest."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from kiln import artifact
from kiln.compiler.check import compare
from kiln.compiler.check.case_sizes import input_symbols
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.listings import DEBUG_FOLDER
from kiln.compiler.ir import dims
from kiln.compiler.output.requirements import host_requirements
from kiln.compiler.output.vectors import Vector
from kiln.compiler.search.building import Built
from kiln.report import Report
from kiln.versions import package_version

_TOOLS = ("onnx-kiln", "apache-tvm", "onnx", "onnxruntime", "ziglang")


def gather(built: Built, directory: Path) -> None:
    """Move the files that ship into `directory`, leaving behind the models that checking derived."""
    directory.mkdir()
    for name in (artifact.MODEL_FILE, artifact.DATA_FILE, artifact.LIBRARY_FILE, DEBUG_FOLDER):
        if (built.directory / name).exists():
            (built.directory / name).rename(directory / name)


def add_portable_check(vectors: Sequence[Vector], usual: Mapping[str, Any] | None, directory: Path) -> None:
    """A GPU host seldom has Kiln, so the artifact brings its own check, with vectors that numpy reads."""
    shutil.copyfile(Path(__file__).with_name("portable_check.py"), directory / "check.py")
    shutil.copyfile(compare.__file__, directory / "compare.py")
    if usual is not None and all(vector.feeds is not usual for vector in vectors):
        vectors = [*vectors, Vector(PurePosixPath(), usual, {}, {})]  # to be timed, though not compared
    for number, vector in enumerate(vectors):
        arrays = {f"in:{name}": array for name, array in vector.feeds.items()}
        arrays |= {f"out:{name}": array for name, array in vector.outputs.items()}
        if all(array.dtype != object for array in arrays.values()):
            np.savez(directory / f"check_{number}.npz", allow_pickle=False, **arrays)
            (directory / f"check_{number}.json").write_bytes(vector.allowances_json)


def seal(graph: Graph, report: Report, directory: Path, out_dir: Path) -> None:
    (directory / artifact.REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    artifact.write_manifest(
        directory,
        requires=host_requirements(str(report.target), directory),
        tools={name: package_version(name) for name in _TOOLS},
        shape_ranges={
            symbol.name: artifact.ShapeRange(
                min=symbol.low,
                opt=graph.usual[symbol],
                max=symbol.high if symbol.high < dims.LARGEST_SIZE else None,
                multiple=symbol.step,
            )
            for symbol in input_symbols(graph)
        },
    )
    artifact.install(directory, out_dir)
