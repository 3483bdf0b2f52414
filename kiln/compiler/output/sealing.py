"""Turn a build that has passed into the artifact: gather its files, and add the report and the manifest."""

import shutil
from pathlib import Path

from kiln import artifact
from kiln.base.versions import package_version
from kiln.compiler.check.judge import compare
from kiln.compiler.frontend.listings import DEBUG_FOLDER
from kiln.compiler.ir import dims
from kiln.compiler.output import portable_check
from kiln.compiler.output.report_warnings import CPU_PROVIDER_ONLY
from kiln.compiler.output.requirements import host_requirements
from kiln.compiler.output.triton import triton_config
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest

_TOOLS = ("onnx-kiln", "apache-tvm", "onnx", "onnxruntime", "ziglang")
_HOOK = Path(artifact.__file__).with_name("hook.py")


def gather(built: Built, directory: Path, name: str | None) -> None:
    """Move the files that ship into `directory`, leaving behind the models that checking derived."""
    directory.mkdir()
    for file in (artifact.MODEL_FILE, artifact.LIBRARY_FILE, DEBUG_FOLDER):
        if (built.directory / file).exists():
            (built.directory / file).rename(directory / file)
    if (data := built.directory / artifact.named(artifact.DATA_FILE, name)).exists():
        data.rename(directory / artifact.DATA_FILE)  # The model knows it by the name that `seal` gives back.


def add_portable_check(directory: Path) -> None:
    """A GPU host seldom has Kiln, so the artifact brings what replays its test vectors."""
    shutil.copyfile(portable_check.__file__, directory / "check.py")
    shutil.copyfile(compare.__file__, directory / "compare.py")


def seal(
    builder: ArtifactBuilder,
    report: Report,
    directory: Path,
    out_dir: Path,
    source: Path,
    request: CompileRequest,
) -> None:
    """`source` and `request` are the caller's own, and not what the compile made of them."""
    from kiln.compiler.link.toolchain import native_hook  # Its package imports TVM.

    graph, name = builder.graph, builder.options.name or artifact.DEFAULT_NAME
    requires = host_requirements(builder.targets, builder.options.os, directory)
    if report.partitions and all(warning.code != CPU_PROVIDER_ONLY for warning in report.warnings):
        providers = dict.fromkeys((builder.target.device.provider, *requires.providers))
        requires = requires.model_copy(update={"providers": tuple(providers)})
    shape_ranges = {
        symbol.name: artifact.ShapeRange(
            min=symbol.low,
            opt=graph.usual[symbol],
            max=symbol.high if symbol.high < dims.LARGEST_SIZE else None,
            multiple=symbol.step,
        )
        for symbol in graph.input_symbols
    }
    (directory / artifact.REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    shutil.copyfile(_HOOK, directory / artifact.HOOK_FILE)
    shutil.copyfile(native_hook(builder.target), directory / artifact.NATIVE_HOOK_FILE)
    if config := triton_config(graph, report):
        (directory / artifact.TRITON_FILE).write_text(config, encoding="utf-8")
    for path in sorted(directory.iterdir()):
        path.rename(directory / artifact.named(path.name, name))
    tools = {tool: package_version(tool) for tool in _TOOLS}
    artifact.write_manifest(
        directory,
        requires=requires,
        tools=tools,
        shape_ranges=shape_ranges,
        name=name,
        source=source,
        request=request,
    )
    artifact.install(directory, out_dir, name)
