"""Looks into a file without parsing it, as where it was sent in place of a model, weights or a sample."""

import re
from pathlib import Path

_EXPORT = "export the model to ONNX"
_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"PK\x03\x04": f"a zip archive, as PyTorch checkpoints are; unpack it, or {_EXPORT}",
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    rb"BZh[1-9]1AY": "compressed with bzip2; unpack it first",
    rb"\xfd7zXZ\x00": "compressed with xz; unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    rb".{257}ustar": "a tar archive; unpack it first",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format; send the .onnx file that it was converted from",
    rb".{4}TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb".{4}\x00{4}\{\s*\"": f"a safetensors file, which has weights but no graph; {_EXPORT}",
    rb"GGUF": f"a GGUF file, which has weights but no graph; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, as Keras saves; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, which Kiln never opens; {_EXPORT}",
    rb"\x93NUMPY": "a single array in NumPy's .npy format",
    rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head))": (
        "an HTML page; download the file itself, and not the page about it"
    ),
}
_LONGEST_POINTER = 1024
_CHUNK = 1 << 20


def file_kind(path: Path) -> str:
    """A sentence, or "" for no kind that is known."""
    with path.open("rb") as file:
        start = file.read(512)
    return next(
        (f"It is {kind}." for pattern, kind in _KINDS.items() if re.match(pattern, start, re.DOTALL)), ""
    )


def is_lfs_pointer(path: Path) -> bool:
    return path.stat().st_size < _LONGEST_POINTER and "LFS" in file_kind(path)


def contains(path: Path, needle: bytes) -> bool:
    """Without parsing a model, which takes twice its size in memory."""
    with path.open("rb") as file:
        window = b""
        while chunk := file.read(_CHUNK):
            window = window[-len(needle) :] + chunk
            if needle in window:
                return True
    return False
