"""Import the compiler quickly, in a process that exists only to compile."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    # TVM imports PyTorch wherever that is installed, which costs seconds and makes every fork dearer.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Otherwise a fork's first collection copies every page.
        gc.enable()
