"""Turn lines of text into .npz samples that fit a model and its hints."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.base.errors import InvalidSamplesError, quote
from kiln.folder.interface import Input, Interface
from kiln.folder.model_folder import Member
from kiln.folder.tokenizer import Tokenizer
from kiln.spec.hints import MAX_SIZE, Extent, ShapeHints
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest

TOKENS = "input_ids"
MOST_LINES = 512

_ENCODED = (TOKENS, "attention_mask", "token_type_ids")
_POSITIONS = "position_ids"
_SAMPLES, _MOST_SAMPLES, _FEWEST_ROWS = 16, 128, 4


def with_text_samples(
    members: Sequence[Member], texts: Mapping[Path, Sequence[tuple[str, ...]]], root: Path, scratch: Path
) -> tuple[Member, ...]:
    """Each model that takes tokens gets the texts, as files in `scratch`."""
    found = list(members)
    for number, member in enumerate(members):
        submission, request = member.submission, member.submission.request
        if _takes_text(interface := Interface.of(submission.model), request.options):
            free = Extent(1, None, request.options.max_seq_size or MAX_SIZE)
            length = interface.extent(TOKENS, 1, request.shape_hints) or free
            tokenizer = Tokenizer.nearest((root / member.file).parent, root, length)
            samples = list(submission.samples)
            for path, lines in texts.items():
                (folder := scratch / f"{number}-{len(samples)}").mkdir()
                samples += _write_samples(lines, tokenizer, interface, request, folder / path.stem)
            found[number] = replace(member, submission=replace(submission, samples=tuple(samples)))
    if found == list(members):
        raise InvalidSamplesError(
            f"The sample {quote(next(iter(texts)).name)} is text, but no model in the folder takes only "
            f"{TOKENS} and what a tokenizer gives with them. Send .npz files."
        )
    return tuple(found)


def _takes_text(interface: Interface, options: Options) -> bool:
    """Tokens are all that it needs, or those and an empty cache."""
    needed = interface.required.difference(options.constants)
    has_tokens = TOKENS in needed and len(interface.tensors[TOKENS].shape) == 2
    return has_tokens and all(name in (*_ENCODED, _POSITIONS) or _is_past(name) for name in needed)


def _write_samples(
    lines: Sequence[tuple[str, ...]],
    tokenizer: Tokenizer,
    interface: Interface,
    request: CompileRequest,
    stem: Path,
) -> Iterator[Path]:
    """Neighbouring lines share a batch, as one query's passages do. Of a long file, some batches serve."""
    import numpy as np

    hints, options = request.shape_hints, request.options
    names = interface.required.difference(options.constants)
    batch = interface.extent(TOKENS, 0, hints) or Extent(1, None, options.max_batch_size or MAX_SIZE)
    # Padding needs a mask, and a decoder's cache is simplest for one row.
    is_batched = "attention_mask" in names and not any(map(_is_past, names))
    wanted = max(math.ceil(min(len(lines), MOST_LINES) / _SAMPLES), _FEWEST_ROWS) if is_batched else 1
    rows = batch.nearest(min(wanted, len(lines)))
    starts = range(0, len(lines), rows)
    count = min(len(starts), max(MOST_LINES // rows, 1), _MOST_SAMPLES if is_batched else _SAMPLES)
    for number in range(count):
        start = starts[number * len(starts) // count]
        size = batch.nearest(min(rows, len(lines) - start))
        chosen = [lines[(start + row) % len(lines)] for row in range(size)]
        arrays = {name: np.array(values) for name, values in tokenizer.encode(chosen).items()}
        arrays[_POSITIONS] = np.maximum(arrays["attention_mask"].cumsum(1) - 1, 0)
        for name in filter(_is_past, names):
            arrays[name] = np.zeros(_empty_past(interface, interface.tensors[name], size, hints), np.float32)
        path = stem.with_name(f"{stem.name}.{number + 1}.npz")
        taken: dict[str, Any] = {name: arrays[name] for name in sorted(names)}
        np.savez(path, **taken)
        yield path


def _is_past(name: str) -> bool:
    return name.startswith("past")


def _empty_past(interface: Interface, past: Input, rows: int, hints: ShapeHints) -> list[int]:
    extents = (interface.extent(past.name, axis, hints) for axis in range(1, len(past.shape)))
    return [rows, *(extent.min if extent else 0 for extent in extents)]
