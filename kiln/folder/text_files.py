"""Read samples that are text: a sentence on each line, or on each a pair with a tab between."""

import zipfile
from pathlib import Path

from kiln.base.errors import InvalidSamplesError, LimitExceededError, quote

MAX_TEXT_BYTES = 64 << 20


def is_text(sample: Path) -> bool:
    return sample.suffix.lower() not in (".npz", ".npy") and not zipfile.is_zipfile(sample)


def read_lines(sample: Path) -> list[tuple[str, ...]]:
    """Each line's one or two parts. Blank lines are passed over."""
    name = quote(sample.name)
    if sample.stat().st_size > MAX_TEXT_BYTES:
        raise LimitExceededError(
            f"The sample {name} is over {MAX_TEXT_BYTES >> 20} MiB. Take some of its lines."
        )
    try:
        text = sample.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidSamplesError(
            f"The sample {name} is neither an .npz nor UTF-8 text. Save it as one of those."
        )
    lines = {
        number: parts
        for number, line in enumerate(text.split("\n"), 1)
        if (parts := tuple(filter(None, map(str.strip, line.split("\t")))))
    }
    if not lines:
        raise InvalidSamplesError(f"The sample {name} has no text. Put a sentence, or a pair, on each line.")
    first = min(lines)
    for number, parts in lines.items():
        if len(parts) > 2:
            raise InvalidSamplesError(
                f"Line {number} of the sample {name} has {len(parts)} columns. Keep a sentence, or a pair "
                "with a tab between, and remove any labels and ids."
            )
        if len(parts) != len(lines[first]):
            pair, lone = (number, first) if len(parts) == 2 else (first, number)
            raise InvalidSamplesError(
                f"Line {pair} of the sample {name} is a pair, but line {lone} has no tab between two texts. "
                "Make all lines alike."
            )
    return list(lines.values())
