"""Shape hints: read every accepted spelling, print the canonical one.

Names are opaque here. Whether one is an input or a dimension is for the compiler to say, so `x:5`
is one Extent, which is also the shape of an input of rank 1.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from kiln.base.errors import InvalidHintsError, quote
from kiln.base.loose_json import QUOTED

MAX_TEXT_LENGTH = 256 * 1024
MAX_SIZE = 2**63 - 1  # ONNX dimensions are int64.
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # Or half of a surrogate pair.


@dataclass(frozen=True)
class Extent:
    """The sizes that a dimension may take. `opt` is the usual one, or None where the caller gave none."""

    min: int
    opt: int | None
    max: int
    multiple: int = 1  # Every size is a multiple of this, and the ends move inward to be so.

    def __post_init__(self) -> None:
        if not 0 <= self.min <= self.max:
            raise ValueError(f"the range {self.min}..{self.max} is empty; put the smallest size first")
        if self.opt is not None and not self.min <= self.opt <= self.max:
            raise ValueError(f"the usual size {self.opt} is outside {self.min}..{self.max}")
        if self.multiple < 1:
            raise ValueError("multiple must be 1 or more")
        low, high = self.min + -self.min % self.multiple, self.max - self.max % self.multiple
        if low > high:
            raise ValueError(f"no size in {self.min}..{self.max} is a multiple of {self.multiple}")
        if self.opt is not None and self.opt % self.multiple:
            raise ValueError(f"the usual size {self.opt} is not a multiple of {self.multiple}")
        object.__setattr__(self, "min", low)
        object.__setattr__(self, "max", high)
        if self.is_fixed:
            object.__setattr__(self, "multiple", 1)
            object.__setattr__(self, "opt", self.min)

    @classmethod
    def fixed(cls, size: int) -> "Extent":
        return cls(size, size, size)

    @property
    def is_fixed(self) -> bool:
        return self.min == self.max

    def nearest(self, size: int) -> int:
        """The next allowed size from there up, or else the largest."""
        return min(max(size + -size % self.multiple, self.min), self.max)

    def __str__(self) -> str:
        steps = f" in multiples of {self.multiple}" if self.multiple > 1 else ""
        return str(self.min) if self.is_fixed else f"{self.min}..{self.max}{steps}"


DimensionHint: TypeAlias = Extent | None  # None leaves the dimension as the model has it.
Hint: TypeAlias = tuple[DimensionHint, ...] | DimensionHint
ShapeHints: TypeAlias = Mapping[str, Hint]

_EXAMPLES = 'Write hints like {"input_ids": [1, 128]}, input_ids:1x128 or batch_size=1..8.'

# No two neighbouring repeats match the same character, so a failed match takes linear time.
_TO = r"\s*(?:\.{2,3}|[-\u2013\u2026])\s*"
_TIMES = r"\s*[xX*\u00d7]\s*"
_DIMENSION = rf"(?:-1|\?|None|null|\d+(?:{_TO}\d+){{0,2}})"
_RECORD = r"\{[^{}]*\}"
_LIST = r"\[[^\[\]]*\]|\([^()]*\)"

# A bare name may hold colons (`x:0`, `onnx::Conv_1`), so it is the shortest one that a whole value follows.
_ENTRY = re.compile(
    rf"""(?P<name>{QUOTED}|[^\s,;=\[\](){{}}"']+?)
         \s*(?:[:=]\s*|(?=[\[(]))
         (?P<value>{_LIST}|{_RECORD}|{QUOTED}|scalar|{_DIMENSION}(?:{_TIMES}{_DIMENSION})*)
         (?=[\s,;]|\Z)(?!\s*[:=\[(])""",
    re.VERBOSE,
)
_BETWEEN_ENTRIES = re.compile(r"[\s,;]*")
_LIST_ITEM = re.compile(rf"\s*({_RECORD}\s*|[^\s,{{}}][^,{{}}]*)(?:,|\Z)")


class _Pairs(tuple[tuple[object, object], ...]):
    """An object's members in written order, so that a repeated key is seen."""


def parse_hints(source: str | Mapping[str, object] | None) -> ShapeHints:
    """Read hints from text in any accepted spelling, or from a mapping shaped like the JSON."""
    if source is None:
        return {}
    hints: dict[str, Hint] = {}
    for name, value in source.items() if isinstance(source, Mapping) else _read_text(source):
        if not isinstance(name, str) or not name or CONTROL_CHARACTER.search(name):
            raise InvalidHintsError(f"{quote(name)} cannot name an input or a dimension. {_EXAMPLES}")
        try:
            hint = _hint(value)
        except ValueError as error:
            raise InvalidHintsError(f"In the shape hint for {quote(name)}: {error}.") from None
        if hints.setdefault(name, hint) != hint:
            raise InvalidHintsError(
                f"{quote(name)} has two different shape hints. Keep one, or use a range such as 1..8."
            )
    return hints


def hints_to_json(hints: ShapeHints) -> dict[str, object]:
    """The canonical form as plain data, sorted by name so that equal hints look equal."""
    return {name: _hint_to_json(hints[name]) for name in sorted(hints)}


def format_hints(hints: ShapeHints) -> str:
    """The canonical form as text, which `parse_hints` reads back unchanged."""
    return json.dumps(hints_to_json(hints), ensure_ascii=False)


def _hint_to_json(hint: Hint) -> object:
    if isinstance(hint, tuple):
        return [_hint_to_json(dimension) for dimension in hint]
    if hint is None:
        return "?"
    if hint.is_fixed:
        return hint.min
    if hint.opt is None and hint.multiple == 1:
        return str(hint)
    multiple = hint.multiple if hint.multiple > 1 else None
    fields = {"min": hint.min, "opt": hint.opt, "max": hint.max, "multiple": multiple}
    return {key: size for key, size in fields.items() if size is not None}


def _read_text(text: str) -> Iterable[tuple[object, object]]:
    if len(text) > MAX_TEXT_LENGTH:
        raise InvalidHintsError(
            f"The shape hints are over {MAX_TEXT_LENGTH} characters long. Name dimensions in place of inputs."
        )
    text = text.removeprefix("\ufeff").strip()
    if text.startswith("'{") and text.endswith("}'"):  # cmd.exe passes single quotes on.
        text = text[1:-1]
    text = _unquote(text).strip()
    try:
        document = json.loads(text, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError):
        return _entries(text)
    if document is None:
        return ()
    if not isinstance(document, _Pairs):
        raise InvalidHintsError(f"The shape hint {quote(text)} names no input or dimension. {_EXAMPLES}")
    return document


def _entries(text: str) -> Iterator[tuple[str, str]]:
    """Split everything that is not strict JSON: other tools' spellings, Python dicts, trailing commas."""
    if text.startswith("{"):
        text = text.rstrip(",;")
        if not text.endswith("}"):
            raise InvalidHintsError(
                "The shape hints start with '{' but do not end with '}'. Close the brace."
            )
        text = text[1:-1]
    position = 0
    while (gap := _BETWEEN_ENTRIES.match(text, position)) and gap.end() < len(text):
        entry = _ENTRY.match(text, gap.end())
        if entry is None:
            rest = text[gap.end() :]
            advice = "Remove comments and code fences." if rest.startswith(("#", "//", "```")) else _EXAMPLES
            raise InvalidHintsError(f"Cannot read the shape hints at {quote(rest)}. {advice}")
        yield _unquote(entry["name"]), entry["value"]
        position = entry.end()


def _unquote(text: str) -> str:
    if not re.fullmatch(QUOTED, text):
        return text
    try:
        return str(json.loads(text))
    except ValueError:
        return text[1:-1]


def _hint(value: object) -> Hint:
    if isinstance(value, str):
        value = _split_shape(_unquote(value.strip()).strip())
    if isinstance(value, list | tuple) and not isinstance(value, _Pairs):
        return tuple(_dimension(item) for item in value)
    return _dimension(value)


def _split_shape(text: str) -> list[str] | str:
    """Return the dimensions of `[1, 128]`, `(1, 128)` or `1x128`, and any other text as it is."""
    if text == "scalar":
        return []
    is_list = re.fullmatch(_LIST, text)
    inner = text[1:-1].strip() if is_list else text
    if re.fullmatch(rf"{_DIMENSION}(?:{_TIMES}{_DIMENSION})+", inner):
        return re.findall(_DIMENSION, inner)
    if not is_list:
        return text
    items, position = [], 0
    while position < len(inner):
        item = _LIST_ITEM.match(inner, position)
        if item is None:
            raise ValueError(f"{quote(text)} is not a list of dimensions such as [1, 128]")
        items.append(item[1])
        position = item.end()
    return items


def _dimension(value: object) -> DimensionHint:
    if isinstance(value, Extent):
        return value
    if isinstance(value, Mapping | _Pairs):
        return _record(value.items() if isinstance(value, Mapping) else value)
    if isinstance(value, str):
        value = _unquote(value.strip()).strip()
        if re.fullmatch(_RECORD, value):
            return _record(_entries(value))
        if ends := re.fullmatch(rf"(\d+)(?:{_TO}(\d+))?{_TO}(\d+)", value):
            return Extent(_size(ends[1]), _size(ends[2]) if ends[2] else None, _size(ends[3]))
    if value in (None, -1, "-1", "?", "None", "null"):
        return None
    return Extent.fixed(_size(value))


def _record(members: Iterable[tuple[object, object]]) -> Extent:
    keys = ("min", "opt", "max", "multiple")
    sizes: dict[object, int] = {}
    for key, value in members:
        if key not in keys:
            raise ValueError(
                f"a range has the keys min, opt and max, and may have multiple, not {quote(key)}"
            )
        if value in (None, "None", "null"):
            continue
        size = _size(_unquote(value) if isinstance(value, str) else value)
        if sizes.setdefault(key, size) != size:
            raise ValueError(f"{key} is given twice; keep one")
    if "max" not in sizes:
        raise ValueError('a range needs a max, as in {"min": 1, "opt": 128, "max": 512}')
    multiple = sizes.pop("multiple", 1)
    return Extent(sizes.get("min", min(1, *sizes.values())), sizes.get("opt"), sizes["max"], multiple)


def _size(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"0\d+", value):
        # [1,024] may be one size or two.
        raise ValueError(f"{quote(value)} starts with a zero; write sizes without thousands separators")
    if isinstance(value, str) and re.fullmatch(r"\d{1,30}(\.0)?", value):
        size = int(value.removesuffix(".0"))
    elif isinstance(value, Integral | float) and not isinstance(value, bool) and value % 1 == 0:
        size = int(value)
    else:
        raise ValueError(
            f'{quote(value)} is not a dimension; use a whole number, a range such as "1..512", '
            'or "?" to leave it as the model has it'
        )
    if not 0 <= size <= MAX_SIZE:
        raise ValueError(f"a size lies between 0 and {MAX_SIZE}, and {quote(value)} does not")
    return size
