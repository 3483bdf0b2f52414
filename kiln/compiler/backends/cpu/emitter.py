"""The emitter of one processor's kernels."""

from kiln.compiler.backends.cpu.machine import Machine
from kiln.compiler.backends.tir.emitter import Emitter


class CpuEmitter(Emitter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
