"""Tells ONNX Runtime GenAI, in a folder's own config, which library each model needs."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from kiln import artifact
from kiln.base.errors import InvalidModelError

CONFIG_FILE = "genai_config.json"


def with_libraries(config: Path, models: Collection[str]) -> str:
    """The config's new text. `models` are the compiled ones, from the config's folder."""
    try:
        document = json.loads(config.read_bytes())
        inherited = dict(document["model"].get("decoder", {}).get("session_options", {}))
        for section in list(_sections(document["model"])):
            file = PurePosixPath(section["filename"])
            if str(file) in models:
                library = file.with_name(artifact.named(artifact.LIBRARY_FILE, file.stem))
                section.setdefault("session_options", dict(inherited))["custom_ops_library"] = str(library)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidModelError(f"{config} is not a config of ONNX Runtime GenAI ({error!r}).") from None
    return json.dumps(document, indent=4, ensure_ascii=False) + "\n"


def _sections(value: Any) -> Iterator[dict[str, Any]]:
    """The decoder, and any encoder, embedding, vision or speech model."""
    if isinstance(value, dict) and isinstance(value.get("filename"), str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _sections(inner)
