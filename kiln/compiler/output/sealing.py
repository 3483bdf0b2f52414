"""Turn a build that has passed into the artifact: add test vectors, the report and the manifest."""

import math
import platform
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from kiln import artifact
from kiln.compiler.check import Reference
from kiln.compiler.check.case_sizes import input_symbols
from kiln.compiler.check.reference import Answer
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.listings import DEBUG_FOLDER
from kiln.compiler.ir import dims
from kiln.compiler.search.building import Built
from kiln.compiler.support import nvcc
from kiln.report import Report
from kiln.targets import is_gpu
from kiln.versions import package_version

VECTORS_FOLDER = "test_vectors"

USUAL_INPUTS_FOLDER = "usual_inputs"  # for kiln profile and kiln verify

_SMALL_VECTOR_BYTES = 1 << 20
_LARGEST_VECTOR_BYTES = 32 << 20
_MOST_VECTORS = 3
_TOOLS = ("onnx-kiln", "apache-tvm", "onnx", "onnxruntime", "ziglang")


def gather(built: Built, reference: Reference, directory: Path) -> None:
    """Move the files that ship into `directory`, leaving behind the models that checking derived."""
    directory.mkdir()
    for name in (artifact.MODEL_FILE, artifact.DATA_FILE, artifact.LIBRARY_FILE, DEBUG_FOLDER):
        if (built.directory / name).exists():
            (built.directory / name).rename(directory / name)
    for number, answer in enumerate(_vectors(reference)):
        # The layout of ONNX's own test data, which its tools and ONNX Runtime's read.
        folder = directory / VECTORS_FOLDER / f"test_data_set_{number}"
        _save(answer.case.feeds, folder, "input")
        _save(answer.outputs, folder, "output")
    if reference.answers and not (usual := reference.answers[0].case).is_sample:
        sizes = [each.nbytes if isinstance(each, np.ndarray) else math.inf for each in usual.feeds.values()]
        if sum(sizes) <= _LARGEST_VECTOR_BYTES:
            _save(usual.feeds, directory / USUAL_INPUTS_FOLDER, "input")


def add_portable_check(reference: Reference, directory: Path) -> None:
    """A GPU host seldom has Kiln, so the artifact brings its own check, with vectors that numpy reads."""
    shutil.copyfile(Path(__file__).with_name("portable_check.py"), directory / "check.py")
    vectors = [(answer.case, answer.outputs) for answer in _vectors(reference)]
    if (directory / USUAL_INPUTS_FOLDER).exists():
        usual = reference.answers[0].case
        if all(case is not usual for case, _ in vectors):
            vectors.append((usual, {}))  # to be timed, though not compared
    for number, (case, outputs) in enumerate(vectors):
        arrays = {f"in:{name}": array for name, array in case.feeds.items()}
        arrays |= {f"out:{name}": array for name, array in outputs.items()}
        if all(array.dtype != object for array in arrays.values()):
            np.savez(directory / f"check_{number}.npz", allow_pickle=False, **arrays)


def _save(tensors: Mapping[str, Any], folder: Path, role: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for position, (name, array) in enumerate(tensors.items()):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"{role}_{position}.pb")


def seal(graph: Graph, report: Report, directory: Path, out_dir: Path) -> None:
    (directory / artifact.REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    artifact.write_manifest(
        directory,
        requires=_requirements(str(report.target)),
        tools={name: package_version(name) for name in _TOOLS},
        shape_ranges={
            symbol.name: artifact.ShapeRange(
                min=symbol.low,
                opt=graph.usual[symbol],
                max=symbol.high if symbol.high < dims.LARGEST_SIZE else None,
            )
            for symbol in input_symbols(graph)
        },
    )
    artifact.install(directory, out_dir)


def _requirements(target: str) -> artifact.HostRequirements:
    if not is_gpu(target):
        return artifact.HostRequirements(target=target)
    toolkit = nvcc.toolkit()
    return artifact.HostRequirements(
        target=target,
        processor=platform.machine(),
        cuda_driver=str(toolkit.for_machine_code()) if toolkit else None,
        cuda_driver_for_ptx=str(toolkit) if toolkit else None,
    )


def _vectors(reference: Reference) -> list[Answer]:
    """A few small cases. Samples are the caller's data, so they do not travel; random draws do not repeat."""
    if reference.is_random:
        return []
    sized: list[tuple[int, Answer]] = []
    for answer in reference.answers:
        tensors = [*answer.case.feeds.values(), *answer.outputs.values()]
        is_plain = all(isinstance(tensor, np.ndarray) for tensor in tensors)
        if is_plain and not answer.case.is_sample and answer.case.label != "empty":
            sized.append((sum(tensor.nbytes for tensor in tensors), answer))
    limit = min(max(min((size for size, _ in sized), default=0), _SMALL_VECTOR_BYTES), _LARGEST_VECTOR_BYTES)
    return [answer for size, answer in sized if size <= limit][:_MOST_VECTORS]
