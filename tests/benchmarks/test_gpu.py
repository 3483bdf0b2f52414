"""The GPU benchmark's checks, on a tiny model and a real or emulated GPU."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.gpu import bundle, race
from benchmarks.gpu.build import Bundler, compile_unverified
from benchmarks.gpu.bundle import Index, NodeCase, Variant
from benchmarks.gpu.device_code import inspect_ptx, judge_kernels, slow_code
from benchmarks.gpu.originals import write_original
from benchmarks.gpu.values import Check, sanitize
from kiln.spec.report import KernelCall
from tests.support import model
from tests.support.graphs import normal
from tests.support.targets import resolved

pytestmark = pytest.mark.kernels

VARIANT = Variant("minilm", "fp32", 2)


def tiny_original(root):
    graph = """g (int64[b, 5] input_ids) => (float[b, 5, 8] y) {
        e = Gather (table, input_ids)
        y = MatMul (e, w) }"""
    tiny = model(graph, initializers={"w": normal(24, 8), "table": normal(50, 24)})
    return write_original(tiny, {"input_ids": [5]}, root / "minilm", generated=True)


@pytest.mark.usefixtures("needs_nvcc")
def test_the_first_half_reads_the_ptx_that_it_built(tmp_path):
    bundler = Bundler(tmp_path, "cuda-sm_80", Index([tiny_original(tmp_path)], [], []))
    row = bundler.add_variant(VARIANT, {"b": 2})
    assert (bundler.faults, bundler.index.variants) == ([], [VARIANT])
    assert int(row["most registers"]) > 0


@pytest.mark.usefixtures("needs_nvcc")
def test_spills_and_missing_tensor_cores_are_faults(tmp_path):
    loads = "".join(f"ld.volatile.global.f32 f{i}, [p+{4 * i}];\n" for i in range(64))
    stores = "".join(f"st.volatile.global.f32 [p+{4 * i}], f{i};\n" for i in range(64))
    mma = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {f0,f1,f2,f3}, {r,r}, {r}, {f0,f1,f2,f3};"
    entries = "".join(
        f".visible .entry {name}(.param .u64 x) {limit} {{\n.reg .f32 f<64>; .reg .b32 r; .reg .u64 p;\n"
        f"ld.param.u64 p, [x]; ld.global.b32 r, [p];\n{loads}{body}\n{stores}}}\n"
        for name, limit, body in [("good", "", mma), ("plain", "", ""), ("tight", ".maxnreg 32", mma)]
    )
    (tmp_path / "k.ptx").write_text(f".version 8.0\n.target sm_80\n.address_size 64\n{entries}")
    code = inspect_ptx(tmp_path / "k.ptx")

    def faults(kernel, family, precision, attentions=0):
        calls = [KernelCall(kernel=k, family=f, flops=9) for k, f in [("good", "matmul"), (kernel, family)]]
        return " ".join(judge_kernels(calls, code, precision, attentions)[1])

    assert faults("good", "attention", "fp16") == faults("plain", "matmul", "fp32") == ""
    assert faults("tight", "map", "fp16") == ""
    assert "only 50.0%" in faults("plain", "matmul", "fp16")
    assert "only 0.0%" in faults("good", "matmul", "bf16")
    assert "attention does not" in faults("plain", "attention", "fp16")
    assert "0 of 1 attentions" in faults("good", "matmul", "fp16", attentions=1)
    assert "tight spills" in faults("tight", "attention", "fp16")


@pytest.mark.usefixtures("needs_nvcc")
def test_serialised_or_missing_wgmmas_are_faults(tmp_path):
    first, second = (
        f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{f0,f1,f2,f3}}, {left}, p, 1, 1, 1, 0, 0;"
        for left in "pq"
    )
    mma = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {f0,f1,f2,f3}, {r,r}, {r}, {f0,f1,f2,f3};"
    group = "wgmma.fence.sync.aligned; {} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    bodies = {
        "good": group.format(first + second),
        "meddling": group.format(f"{first} add.f32 f0, f0, f1; {second}"),
        "older": mma,
    }
    entries = "".join(
        f".visible .entry {name}(.param .u64 x) {{\n.reg .f32 f<4>; .reg .b32 r; .reg .u64 p, q;\n"
        "ld.param.u64 p, [x]; ld.global.u64 q, [p]; ld.global.b32 r, [p];\n"
        "ld.global.v4.f32 {f0,f1,f2,f3}, [p];\n"
        f"{body}\nst.global.v4.f32 [p], {{f0,f1,f2,f3}};\n}}\n"
        for name, body in bodies.items()
    )
    (tmp_path / "k.ptx").write_text(f".version 8.0\n.target sm_90a\n.address_size 64\n{entries}")
    code = inspect_ptx(tmp_path / "k.ptx")
    (fault,) = slow_code(code)
    assert "serialised the wgmmas of meddling (C75" in fault

    def faults(flops):
        calls = [KernelCall(kernel=k, family="matmul", flops=n) for k, n in [("good", 96), ("older", flops)]]
        return judge_kernels(calls, code, "fp16", has_wgmma=True)[1]

    assert (faults(4), faults(24)) == ([], ["only 80.0% of matmul FLOPs use wgmma"])


def test_the_second_half_passes_right_values_and_fails_wrong_ones(tmp_path, capfd, cuda_device):
    root, archive = tmp_path / "bundle", tmp_path / "bundle.tar.xz"
    root.mkdir()
    original = tiny_original(root)
    table, w = original.read_weights(root)
    feeds = original.feeds(2, seed=7)
    names = {"wrong": 1.01, "right": 1}
    Index([original], [VARIANT], [NodeCase(name, 1e-3, 1e-5) for name in names]).write(root)

    def test(_):
        folder = root / VARIANT.name
        compile_unverified(
            root / "minilm" / bundle.ORIGINAL_FILE, folder, resolved("cuda").name, hints={"b": 2}
        )
        for name, scale in names.items():
            shutil.copytree(folder, root / name)
            expected = {"y": table[feeds["input_ids"]] @ w * np.float32(scale)}
            bundle.save_vectors(root / name / bundle.VECTORS_FILE, feeds, expected)
        bundle.pack(root, archive)
        # Names that are None in sys.modules cannot be imported.
        script = (
            "import runpy, sys; sys.modules.update(dict.fromkeys(['kiln', 'onnx', 'tvm', 'torch']));"
            "runpy.run_module('benchmarks.gpu.race', run_name='__main__')"
        )
        command = [sys.executable, "-c", script, archive, "--pairs", "0", "--profile", "--sanitizers"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 1
        assert "values: 1 of 1 pass\nnode cases: 1 of 2 pass" in done.stdout, done.stderr
        assert "| matmul | 1 |" in done.stdout
        assert done.stderr.startswith("wrong (node cases)")

        checks = [Check(str(folder), [str(root / "right" / bundle.VECTORS_FILE)], 1e-3)]
        (outcome,) = sanitize(checks, ["sh", "-c", '"$@"; echo Invalid write; exit 1', "tool"])
        assert "Invalid write" in outcome.fault

        with (root / "minilm" / bundle.WEIGHTS_FILE).open("r+b") as weights:
            (table * np.float32(1.01)).tofile(weights)
        assert race.main([str(root), "--pairs", "0", "--no-cases", "--sanitizers"]) == 1

    cuda_device(test)
    assert "call 1 is off by" in capfd.readouterr().err
