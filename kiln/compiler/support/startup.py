"""Import the compiler quickly, and leave the process fit to fork."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


@contextmanager
def quick_imports() -> Iterator[None]:
    """For a process that exists only to compile."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Otherwise a fork's first collection copies every page.
        gc.enable()


def hide_torch_from_tvm() -> None:
    """Whenever TVM comes to be imported, it finds no PyTorch. Other code still does.

    TVM would import PyTorch, which takes seconds, and ask it for a GPU. That initialises CUDA, which no fork
    of the process can then use. TVM's own switch for this, TVM_FFI_DISABLE_TORCH_C_DLPACK, stops neither the
    import nor every such question.
    """
    sys.meta_path.insert(0, _TvmFinder())


class _TvmFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in ("tvm", "tvm_ffi") else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _LoaderWithoutTorch(name, spec.loader.path)
        return spec


class _LoaderWithoutTorch(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        hidden = {"torch": sys.modules["torch"]} if "torch" in sys.modules else {}
        sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it now raises ImportError.
        try:
            super().exec_module(module)
        finally:
            del sys.modules["torch"]
            sys.modules.update(hidden)
