"""Export a folder that has only safetensors to ONNX, with Optimum. Only a caller's own process does this."""

import logging
import os
import subprocess
import sys
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from kiln import artifact
from kiln.base.errors import InvalidModelError, quote
from kiln.base.shell import shell_words
from kiln.spec.origin import narrow, withheld_by

_SCRIPT = Path(__file__).with_name("optimum_script.py")

_log = logging.getLogger(__name__)


def weights_to_export(files: Collection[str]) -> list[str]:
    """Empty unless the folder is a Transformers model with no ONNX file."""
    if "config.json" not in files or any(file.endswith(".onnx") for file in files):
        return []
    return [
        file
        for file in files
        if "/" not in file and file.endswith((".safetensors", ".safetensors.index.json"))
    ]


def require_optimum(name: str) -> None:
    if not (find_spec("optimum") and find_spec("optimum.onnx")):
        raise InvalidModelError(
            f"{quote(name, 200)} has only safetensors. Kiln exports it to ONNX if Optimum is installed:\n"
            "  pip install optimum-onnx\n"
            f"Or export it in another environment, and compile that:\n{_commands(name)}"
        )


def export(root: Path, weights: Collection[str], name: str, directory: Path) -> list[str]:
    """Returns the files that it leaves in `directory`. PyTorch runs in a process of its own."""
    _log.warning("%s has no ONNX file, so Optimum exports it.", quote(name, 200))
    done = subprocess.run(
        [sys.executable, os.fspath(_SCRIPT), os.fspath(root.absolute()), os.fspath(directory)],
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        cause = (done.stdout.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise InvalidModelError(
            f"Optimum could not export {quote(name, 200)}: {quote(cause, 600)}. Export it yourself, with "
            f"the --task that you need, and compile that:\n{_commands(name)}"
        )
    files, withheld = artifact.files_in(directory), withheld_by(root / file for file in weights)
    for file in files:
        narrow(directory / file, withheld)
    return files


def _commands(name: str) -> str:
    return f"  optimum-cli export onnx --model {shell_words(name)} exported\n  kiln compile exported -o out"
