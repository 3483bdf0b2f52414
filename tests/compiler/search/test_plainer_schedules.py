"""On Hopper, a partition with a wrong kernel loses wgmma first, and its tensor cores only if it must."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from kiln.compiler.backends import cuda
from tests.support import compile_artifact
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal

pytestmark = pytest.mark.kernels

# Sin parts the two products, and only the first has the fault.
GRAPH = cases(
    "float[64, 64] x",
    "a = MatMul (x, w)",
    "_b = Sin (a)",
    "MatMul (_b, v)",
    w=normal(64, 64) / 16,
    v=normal(64, 16),
)


@pytest.mark.parametrize(
    ("lost", "code", "options"),
    [("wgmma", "mma_sync", {}), ("tensor_cores", "plain_schedule", {"precision_allow": "MatMul"})],
)
def test_a_wrong_kernel_falls_no_further_than_it_must(tmp_path, lost, code, options):
    schedule_program = cuda.schedule_program

    def loses_its_weights(program, tuning):
        schedule = schedule_program(program, tuning)
        has_wgmma = any(call.kernel.needs_its_level for call in schedule.calls)
        has_mma = any(buffer.dtype == "float16" for buffer in schedule.constants)
        zeros = {buffer: lambda pack=pack: 0 * pack() for buffer, pack in schedule.constants.items()}
        is_wrong = "a" in program.outputs and (has_wgmma if lost == "wgmma" else has_mma)
        return replace(schedule, constants=zeros) if is_wrong else schedule

    def test(_):
        with patch.object(cuda, "schedule_program", loses_its_weights):
            artifact = compile_artifact(
                GRAPH, tmp_path, target="cuda", precision="fp16", blocklist_ops="Sin", **options
            )
        report = artifact.report
        [repair] = report.repairs
        assert ([node.position for node in repair.nodes], repair.disabled_pass) == ([0], lost)
        assert [each.code for each in report.warnings if each.code != "raced_cpu_only"] == [code]
        assert [node.op_type for node in report.fallback_nodes] == ["Sin"]
        assert len(report.precision.nodes) == 2, "neither product went back to fp32"
        assert report.summary.verified == "model"
        assert b"sm_90a" in (artifact.dir / "kernels.so").read_bytes(), "the other partition keeps wgmma"

    emulated(tmp_path, test, architecture=90)
