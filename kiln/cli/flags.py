"""The arguments that several commands take. Each field of `Options` becomes a flag."""

import inspect
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from kiln.base.errors import InvalidHintsError, InvalidOptionsError, InvalidRequestError, KilnError, quote
from kiln.spec.hints import Extent, parse_hints
from kiln.spec.options import Options
from kiln.spec.submission import read_text


def _speedup(text: str) -> float:
    try:
        if 0 < (value := float(text.strip().rstrip("xX\u00d7"))) < math.inf:
            return value
    except ValueError:
        pass
    raise typer.BadParameter("Give a ratio above 0, such as 1.1.")


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX file.")]
Shapes = Annotated[
    str | None,
    typer.Option(
        metavar="HINTS", help="Shape hints, such as input_ids:1x128, or @FILE, which may be a shape log."
    ),
]
OptionsJson = Annotated[
    str | None, typer.Option(metavar="JSON", help="Any of the options below as a JSON object, or @FILE.")
]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="Where to leave the unpacked artifact.")
]
MinSpeedup = Annotated[
    float | None,
    typer.Option(parser=_speedup, metavar="RATIO", help="Exit with 3 unless the speed-up is at least this."),
]
Samples = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE",
        help="An .npz of real inputs. To compile a folder with a tokenizer, also text: a sentence, or a pair "
        "with a tab between, on each line. May be repeated.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the whole result, or the error, as JSON.")]


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a parameter for each option, in place of the command's `**flags`."""
    own = [
        each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD
    ]
    flags = [_flag(name, schema) for name, schema in Options.model_json_schema()["properties"].items()]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return command


def _flag(name: str, schema: Mapping[str, Any]) -> inspect.Parameter:
    """Values stay text, so that `Options` judges them, in the words that the API uses too."""
    kind, dashed, text = schema.get("anyOf", [schema])[0], name.replace("_", "-"), schema["description"]
    default = schema["default"]
    if kind["type"] == "boolean":
        option = typer.Option(f"--{dashed}/--no-{dashed}", help=text, show_default="on" if default else False)
        annotation: Any = Annotated[bool | None, option]
    elif kind["type"] in ("array", "object"):
        option = typer.Option(f"--{dashed}", metavar="ITEM", help=f"{text} May be repeated.")
        annotation = Annotated[list[str] | None, option]
    else:
        metavar = "|".join(kind.get("enum", ())) or ("TEXT" if kind["type"] == "string" else "N")
        shown = False if default is None else f"{default:g}" if isinstance(default, float) else str(default)
        annotation = Annotated[
            str | None, typer.Option(f"--{dashed}", metavar=metavar, help=text, show_default=shown)
        ]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def read_options(source: str | None, flags: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    if "profiles" in given:
        given["profiles"] = [profile for text in given["profiles"] for profile in _profiles(text)]
    return Options.parse(_text_or_file(source, "--options", InvalidOptionsError), given)


def read_shapes(source: str | None) -> str | None:
    return _text_or_file(source, "--shapes", InvalidHintsError)


def files_named(*sources: str | None) -> list[Path]:
    """Those that `--shapes` and `--options` read."""
    return [Path(source[1:]).expanduser() for source in sources if source and source.startswith("@")]


def _profiles(text: str) -> list[object]:
    """A JSON list of profiles, or one profile in any spelling of shape hints."""
    try:
        if text.lstrip().startswith("["):
            return list(json.loads(text))
        hints = parse_hints(text)
        sizes = {name: hint.min for name, hint in hints.items() if isinstance(hint, Extent) and hint.is_fixed}
        if sizes.keys() == hints.keys():
            return [sizes]
    except (ValueError, RecursionError, InvalidRequestError):
        pass
    raise InvalidOptionsError(
        f"--profiles cannot take {quote(text)}. Give each dimension one size, as in batch_size=1,past=128."
    )


def _text_or_file(source: str | None, flag: str, error: type[KilnError]) -> str | None:
    if source is None or not source.startswith("@"):
        if source and os.path.isfile(source):
            raise error(f"{flag} was given the name of a file. To read it, put an @ before the name.")
        return source
    return read_text(source[1:], flag, error)
