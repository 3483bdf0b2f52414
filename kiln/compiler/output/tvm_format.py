"""Adds the module of `format: "tvm"` to an artifact, and checks it in TVM's own runtime."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kiln.artifact import TVM_MODULE_FILE
from kiln.base.errors import CompileError, NotFullyCompiledError, VerificationError, quote
from kiln.compiler.check import Checker
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.frontend import lower
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.ir.expr import DTYPES, Tensor
from kiln.compiler.search.building import ArtifactBuilder
from kiln.compiler.support.disposable import Failure, attempt


def add_tvm_module(
    builder: ArtifactBuilder, checker: Checker | None, plan: Partitioning, directory: Path
) -> None:
    """Its `main` takes the model's inputs in order, and returns its output, or a tuple of them."""
    graph, path = builder.graph, directory / TVM_MODULE_FILE
    ports = {}
    for value in graph.inputs:
        if value.shape is None or value.dtype not in DTYPES:
            raise NotFullyCompiledError(
                f'format "tvm" needs the input {quote(value.name)} to be a tensor of known rank.'
            )
        ports[value.name] = Tensor(value.shape, value.dtype)

    def build() -> None:
        from kiln.compiler import link

        program = lower.lower_nodes(
            graph, [node for group in plan.groups for node in group.nodes], graph.outputs, builder.narrow
        )
        link.build_tvm_module(replace(program, inputs=ports | dict(program.inputs)), builder.settings(), path)

    with builder.stopwatch.sharing():
        if isinstance(failure := attempt(build, builder.options.timeout_seconds), Failure):
            raise CompileError(f'The module of format "tvm" could not be built: {failure.message}.')
        load = partial(_runner, path, list(ports), [value.name for value in graph.outputs])
        if checker and (fault := checker.outputs_of(load).fault):
            raise VerificationError(f"In TVM's runtime, {fault}.")


def _runner(path: Path, inputs: list[str], outputs: list[str]) -> Callable[[Feeds], dict[str, Any]]:
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]

    def run(feeds: Feeds) -> dict[str, Any]:
        result = main(*(tvm.runtime.tensor(feeds[name]) for name in inputs))
        names = list(dict.fromkeys(outputs))
        return {
            name: each.numpy()
            for name, each in zip(names, result if len(names) > 1 else [result], strict=True)
        }

    return run
