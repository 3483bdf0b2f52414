"""Run a benchmark as on a processor with only AVX2: `python -m benchmarks.avx2_only MODULE [ARGUMENT...]`.

ONNX Runtime has no setting for that, so the processor's answers are changed. That works on Intel's.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "avx2_only.so")
        subprocess.run(
            [sys.executable, "-m", "ziglang", "cc", "-O2", "-shared", source, "-o", library], check=True
        )
        command = [sys.executable, "-m", *sys.argv[1:], "--target", "x86-64-v3"]
        sys.exit(subprocess.call(command, env=os.environ | {"LD_PRELOAD": str(library)}))


if __name__ == "__main__":
    main()
