"""From what a caller names, be it a file, a folder or an address on a hub, to what is compiled."""

import os
import posixpath
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from kiln import artifact
from kiln.base.errors import (
    InvalidHintsError,
    InvalidModelError,
    InvalidOptionsError,
    InvalidRequestError,
    InvalidSamplesError,
    quote,
)
from kiln.base.file_names import safe_name
from kiln.folder import export, genai, hub
from kiln.folder.contents import COMPILED, Contents, read_contents
from kiln.folder.interface import Interface, require_takers
from kiln.folder.model_folder import Member, ModelFolder
from kiln.folder.text_files import is_text, read_lines
from kiln.folder.text_samples import with_text_samples
from kiln.folder.variants import choose_models, stand_in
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
    read_hints,
    sample_files,
)

_SETTINGS_FILE = "kiln.env"


def read_source(
    source: StrPath,
    shapes: Shapes,
    target: Target,
    samples: StrPath | Iterable[StrPath],
    options: Options,
    variant: str | None = None,
    only: str | Iterable[str] = (),
    output: StrPath | None = None,
    settings: Iterable[Path] = (),
) -> Submission | ModelFolder:
    """`output` is where the result will go, if that is known. The hints or options came from `settings`."""
    settings = (*settings, *([Path(shapes).expanduser()] if isinstance(shapes, os.PathLike) else []))
    root, patterns = Path(source).expanduser(), [only] if isinstance(only, str) else list(only)
    if not (hub.is_hub_address(source) or root.is_dir()):
        if variant or patterns:
            raise InvalidRequestError(
                "variant and only choose among the models of a folder, but this is one file."
            )
        submission = Submission.parse(source, shapes, target, samples, options, settings)
        if text := [each.name for each in submission.samples if each.suffix.lower() in (".txt", ".tsv")]:
            raise InvalidSamplesError(
                f"The sample {quote(text[0])} is text, which needs a tokenizer. Give the model's folder in "
                "place of its file, or send .npz files."
            )
        return submission
    if options.name:
        raise InvalidOptionsError("A folder's models keep their own names. Remove the option name.")
    request, given = CompileRequest.parse(None, target, options), sample_files(samples)
    hints, lines = read_hints(shapes), {path: read_lines(path) for path in given if is_text(path)}
    contents, models = _contents(source, output, variant, patterns)
    root, files = contents.root.absolute(), contents.files
    if odd := [file for file in files if not safe_name(file)]:
        raise InvalidModelError(f"The file {quote(odd[0])} has a name that cannot be copied. Rename it.")
    weights = export.weights_to_export(files)
    scratch = TemporaryDirectory(prefix="kiln-") if weights or lines else None
    home = root
    if scratch and weights:
        home = Path(scratch.name, "exported")
        found = export.export(root, weights, os.fspath(source).removeprefix("hf://"), home)
        models = choose_models(found, variant, patterns)
    arrays = [path for path in given if path not in lines]
    members = tuple(_members(home, models, hints, arrays, request, settings))
    if scratch and lines:
        members = with_text_samples(members, lines, root, Path(scratch.name))
    left_out = [file for file in files if file.endswith(".onnx") and file not in models]
    reasons = {
        **contents.not_copied,
        **dict.fromkeys(weights, "weights, now in the compiled model"),
        **_callers_own(contents, [home / model for model in models], given, settings, options),
        **_of_models(contents, members, left_out),
    }
    named = genai.named_models(root, files)
    stand_ins = {
        file: other for file in named.intersection(left_out) if (other := stand_in(file, models, variant))
    }
    folder = ModelFolder(
        root=root,
        members=members,
        copies=tuple(file for file in files if file not in reasons and file not in models),
        not_copied={file: reasons[file] for file in sorted(reasons) if file not in models},
        left_out=tuple(left_out),
        named=frozenset(named),
        stand_ins=stand_ins,
        inputs=tuple(map(Path.absolute, (*given, *settings, *(root / file for file in weights)))),
    )
    if scratch:  # A folder is put together, and may be sent again, long after this returns.
        weakref.finalize(folder, scratch.cleanup)
    return folder


