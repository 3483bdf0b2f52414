"""The emitter of one processor's kernels."""

from kiln.compiler.cpu.machine import Machine
from kiln.compiler.tir.emitter import Emitter


class CpuEmitter(Emitter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
