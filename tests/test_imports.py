import re
import sys
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

CLIENT = tomllib.loads((Path(__file__).parents[1] / "client/pyproject.toml").read_text())
NOT_EVERYWHERE = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tomllib"}  # Windows, or Python 3.10
# What a module of the client imports only once it is known to be installed, or says how to install.
GUARDED = {
    "kiln": ["kiln.runner"],
    "kiln.artifact.gpu_session": ["onnxruntime"],
    "kiln.artifact.hook": ["onnxruntime"],
    "kiln.artifact.loading": ["onnxruntime"],
    "kiln.cli.artifact_commands": ["kiln.compiler"],
    "kiln.cli.compare_command": ["kiln.compiler"],
    "kiln.cli.compile_command": ["kiln.runner"],
    "kiln.cli.explain_command": ["kiln.compiler"],
    "kiln.cli.folder_command": ["kiln.runner"],
    "kiln.cli.service_commands": ["kiln", "kiln_service", "kiln_worker"],
    "kiln.folder.hub": ["huggingface_hub"],
    "kiln.folder.optimum_script": ["optimum", "transformers"],
    "kiln.folder.tokenizer": ["tokenizers", "transformers"],
}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("kiln", "kiln_service", "kiln_worker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 300


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def test_the_client_imports_only_what_its_distribution_has():
    graph = grimp.build_graph("kiln", include_external_packages=True, cache_dir=None)
    paths = CLIENT["tool"]["hatch"]["build"]["hooks"]["custom"]["left-out"]
    left_out = [f"kiln.{path.removesuffix('.py').replace('/', '.')}" for path in paths]
    own = {each for each in graph.modules if is_within(each, ["kiln"]) and not is_within(each, left_out)}
    required = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in CLIENT["project"]["dependencies"]}
    present = own | required | {"google"} | (sys.stdlib_module_names - NOT_EVERYWHERE)  # protobuf is google
    lacking = [
        (module, imported)
        for module in own
        for imported in graph.find_modules_directly_imported_by(module) - present
        if not is_within(imported, GUARDED.get(module, ()))
    ]
    assert "kiln.client" in own
    assert not lacking
