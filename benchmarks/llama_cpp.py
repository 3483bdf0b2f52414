"""llama.cpp, built for this processor or for AVX2, from llama-cpp-python's source distribution."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.zoo import CACHE_DIR

VERSION = "0.3.38"
FOLDER = CACHE_DIR.parent / "llama"
SOURCE = FOLDER / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{Path(command[0]).name} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def program(name: str, jobs: int, *, only_avx2: bool) -> Path:
    """Building needs cmake and a C++ compiler, and takes some minutes, once."""
    build = FOLDER / ("build-avx2" if only_avx2 else "build")
    if not SOURCE.exists():
        download = ("download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", FOLDER)
        _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}")
        with tarfile.open(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    if not (build / "bin" / name).exists():
        native = f"-DGGML_NATIVE={'OFF' if only_avx2 else 'ON'}"  # Its default for x86 is AVX2.
        options = (f"-DLLAMA_{option}=OFF" for option in _LEFT_OUT)
        _run("cmake", "-S", SOURCE, "-B", build, "-DCMAKE_BUILD_TYPE=Release", native, *options)
        _run("cmake", "--build", build, "--target", name, "--parallel", str(jobs))
    return build / "bin" / name


def in_q4_0(checkpoint: Path, path: Path, jobs: int, *, only_avx2: bool) -> Path:
    if not path.exists():
        wide = path.with_suffix(".bf16.gguf")
        _run(
            sys.executable,
            SOURCE / "convert_hf_to_gguf.py",
            checkpoint,
            "--outtype",
            "bf16",
            "--outfile",
            wide,
        )
        _run(program("llama-quantize", jobs, only_avx2=only_avx2), wide, path, "Q4_0")
        wide.unlink()
    return path


def tokens_per_second(
    model: Path, prompt: int, new: int, threads: int, *, only_avx2: bool
) -> tuple[float, float]:
    """For the prompt, and for the new tokens after it. Each follows llama-bench's own warm-up."""
    bench = program("llama-bench", threads, only_avx2=only_avx2)

    def rate(*sizes: str) -> float:
        options = ("-t", str(threads), "-r", "1", "-o", "json", *sizes)
        return float(json.loads(_run(bench, "-m", model, *options))[0]["avg_ts"])

    return rate("-p", str(prompt), "-n", "0"), rate("-p", "0", "-n", str(new), "-d", str(prompt))
