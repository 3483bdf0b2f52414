"""When two requests count as the same: for the cache, and for a retry under one idempotency key."""

import hashlib
import json
from collections.abc import Sequence

from kiln.spec.request import CompileRequest
from kiln.store.files import JobFile, Role

# These options do not change the artifact.
_NOT_IN_CACHE_KEY = {"model_id", "timeout_seconds", "cache"}
_SINCE_FIRST_RELEASE = ("constants", "min_cosine", "name", "run_timeout_ms")


def cache_key(owner: str, request: CompileRequest, files: Sequence[JobFile]) -> str:
    """The caller's half of a cache entry's key. The other half is the fingerprint of its worker."""
    asked = request.model_dump(mode="json", exclude={"options": _NOT_IN_CACHE_KEY})
    return _digest([owner, asked, _contents(files)])


def request_digest(request: CompileRequest, files: Sequence[JobFile]) -> str:
    """A retry gives the same digest after an upgrade, so later options count only where they are set."""
    unset = {name for name in _SINCE_FIRST_RELEASE if not getattr(request.options, name)}
    return _digest([request.model_dump(mode="json", exclude={"options": unset}), _contents(files)])


def _contents(files: Sequence[JobFile]) -> object:
    """A model finds its data by name, whatever the order. With samples it is the other way round."""
    return {
        Role.MODEL: [file.blob.sha256 for file in files if file.role is Role.MODEL],
        Role.DATA: {file.name: file.blob.sha256 for file in files if file.role is Role.DATA},
        Role.SAMPLES: [file.blob.sha256 for file in files if file.role is Role.SAMPLES],
    }


def _digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
