"""The test vectors in an artifact: which cases ship, with what allowance, and how they are read back."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from pydantic_core import to_json

from kiln.artifact import Artifact
from kiln.base.errors import ArtifactError
from kiln.compiler.check import Checker, Outcome
from kiln.compiler.check.cases.inputs import InPlace
from kiln.compiler.check.judge.compare import NOISE_MARGIN, Allowance, Difference, Scales, Tolerance, sample
from kiln.compiler.check.judge.noise import overwhelms
from kiln.compiler.check.original.reference import Answer, Reference
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.output.portable_check import (
    ALLOWANCES_FILE,
    SAMPLED_FOLDER,
    USUAL_INPUTS_FOLDER,
    VECTORS_FOLDER,
    Vector,
    read_tensors,
    read_vectors_in,
)
from kiln.spec.options import QUANTISED
from kiln.spec.report import Report

_SMALL_VECTOR_BYTES, _LARGEST_VECTOR_BYTES = 1 << 20, 32 << 20
_LARGE_INPUT_BYTES = 8 << 20  # beyond the usual shape
_MOST_WHOLE_VECTORS = 3
_SAMPLED_VALUES, _FEWEST_SAMPLED_VALUES = 1 << 15, 1 << 10  # of an output
_MOST_FULL_SAMPLES = 4  # More outputs than this, as a decoder has, share their values.


def _choose_vectors(checker: Checker, outcome: Outcome | None) -> list[Vector]:
    """A few small cases whole, and a sample of the outputs of the usual and the largest."""
    answers = checker.reference.answers
    sizes = _shippable(checker.reference)
    limit = min(max(min(sizes.values(), default=0), _SMALL_VECTOR_BYTES), _LARGEST_VECTOR_BYTES)
    whole = [number for number, size in sizes.items() if size <= limit][:_MOST_WHOLE_VECTORS]
    first = next(iter(sizes), None)
    # A decoder's large inputs are only a longer cache.
    large = _SMALL_VECTOR_BYTES if find_decoder(checker.graph) else _LARGE_INPUT_BYTES
    fitting = [
        number
        for number in sizes
        if _bytes(answers[number].case.feeds) <= (_LARGEST_VECTOR_BYTES if number == first else large)
    ]
    wanted = [*fitting[:1], *sorted(fitting, key=sizes.__getitem__)[-1:]]
    sampled = [number for number in dict.fromkeys(wanted) if number not in whole]
    noise = outcome.noise if outcome else checker.noise_of_quantising() if sizes else ()

    def vector(folder: str, number: int) -> Vector:
        answer, known = answers[number], noise[number] if noise else {}
        share = min(_MOST_FULL_SAMPLES / len(answer.outputs), 1)
        most = max(int(share * _SAMPLED_VALUES), _FEWEST_SAMPLED_VALUES)
        outputs = {
            name: sample(array, _sampled_shape(array.shape, most)) if number in sampled else array
            for name, array in answer.outputs.items()
        }
        allowances = {
            name: _allowance(array, outputs[name], checker.tolerance_of(name), known.get(name, Difference()))
            for name, array in answer.outputs.items()
        }
        return Vector(Path(folder), answer.case.feeds, outputs, allowances)

    return [
        *(vector(f"{VECTORS_FOLDER}/test_data_set_{nth}", number) for nth, number in enumerate(whole)),
        *(vector(f"{SAMPLED_FOLDER}/sampled_{nth}", number) for nth, number in enumerate(sampled)),
    ]


def _shippable(reference: Reference) -> dict[int, float]:
    """The bytes of each such case. Samples are the caller's data, and random draws do not repeat."""

    def is_evidence(answer: Answer) -> bool:
        case, outputs = answer.case, answer.outputs.values()
        if isinstance(case.feeds, InPlace):  # An ordinary call leaves other values in a cache's unused slots.
            return False
        return not (case.is_sample or case.is_hard or case.label == "empty") and any(a.size for a in outputs)

    return {
        number: size
        for number, answer in enumerate(() if reference.original.is_random else reference.answers)
        if (size := _bytes(answer.case.feeds) + _bytes(answer.outputs)) < math.inf and is_evidence(answer)
    }


