"""When two requests count as the same: for the cache, and for a retry under one idempotency key."""

import hashlib
import json
from collections.abc import Sequence

from kiln.spec.options import Options
from kiln.spec.request import JOB_OPTIONS, CompileRequest
from kiln.store.files import JobFile, Role

# Stored request digests hold these options even at their defaults. A new option never belongs here.
_ALWAYS_IN_REQUEST_DIGEST = {
    *("keep", "profiles", "min_ops", "blocklist_ops", "blocklist_nodes"),
    *("require_full", "max_batch_size", "max_seq_size", "on_shape_miss", "verify"),
    *("rtol", "atol", "threads", "tune_seconds", "precision"),
    *("precision_allow", "precision_deny", "low_precision_io", "outputs", "disable_passes"),
    *("debug", "format", "timeout_seconds", "model_id", "cache"),
}


def cache_key(owner: str, request: CompileRequest, files: Sequence[JobFile]) -> str:
    """The caller's half of a cache entry's key. The other half is the fingerprint of its worker."""
    asked = request.model_dump(mode="json", exclude={"options": JOB_OPTIONS})
    return _digest([owner, asked, _contents(files)])


def request_digest(request: CompileRequest, files: Sequence[JobFile]) -> str:
    """Any other option counts only where it is set, so a retry gives the same digest after an upgrade."""
    chosen = request.options.model_dump(exclude_defaults=True)
    unset = Options.model_fields.keys() - _ALWAYS_IN_REQUEST_DIGEST - chosen.keys()
    asked = request.model_dump(mode="json", exclude={"options": unset})
    asked["options"]["tune_seconds"] = (
        request.options.tune_seconds or 0.0
    )  # as stored digests have its default
    return _digest([asked, _contents(files)])


def comparison_key(owner: str, a: str, b: str) -> str:
    return _digest([owner, "comparison", a, b])


def _contents(files: Sequence[JobFile]) -> object:
    """A model finds its data by name, whatever the order. With samples it is the other way round."""
    return {
        Role.MODEL: [file.blob.sha256 for file in files if file.role is Role.MODEL],
        Role.DATA: {file.name: file.blob.sha256 for file in files if file.role is Role.DATA},
        Role.SAMPLES: [file.blob.sha256 for file in files if file.role is Role.SAMPLES],
    }


def _digest(document: object) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
