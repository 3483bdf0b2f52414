"""`kiln explain`, before a compile."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from kiln.cli import flags
from kiln.cli.causes import Cause, by_cause
from kiln.cli.summary import cause_lines, census, precision_rows, share_compiled
from kiln.cli.terminal import Row, as_data, say, say_json, say_rows
from kiln.spec.report import Node, Report, Tensor
from kiln.spec.submission import Submission

_MOST_TENSORS, _MOST_PARTITIONS, _MOST_CAUSES, _MOST_PLACES = 3, 3, 4, 2  # so that it fits a screen


@flags.with_option_flags
def explain(
    model: flags.Model,
    shapes: flags.Shapes = None,
    samples: flags.Samples = None,
    whole: Annotated[bool, typer.Option("--all", help="List everything, and not only the largest.")] = False,
    as_json: flags.AsJson = False,
    options: flags.OptionsJson = None,
    **option_flags: Any,
) -> None:
    """Show what would be compiled, and why the rest would not, without building."""
    chosen = flags.read_options(options, option_flags)
    submission = Submission.parse(model, flags.read_shapes(shapes), None, samples or (), chosen)

    from kiln.compiler.commands.explain import explain_model

    report = explain_model(submission.model, submission.request, submission.samples)
    if as_json:
        return say_json(as_data(report))
    say_rows(_explanation(report, whole=whole))
    return say("Nothing was built. A compile also gives back what is wrong or, by default, no faster.")


def _explanation(report: Report, *, whole: bool) -> Iterator[Row]:
    """Unless it is to be `whole`, each list is cut to its first few, and the largest come first."""

    def listed(label: str, entries: Sequence[Sequence[str]], most: int) -> Iterator[Row]:
        shown = entries if whole or len(entries) <= most + 1 else entries[:most]
        for first, *rest in shown:
            yield label, first
            yield from (("", line) for line in rest)
        if len(entries) > len(shown):
            yield "", f"and {len(entries) - len(shown):,} more, which --all shows"

    yield from listed("Input", [[_tensor(tensor)] for tensor in report.inputs], _MOST_TENSORS)
    yield from listed("Output", [[_tensor(tensor)] for tensor in report.outputs], _MOST_TENSORS)
    yield "Compiles", share_compiled(report)
    numbered = sorted(enumerate(report.partitions), key=lambda pair: -(pair[1].compiled_share or 0))
    partitions = [[f"{n}: {each.compiled_share:.1%}; {census(each.nodes)}"] for n, each in numbered]
    yield from listed("Partition", partitions, _MOST_PARTITIONS)
    yield from precision_rows(report)
    causes = [list(_cause(cause, whole=whole)) for cause in by_cause(report.fallback_nodes)]
    yield from listed("On ORT", causes, _MOST_CAUSES)
    yield from (("Warning", warning.message) for warning in report.warnings)


def _cause(cause: Cause, *, whole: bool) -> Iterator[str]:
    first, *own = cause_lines(cause)
    yield first
    if whole:
        yield from (f"at {_place(node)}: {node.reason}" for node in (*cause.roots, *cause.stranded))
    elif own:
        yield from own
    else:
        more = len(cause.roots) - _MOST_PLACES
        yield f"at {', '.join(map(_place, cause.roots[:_MOST_PLACES]))}" + (
            f" and {more:,} more" * (more > 0)
        )
    if remedy := cause.roots[0].remedy:
        yield remedy


def _place(node: Node) -> str:
    return node.name if node.position is None else f"{node.name} (#{node.position})"


def _tensor(tensor: Tensor) -> str:
    shape = " of unknown rank" if tensor.shape is None else f"[{', '.join(map(str, tensor.shape))}]"
    return f"{tensor.name}: {tensor.dtype}{shape}"
