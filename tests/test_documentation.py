"""Each page's examples run in order, in one folder, against a real service."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import kiln
from tests.support import model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(<!-- Not run.*\n)?```(\w*)\n((?:.*\n)*?)```\n")
_USES_KILN = re.compile(r"\bcurl |\bkiln (compile|explain|verify|compare|profile|jobs) ")


def examples(page):
    if page.name == "architecture.md":  # Its blocks are pieces of the compiler's source.
        return []
    blocks = _BLOCK.findall(page.read_text(encoding="utf-8"))
    return [
        (language, code)
        for excuse, language, code in blocks
        if not excuse and (language == "python" or (language == "sh" and _USES_KILN.search(code)))
    ]


@pytest.fixture(scope="module")
def start(service, tmp_path_factory):
    """What a reader has at hand: a model, and from an earlier page its artifact and its job's id."""
    if missing := [tool for tool in ("curl", "jq", "unzip") if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing} must be installed")
    folder, random = tmp_path_factory.mktemp("start"), np.random.default_rng(0)
    text = """g (int64[batch_size, sequence_length] input_ids)
        => (float[batch_size, sequence_length, 8] scores) {
        rows = Gather(table, input_ids)  product = MatMul(rows, weights)  scores = Erf(product) }"""
    weights = {
        "table": random.random((50, 16), np.float32),
        "weights": random.random((16, 8), np.float32) / 8,
    }
    onnx.save(model(text, initializers=weights), folder / "model.onnx")
    (folder / "weights").mkdir()
    (folder / "weights/0.bin").write_bytes(b"stands in for external data")
    (folder / ".curlrc").write_text("fail\n")  # So that an HTTP error fails the example.
    with kiln.Client(str(service.base_url)) as client:
        job = client.compile(folder / "model.onnx", "input_ids:1x128", keep="all")
        job.download(folder / "out")
    return folder, job.id


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(service, start, page, tmp_path):
    ignored = shutil.ignore_patterns("out") if page.name == "README.md" else None
    folder = shutil.copytree(start[0], tmp_path / "reader", ignore=ignored)
    address = service.base_url.netloc.decode()
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CURL_HOME": str(folder),
        "KILN_SERVER": address,  # Its warm worker saves seconds on each compile.
        "ID": start[1],
    }
    for language, code in examples(page):
        # So small a model has no speed-up to rely on.
        script = re.sub(r"(--min-speedup) \S+", r"\1 0.001", code.replace("localhost:8000", address))
        command = [sys.executable, "-c"] if language == "python" else ["bash", "-euo", "pipefail", "-c"]
        result = subprocess.run(
            [*command, script], cwd=folder, env=environment, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, f"{code}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", _BLOCK.sub("", page.read_text("utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
