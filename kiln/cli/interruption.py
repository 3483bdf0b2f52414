"""After Ctrl-C, saying what an output folder holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kiln import artifact
from kiln.base.errors import KilnError
from kiln.folder.index import INDEX_FILE


@contextmanager
def saying_what_is_left(output: Path, more: str = "") -> Iterator[None]:
    """It looks, since Ctrl-C may come just after the new files are in, or while another compile writes."""
    before = _listings(output)
    try:
        yield
    except KeyboardInterrupt:
        if artifact.is_half_replaced(output):
            state = "is half replaced by another compile, which is running or has to be run again"
        else:
            state = "is as it was" if _listings(output) == before else "had changed by then, and is whole"
        raise KilnError(f"Stopped. {output} {state}.{more}", code="interrupted") from None


def _listings(output: Path) -> set[object]:
    """Every install brings a new manifest or a new index."""
    paths = [*output.glob(f"*{artifact.MANIFEST_FILE}"), output / INDEX_FILE]
    return {(path, key) for path in paths if (key := artifact.identity(path))}
