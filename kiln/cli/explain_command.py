"""`kiln explain`, before a compile."""

from collections.abc import Iterator
from typing import Any

from kiln.cli import flags
from kiln.cli.summary import by_reason, census, first_few, precision_rows, share_compiled
from kiln.cli.terminal import Row, as_data, say, say_json, say_rows
from kiln.report import Report, Tensor
from kiln.submission import Submission


@flags.with_option_flags
def explain(
    model: flags.Model,
    shapes: flags.Shapes = None,
    as_json: flags.AsJson = False,
    options: flags.OptionsJson = None,
    **option_flags: Any,
) -> None:
    """Show what would be compiled, and why the rest would not, without building."""
    chosen = flags.read_options(options, option_flags)
    submission = Submission.parse(model, flags.read_shapes(shapes), None, (), chosen)

    from kiln.compiler.commands.explain import explain_model

    report = explain_model(submission.model, submission.request)
    if as_json:
        return say_json(as_data(report))
    say_rows(_explanation(report))
    return say("Nothing was built. A compile also gives back what is wrong or, by default, no faster.")


def _explanation(report: Report) -> Iterator[Row]:
    yield from (("Input", _tensor(tensor)) for tensor in report.inputs)
    yield from (("Output", _tensor(tensor)) for tensor in report.outputs)
    yield "Compiles", share_compiled(report)
    for number, partition in enumerate(report.partitions):
        yield "Partition", f"{number}: {partition.compiled_share:.1%}; {census(partition.nodes)}"
    yield from precision_rows(report)
    for nodes in by_reason(report.fallback_nodes):
        yield "On ORT", f"{census(nodes)}: {nodes[0].reason}"
        yield "", f"at {first_few([f'{node.name} (#{node.position})' for node in nodes])}"
        if nodes[0].remedy:
            yield "", nodes[0].remedy
    yield from (("Warning", warning.message) for warning in report.warnings)


def _tensor(tensor: Tensor) -> str:
    shape = " of unknown rank" if tensor.shape is None else f"[{', '.join(map(str, tensor.shape))}]"
    return f"{tensor.name}: {tensor.dtype}{shape}"
