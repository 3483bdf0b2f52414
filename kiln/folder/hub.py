"""hf://owner/name: fetch a model's folder from the Hugging Face Hub.

Only a caller's own process does this.
"""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from kiln.base.errors import InvalidModelError, KilnError, quote
from kiln.folder.variants import choose_models

_ADDRESS = re.compile(r"hf:/+(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/*(?P<inside>.*?)/*")
# Other frameworks' copies of the whole model. A smaller module's weights, in a subfolder, are needed.
_OTHER_WEIGHTS = re.compile(
    r"[^/]*\.(?:safetensors|bin|h5|msgpack|ot|pth?|tflite|gguf|mlmodel)|(?:openvino|coreml)/.*"
)


def is_hub_address(source: object) -> bool:
    return str(source).strip().startswith("hf:/")  # A Path has dropped one of the slashes.


def fetch(address: str, variant: str | None, only: Sequence[str]) -> tuple[Path, list[str]]:
    """The folder in the hub's cache, and the files that were fetched into it."""
    if not (parts := _ADDRESS.fullmatch(address.strip())):
        raise InvalidModelError(
            f"{quote(address)} names no model. Write hf://owner/name, or hf://owner/name@revision/folder."
        )
    try:
        import huggingface_hub as hub
    except ImportError:
        raise KilnError(
            "hf:// needs huggingface_hub. Run: pip install huggingface_hub", code="invalid_request"
        ) from None
    repository, revision, inside = parts["repository"], parts["revision"], PurePosixPath(parts["inside"])
    if inside.suffix == ".onnx":
        inside, only = inside.parent, [inside.name]
    try:
        listed = [PurePosixPath(file) for file in hub.list_repo_files(repository, revision=revision)]
        files = [str(file.relative_to(inside)) for file in listed if file.is_relative_to(inside)]
        models = choose_models(files, variant, only)
        wanted = [file for file in files if _is_needed(file, models)]
        fetched = [hub.hf_hub_download(repository, str(inside / file), revision=revision) for file in wanted]
    except KilnError:
        raise
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        reason = " ".join(str(error).split())
        raise InvalidModelError(f"{quote(address, 200)} cannot be fetched: {quote(reason, 500)}") from error
    return Path(fetched[0]).parents[wanted[0].count("/")], wanted


def _is_needed(file: str, models: Sequence[str]) -> bool:
    """A model's data and settings are named after it, as in model.onnx_data and voice.onnx.json."""
    if ".onnx" in PurePosixPath(file).name:
        return file.startswith(tuple(models))
    return not _OTHER_WEIGHTS.fullmatch(file) and not file.startswith(".")
