"""Checks and times the artifact in this folder. It needs only onnxruntime and numpy.

    python check.py [ORIGINAL.onnx]

With the original, it also times that, on ONNX Runtime's CUDA provider if there is one.
"""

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


def is_close(actual: Any, expected: Any, narrow_rtol: float = 0.0) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return bool(np.count_nonzero(actual != expected) <= narrow_rtol * expected.size)
    rtol, atol = (1e-2, 1e-3) if expected.dtype == np.float16 else (1e-3, 1e-5)
    rtol = max(rtol, narrow_rtol)
    ordinary = abs(expected) < np.finfo(expected.dtype).max / 4
    allowed = atol + rtol * np.where(ordinary, abs(expected).max(initial=0, where=ordinary), 0)
    return bool(np.isclose(actual, expected, rtol=rtol * ~ordinary, atol=allowed, equal_nan=True).all())


def as_taken(session: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    """With low_precision_io, the original takes float32 where the artifact takes float16."""
    wide = {value.name for value in session.get_inputs() if value.type == "tensor(float)"}
    return {name: array.astype(np.float32) if name in wide else array for name, array in feeds.items()}


def main(folder: Path, original: str | None = None) -> int:
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder / "kernels.so"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    sessions = {"artifact": session}
    if original:
        provider = "CUDA" if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "CPU"
        settings = {"device_id": os.environ.get("KILN_CUDA_DEVICE") or "0"} if provider == "CUDA" else {}
        rival = onnxruntime.InferenceSession(original, providers=[(f"{provider}ExecutionProvider", settings)])
        sessions[f"original on {rival.get_providers()[0]}"] = rival
    precision = json.loads((folder / "report.json").read_bytes()).get("precision")
    narrow_rtol = precision["rtol"] if precision and precision["nodes"] else 0.0
    verdicts = []
    for path in sorted(folder.glob("check_*.npz")):
        arrays = np.load(path)
        feeds, expected = (
            {k[len(p) :]: arrays[k] for k in arrays if k.startswith(p)} for p in ("in:", "out:")
        )
        runs = [
            partial(each.run, list(expected) or None, as_taken(each, feeds)) for each in sessions.values()
        ]
        if expected:
            # A CUDA artifact launches its kernels in the first call, and replays a graph in later ones.
            results = (zip(runs[0](), expected.values(), strict=True) for _ in range(3))
            verdicts.append(all(is_close(a, b, narrow_rtol) for pairs in results for a, b in pairs))
        times = np.array([[timeit.timeit(run, number=1) for run in runs] for _ in range(PAIRS)])
        cells = [
            f"{name} {1e3 * statistics.median(each):.3f} ms"
            for name, each in zip(sessions, times.T, strict=True)
        ]
        cells += [f"{np.median(times[:, 1] / times[:, 0]):.2f}x"] if original else []
        verdict = "timed only" if not expected else "right" if verdicts[-1] else "WRONG"
        print([list(array.shape) for array in feeds.values()], verdict, *cells, sep="; ")
    if not verdicts:
        print("This artifact has no test vectors, so its values are unproved.")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).absolute().parent, *sys.argv[1:2]))
