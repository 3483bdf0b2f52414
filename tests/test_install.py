"""Kiln installed outside the checkout. These need the package index; `make test-install` runs them."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import ROOT, environment, uv
from tests.support.service import (
    HINTS,
    assert_compiled_and_right,
    assert_job_gives_right_artifact,
    running,
    serving,
    submit,
)

pytestmark = pytest.mark.install

PAGE = ROOT / "service/kiln_service/page"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder)  # By way of the source distribution, which is thereby checked too.
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory, wheel):
    return environment(tmp_path_factory.mktemp("wheel") / "venv", [wheel])


@pytest.fixture
def from_git(tmp_path):
    return environment(tmp_path / "venv", [f"onnx-kiln @ git+{ROOT.as_uri()}"])


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_serve_and_compile_work(request, source, model, tmp_path):
    kiln = request.getfixturevalue(source) / "kiln"
    command = [kiln, "compile", model, "--shapes", HINTS, "--keep", "all", "-o", "local"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_compiled_and_right(tmp_path / "local")
    with serving([kiln, "serve"], tmp_path / "serve.log") as (_, http):
        assert_job_gives_right_artifact(http, submit(http, model), tmp_path)


def test_an_api_without_tvm_and_a_worker_run_a_job_over_redis(wheel, from_wheel, redis_url, model, tmp_path):
    slim = environment(tmp_path / "api-venv", ["--group", "api"], ["--no-deps", wheel])
    for module in ("tvm", "onnx", "numpy"):
        probe = subprocess.run([slim / "python", "-c", f"import {module}"], capture_output=True, text=True)
        assert f"No module named '{module}'" in probe.stderr
    shared = {
        "KILN_BROKER_URL": redis_url,
        "KILN_DATABASE_URL": f"sqlite:///{tmp_path}/jobs.db",
        "KILN_STORAGE_URL": str(tmp_path / "blobs"),
    }
    with (
        running([from_wheel / "kiln", "worker"], tmp_path / "worker.log", **shared),
        serving([slim / "kiln", "api"], tmp_path / "api.log", **shared) as (_, http),
    ):
        assert_job_gives_right_artifact(http, submit(http, model), tmp_path)
        page_files = (path.relative_to(PAGE.parent) for path in PAGE.rglob("*.*"))
        for path in ("", "docs", "docs/assets/swagger-ui-bundle.js", *page_files):
            assert http.get(f"/{path}").status_code == 200, path


PROVIDER_EXTRAS = "[cuda,cudnn]"
INSTALLED_RUNTIME = """if True:
    import json, onnxruntime
    from importlib import metadata
    from kiln.compiler.frontend.ort.sessions import has_provider
    from kiln.target import CUDA
    from kiln.compiler.support.nvcc import find_nvcc
    extras = metadata.metadata("onnxruntime-gpu").get_all("Provides-Extra")
    builds = sorted(set(metadata.packages_distributions()["onnxruntime"]))
    print(json.dumps([builds, extras, has_provider(CUDA), str(find_nvcc())]))
"""


def documented_gpu_install(wheel, _):
    (script,) = re.findall(r"```sh\n(pip install [^`]*)```", (ROOT / "docs/targets.md").read_text())
    return script.replace("'.[cuda]'", f"'{wheel}[cuda]'")


def gpu_images_install(wheel, folder):
    stage = (ROOT / "docker/Dockerfile").read_text().partition("AS gpu-worker")[2]
    (script,) = re.findall(r"^RUN (pip .*)", stage.replace("\\\n", ""), re.M)
    for file in (wheel, ROOT / "constraints.txt"):
        shutil.copy(file, folder)
    return script.replace("/install/", f"{folder}/")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the GPU install is checked on x86-64")
@pytest.mark.parametrize("install", [documented_gpu_install, gpu_images_install])
def test_a_gpu_install_ends_with_onnxruntime_gpu_alone(install, wheel, model, tmp_path):
    commands, script = environment(tmp_path / "venv"), install(wheel, tmp_path)
    assert f"onnxruntime-gpu{PROVIDER_EXTRAS}" in script
    # Those extras are gigabytes, so they are only checked to exist. uv stands in for pip, as it is quicker.
    script = f'pip() {{ "{sys.executable}" -m uv --quiet pip "$@" --python "{commands}/python"; }}\n' + script
    subprocess.run(
        ["bash", "-euc", script.replace(PROVIDER_EXTRAS, "")],
        env=os.environ | {"UV_CONSTRAINT": str(ROOT / "constraints.txt")},
        check=True,
    )
    probe = subprocess.check_output([commands / "python", "-c", INSTALLED_RUNTIME], cwd=tmp_path)
    builds, extras, has_provider, nvcc = json.loads(probe)
    assert (builds, has_provider) == (["onnxruntime-gpu"], True)
    assert {"cuda", "cudnn"} <= set(extras)
    assert Path(nvcc).is_relative_to(commands.parent)
    command = [commands / "kiln", "compile", model, "--shapes", HINTS, "--keep", "all", "-o", "local"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_compiled_and_right(tmp_path / "local")
