import subprocess
import sys

import numpy as np
import pytest

from kiln.base.errors import KilnError
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, compile_artifact
from tests.support.networks import convolutional, encoder, recurrent

pytestmark = pytest.mark.kernels

# In a process of its own, which has TVM but not Kiln, and whose thread pool stays out of this one.
USER_PROGRAM = """
import sys
sys.modules["torch"] = None  # TVM would import it, slowly.
import numpy, tvm

main = tvm.relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())["main"]
result = main(*map(tvm.runtime.tensor, numpy.load(sys.argv[2]).values()))
numpy.savez(sys.argv[2], *(each.numpy() for each in ([result] if hasattr(result, "numpy") else result)))
"""


def run_in_tvm(artifact, feeds):
    arrays = artifact.dir.parent / "arrays.npz"
    np.savez(arrays, **feeds)
    command = [sys.executable, "-c", USER_PROGRAM, artifact.dir / "module.so", arrays]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else list(np.load(arrays).values())


@pytest.mark.parametrize("network", [encoder, convolutional, recurrent])
def test_the_module_runs_in_tvms_virtual_machine(tmp_path, network):
    graph, feeds, hints = network()
    artifact = compile_artifact(graph, tmp_path, hints=hints, format="tvm")
    given = feeds[len(feeds) // 2]
    expected = open_session(artifact.original).run(None, given)
    for ours, theirs in zip(run_in_tvm(artifact, given), expected, strict=True):
        assert_equal_values(ours, theirs)
    if network is encoder:
        assert "out of bounds" in run_in_tvm(artifact, given | {"ids": given["ids"] + 50})
        assert "outside the range 1..35" in run_in_tvm(artifact, {k: np.tile(v, 2) for k, v in given.items()})


def test_the_format_needs_the_whole_graph_and_a_cpu(tmp_path):
    with pytest.raises(KilnError, match="in the way"):
        compile_artifact(convolutional()[0], tmp_path, format="tvm", blocklist_ops=["Relu"])
    with pytest.raises(KilnError, match="CPU targets"):
        compile_artifact(convolutional()[0], tmp_path, format="tvm", target="cuda-sm_90", verify=False)
