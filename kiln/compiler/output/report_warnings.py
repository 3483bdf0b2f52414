"""What to know before using an artifact. ONNX Runtime's own words stay in the report's details."""

from collections.abc import Iterator, Sequence

from kiln.base.errors import quote
from kiln.compiler.check import Case
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.ort.error_text import without_ort_text
from kiln.compiler.frontend.ort.sessions import has_provider
from kiln.compiler.frontend.partition.verdicts import NOT_ENTERED
from kiln.compiler.ir.dims import LARGEST_SIZE
from kiln.compiler.search.evaluation import Result
from kiln.compiler.search.state import Level
from kiln.spec.report import Report, ReportWarning, Timing
from kiln.target import CUDA

CPU_PROVIDER_ONLY = "cpu_provider_only"
_REBUILT = {
    Level.MMA_SYNC: ("mma_sync", "with mma.sync in place of Hopper's wgmma, and may be slower"),
    Level.PLAIN: ("plain_schedule", "without tensor cores, and may be slow"),
}


def warnings_of(result: Result, report: Report) -> tuple[ReportWarning, ...]:
    return (
        *_coverage(result),
        *_verification(result, report),
        *_providers(result, report),
        *_demotions(result),
        *_speed(result),
    )


def _coverage(result: Result) -> Iterator[ReportWarning]:
    """The graph's own warnings say what would be checked. These follow what was."""
    graph, reference = result.builder.graph, result.checker.reference
    cases = [answer.case for answer in reference.answers if not answer.case.is_hard]
    skipped = [label for label in reference.skipped if label != "empty"]  # Few models take an empty input.
    for warning in graph.warnings:
        if warning.code == "free_dimension" and cases and "usual" in skipped and not cases[0].is_sample:
            message = (
                "Dimensions without a hint stay free. The original rejects the sizes that Kiln guessed, "
                f"so the usual sizes for timing are {quote(cases[0].dimensions, 400)}. Hint the real ones."
            )
            yield ReportWarning(code=warning.code, message=message)
        else:
            yield warning
    if cases and skipped:
        ran = "; ".join(f"{case.label} {quote(case.dimensions, 200)}" for case in cases)
        why = without_ort_text(reference.skipped[skipped[0]])
        message = (
            f"Skipped checks: {', '.join(skipped)}. In the first, {why}. "
            f"Only these ran: {ran}. Hint the sizes that the model takes, or send samples."
        )
        yield ReportWarning(code="checks_skipped", message=message)
    if cases and result.whole:
        yield from _unchecked_sizes(graph, cases)
    if cases and (empty := [n.name for n, why in result.plan.reasons.items() if why.code == "needs_samples"]):
        message = (
            f"{quote(empty, 300)} met only empty tensors in the checks, so they stay on ONNX Runtime. "
            "Send samples on which those are not empty."
        )
        yield ReportWarning(code="needs_samples", message=message)


def _unchecked_sizes(graph: Graph, cases: Sequence[Case]) -> Iterator[ReportWarning]:
    limits = {symbol.name: symbol.high for symbol in graph.input_symbols if symbol.high < LARGEST_SIZE}
    reached = {name: max(case.dimensions.get(name, 0) for case in cases) for name in limits}
    if short := [name for name in limits if reached[name] < limits[name]]:
        allowed, checked = (quote({name: sizes[name] for name in short}, 300) for sizes in (limits, reached))
        message = (
            f"The artifact takes sizes up to {allowed}, but nothing over {checked} was checked. "
            "To check more, send a sample of the largest sizes that you use."
        )
        yield ReportWarning(code="sizes_not_checked", message=message)


def _verification(result: Result, report: Report) -> Iterator[ReportWarning]:
    reference = result.checker.reference
    if not reference.answers:
        why = without_ort_text(next(iter(reference.skipped.values())))
        message = f"No generated input could be used for checking: {why}. Send samples of real inputs."
        yield ReportWarning(code="needs_samples", message=message)
    elif result.verified == "no":
        message = (
            "The artifact was not compared with the original. Check it on the target before relying on it."
        )
        yield ReportWarning(code="not_verified", message=message)
    elif unrun := [level.target for level in report.levels if not level.verified]:
        message = (
            f"This host cannot run {', '.join(unrun)}. Run `kiln verify` on one that can before relying "
            "on it."
        )
        yield ReportWarning(code="level_not_verified", message=message)
    if result.verified == "partitions" or (result.whole and result.whole.amplifies):
        outcome = "only its partitions were" if result.verified == "partitions" else "it was"
        message = (
            "The model amplifies rounding: ONNX Runtime differs from itself by more than the tolerance when "
            f"last bits change. So {outcome} compared, with an allowance of that size."
        )
        yield ReportWarning(code="amplifies_rounding", message=message)


