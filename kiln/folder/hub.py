"""hf://owner/name: fetch a model's folder from the Hugging Face Hub.

Only a caller's own process does this.
"""

import glob
import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from kiln import artifact
from kiln.base.errors import InvalidModelError, KilnError, quote
from kiln.folder import export, genai
from kiln.folder.contents import HIDDEN, Contents
from kiln.folder.variants import choose_models
from kiln.spec import external_data

# The grammar of HfFileSystem, whose own parser needs the network.
_ADDRESS = re.compile(
    r"hf:/+(?:models/(?=[^/@]+/[^/@]+))?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/+(?P<inside>.*?))?/*"
)
# Other frameworks' copies of the whole model. A smaller module's weights, in a subfolder, are needed.
_OTHER_WEIGHTS = re.compile(
    r"(?:model|(?:\w+_)?pytorch_model|(?:tf|flax|rust|open_clip|openvino)_model|consolidated|ggml)"
    r"(?:[.-][^/]*)?\.(?:safetensors|bin|h5|msgpack|ot|pth?|ckpt)"
    r"|[^/]*\.(?:tflite|gguf|mlmodel)|(?:openvino|coreml)/.*"
)

_log = logging.getLogger(__name__)


def is_hub_address(source: object) -> bool:
    return str(source).strip().startswith("hf:/")  # A Path has dropped one of the slashes.


def fetch(address: str, variant: str | None, only: Sequence[str]) -> tuple[Contents, list[str]]:
    """The folder in the hub's cache, and its chosen models. The other models are listed, but not fetched.

    If there are none, it has the weights to export.
    """
    parts = _ADDRESS.fullmatch(address.strip())
    if not parts or ".." in (inside := PurePosixPath(parts["inside"] or "")).parts:
        raise InvalidModelError(
            f"{quote(address)} names no model. Write hf://owner/name, or hf://owner/name@revision/folder."
        )
    if inside.suffix == ".onnx":
        inside, only = inside.parent, [glob.escape(inside.name)]
    with _fetching(address):
        folder = _HubFolder(parts["repository"], parts["revision"] and unquote(parts["revision"]), inside)
        files = [file for file in folder.files if not _is_hidden(file)]
        configs = genai.configs_among(files)
        named = genai.named_models(folder.download(configs), configs) if configs else set()
        if weights := export.weights_to_export(files):
            export.require_optimum(parts["repository"])
        models = [] if weights else choose_models(files, variant, only, named)
        others = tuple(file for file in files if file.endswith(".onnx") and file not in models)
        reasons = {
            file: why for file in folder.files if (why := _reason_against(file, [*models, *weights], others))
        }
        root = folder.download(file for file in folder.files if file not in reasons and file not in others)
        data = {
            posixpath.join(posixpath.dirname(model), location)
            for model in models
            for location in external_data.locations(root / model)
        }
        if unfetched := data.intersection(reasons):
            folder.download(unfetched)
    return Contents(root, [file for file in folder.files if file not in reasons], reasons), models


class _HubFolder:
    def __init__(self, repository: str, revision: str | None, inside: PurePosixPath) -> None:
        import huggingface_hub as hub

        self._repository, self._revision, self._inside = repository, revision, inside
        self._is_offline = False
        try:
            listed = hub.list_repo_files(repository, revision=revision)
        except hub.errors.RevisionNotFoundError:
            raise
        except Exception as error:
            self._is_offline = True
            try:
                listed = self._cached_files()
            except hub.errors.LocalEntryNotFoundError:
                raise error from None
        paths = map(PurePosixPath, listed)
        self.files = sorted(str(path.relative_to(inside)) for path in paths if inside in path.parents)

    def download(self, files: Iterable[str]) -> Path:
        """The folder in the cache, which then has these files."""
        import huggingface_hub as hub

        files = list(files)
        snapshot = hub.snapshot_download(
            self._repository,
            revision=self._revision,
            allow_patterns=[glob.escape(str(self._inside / file)) for file in files],
            local_files_only=self._is_offline,
        )
        self._revision = Path(snapshot).name  # the commit, in case the branch moves
        if missing := [file for file in files if not Path(snapshot, self._inside, file).is_file()]:
            raise FileNotFoundError(f"The hub is out of reach, and its cache lacks {quote(missing, 300)}.")
        return Path(snapshot, self._inside)

    def _cached_files(self) -> list[str]:
        """Newer releases of huggingface_hub keep the whole list, and so notice what the cache lacks."""
        import huggingface_hub as hub

        with suppress(AttributeError, getattr(hub.errors, "CachedRepoTreeNotFoundError", AttributeError)):
            return [each.path for each in hub.get_cached_repo_tree(self._repository, revision=self._revision)]
        snapshot = hub.snapshot_download(self._repository, revision=self._revision, local_files_only=True)
        _log.warning("The hub is out of reach, so %s is taken as far as it is cached.", self._repository)
        return artifact.files_in(Path(snapshot))


@contextmanager
def _fetching(address: str) -> Iterator[None]:
    try:
        yield
    except KilnError:
        raise
    except ImportError:
        raise KilnError(
            "hf:// needs huggingface_hub. Run: pip install huggingface_hub", code="invalid_request"
        ) from None
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        reason = " ".join(str(error).split())
        raise InvalidModelError(f"{quote(address, 200)} cannot be fetched: {quote(reason, 500)}") from error


def _is_hidden(file: str) -> bool:
    return any(part.startswith(".") for part in file.split("/"))


def _reason_against(file: str, models: Sequence[str], others: tuple[str, ...]) -> str | None:
    """A model's data and settings are named after it, as in model.onnx_data and voice.onnx.json."""
    if _is_hidden(file):
        return HIDDEN
    if file.endswith(".onnx") or file.startswith(tuple(models)):
        return None
    if file.startswith(others):
        return "belongs to a model that was not chosen"
    return "another framework's weights" if _OTHER_WEIGHTS.fullmatch(file) else None
