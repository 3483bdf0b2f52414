"""Compile published models that amplify rounding, and require that they verify with no kernel blamed.

The quantised MiniLM rounds every activation to eight bits. Piper draws random numbers, and rounds the
durations that it predicts, which set the length of its output.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.published import VOICE, VOICES, spoken_sentence
from benchmarks.zoo import Feeds
from kiln.artifact import REPORT_FILE
from kiln.spec.report import Report


@dataclass(frozen=True)
class Trial:
    repository: str
    file: str
    sample: Callable[[], Feeds] | None = None

    def compile(self, folder: Path) -> Report:
        model = hf_hub_download(self.repository, self.file)
        command = [sys.executable, "-m", "kiln", "compile", model, "--keep", "all", "-o", str(folder / "out")]
        if self.sample:
            np.savez(folder / "sample.npz", allow_pickle=False, **self.sample())
            command += ["--samples", str(folder / "sample.npz")]
        subprocess.run(command, check=True)
        return Report.model_validate_json((folder / "out" / REPORT_FILE).read_bytes())


TRIALS = {
    "minilm-quantized": Trial("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": Trial(VOICES, VOICE),
    "piper-with-sample": Trial(VOICES, VOICE, spoken_sentence),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rounding", description=__doc__)
    parser.add_argument("--only", choices=TRIALS, action="append")
    passed = True
    for name in parser.parse_args().only or TRIALS:
        with tempfile.TemporaryDirectory() as folder:
            report = TRIALS[name].compile(Path(folder))
        passes = report.summary.verified != "no" and bool(report.partitions) and not report.repairs
        print(f"{name}: {'passed' if passes else 'FAILED'}", flush=True)
        for repair in report.repairs:
            print(f"  blamed {[node.name for node in repair.nodes]}: {repair.reason}")
        print("  " + ", ".join(f"{stage.name} {stage.seconds:.1f} s" for stage in report.stages), flush=True)
        passed &= passes
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
