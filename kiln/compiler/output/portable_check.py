"""Checks and times the artifact in this folder. It needs only onnxruntime and numpy.

    python check.py [ORIGINAL.onnx]

If ONNX Runtime has its CUDA provider, the artifact is checked under that too, and the original runs on it.
`kiln verify` reads and replays test vectors with the same functions.
"""

import importlib.util
import json
import os
import sys
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

VECTORS_FOLDER = "test_vectors"  # in the layout of ONNX's own test data, which its tools read
SAMPLED_FOLDER = "sampled_vectors"  # apart, as those tools would take a sample for the whole output
USUAL_INPUTS_FOLDER = "usual_inputs"  # to be timed, though not compared
ALLOWANCES_FILE = "allowances.json"
PAIRS = 50

# From onnx.proto: the numbers of a TensorProto's fields, and of the types that ONNX Runtime takes from numpy.
DIMS, DATA_TYPE, STRING_DATA, NAME, RAW_DATA = 1, 2, 6, 8, 9
DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "object",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip


@dataclass(frozen=True)
class Vector:
    folder: Path  # within the artifact's
    feeds: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]  # the original's, or a sample of them
    allowances: Mapping[str, Any]  # an Allowance of compare.py for each output; empty if none is stored


def read_tensor(path: Path) -> tuple[str, np.ndarray]:
    """A TensorProto as `onnx.numpy_helper.from_array` writes it, read without that package."""
    fields: dict[int, list[Any]] = defaultdict(list)
    with path.open("rb") as file:

        def varint() -> int:
            [byte] = file.read(1)
            return byte if byte < 0x80 else (byte - 0x80) + (varint() << 7)

        while file.peek(1):
            number, wire_type = divmod(varint(), 8)
            fields[number].append(file.read(varint()) if wire_type else varint())
    [data_type], [name] = fields[DATA_TYPE], fields[NAME]
    if DTYPES[data_type] == "object":
        values = np.array([text.decode() for text in fields[STRING_DATA]], object)
    else:
        values = np.frombuffer(b"".join(fields[RAW_DATA]), DTYPES[data_type])
    return name.decode(), values.reshape(fields[DIMS])


def read_tensors(paths: Iterable[Path], role: str) -> dict[str, np.ndarray]:
    in_order = sorted(paths, key=lambda path: (len(path.name), path.name))
    return dict(read_tensor(path) for path in in_order if path.match(f"{role}_*.pb"))


def read_vectors_in(kind: Path, files: Sequence[Path], allowance: Callable[[Any], Any]) -> Iterator[Vector]:
    """The vectors that these files make up under `kind`. `allowance` parses the JSON of one."""
    for folder in sorted(
        {path.parent for path in files if path.parent.parent == kind and path.suffix == ".pb"}
    ):
        own = [path for path in files if path.parent == folder]
        feeds, outputs, allowances = read_tensors(own, "input"), read_tensors(own, "output"), {}
        if folder / ALLOWANCES_FILE in own:
            stored = json.loads((folder / ALLOWANCES_FILE).read_bytes())
            allowances = {name: allowance(stored[name]) for name in outputs}
        yield Vector(folder.relative_to(kind.parent), feeds, outputs, allowances)


def replay(vector: Vector, runs: Iterable[Callable[[Any], Mapping[str, Any]]]) -> list[tuple[str, str, Any]]:
    """For each output of each run: its name, its verdict and its Difference."""
    verdicts = []
    for run in runs:
        found = run(vector.feeds)
        for name, expected in vector.outputs.items():
            verdict, difference = vector.allowances[name].judge(found.get(name), expected)
            verdicts.append((name, verdict, difference))
    return verdicts


def as_taken(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """With low_precision_io, the original takes float32 where the artifact takes float16."""
    wide = {value.name for value in session.get_inputs() if value.type == "tensor(float)"}
    return {name: array.astype(np.float32) if name in wide else array for name, array in feeds.items()}


def shipped_rule(path: Path) -> Any:
    """The module that holds Kiln's own rule for comparing outputs."""
    sys.dont_write_bytecode = True
    spec = importlib.util.spec_from_file_location("compare", path)
    assert spec and spec.loader
    module = sys.modules["compare"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def gpu_providers(**settings: str) -> list[Any]:
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return []
    if hasattr(onnxruntime, "preload_dlls"):  # From ORT 1.21 on.
        onnxruntime.preload_dlls()  # Finds the libraries in NVIDIA's wheels.
    return [("CUDAExecutionProvider", {"device_id": os.environ.get("KILN_CUDA_DEVICE") or "0", **settings})]


def open_baseline(original: str) -> Any:
    return onnxruntime.InferenceSession(original, providers=gpu_providers() or ["CPUExecutionProvider"])


def timings(sessions: Mapping[str, Any], feeds: Mapping[str, Any]) -> list[str]:
    runs = [partial(each.run, None, as_taken(each, feeds)) for each in sessions.values()]
    times = np.array([[timeit.timeit(run, number=1) for run in runs] for _ in range(PAIRS)])
    cells = [f"{name} {1e3 * np.median(each):.3f} ms" for name, each in zip(sessions, times.T, strict=True)]
    return [*cells, f"{np.median(times[:, 1] / times[:, 0]):.2f}x"] if len(runs) > 1 else cells


def main(script: Path, original: str | None = None) -> int:
    folder, prefix = script.parent, script.name.removesuffix("check.py")  # the artifact's name, if it has one
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / f"{prefix}kernels.so"))
    model = folder / f"{prefix or 'model.'}onnx"
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    sessions, names = {"artifact": session}, [output.name for output in session.get_outputs()]
    checked = [session]
    requires = json.loads((folder / f"{prefix}manifest.json").read_bytes())["requires"]
    if "CUDAExecutionProvider" in requires["providers"] and (providers := gpu_providers(use_tf32="0")):
        checked.append(onnxruntime.InferenceSession(model, options, providers=providers))
    if original:
        baseline = open_baseline(original)
        sessions[f"original on {baseline.get_providers()[0]}"] = baseline

    def run(each: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(names, each.run(names, as_taken(each, feeds)), strict=True))

    runs = [partial(run, each) for each in checked]

    allowance = shipped_rule(folder / f"{prefix}compare.py").Allowance.from_json
    rows = []
    for kind in (folder / f"{prefix}{VECTORS_FOLDER}", folder / f"{prefix}{SAMPLED_FOLDER}"):
        for vector in read_vectors_in(kind, list(kind.glob("*/*")), allowance):
            # A CUDA artifact launches its kernels in the first call, and replays a graph in later ones.
            found = {verdict for _, verdict, _ in replay(vector, runs * 3)}
            word = "WRONG" if "fail" in found else "unproved" if "unproved" in found else "right"
            rows.append((word, [list(array.shape) for array in vector.feeds.values()]))
            print(rows[-1][1], word, *timings(sessions, vector.feeds), sep="; ")
    usual = read_tensors((folder / f"{prefix}{USUAL_INPUTS_FOLDER}").glob("*"), "input")
    if usual and (shapes := [list(array.shape) for array in usual.values()]) not in [
        each for _, each in rows
    ]:
        print(shapes, "timed only", *timings(sessions, usual), sep="; ")
    words = {word for word, _ in rows}
    if not words & {"right", "WRONG"}:
        print("No test vector could be compared, so the artifact's values are unproved.")
    return 0 if "right" in words and "WRONG" not in words else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).absolute(), *sys.argv[1:2]))
