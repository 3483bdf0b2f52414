"""Check partitions on the tensors at their edges, then the whole model."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import onnx

from kiln.artifact import DEFAULT_NAME, LIBRARY_FILE, MODEL_FILE, Artifact, named
from kiln.base.errors import CompileError, quote
from kiln.compiler.check.accuracy import Accuracy
from kiln.compiler.check.cases.inputs import Feeds
from kiln.compiler.check.comparison import Comparison, Outcome, Run
from kiln.compiler.check.judge.budget import Budget
from kiln.compiler.check.judge.compare import Difference, Tolerance
from kiln.compiler.check.original import variants
from kiln.compiler.check.original.overlap import first_change, overlapping_call
from kiln.compiler.check.original.reference import Edges, Reference
from kiln.compiler.check.original.runner import Runner, Tensors, runs_of_each_case
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.support.disposable import Failure, attempt, attempts
from kiln.target import CPU, Device

Check: TypeAlias = Callable[[], Outcome]  # for a disposable process


@dataclass(frozen=True)
class Checker:
    graph: Graph
    reference: Reference
    tolerance: Tolerance
    narrowed: frozenset[str] = frozenset()  # the tensors for which the tolerance's precision counts
    allows_noise: bool = True
    budget: Budget = field(default_factory=Budget)  # for the whole model's outputs among those tensors
    device: Device = CPU  # of the artifacts that it checks
    levels: tuple[str, ...] = ("",)  # those of their CPU levels to check; "" is the best
    artifact_name: str | None = None  # that of a finished one, whose files have their final names
    binds_in_place: bool = True  # whether to try a whole artifact with its outputs over its inputs too

    def partitions(self, directory: Path, partitions: Sequence[Edges]) -> list[Outcome]:
        """Check each of the partitions that are built in `directory`, on the cases that reach it."""
        return list(self._run(self._partition_checks(directory, partitions)))

    def partitions_and_model(
        self, directory: Path, partitions: Sequence[Edges]
    ) -> tuple[list[Outcome], Outcome | None]:
        """The model is checked only if each partition passes. All share a process, and so a GPU context."""
        checks = self._partition_checks(directory, partitions)

        def last() -> Outcome:
            checks.clear()  # They hold the tensors at every edge.
            return self._artifact(directory)

        with closing(self._run(checks, last)) as outcomes:
            parts = list(islice(outcomes, len(partitions)))
            all_pass = all(part.comparable and not part.fault for part in parts)
            return parts, next(outcomes) if all_pass else None

    def _run(self, checks: list[Check], *more: Check) -> Generator[Outcome, None, None]:
        count = len(checks)

        def check(number: int) -> Outcome:
            return (checks[number] if number < count else more[number - count])()

        numbers, restarts = range(count + len(more)), self.device.keeps_faults
        with closing(attempts(check, numbers, self.reference.timeout, restarts=restarts)) as results:
            yield from map(_outcome, results)

    def _partition_checks(self, directory: Path, partitions: Sequence[Edges]) -> list[Check]:
        @lru_cache(maxsize=1)
        def within(body: str) -> Callable[[Edges], Outcome]:
            inside = [edges for edges in partitions if edges.body == body]
            return replace(self, reference=self.reference.within(body))._partition_check(directory, inside)

        def check(edges: Edges) -> Outcome:
            if not (cases := self.reference.cases_within(edges.body)):
                return Outcome()  # Only where a single case is tried again.
            outcome = within(edges.body)(edges)
            return replace(outcome, case=cases[outcome.case])

        return [partial(check, edges) for edges in partitions]

    def _partition_check(self, directory: Path, partitions: Sequence[Edges]) -> Callable[[Edges], Outcome]:
        reference, every = self.reference, tuple(partitions)
        built = cache(lambda: variants.Slicer(directory))

        # Made in the process that uses them: they can be far too large to send through a pipe.
        @cache
        def tensors_at(some: tuple[Edges, ...]) -> list[Tensors] | str:
            try:
                return reference.edge_tensors(some)
            except Exception as error:  # ORT's errors share no narrower base.
                return quote(" ".join(str(error).split()), 400)

        def check(edges: Edges) -> Outcome:
            if isinstance(tensors := tensors_at(every), str):
                tensors = tensors_at((edges,))
            if isinstance(tensors, str):
                fault = f"the original does not give the tensors at its edges: {tensors}"
                return Outcome(fault=fault, code="unchecked")
            given = {name: tensors[0][name] for name in edges.inputs}
            runner = self.partition_runner(directory, built().cut(edges.outputs, given))
            runs = self._at_each_level(runner, *runner.under_provider_of(self.device))
            expected = [{name: case[name] for name in edges.outputs} for case in tensors]
            return self._comparison(tensors, expected, given).outcome(runs * runs_of_each_case(self.device))

        return check

    def model(self, directory: Path) -> Outcome:
        """Check the whole artifact in `directory`."""
        return _outcome(attempt(partial(self._artifact, directory), self.reference.timeout))

    def uncompiled_model(self, directory: Path) -> Outcome:
        """Check a model that has nothing compiled."""
        original = replace(self.reference.original, destination=directory)
        return self.outputs_of(lambda: original.runner(variants.load(directory), optimize=True).run)

    def outputs_of(self, load: Callable[[], Run]) -> Outcome:
        """Check the whole model, as the function that `load` returns runs it."""
        return _outcome(attempt(lambda: self._whole([load()]), self.reference.timeout))

    def _artifact(self, directory: Path) -> Outcome:
        runner = self.artifact_runner(directory)
        on_gpu = runner.under_provider_of(self.device)
        if not on_gpu or _is_all_compiled(runner.model):
            return self._as_run_by(directory, runner, *on_gpu)
        outcome = self._as_run_by(directory, runner)
        if outcome.fault:
            return outcome
        # Partitions are checked under both providers. What fails only here is the work of ORT's GPU kernels.
        try:
            fault = self._as_run_by(directory, *on_gpu).fault
        except Exception as error:  # ORT's errors share no narrower base.
            fault = f"running it failed: {quote(' '.join(str(error).split()), 400)}"
        return replace(outcome, provider_fault=fault)

    def _as_run_by(self, directory: Path, *runners: Runner) -> Outcome:
        runs = self._at_each_level(*runners)
        outcome = self._whole(runs)
        if outcome.fault or not self.binds_in_place:
            return outcome
        faults = (self._fault_in_place(directory, run) for run in runs[:: len(self.levels)])
        return next(filter(None, faults), outcome)

    def _fault_in_place(self, directory: Path, run: Run) -> Outcome | None:
        """Nodes on ORT may overwrite what they still read, so they need only do as the original does."""
        if not (call := overlapping_call(self.graph, self.reference.answers)):
            return None
        number, feeds = call
        label = self.reference.answers[number].case.label
        if label != self.reference.safe_in_place:
            model = variants.load(directory, named(MODEL_FILE, self.artifact_name))
            if not _is_one_partition(model):
                return None
        if (name := first_change(run(feeds), run(dict(feeds)))) is None:
            return None
        fault = f"{quote(name)} changes in the {label} check when outputs are bound over inputs"
        return Outcome(fault=fault, case=number, excess=math.inf)

    def _whole(self, runs: list[Run]) -> Outcome:
        accuracy = Accuracy(self.reference, self.narrowed)
        outcome = self._whole_comparison().outcome(runs * runs_of_each_case(self.device), accuracy.measure)
        return accuracy.judged(outcome, self.budget)

    def noise_of_quantising(self) -> Sequence[Mapping[str, Difference]]:
        """For an artifact that is first compared on another host. Empty unless the model quantises."""
        if not any("Quantize" in node.op_type for node in self.graph.nodes):
            return ()
        noise = attempt(self._whole_comparison().noise, self.reference.timeout)
        return () if isinstance(noise, Failure) else noise

    def tolerance_of(self, name: str) -> Tolerance:
        return self.tolerance if name in self.narrowed else replace(self.tolerance, precision="fp32")

    def artifact_runner(self, directory: Path) -> Runner:
        """For the whole artifact in `directory`, with the same random draws as the original."""
        original = self.reference.original
        where = Artifact(directory, self.artifact_name or DEFAULT_NAME)
        model, library = where / MODEL_FILE, where / LIBRARY_FILE
        if original.is_random:
            model = variants.save_in(directory, variants.load(directory, model.name))
        return Runner(model, original.threads, library, reopens=original.reopens)

    def partition_runner(self, directory: Path, model: onnx.ModelProto) -> Runner:
        """For a model that was cut out of the artifact in `directory`."""
        path, threads = variants.save_in(directory, model), self.reference.original.threads
        return Runner(path, threads, directory / LIBRARY_FILE, optimize=False)

    def _at_each_level(self, *runners: Runner) -> list[Run]:
        return [replace(runner, level=level).run for runner in runners for level in self.levels]

    def _comparison(self, feeds: Sequence[Feeds], expected: Sequence[Tensors], given: Tensors) -> Comparison:
        return Comparison(
            self.reference, feeds, expected, given, self.tolerance_of, self.narrowed, self.allows_noise
        )

    def _whole_comparison(self) -> Comparison:
        answers = self.reference.answers
        return self._comparison([each.case.feeds for each in answers], [each.outputs for each in answers], {})


def require_usable_gpu(failure: Failure) -> None:
    """No node is to blame for a GPU that cannot be used."""
    if failure.kind == "gpu":
        raise CompileError(failure.message, code="gpu_unusable")


def _is_all_compiled(model: Path) -> bool:
    nodes = onnx.load(model, format="protobuf", load_external_data=False).graph.node
    return all(node.domain.startswith("ai.kiln") for node in nodes)


def _is_one_partition(model: onnx.ModelProto) -> bool:
    nodes, outputs = model.graph.node, {value.name for value in model.graph.output}
    return len(nodes) == 1 and nodes[0].domain.startswith("ai.kiln") and outputs <= set(nodes[0].output)


def _outcome(result: Outcome | Failure) -> Outcome:
    if isinstance(result, Failure):
        require_usable_gpu(result)
        return Outcome(fault=f"running it failed: {result.message}", code="run_failed", excess=math.inf)
    return result
