"""Fresh virtual environments, filled from the package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], cwd=ROOT, check=True)


def environment(folder, *installs):
    """Make a virtual environment, run each `pip install` in it, and return its folder of commands."""
    uv("venv", "--python", sys.executable, folder)
    for arguments in installs:
        install(folder / "bin", *arguments)
    return folder / "bin"


def install(commands, *arguments):
    uv("pip", "install", "--python", commands / "python", "--constraint", "constraints.txt", *arguments)


def find_python(version, folder):
    """For uv's --python: one that this host has, or conda-forge's in `folder`, or else one to download."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for request in (version, *pyenv.glob(f"versions/{version}.*/bin/python")):
        command = [sys.executable, "-m", "uv", "python", "find", "--no-project", request]
        if (found := subprocess.run(command, capture_output=True, text=True)).returncode == 0:
            return Path(found.stdout.strip())
    if not shutil.which("micromamba"):
        return version
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix", folder]
    subprocess.run([*create, f"python={version}"], check=True)
    return folder / "bin/python"