def _providers(result: Result, report: Report) -> Iterator[ReportWarning]:
    if report.summary.raced_cpu_only:
        yield _cpu_race_warning()
    if result.provider_fault:
        fault = without_ort_text(result.provider_fault)
        message = (
            f"With the nodes left to ONNX Runtime on its CUDA provider, {fault}. "
            "Run the artifact under the CPU provider, as `kiln.load` does; its partitions still use the GPU."
        )
        yield ReportWarning(code=CPU_PROVIDER_ONLY, message=message)


def _cpu_race_warning() -> ReportWarning:
    if has_provider(CUDA):
        cause = "Its CUDA provider did not load, or failed on this model; the log says how."
        remedy = "If it lacks NVIDIA's libraries, run `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    else:
        cause = "The installed build has no CUDA provider."
        remedy = (
            "To race it on the GPU, run `pip uninstall -y onnxruntime onnxruntime-gpu` and then "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    message = f"The speed-up is over ONNX Runtime on the CPU. {cause} {remedy} where Kiln compiles."
    return ReportWarning(code="raced_cpu_only", message=message)


def _demotions(result: Result) -> Iterator[ReportWarning]:
    plan, findings = result.plan, result.state.findings
    for level, (code, how) in _REBUILT.items():
        if rebuilt := [node.name for each in findings if each.level is level for node in each.nodes]:
            message = (
                f"The kernels of {quote(rebuilt, 300)} were rebuilt {how}. The report's repairs say why."
            )
            yield ReportWarning(code=code, message=message)
    if repaired := [node.name for each in findings if not each.is_rebuilt for node in each.nodes]:
        message = (
            f"Compiling {quote(repaired, 300)} failed, so they stay on ONNX Runtime. The report says how."
        )
        yield ReportWarning(code="repaired", message=message)
    if missed := [n.scope.name for n, why in plan.reasons.items() if n.scope and why == NOT_ENTERED]:
        names = quote(list(dict.fromkeys(missed)), 300)
        message = f"No check entered {names}, so those stay on ONNX Runtime. {NOT_ENTERED.remedy}"
        yield ReportWarning(code=NOT_ENTERED.code, message=message)
    if slow := list(dict.fromkeys(why for why in plan.reasons.values() if why.code == "not_faster")):
        several = "Several parts of the model were no faster compiled. The report gives the speed of each."
        message = slow[0].message if len(slow) == 1 else several
        yield ReportWarning(code="not_faster", message=f"{message} {slow[-1].remedy}")
    elif plan.is_original and result.checker.reference.answers:
        message = (
            "Nothing was compiled, so the artifact is the original. The report gives each node's reason."
        )
        yield ReportWarning(code="nothing_compiled", message=message)


def _speed(result: Result) -> Iterator[ReportWarning]:
    timings = result.timings if result.plan.groups else ()
    limit = result.builder.options.run_timeout_ms
    if limit and (late := next((timing for timing in timings if timing.compiled_ms > limit), None)):
        message = (
            f"At {_case(late)} a run takes {late.compiled_ms:.0f} ms here, so run_timeout_ms would stop it."
        )
        yield ReportWarning(code="over_run_timeout", message=message)
    for timing in timings:
        if timing.verdict == "slower" and timing.speedup_interval:
            low, high = timing.speedup_interval
            message = (
                f"At {_case(timing)} the artifact has {timing.speedup:.2f}x the original's speed "
                f"({low:.2f}x to {high:.2f}x)."
            )
            yield ReportWarning(code="slower", message=message)
    if busy := [timing for timing in result.timings if timing.busy_host]:
        message = (
            f"Other work took processor time during {len(busy)} of the {len(result.timings)} timings, "
            f"first at {_case(busy[0])}. Their speed-ups may lie outside their intervals. "
            "Time the artifact on an idle host with `kiln verify --baseline`."
        )
        yield ReportWarning(code="busy_host", message=message)


def _case(timing: Timing) -> str:
    return f"the {timing.label} shape" + (f" in {quote(list(timing.bodies), 200)}" if timing.bodies else "")