def _contents(
    source: StrPath, output: StrPath | None, variant: str | None, only: Sequence[str]
) -> tuple[Contents, list[str]]:
    """With the chosen models, of which there are none before an export."""
    if hub.is_hub_address(source):
        return hub.fetch(os.fspath(source), variant, only)
    root = Path(source).expanduser()
    contents = read_contents(root, None if output is None else Path(output).expanduser())
    _require_models(contents)
    if export.weights_to_export(contents.files):
        export.require_optimum(os.fspath(source))
        return contents, []
    return contents, choose_models(contents.files, variant, only, genai.named_models(root, contents.files))


def _require_models(contents: Contents) -> None:
    """Raises if the only models are ones that may not be taken."""
    if any(file.endswith(".onnx") for file in contents.files):
        return
    for file, reason in contents.not_copied.items():
        if reason == COMPILED:
            raise InvalidModelError(f"{contents.root} is compiled already. Give the original folder.")
        if reason.startswith("a link") and (file.endswith(".onnx") or (contents.root / file).is_dir()):
            raise InvalidModelError(
                f"The folder has no .onnx file of its own: {quote(file)} is {reason}. Put a copy or a hard "
                "link there, or give the folder that holds the model."
            )


def _callers_own(
    contents: Contents,
    models: Sequence[Path],
    samples: Sequence[Path],
    settings: Sequence[Path],
    options: Options,
) -> dict[str, str]:
    """The samples and Kiln's settings, under any name. Any .npz that a model takes is a sample."""
    root, files = contents.root, contents.files
    secrets = [root / file for file in files if posixpath.basename(file).startswith(_SETTINGS_FILE)]
    known = dict.fromkeys([*settings, *secrets, Path(_SETTINGS_FILE)], "Kiln's settings")
    known |= dict.fromkeys(samples, "a sample")
    archives = [root / file for file in files if file.endswith(".npz") and root / file not in known]
    for interface in (Interface.of(model) for model in (models if archives else ())):
        for archive in archives:
            with suppress(InvalidSamplesError):
                if interface.required and interface.takes(archive, options):
                    known[archive] = "a sample"
    reasons: dict[object, str] = {artifact.identity(path) or path: reason for path, reason in known.items()}
    keys = {file: artifact.identity(root / file) or root / file for file in files}
    return {file: reasons[key] for file, key in keys.items() if key in reasons}


def _of_models(contents: Contents, members: Sequence[Member], left_out: Sequence[str]) -> Mapping[str, str]:
    """The models that were not chosen, and every model's data."""
    reasons = dict.fromkeys(left_out, "not chosen; --variant and --only choose")
    for model in left_out:
        # Most data is named after its model, which saves reading every variant.
        data = [file for file in contents.files if file.startswith((f"{model}_data", f"{model}.data"))]
        data = data or _beside(model, external_data.locations(contents.root / model))
        reasons |= {file: "belongs to a model that was not chosen" for file in data if file in contents.files}
    for member in members:
        if (stale := f"{member.file}.data") in contents.files:
            reasons[stale] = "unused, and named like the compiled model's weights"
        reasons |= dict.fromkeys(
            _beside(member.file, member.submission.data), "weights, now in the compiled model"
        )
    return reasons


def _beside(model: str, locations: Iterable[str]) -> list[str]:
    return [posixpath.join(posixpath.dirname(model), location) for location in locations]


def _members(
    root: Path,
    models: Sequence[str],
    shapes: TextOrMapping,
    samples: Sequence[Path],
    request: CompileRequest,
    settings: tuple[Path, ...],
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
        asked = CompileRequest.parse(own, request.target, chosen)
        yield Member(file, Submission(model, taken, asked, external_data.data_files(model), settings))
