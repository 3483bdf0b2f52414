"""Write the fields in docs/report.md from those of Report: `python -m tests.support.report_page`."""

from pathlib import Path
from typing import get_args

from kiln.spec.report import Record, Report

PAGE = Path(__file__).parents[2] / "docs" / "report.md"
_HEADING = "## Fields"


def render():
    prose = PAGE.read_text(encoding="utf-8").partition(_HEADING)[0]
    return prose + "\n".join([f"{_HEADING}\n", *map(_section, dict.fromkeys(_records(Report)))])


def _records(record):
    """The record, and all those that it extends or holds."""
    yield record
    if record.__base__ is not Record:
        yield from _records(record.__base__)
    for field in record.model_fields.values():
        for inner in _held(field.annotation):
            yield from _records(inner)


def _held(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return [annotation]
    return [record for argument in get_args(annotation) for record in _held(argument)]


def _section(record):
    base = record.__base__
    lines = [f"### {record.__name__}", ""]
    if base is not Record:
        lines += [f"A {_link(base)}, with:", ""]
    own = {name: field for name, field in record.model_fields.items() if name not in base.model_fields}
    return "\n".join([*lines, *(_entry(name, field) for name, field in own.items()), ""])


def _entry(name, field):
    assert field.description, f"The report's field {name} needs a docstring."
    links = "".join(f" ({_link(record)})" for record in _held(field.annotation))
    return f"- `{name}`{links}: {' '.join(field.description.split())}"


def _link(record):
    return f"[{record.__name__}](#{record.__name__.lower()})"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
