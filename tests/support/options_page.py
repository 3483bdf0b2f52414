"""Write docs/options.md from the fields of Options: `python -m tests.support.options_page`."""

import json
from pathlib import Path

from kiln.spec.options import Options

PAGE = Path(__file__).parents[2] / "docs" / "options.md"

INTRODUCTION = """\
# Options

<!-- Generated from kiln/spec/options.py by `python -m tests.support.options_page`. -->

Options are one JSON object, or [flags](command-line.md#hints-and-options),
or [keywords in Python](python.md).
An unknown option is an error.
`null` or empty text means the default, and a list may be given as its one item.

"""
BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}
HUGE = 2**53  # A bound this high only guards against overflow.
WORDS = {"string": "text", "boolean": "boolean"}


def takes(schema):
    if "anyOf" in schema:
        return " or ".join(takes(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f"`{json.dumps(choice)}`" for choice in schema["enum"])
    if schema["type"] == "array":
        return f"list of {takes(schema['items'])}"
    bounds = [f"{word} {schema[key]:,.0f}" for key, word in BOUNDS.items() if schema.get(key, HUGE) < HUGE]
    length = [f"of up to {schema['maxLength']} characters"] if "maxLength" in schema else []
    return " ".join([WORDS.get(schema["type"], schema["type"]), *bounds, *length])


def default(schema):
    return "" if schema["default"] in (None, [], {}) else f"; default `{json.dumps(schema['default'])}`"


def render():
    return INTRODUCTION + "".join(
        f"- `{name}` ({takes(field)}{default(field)}): {field['description']}\n"
        for name, field in Options.model_json_schema()["properties"].items()
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