def _bytes(tensors: Mapping[str, Any]) -> float:
    return sum(each.nbytes if isinstance(each, np.ndarray) else math.inf for each in tensors.values())


def _sampled_shape(shape: tuple[int, ...], most: int) -> list[int]:
    sizes = list(shape)
    while math.prod(sizes) > most:
        longest = sizes.index(max(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
    return sizes


def _allowance(whole: np.ndarray, kept: np.ndarray, tolerance: Tolerance, noise: Difference) -> Allowance:
    peak = Scales(whole).peak if kept is not whole and whole.dtype.kind == "f" else 0.0
    # Misses come in clusters, so a sample may hold more than its share of them.
    share = min(NOISE_MARGIN * kept.size / max(whole.size, 1), 1)
    inexact, unequal = math.ceil(share * noise.inexact), math.ceil(share * noise.unequal)
    noise = replace(noise, inexact=inexact, unequal=unequal, size=kept.size)
    if overwhelms(noise, kept, tolerance):
        return Allowance(whole.shape, tolerance, peak, is_comparable=False)
    return Allowance(whole.shape, tolerance, peak, noise)


def write_vectors(checker: Checker, outcome: Outcome | None, directory: Path) -> None:
    """With the inputs of the usual shape, if they may ship."""
    for vector in _choose_vectors(checker, outcome):
        _save(vector.feeds, directory / vector.folder, "input")
        _save(vector.outputs, directory / vector.folder, "output")
        fields = {name: asdict(allowance) for name, allowance in vector.allowances.items()}
        (directory / vector.folder / ALLOWANCES_FILE).write_bytes(to_json(fields, inf_nan_mode="strings"))
    for usual in checker.reference.answers[:1]:
        if not usual.case.is_sample and _bytes(usual.case.feeds) <= _LARGEST_VECTOR_BYTES:
            _save(usual.case.feeds, directory / USUAL_INPUTS_FOLDER, "input")


def _save(tensors: Mapping[str, np.ndarray], folder: Path, role: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for position, (name, array) in enumerate(tensors.items()):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"{role}_{position}.pb")


def read_usual_inputs(artifact: Artifact) -> dict[str, np.ndarray] | None:
    return read_tensors((artifact / USUAL_INPUTS_FOLDER).glob("*.pb"), "input") or None


def read_vectors(artifact: Artifact, listed: Iterable[str], report: Report) -> list[Vector]:
    """Only from the files that the manifest lists: no checksum vouches for others."""
    files, kinds = [artifact.directory / path for path in listed], (VECTORS_FOLDER, SAMPLED_FOLDER)
    try:
        found = [
            each for kind in kinds for each in read_vectors_in(artifact / kind, files, Allowance.from_json)
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"The test vectors cannot be read ({error!r}). Upgrade Kiln.") from None
    return [
        replace(each, allowances=each.allowances or _allowances_in_report(report, each.feeds, each.outputs))
        for each in found
    ]


def _allowances_in_report(
    report: Report, feeds: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
) -> dict[str, Allowance]:
    """For an artifact that stores none: the error that the compile found in that output, at that shape."""
    narrow = report.precision  # With int8, the vectors are those of the quantised model.
    tolerance = Tolerance(
        precision=narrow.name if narrow and narrow.nodes and narrow.name not in QUANTISED else "fp32"
    )
    shapes = {name: array.shape for name, array in feeds.items()}
    checks = [check for check in report.checks if check.input_shapes == shapes]
    amplifies = any(warning.code == "amplifies_rounding" for warning in report.warnings)

    def allowance(name: str, array: np.ndarray) -> Allowance:
        error = max((check.output_errors.get(name, 0.0) for check in checks), default=0.0)
        noise = Difference(error, inexact=array.size, size=array.size, excess=math.inf)
        if report.summary.verified != "model" or overwhelms(noise, array, tolerance):
            noise = Difference()
        return Allowance(array.shape, tolerance, noise=noise, is_comparable=not amplifies)

    return {name: allowance(name, array) for name, array in outputs.items()}
