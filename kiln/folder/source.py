"""From what a caller names, be it a file, a folder or an address on a hub, to what is compiled."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from kiln import artifact
from kiln.base.errors import (
    InvalidHintsError,
    InvalidModelError,
    InvalidOptionsError,
    InvalidRequestError,
    LimitExceededError,
    quote,
)
from kiln.base.file_names import safe_name
from kiln.folder import genai, hub
from kiln.folder.index import INDEX_FILE
from kiln.folder.interface import Interface, require_takers
from kiln.folder.model_folder import Member, ModelFolder
from kiln.folder.variants import choose_models
from kiln.spec import external_data
from kiln.spec.hints import ShapeHints, parse_hints
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest
from kiln.spec.shape_log import hints_from_log, is_shape_log, logged_artifacts
from kiln.spec.submission import (
    Shapes,
    StrPath,
    Submission,
    Target,
    TextOrMapping,
    existing_file,
    read_hints,
    sample_files,
)

MAX_FILES = 10_000


def read_source(
    source: StrPath,
    shapes: Shapes,
    target: Target,
    samples: StrPath | Iterable[StrPath],
    options: Options,
    variant: str | None = None,
    only: str | Iterable[str] = (),
    output: StrPath | None = None,
) -> Submission | ModelFolder:
    """`output` is where the result will go, if that is known."""
    root, patterns = Path(source).expanduser(), [only] if isinstance(only, str) else list(only)
    if not (hub.is_hub_address(source) or root.is_dir()):
        if variant or patterns:
            raise InvalidRequestError(
                "variant and only choose among the models of a folder, but this is one file."
            )
        return Submission.parse(source, shapes, target, samples, options)
    if options.name:
        raise InvalidOptionsError("A folder's models keep their own names. Remove the option name.")
    request, given = CompileRequest.parse(None, target, options), sample_files(samples)
    if hub.is_hub_address(source):
        root, files = hub.fetch(os.fspath(source), variant, patterns)
        models = [file for file in files if file.endswith(".onnx")]
    else:
        files = _files(root, None if output is None else Path(output).expanduser().resolve())
        models = choose_models(files, variant, patterns)
    members = tuple(_members(root, models, read_hints(shapes), given, request))
    left_out = [file for file in files if file.endswith(".onnx") and file not in models]
    replaced = {*models, *left_out, *(name for file in left_out for name in _data_of(file, files))}
    replaced |= {str(PurePosixPath(each.file).parent / name) for each in members for name in each.data_files}
    copies = tuple(file for file in files if file not in replaced)
    configs = [PurePosixPath(file) for file in copies if PurePosixPath(file).name == genai.CONFIG_FILE]
    rewritten = {
        str(config): genai.with_libraries(
            root / config, {os.path.relpath(file, config.parent) for file in models}
        )
        for config in configs
    }
    return ModelFolder(root, members, copies, rewritten, tuple(left_out))


def _files(root: Path, output: Path | None) -> list[str]:
    """Hidden files and earlier compiles are left out."""
    if (root / INDEX_FILE).exists() or artifact.artifacts_in(root):
        raise InvalidModelError(f"{root} is compiled already. Give the original folder.")
    if root.resolve() == output:
        raise InvalidRequestError(
            "The compiled folder cannot replace the original. Name another for the output."
        )

    def is_original(folder: Path) -> bool:
        is_compiled = (folder / INDEX_FILE).exists() or artifact.artifacts_in(folder)
        return not (folder.name.startswith(".") or is_compiled or folder.resolve() == output)

    files = []
    for parent, folders, names in os.walk(root, followlinks=True):
        # A link back up would never end.
        real = Path(parent).resolve()
        inner = (Path(parent, name) for name in folders)
        folders[:] = [
            each.name for each in inner if is_original(each) and not real.is_relative_to(each.resolve())
        ]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        files += [path.relative_to(root).as_posix() for path in paths if path.is_file()]
        if len(files) > MAX_FILES:
            raise LimitExceededError(f"{root} has over {MAX_FILES:,} files. Give the model's own folder.")
    if odd := [file for file in files if not safe_name(file)]:
        raise InvalidModelError(f"The file {quote(odd[0])} has a name that cannot be copied. Rename it.")
    return sorted(files)


def _data_of(model: str, files: Sequence[str]) -> list[str]:
    """Of a model that is left out. Most are named after it, which saves reading every variant."""
    return [file for file in files if file.startswith((f"{model}_data", f"{model}.data"))]


def _members(
    root: Path, models: Sequence[str], shapes: TextOrMapping, samples: Sequence[Path], request: CompileRequest
) -> Iterator[Member]:
    options = request.options
    log = shapes if isinstance(shapes, str) and is_shape_log(shapes) else None
    hints = {} if log else parse_hints(shapes)
    must_share_out = hints or samples or options.constants or options.profiles
    interfaces = {file: Interface.of(root / file) if must_share_out else Interface() for file in models}
    require_takers(interfaces.values(), hints, samples, options)
    logged = logged_artifacts(log) if log else set()
    if log and logged.isdisjoint(PurePosixPath(file).stem for file in models):
        raise InvalidHintsError(
            f"The shape log is of {quote(sorted(logged), 300)}, and of no model in the folder."
        )
    for file, interface in interfaces.items():
        model, name = root / file, PurePosixPath(file).stem
        own: ShapeHints = (
            hints_from_log(log, [name]) if log and name in logged else interface.own_hints(hints)
        )
        chosen = Options.parse(dict(interface.own_options(options)), {"name": name})
        taken = tuple(sample for sample in samples if interface.takes(sample, options))
        data = tuple(external_data.locations(model))
        for location in data:
            existing_file(model.parent / location, InvalidModelError, "The model's data file")
        yield Member(file, Submission(model, taken, CompileRequest.parse(own, request.target, chosen)), data)
