"""Reads what nvcc's optimiser made of the kernels, which the emulator cannot show."""

import os
import re
import uuid
from dataclasses import dataclass
from unittest.mock import patch

_INSTRUCTION = re.compile(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]*)\s+([^;]*);", re.MULTILINE)
_CARRIES_ADDRESS = ("add.", "cvta.", "mad.", "mov.", "selp.", "sub.")
SHARED = "shared memory"


@dataclass(frozen=True)
class Access:
    opcode: str
    buffers: frozenset = frozenset()  # the kernel's parameters that the address may lie in, or SHARED


def ptx_of(build, folder):
    """Of the kernels that `build` hands to nvcc. With flags of their own, they cannot come from the cache."""
    with patch.dict(os.environ, NVCC_APPEND_FLAGS=f"--keep --keep-dir {folder} -DRUN={uuid.uuid4().int}"):
        build()
    return "\n".join(path.read_text() for path in sorted(folder.glob("*.ptx")))


def kernels_in(ptx):
    """For each kernel, its loads, stores and barriers in order."""
    _, *parts = re.split(r"\.entry (\w+)", ptx)
    return {name: _accesses(body) for name, body in zip(parts[::2], parts[1::2], strict=True)}


def _accesses(body):
    instructions, origins, accesses = _INSTRUCTION.findall(body), {}, []

    def origin(text):
        return frozenset().union(*(origins.get(name, ()) for name in re.findall(r"%rd\d+", text)))

    for opcode, operands in 2 * instructions:  # Twice, for the addresses that loops carry.
        target, _, sources = operands.partition(",")
        if opcode.startswith("ld.param"):
            origins[target] = frozenset(re.findall(r"param_\d+", sources))
        elif opcode.startswith(_CARRIES_ADDRESS):
            # A product is an offset. Only what it is added to can be a pointer.
            origins[target] = origin(target) | origin(sources.split(",")[-1] if "mad" in opcode else sources)
    for opcode, operands in instructions:
        if opcode.startswith(("bar.", "barrier.")):
            accesses.append(Access("barrier"))
        elif opcode.startswith(("ld.shared", "ldmatrix", "st.shared", "cp.async.cg")):
            accesses.append(Access("st.shared" if opcode.startswith("cp") else opcode, frozenset([SHARED])))
        elif opcode.startswith(("ld.", "st.")) and not opcode.startswith(("param", "local"), 3):
            accesses.append(Access(opcode, origin(re.search(r"\[.*\]", operands)[0])))
    return accesses


def unordered_loads(accesses):
    """Loads of what the kernel stores, with no barrier between them and that store, as (buffer, opcode).

    One stage writes each buffer in global memory, so its last store counts. Stages take turns with
    shared memory, so there the first counts.
    """
    found = []
    for buffer in {buffer for each in accesses for buffer in each.buffers}:
        own = [(n, each.opcode) for n, each in enumerate(accesses) if buffer in each.buffers]
        if stores := [n for n, opcode in own if opcode.startswith("st")]:
            store = stores[0 if buffer == SHARED else -1]
            barriers = (n for n in range(store, len(accesses)) if accesses[n].opcode == "barrier")
            barrier = next(barriers, len(accesses))
            # ld.global.nc reads through a cache that no store updates.
            loads = [
                opcode for n, opcode in own if opcode.startswith("ld") and (n < barrier or ".nc" in opcode)
            ]
            found += [(buffer, opcode) for opcode in loads]
    return found
