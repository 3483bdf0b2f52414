"""Printing text that may hold names from a model, without letting them drive the terminal."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Row: TypeAlias = tuple[str, str]  # a label, which may be empty, and its text


def printable(text: str) -> str:
    """On one line, with every control character spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, *, err: bool = False) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr if err else sys.stdout, flush=True)


def say_rows(rows: Iterable[Row]) -> None:
    say("\n".join(f"{label:10} {printable(text)}" for label, text in rows))


def say_json(document: Mapping[str, Any]) -> None:
    say(json.dumps(document, indent=2))  # In ASCII, so that `say` finds nothing to escape.


def as_data(record: Any) -> dict[str, Any]:
    """A pydantic record as its JSON has it, where an infinite error is text."""
    return dict(json.loads(record.model_dump_json()))
