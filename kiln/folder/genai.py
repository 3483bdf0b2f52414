"""Tells ONNX Runtime GenAI, in a folder's own config, which library each model needs."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kiln.base.errors import InvalidModelError

CONFIG_FILE = "genai_config.json"


def configs_among(files: Iterable[str]) -> list[str]:
    return [file for file in files if posixpath.basename(file) == CONFIG_FILE]


def named_models(root: Path, files: Iterable[str]) -> set[str]:
    """What the configs among these files name. All paths are from `root`."""
    named = set()
    for config in configs_among(files):
        with _reading(root / config) as document:
            named |= {_from_root(config, section) for section in _sections(document["model"])}
    return named


def with_libraries(
    root: Path, config: str, libraries: Mapping[str, str], stand_ins: Mapping[str, str]
) -> bytes:
    """The config's new content.

    `libraries` has the name of the one beside each compiled model, and `stand_ins` the variant that was
    compiled in a model's place.
    """
    with _reading(root / config) as document:
        inherited = dict(document["model"].get("decoder", {}).get("session_options", {}))
        for section in list(_sections(document["model"])):
            if (model := _from_root(config, section)) in stand_ins:
                model = stand_ins[model]
                section["filename"] = _beside(section, posixpath.basename(model))
            if model in libraries:
                library = _beside(section, libraries[model])
                section.setdefault("session_options", dict(inherited))["custom_ops_library"] = library
        return (json.dumps(document, indent=4, ensure_ascii=False) + "\n").encode()


@contextmanager
def _reading(config: Path) -> Iterator[Any]:
    try:
        yield json.loads(config.read_bytes())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidModelError(f"{config} is not a config of ONNX Runtime GenAI ({error!r}).") from None


def _from_root(config: str, section: Mapping[str, str]) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(config), section["filename"]))


def _beside(section: Mapping[str, str], name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(section["filename"]), name))


def _sections(value: Any) -> Iterator[dict[str, Any]]:
    """The decoder, and any encoder, embedding, vision or speech model."""
    if isinstance(value, dict) and isinstance(value.get("filename"), str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _sections(inner)
