"""Choosing among a folder's models. Hubs keep each in several precisions, as model.onnx and model_q4.onnx."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from kiln.base.errors import InvalidModelError, InvalidRequestError, did_you_mean, quote

PLAIN = "default"

_VARIANT = re.compile(
    r"(?P<base>.+?)[_.-](?P<variant>(?:(?:b?f|fp)(?:8|16|32)|q?u?int\d+|q\d+(?:f16)?|bnb\d|o\d|quant(?:ized)?|opt(?:imized)?)"
    r"(?:[_.-].*)?)",
    re.IGNORECASE,
)


def choose_models(files: Iterable[str], variant: str | None, only: Sequence[str]) -> list[str]:
    """One file for each model. A model without that variant gives its plain file."""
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
    families: dict[str, dict[str, str]] = {}
    for file in models:
        if not only or any(_matches(file, pattern) for pattern in only):
            base, kind = _split(file)
            families.setdefault(base, {})[kind] = file
    wanted = _spelled(variant or PLAIN)
    known = sorted({kind for family in families.values() for kind in family})
    if variant and wanted not in known:
        advice = did_you_mean(wanted, known)
        raise InvalidRequestError(
            f"No model has the variant {quote(variant)}.{advice} Choose from {quote(known, 400)}."
        )
    return [_choose(base, family, wanted) for base, family in families.items()]


def _choose(base: str, family: dict[str, str], wanted: str) -> str:
    if chosen := family.get(wanted) or family.get(PLAIN):
        return chosen
    if len(family) == 1:
        return next(iter(family.values()))
    raise InvalidRequestError(f"{quote(base, 200)} comes as {quote(sorted(family), 400)}. Choose a variant.")


def _split(file: str) -> tuple[str, str]:
    path = PurePosixPath(file)
    if parts := _VARIANT.fullmatch(path.stem):
        return str(path.parent / parts["base"]), parts["variant"].lower()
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
