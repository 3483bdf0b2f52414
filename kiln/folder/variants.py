"""Choosing among a folder's models. Hubs keep each in several precisions, as model.onnx and model_q4.onnx."""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from kiln.base.errors import InvalidModelError, InvalidRequestError, did_you_mean, quote

PLAIN = "default"

_PRECISION = r"(?:b?f|fp)(?:8|16|32)|(?:q?u?int\d+|q[2-8])(?:f16)?|bnb\d|quantized|optimized"
# These are also ordinary words, as in vae_quant_conv.
_VAGUE = r"quant|opt|o\d|q\d+"
_DETAIL = (
    r"avx\d*|vnni|amx|arm64|cpu|gpu|cuda|dml|webgpu|static|dynamic|qdq|qoperator|rtn|awq|gptq|hqq|a?sym|mixed"
    r"|per[_-]?(?:channel|tensor)|(?:block|level)[_-]?\d+|acc"
)
_MORE = rf"(?:[_.-](?:{_PRECISION}|{_VAGUE}|{_DETAIL}))*"
# Any other word names a part, as in whisper_fp32_encoder, and so stays in the model's name.
_AT_THE_END = re.compile(rf"(?<=.)[_.-]((?:{_PRECISION}|{_VAGUE}){_MORE})$", re.IGNORECASE)
_BEFORE_A_PART = re.compile(rf"(?<=.)[_.-]((?:{_PRECISION}){_MORE})(?=[_.-])", re.IGNORECASE)


def choose_models(
    files: Iterable[str], variant: str | None, only: Sequence[str], named: Collection[str] = ()
) -> list[str]:
    """One file for each model. A model without that variant gives its plain file, and those that a config
    has `named`.
    """
    models = sorted(file for file in files if file.endswith(".onnx"))
    if not models:
        raise InvalidModelError(
            "The folder has no .onnx file. Export the model to ONNX, as with optimum-cli."
        )
    for pattern in only:
        if not any(_matches(file, pattern) for file in models):
            raise InvalidRequestError(
                f"No model matches {quote(pattern)}. The folder has {quote(models, 600)}."
            )
    wanted = _spelled(variant or PLAIN)
    families: dict[str, dict[str, str]] = {}
    for file in models:
        if not only or any(_matches(file, pattern) for pattern in only):
            base, kind = _split(file, wanted)
            families.setdefault(file if kind in families.get(base, ()) else base, {})[kind] = file
    known = sorted({kind for family in families.values() for kind in family})
    if variant and wanted not in known:
        advice = did_you_mean(wanted, known)
        raise InvalidRequestError(
            f"No model has the variant {quote(variant)}.{advice} Choose from {quote(known, 400)}."
        )
    chosen = set()
    for base, family in families.items():
        needed = [] if variant and wanted in family else [file for file in family.values() if file in named]
        if not needed or PLAIN in family:
            chosen.add(_choose(base, family, wanted))
        chosen.update(needed)
    return sorted(chosen)


def stand_in(file: str, chosen: Iterable[str], variant: str | None) -> str | None:
    """The variant that was chosen in the file's place."""
    wanted = _spelled(variant or PLAIN)
    return next((each for each in chosen if _split(each, wanted) == (_split(file)[0], wanted)), None)


def _choose(base: str, family: dict[str, str], wanted: str) -> str:
    if chosen := family.get(wanted) or family.get(PLAIN) or family.get("fp32"):
        return chosen
    if len(family) == 1:
        return next(iter(family.values()))
    raise InvalidRequestError(f"{quote(base, 200)} comes as {quote(sorted(family), 400)}. Choose a variant.")


def _split(file: str, wanted: str = PLAIN) -> tuple[str, str]:
    """The model's path without its variant, and that. The `wanted` one may end in words of its own."""
    path = PurePosixPath(file)
    patterns = [_AT_THE_END, _BEFORE_A_PART]
    if re.match(rf"(?:{_PRECISION}|{_VAGUE})[_.-]", wanted):
        patterns.insert(0, re.compile(rf"(?<=.)[_.-]({re.escape(wanted)})$", re.IGNORECASE))
    for pattern in patterns:
        if found := pattern.search(path.stem):
            return str(path.parent / (path.stem[: found.start()] + path.stem[found.end() :])), found[
                1
            ].lower()
    return str(path.with_suffix("")), PLAIN


def _spelled(variant: str) -> str:
    """From q4, _q4, Q4 or model_q4.onnx."""
    text = variant.strip()
    kind = _split(f"{text.removesuffix('.onnx')}.onnx")[1]
    is_whole_name = text.endswith(".onnx") or (kind != PLAIN and _split(f"model_{text}.onnx")[1] == kind)
    return kind if is_whole_name else text.lstrip("_.-").lower()


def _matches(file: str, pattern: str) -> bool:
    path = PurePosixPath(file)
    return any(
        fnmatchcase(name, pattern.strip())
        for name in (file, path.name, path.stem, PurePosixPath(_split(file)[0]).name)
    )
