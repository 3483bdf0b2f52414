"""Run TVM's converter on one node, and legalize the result into loop nests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from kiln.compiler.frontend.lower.converted.scalars import Tir
from kiln.compiler.frontend.lower.converted.table import Request
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.program_builder import Unsupported
from kiln.errors import quote

_STDERR = 2


def convert(request: Request) -> Tir:
    """A module whose `main` takes the request's tensors. It sees no data, so equal nodes share one."""
    types = tuple((position, x.shape, x.dtype) for position, x in sorted(request.operands.items()))
    return _convert(request.op_type, request.opset, tuple(sorted(request.attributes.items())), types)


@lru_cache(maxsize=256)
def _convert(
    op_type: str,
    opset: int,
    attributes: tuple[tuple[str, Any], ...],
    types: tuple[tuple[int, Shape, str], ...],
) -> Tir:
    symbolic = dict.fromkeys(size for _, shape, _ in types for size in shape if not isinstance(size, int))
    sizes: dict[Dim, Tir] = {size: tirx.Var(f"n{number}", "int64") for number, size in enumerate(symbolic)}
    variables = {
        position: relax.Var(f"x{position}", relax.TensorType([sizes.get(n, n) for n in shape], dtype))
        for position, shape, dtype in types
    }
    inputs = onnx_frontend.onnx_input(variables.get(position) for position in range(max(variables) + 1))
    given = {name: value.encode() if isinstance(value, str) else value for name, value in attributes}
    converter = onnx_frontend._get_convert_map()[op_type].get_converter(opset)
    with _quiet():
        try:
            builder = relax.BlockBuilder()
            with builder.function("main", list(variables.values())):
                builder.emit_func_output(builder.normalize(converter(builder, inputs, given, [{}, {}])))
            return relax.transform.LegalizeOps()(builder.get())
        except Exception as error:  # The converters refuse with every kind of error, assertions included.
            reason = f"TVM's converter refuses this {op_type}: {quote(str(error), 200)}"
        del builder  # An unfinished one warns as it goes.
    raise Unsupported(reason)


@contextmanager
def _quiet() -> Iterator[None]:
    """TVM's C++ warns on stderr of unchecked indices, which the translation does check."""
    saved = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), _STDERR)
            yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)
