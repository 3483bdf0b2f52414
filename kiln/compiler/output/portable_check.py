"""Checks and times the artifact in this folder. It needs only onnxruntime and numpy.

    python check.py [ORIGINAL.onnx]

With the original, it also times that, on ONNX Runtime's CUDA provider if there is one.
"""

import glob
import importlib.util
import json
import os
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

PAIRS = 50


def as_taken(session: Any, feeds: dict[str, Any]) -> dict[str, Any]:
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


def main(script: Path, original: str | None = None) -> int:
    folder, prefix = script.parent, script.name.removesuffix("check.py")  # the artifact's name, if it has one
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / f"{prefix}kernels.so"))
    model = folder / f"{prefix or 'model.'}onnx"
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    sessions = {"artifact": session}
    if original:
        provider = "CUDA" if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "CPU"
        if provider == "CUDA" and hasattr(onnxruntime, "preload_dlls"):  # From ORT 1.21 on.
            onnxruntime.preload_dlls()  # Finds the libraries in NVIDIA's wheels.
        settings = {"device_id": os.environ.get("KILN_CUDA_DEVICE") or "0"} if provider == "CUDA" else {}
        rival = onnxruntime.InferenceSession(original, providers=[(f"{provider}ExecutionProvider", settings)])
        sessions[f"original on {rival.get_providers()[0]}"] = rival
    rule, verdicts = shipped_rule(folder / f"{prefix}compare.py"), []
    for path in sorted(folder.glob(f"{glob.escape(prefix)}check_*.npz")):
        arrays = np.load(path)
        feeds, expected = (
            {k[len(p) :]: arrays[k] for k in arrays if k.startswith(p)} for p in ("in:", "out:")
        )
        runs = [
            partial(each.run, list(expected) or None, as_taken(each, feeds)) for each in sessions.values()
        ]
        verdict = "timed only"
        if expected:
            stored = json.loads(path.with_suffix(".json").read_bytes())
            # A CUDA artifact launches its kernels in the first call, and replays a graph in later ones.
            found = {
                rule.Allowance.from_json(stored[name]).judge(actual, expected[name])[0]
                for _ in range(3)
                for name, actual in zip(expected, runs[0](), strict=True)
            }
            verdict = "WRONG" if "wrong" in found else "unproved" if "unproved" in found else "right"
        verdicts.append(verdict)
        times = np.array([[timeit.timeit(run, number=1) for run in runs] for _ in range(PAIRS)])
        cells = [
            f"{name} {1e3 * statistics.median(each):.3f} ms"
            for name, each in zip(sessions, times.T, strict=True)
        ]
        cells += [f"{np.median(times[:, 1] / times[:, 0]):.2f}x"] if original else []
        print([list(array.shape) for array in feeds.values()], verdict, *cells, sep="; ")
    if "right" not in verdicts and "WRONG" not in verdicts:
        print("No test vector could be compared, so the artifact's values are unproved.")
    return 0 if "right" in verdicts and "WRONG" not in verdicts else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).absolute(), *sys.argv[1:2]))
