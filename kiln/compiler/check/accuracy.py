"""Hold a whole model's outputs to the accuracy budget."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from kiln.compiler.check.comparison import Outcome
from kiln.compiler.check.judge.agreement import Agreement, Evidence
from kiln.compiler.check.judge.budget import Budget
from kiln.compiler.check.original.reference import Reference
from kiln.compiler.check.original.runner import Tensors
from kiln.compiler.frontend.analysis.decoders import find_decoder


class Accuracy:
    """Of these outputs, in the ordinary cases. Each case may run several times, as at each level."""

    def __init__(self, reference: Reference, outputs: Collection[str]) -> None:
        self._answers, self._outputs = reference.answers, outputs
        decoder = find_decoder(reference.original.graph) if outputs else None
        self._caches = decoder.caches if decoder else {}
        self._runs: Counter[int] = Counter()
        self._evidence: dict[tuple[str, int], Evidence] = {}

    def measure(self, case: int, actual: Tensors) -> None:
        answer = self._answers[case]
        self._runs[case] += 1
        for name in () if answer.case.is_hard else filter(self._outputs.__contains__, answer.outputs):
            new = Evidence(ranks=name not in self._caches)
            self._evidence.setdefault((name, self._runs[case]), new).add(
                case, actual[name], answer.outputs[name]
            )

    def judged(self, outcome: Outcome, budget: Budget) -> Outcome:
        found = [(name, evidence.agreement()) for (name, _), evidence in self._evidence.items()]
        if not found:
            return outcome
        outcome = replace(outcome, agreement=Agreement.over(each for _, each in found))
        spent = [spending for name, each in found for spending in budget.spending(name, each)]
        if (worst := max(spent, key=lambda each: each.excess, default=None)) is None:
            return outcome
        if worst.excess <= 1 or (outcome.fault and outcome.excess >= worst.excess):
            return replace(outcome, excess=max(outcome.excess, worst.excess))
        where = "" if worst.case is None else f" (in the {self._answers[worst.case].case.label} check)"
        return replace(
            outcome,
            fault=worst.words + where,
            case=worst.case or 0,
            spans_cases=worst.case is None,
            excess=worst.excess,
            comparable=True,
        )
