"""ONNX Runtime's Windows build, from a file that a setting names, or else from the package index."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from kiln.base.versions import package_version
from kiln.compiler.support.cache import cache_dir
from kiln.compiler.support.wine import WineError

SETTING = "KILN_WINDOWS_ONNXRUNTIME"

_MEMBER = "onnxruntime/capi/onnxruntime.dll"
_DOWNLOAD_SECONDS = 120
_ADVICE = f"Set {SETTING} to onnxruntime.dll, or to its wheel for win_amd64"


def library(scratch: Path) -> Path:
    """onnxruntime.dll, which may be unpacked into `scratch`."""
    source = locate()
    try:
        if source.suffix.lower() == ".dll":
            return source.resolve(strict=True)
        with zipfile.ZipFile(source) as wheel:
            return Path(wheel.extract(_MEMBER, scratch))
    except Exception as error:  # Damage can surface as almost any error of zipfile's or of a decompressor's.
        if not os.environ.get(SETTING):
            source.unlink(missing_ok=True)  # The next compile downloads it again.
        raise WineError(
            f"{source.name} gives no onnxruntime.dll ({type(error).__name__}). {_ADVICE}"
        ) from None


def locate() -> Path:
    """The DLL or its wheel. The first call without the setting downloads this host's release."""
    if named := os.environ.get(SETTING):
        return Path(named).expanduser()
    release = package_version("onnxruntime")
    wheel = cache_dir() / "windows" / f"onnxruntime-{release}.whl"
    if not wheel.is_file():
        wheel.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
            shutil.move(_download(f"onnxruntime=={release}", Path(folder)), wheel)
    return wheel


def _download(requirement: str, folder: Path) -> Path:
    only_the_wheel = ("--no-deps", "--only-binary=:all:", "--platform=win_amd64")
    command = [sys.executable, "-m", "pip", "download", *only_the_wheel, "--dest", str(folder), requirement]
    try:
        subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DOWNLOAD_SECONDS, check=True
        )
    except subprocess.SubprocessError:  # pip's own words may hold the index's password.
        raise WineError(f"pip cannot download {requirement} for Windows. {_ADVICE}") from None
    return next(folder.glob("*.whl"))
