import os

import pytest

from kiln import target as targets
from kiln.base.errors import InvalidTargetError
from kiln.target import host as probe
from tests.support.targets import resolved, runnable_names

NEHALEM = "fpu sse2 cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3"
HASWELL = f"{NEHALEM} abm avx avx2 bmi1 bmi2 f16c fma movbe xsave"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.fixture
def host(monkeypatch):
    def pretend(machine, cpuinfo):
        monkeypatch.setattr(probe.platform, "machine", lambda: machine)
        monkeypatch.setattr(probe, "_cpuinfo", lambda: cpuinfo)

    return pretend


@pytest.mark.parametrize(
    ("flags", "levels"),
    [
        (SKYLAKE, [4, 3, 2]),
        (f"{HASWELL} avx512f avx512cd", [3, 2]),
        (SKYLAKE.replace(" fma", ""), [2]),
        (NEHALEM, [2]),
    ],
)
def test_cpu_is_the_best_level_with_every_feature(host, flags, levels):
    host("x86_64", {"flags": flags})
    assert runnable_names() == tuple(f"x86-64-v{level}" for level in levels)
    assert resolved("cpu").name == f"x86-64-v{levels[0]}"


def test_an_arm_host(host):
    host("aarch64", {"CPU implementer": "0x41", "CPU part": "0xd0c"})
    assert resolved("cpu").name == "aarch64"
    assert "0xd0c" in targets.processor_name()


def test_a_host_below_every_level_can_still_name_a_target(host):
    host("x86_64", {"flags": "fpu sse2", "model name": "Athlon 64"})
    assert resolved(" ARM64\n").name == "aarch64"
    with pytest.raises(InvalidTargetError, match="Athlon 64"):
        resolved("cpu")


def test_this_host_runs_a_target():
    assert resolved(None).name in targets.LEVELS


@pytest.mark.parametrize(
    ("name", "cause"), [("arch64", "Did you mean 'aarch64'"), ("cuda-sm_61", "one of 75, 80")]
)
def test_a_wrong_target_is_explained(name, cause):
    with pytest.raises(InvalidTargetError, match=cause):
        targets.canonical_target(name)


@pytest.mark.parametrize(
    ("quota", "cores"), [(None, 8), ("max 100000", 8), ("250000 100000", 2), ("1 10", 1)]
)
def test_cores_follow_the_containers_quota(monkeypatch, tmp_path, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(probe, "_CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota + "\n")
    assert targets.core_count() == cores


def test_features_need_not_form_a_ladder(host):
    host("x86_64", {"flags": f"{HASWELL} avx_vnni"})
    assert (resolved("cpu").name, resolved("cpu", "int8").name) == (
        "x86-64-v3",
        "x86-64-v3-vnni",
    )
    host("x86_64", {"flags": f"{SKYLAKE} avx512_vnni"})
    assert runnable_names() == ("x86-64-v4-vnni", "x86-64-v4", "x86-64-v3", "x86-64-v2")


@pytest.mark.parametrize(
    "spelling",
    [
        "x86-64-v4,x86-64-v3",
        " X86_64_v3 , x86-64-v4,",
        '["x86-64-v3", "x86-64-v4"]',
        ["x86-64-v4", "x86-64-v3"],
    ],
)
def test_a_list_of_levels_has_one_form(spelling):
    assert targets.canonical_target(spelling) == "x86-64-v3,x86-64-v4"


@pytest.mark.parametrize("names", ["x86-64-v3,aarch64", "cpu,x86-64-v3", "cuda-sm_80,cuda-sm_90"])
def test_only_one_architectures_levels_go_together(names):
    with pytest.raises(InvalidTargetError, match="cannot go into one artifact"):
        targets.canonical_target(names)
