"""Run the original on every case, and keep the answers."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kiln.artifact import MODEL_FILE
from kiln.base.errors import CompileError, InvalidModelError, InvalidSamplesError
from kiln.compiler.check.cases.inputs import HARD_LABELS, Case
from kiln.compiler.check.cases.namesakes import NAMESAKE_LABELS
from kiln.compiler.check.cases.recipes import candidates, recipes
from kiln.compiler.check.original import variants
from kiln.compiler.check.original.bodies import body_templates, with_bodies_entered
from kiln.compiler.check.original.draws import needs_new_sessions
from kiln.compiler.check.original.generation import OwnCaches, generation
from kiln.compiler.check.original.growth import affordable_recipes
from kiln.compiler.check.original.overlap import first_change, overlapping_call
from kiln.compiler.check.original.reference import Answer, Reference, first_accepted
from kiln.compiler.check.original.runner import LOAD_SECONDS, RUN_SECONDS, Runner
from kiln.compiler.check.original.variants import Original
from kiln.compiler.frontend.analysis.decoders import Decoder, find_decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.spec.options import Options

HARD_CASE_SECONDS = 30  # On zeros, a loop in the original may never end.
_GENERATION = "generation"  # the label of a decoder's prompt and steps together
_IN_PLACE = "in place"  # that of a case that is run again, with its outputs over its inputs


def run_reference(
    graph: Graph,
    upload: Path,
    directory: Path,
    options: Options,
    samples: Sequence[Sample],
    threads: int,
    *,
    generates: bool = True,
) -> Reference:
    original = Original(graph, directory, threads)
    # The uploaded file is the better witness, as it has not been through Kiln at all.
    model = original.directory / MODEL_FILE if options.outputs else upload
    if original.is_random:
        repeatable = variants.load(original.directory)
        model = variants.save_in(directory, repeatable)
        original = replace(original, reopens=needs_new_sessions(repeatable))
    baseline = model
    # Only the loaded graph has the artifact's types at its edges, and its zeros.
    if options.low_precision_io or (graph.padding and graph.padding.zeroes_outputs):
        model = variants.save_in(original.directory, variants.load(original.directory))
    runner = Runner(model, original.answering_threads, reopens=original.reopens, pinned=graph.constants)
    generated = affordable_recipes(graph, model, recipes(graph, options, samples)) if generates else {}
    decoder = find_decoder(graph) if generates else None
    results = _results(graph, runner, candidates(graph, generated, samples), decoder)
    in_place = results.pop(_IN_PLACE, None)
    answers = [result for result in results.values() if isinstance(result, Answer)]
    failures = {label: result for label, result in results.items() if isinstance(result, Failure)}
    if graph.bodies and generates:
        # What hung or crashed the original would do so again.
        fatal = {label for label, each in failures.items() if each.kind in ("crash", "timeout")}
        templates = [case for case in body_templates(generated, answers) if case.label not in fatal]
        answers = with_bodies_entered(original, runner, answers, templates)
    # Many models reject these, and no caller of those will send them.
    optional = (*HARD_LABELS, *NAMESAKE_LABELS)
    failures = {label: each for label, each in failures.items() if label not in optional}
    if all(each.case.is_hard for each in answers):
        answers = []
        _require_runnable(runner, list(failures.values()) if options.verify else [])
    for sample in samples:
        if sample.label in failures:
            raise InvalidSamplesError(
                f"{sample.label.capitalize()} proves nothing: {failures[sample.label].message}. "
                "Send inputs that the original answers."
            )
    answered = {answer.case.label for answer in answers}
    skipped = {label: failure.message for label, failure in failures.items() if label not in answered}
    safe_in_place = in_place.case.label if isinstance(in_place, Answer) else None
    return Reference(original, baseline, tuple(answers), skipped, safe_in_place=safe_in_place)


def _results(
    graph: Graph, runner: Runner, checks: Mapping[str, Iterator[Case]], decoder: Decoder | None
) -> dict[str, Answer | Failure]:
    """By label, with the hard cases last."""
    caches = OwnCaches(graph, runner)

    answers: list[Answer] = []  # of the disposable process

    def answer(label: str) -> Mapping[str, Answer | Failure]:
        if decoder and label == _GENERATION:
            return generation(graph, decoder, runner)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends the disposable process.
        signal.alarm(HARD_CASE_SECONDS if label in (*HARD_LABELS, _IN_PLACE) else 0)
        if label == _IN_PLACE:
            return _repeated_in_place(graph, runner, answers)
        result = first_accepted(runner, map(caches.fill, checks[label]))
        signal.alarm(0)
        if isinstance(result, Answer):
            answers.append(result)
        return {label: result}

    labels = [*checks, _GENERATION] if decoder and decoder.caches else list(checks)
    labels.sort(key=lambda label: label in HARD_LABELS)
    labels.append(_IN_PLACE)  # Last, as overwritten inputs may crash the original.
    results: dict[str, Answer | Failure] = {}
    for label, found in zip(labels, attempt_each(answer, labels, RUN_SECONDS), strict=True):
        results |= {label: found} if isinstance(found, Failure) else found
    return results


def _repeated_in_place(graph: Graph, runner: Runner, answers: Sequence[Answer]) -> dict[str, Answer]:
    """Empty unless the original answers the overlapping call as it does with separate buffers."""
    if call := overlapping_call(graph, answers):
        number, feeds = call
        if first_change(runner.run(feeds), answers[number].outputs) is None:
            return {_IN_PLACE: answers[number]}
    return {}


def _require_runnable(runner: Runner, failures: Sequence[Failure]) -> None:
    """Where no case was answered, raises unless other inputs might be."""
    if isinstance(opened := attempt(lambda: bool(runner.session), LOAD_SECONDS), Failure):
        raise InvalidModelError(f"ONNX Runtime cannot load the model: {opened.message}")
    if failures and all(each.kind == "memory" for each in failures):
        raise CompileError(
            "There is not enough memory to run the original model, so nothing can be checked. Hint smaller "
            "shapes, or use a host with more memory. A worker's limit is KILN_MAX_MEMORY_BYTES.",
            code="out_of_memory",
        )
