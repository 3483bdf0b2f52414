"""What the tests of other libraries share. They run without conftest.py, in an environment of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "libraries.md").read_text(encoding="utf-8")
SENTENCES = ["A kiln fires clay.", "The pots will be cool enough to handle by the morning, or so we hope."]
VOICE = "en/en_US/ljspeech/medium"


def run(*command, cwd, **variables):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def lines(heading, language):
    return re.search(rf"^## {heading}\n(?:.*\n)*?```{language}\n((?:.*\n)*?)```", PAGE, re.MULTILINE)[1]


def snapshot(repository, *patterns):
    from huggingface_hub import snapshot_download

    return snapshot_download(repository, allow_patterns=patterns)
