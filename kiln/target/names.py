"""Reads a target as people type it."""

import re
from collections.abc import Sequence

from kiln.base.errors import InvalidTargetError, did_you_mean, quote
from kiln.target.features import GPU_ARCHITECTURES, LEVELS
from kiln.target.record import CPU, CUDA, Target, joined_name

DEFAULT_TARGET = CPU.name
TARGETS = (DEFAULT_TARGET, *LEVELS, CUDA.name)


def canonical_target(name: str | Sequence[str] | None) -> str:
    """Check a target without asking this host, so `cpu` stays `cpu`. Several levels are joined by commas."""
    text = name if isinstance(name, str) else ",".join(name or ())
    names = {_canonical_name(word) for word in re.findall(r"""[^\s,;\[\]"'\u2018-\u201e]+""", text)}
    if len(names) <= 1:
        return next(iter(names), DEFAULT_TARGET)
    targets = set(map(Target.named, names))
    if not names <= LEVELS.keys() or len({target.processor for target in targets}) > 1:
        raise InvalidTargetError(
            f"{quote(text)} cannot go into one artifact. List only levels of x86-64, as in "
            "x86-64-v3,x86-64-v4-vnni, or only levels of aarch64."
        )
    return joined_name(targets)


def _canonical_name(name: str) -> str:
    spelled = name.lower().replace("_", "-")
    if spelled == "arm64":
        return "aarch64"
    if spelled in TARGETS:
        return spelled
    if gpu := re.fullmatch(r"cuda-sm-?([1-9][0-9]{1,2})", spelled):
        # Later numbers pass, for a later nvcc.
        if int(gpu[1]) not in GPU_ARCHITECTURES and int(gpu[1]) < GPU_ARCHITECTURES[-1]:
            known = ", ".join(map(str, GPU_ARCHITECTURES))
            raise InvalidTargetError(
                f"nvcc does not build for {quote(name)}. In cuda-sm_NN, NN is one of {known}."
            )
        return Target.of_gpu(int(gpu[1])).name
    choices = f"Choose one of {', '.join(TARGETS)}, or cuda-sm_NN, such as cuda-sm_90."
    raise InvalidTargetError(f"Unknown target {quote(name)}.{did_you_mean(spelled, TARGETS)} {choices}")
