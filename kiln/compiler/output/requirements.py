"""The least that a host needs to run an artifact."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from kiln.artifact import MODEL_FILE, HostRequirements
from kiln.base.versions import package_version
from kiln.compiler.support import nvcc
from kiln.target import Target

# For each release of ONNX Runtime that raised one: the newest IR version, opset and ai.onnx.ml opset.
_RELEASES = {
    "1.17": (9, 20, 4),
    "1.18": (10, 21, 4),
    "1.21": (10, 22, 5),
    "1.23": (11, 23, 5),
    "1.24": (13, 25, 5),
}


def host_requirements(
    targets: Sequence[Target], systems: tuple[str, ...], directory: Path
) -> HostRequirements:
    model = onnx.load(directory / MODEL_FILE, format="protobuf", load_external_data=False)
    onnxruntime = oldest_onnxruntime(model)
    target = targets[0]
    if not target.device.needs_nvcc:
        levels = tuple(each.name for each in targets) if len(targets) > 1 else ()
        return HostRequirements(target=target.name, levels=levels, os=systems, onnxruntime=onnxruntime)
    toolkit = nvcc.toolkit()
    return HostRequirements(
        target=target.name,
        onnxruntime=onnxruntime,
        processor=target.processor,
        cuda_driver=str(toolkit.for_machine_code()) if toolkit else None,
        cuda_driver_for_ptx=str(toolkit) if toolkit else None,
    )


def oldest_onnxruntime(model: onnx.ModelProto) -> str:
    """Past the table, the only release that is known to load the model is the one that checks it."""
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    needs = (model.ir_version, opsets.get("ai.onnx", 0), opsets.get("ai.onnx.ml", 0))
    for release, newest in _RELEASES.items():
        if all(need <= limit for need, limit in zip(needs, newest, strict=True)):
            return release
    return ".".join(package_version("onnxruntime").split(".")[:2])
