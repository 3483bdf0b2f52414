"""A target as a record. Callers ask it, or its device, what it can do."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass, replace

from typing_extensions import Self

from kiln.target.features import LEVELS, NEON, SSE4, WGMMA, Feature

_CUDA_PREFIX = "cuda-sm_"
_HOPPER = 90

LINUX, WINDOWS = "linux", "windows"  # the systems, as the option `os` names them


@dataclass(frozen=True)
class Device:
    name: str  # also the target that stands for this host's own
    provider: str  # of ONNX Runtime, for the baseline in a race
    has_own_memory: bool = False  # weights and tensors are copied to it
    has_tensor_cores: bool = False
    needs_nvcc: bool = False
    replays_graphs: bool = False  # the second call at a shape takes another path than the first
    keeps_faults: bool = False  # after a kernel's fault, only a new process can use it
    stops_at_deadline: bool = False
    runs_tvm_modules: bool = False


CPU = Device("cpu", "CPUExecutionProvider", stops_at_deadline=True, runs_tvm_modules=True)
CUDA = Device(
    "cuda",
    "CUDAExecutionProvider",
    has_own_memory=True,
    has_tensor_cores=True,
    needs_nvcc=True,
    replays_graphs=True,
    keeps_faults=True,
)


@dataclass(frozen=True)
class Target:
    """One level of a processor, or one architecture of GPU. `cpu` and `cuda` wait for a host to say which."""

    name: str
    device: Device = CPU
    features: tuple[Feature, ...] = ()
    architecture: int = 0  # of a GPU: 90 for sm_90
    os: str = LINUX

    def __str__(self) -> str:
        return self.name

    @classmethod
    def named(cls, name: str) -> Self:
        """From a canonical name. One that only a later release knows gives a target that no host runs."""
        number = name.removeprefix(_CUDA_PREFIX)
        if name.startswith(_CUDA_PREFIX) and number.isdecimal():
            return cls.of_gpu(int(number))
        return cls(name, CUDA) if name == CUDA.name else cls(name, CPU, LEVELS.get(name, ()))

    @classmethod
    def of_gpu(cls, architecture: int) -> Self:
        return cls(f"{_CUDA_PREFIX}{architecture}", CUDA, architecture=architecture)

    @property
    def is_resolved(self) -> bool:
        return self.name != self.device.name

    @property
    def levels(self) -> tuple[Self, ...]:
        """What a library holds for it, the best last. Code for `sm_90a` runs on Hopper alone."""
        if self.architecture != _HOPPER or self.has_wgmma:
            return (self,)
        return self, replace(self, name=f"{self.name}a", features=(WGMMA,))

    @property
    def has_wgmma(self) -> bool:
        return WGMMA in self.features

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start before the last has ended, by programmatic dependent launch."""
        return self.architecture >= _HOPPER

    @property
    def nvcc_architecture(self) -> str:
        return f"sm_{self.architecture}{'a' * self.has_wgmma}"

    @property
    def processor(self) -> str:
        """What runs the library's own code. For a GPU, that is the kind of processor which builds it."""
        return (
            "aarch64" if NEON in self.features else "x86_64" if SSE4 in self.features else platform.machine()
        )

    @property
    def triple(self) -> str:
        return f"{self.processor}-{self.os}-gnu"

    @property
    def llvm_triple(self) -> str:
        """LLVM takes the second part for a vendor, and writes ELF unless the third is Windows."""
        return f"{self.processor}-pc-{self.os}-gnu" if self.os == WINDOWS else self.triple

    def on(self, os: str) -> Self:
        return replace(self, os=os)

    @property
    def converts_float16(self) -> bool:
        return self.features != (SSE4,)

    @property
    def has_byte_dot(self) -> bool:
        """Whether it sums products of bytes without saturating."""
        return self.device.has_tensor_cores or any(each.dot_products == "int8" for each in self.features)


def targets_in(names: str) -> tuple[Target, ...]:
    """Those of a canonical target, which may list several levels. The best is last."""
    return tuple(map(Target.named, names.split(",")))


def joined_name(targets: Iterable[Target]) -> str:
    """The canonical target of an artifact with these."""
    return ",".join(target.name for target in best_last(targets))


def best_last(targets: Iterable[Target]) -> list[Target]:
    ranks = {level: rank for rank, level in enumerate(LEVELS)}
    return sorted(set(targets), key=lambda target: ranks.get(target.name, len(target.features)))
