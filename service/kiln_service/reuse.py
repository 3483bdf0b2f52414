"""Which of an earlier job's files a new job takes over. Old weights never stand in for new ones."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from kiln.base.errors import InvalidRequestError, quote
from kiln.store.files import JobFile, Role


def reused_files(
    earlier: Sequence[JobFile], sent: Sequence[JobFile], data_choice: str, samples_choice: str
) -> list[JobFile]:
    """The choices are the texts of source_data and source_samples, which may be blank."""
    model = [] if _having(Role.MODEL, sent) else _having(Role.MODEL, earlier)
    # A retrained model names the same data files as the old one, and would load them without complaint.
    data = _chosen("source_data", data_choice or ("all" if model else "none"), _having(Role.DATA, earlier))
    samples = _chosen("source_samples", samples_choice or "none", _having(Role.SAMPLES, earlier))
    namesakes = _namesakes(_names(_having(Role.DATA, sent)), _names(_having(Role.DATA, earlier)))
    if model and _having(Role.ARTIFACT, earlier):
        _refuse_additions(namesakes)
    kept = _names(data)
    replaced = {old for name, olds in namesakes.items() for old in _replaced_by(name, olds, kept)}
    return [*model, *(file for file in data if file.name not in replaced), *samples]


def _having(role: Role, files: Sequence[JobFile]) -> list[JobFile]:
    return [file for file in files if file.role is role]


def _names(files: Sequence[JobFile]) -> set[str]:
    return {file.name for file in files}


def _chosen(part: str, choice: str, files: Sequence[JobFile]) -> list[JobFile]:
    by_position = {str(position): file for position, file in enumerate(files)}
    words = choice.lower().replace(",", " ").split()
    if words in (["all"], ["none"]):
        return list(files) if words == ["all"] else []
    if unknown := [word for word in words if word not in by_position]:
        raise InvalidRequestError(
            f"{part} cannot take {quote(unknown[0])}: that job has {len(files)} such files, counted from 0."
        )
    return [by_position[word] for word in dict.fromkeys(words)]


def _namesakes(sent: set[str], earlier: set[str]) -> dict[str, list[str]]:
    """For each new file, the earlier ones that may be for the same location in the model.

    Either name may be a base name, which stands for any location that ends in it.
    """
    by_base_name = defaultdict(list)
    for old in sorted(earlier - sent):
        by_base_name[PurePosixPath(old).name].append(old)

    def of(name: str) -> list[str]:
        base_name = PurePosixPath(name).name
        same = [name] if name in earlier else []
        if name == base_name:
            return same + by_base_name[base_name]
        return same or [old for old in by_base_name[base_name] if old == base_name]

    return {name: of(name) for name in sorted(sent)}


def _refuse_additions(namesakes: dict[str, list[str]]) -> None:
    """A model that has compiled lacks no file, so it would ignore one that replaces none."""
    if added := [name for name, olds in namesakes.items() if not olds]:
        raise InvalidRequestError(
            f"The data file {quote(added[0])} would not be used: that job's model compiled without it. "
            "Give it the name of the file that it replaces, or send its own model too."
        )


def _replaced_by(name: str, namesakes: list[str], kept: set[str]) -> list[str]:
    if not kept.issuperset(namesakes):  # The caller has made room for it.
        return [name]
    if len(namesakes) > 1:
        raise InvalidRequestError(
            f"The data file {quote(name)} could replace {' or '.join(map(quote, namesakes[:5]))}. Do not "
            "keep the one that it replaces (source_data), or send it with its whole location as the filename."
        )
    return namesakes
