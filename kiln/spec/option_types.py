"""The types of options' values, and the other spellings that each accepts."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kiln.base.file_names import is_artifact_name
from kiln.spec.hints import CONTROL_CHARACTER, MAX_SIZE
from kiln.target.record import LINUX, WINDOWS

_HIGHEST_RANK = 8
_PRECISION_SPELLINGS = {
    "fp32": ("f32", "float32", "float", "single"),
    "tf32": ("tfloat32", "tensorfloat32"),
    "fp16": ("f16", "float16", "half"),
    "bf16": ("bfloat16",),
    "int8": ("i8", "qint8"),
    "int4": ("i4", "q4"),
}
_SYSTEM_SPELLINGS = {LINUX: (), WINDOWS: ("win", "win32", "win64")}


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


def printable(text: str) -> str:
    if CONTROL_CHARACTER.search(text):
        raise ValueError("it must be one line of text without control characters")
    return text


def lowercase(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _canonical(spellings: Mapping[str, tuple[str, ...]], value: object) -> object:
    name = lowercase(value)
    return next((known for known, others in spellings.items() if name in others), name)


def canonical_precision(value: object) -> object:
    return _canonical(_PRECISION_SPELLINGS, value)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | Mapping) else value


def _comma_separated(value: object) -> object:
    """Split "Conv, Relu". Only for fixed words: a node's or tensor's name may hold a comma."""
    items = as_list(value)
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return items
    return [word.strip() for item in items for word in item.split(",") if word.strip()]


def _systems(value: object) -> object:
    """Linux is always among them, as the checks run on its library."""
    if not isinstance(words := _comma_separated(value), list):
        return words
    names = [_canonical(_SYSTEM_SPELLINGS, word) for word in words]
    if not all(name in list(_SYSTEM_SPELLINGS) for name in names):
        raise ValueError(f'Kiln builds for "{LINUX}" and "{WINDOWS}"')
    return [system for system in _SYSTEM_SPELLINGS if system in (LINUX, *names)]


def _node(value: object) -> str | int:
    if isinstance(value, str) and value:
        return printable(value)
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    raise ValueError('each item is a node\'s name, its position from 0, or a range such as "0-50"')


def _artifact_name(text: str) -> str:
    name = text.strip().removesuffix(".onnx")
    if not is_artifact_name(name):
        raise ValueError("it must be a file's name of up to 200 bytes, with no slash and no leading dot")
    return name


def as_assignments(value: object) -> object:
    """Read ["sr=16000", "flag=true"] as a mapping. An item may also be a JSON object."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    found: dict[str, object] = {}
    for item in items:
        name, _, text = item.rpartition("=")
        try:
            found |= (
                json.loads(item)
                if item.lstrip().startswith("{")
                else {name.strip(): json.loads(text.lower())}
            )
        except (ValueError, RecursionError):
            found[""] = None
    if "" in found:
        raise ValueError('it takes inputs with their values, as in {"sr": 16000} or sr=16000')
    return found


def _numbers(value: object, depth: int = 0) -> object:
    if isinstance(value, list | tuple) and depth < _HIGHEST_RANK:
        return [_numbers(item, depth + 1) for item in value]
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError("each value is a number, true or false, or nested lists of them")


Number = BeforeValidator(_not_boolean)
Name = Annotated[str, Field(min_length=1), AfterValidator(printable)]
ArtifactName = Annotated[str, AfterValidator(_artifact_name)]
NodeRef = Annotated[str | int, BeforeValidator(_node)]
Size = Annotated[int, Field(ge=0, le=MAX_SIZE), Number]
Count = Annotated[int, Field(ge=1, le=MAX_SIZE), Number]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
Profile = Annotated[dict[Name, Size], AfterValidator(lambda sizes: dict(sorted(sizes.items())))]
Constants = Annotated[
    dict[Name, Annotated[Any, AfterValidator(_numbers)]],
    BeforeValidator(as_assignments),
    AfterValidator(lambda values: dict(sorted(values.items()))),
]
Systems = Annotated[tuple[Literal["linux", "windows"], ...], BeforeValidator(_systems)]
Words = Annotated[tuple[Name, ...], BeforeValidator(_comma_separated)]
