"""The accuracy that a lower precision must hold, beside the tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kiln.base.errors import quote
from kiln.compiler.check.judge.agreement import Agreement

_LEAST_BETWEEN_ROWS = 0.5  # Below it, a constant is nearer to the original than the output is.
_SMALLEST_ALLOWANCE = 1e-9  # for a limit of 1


@dataclass(frozen=True)
class Spending:
    """How much of one limit an output uses."""

    excess: float  # as a multiple of what is allowed, in a form that adds in quadrature as errors do
    words: str
    case: int | None = None  # None if it takes all the cases to measure


@dataclass(frozen=True)
class Budget:
    min_cosine: float | None = None
    min_top1_agreement: float | None = None
    min_rank_correlation: float | None = None

    def spending(self, name: str, found: Agreement) -> Iterator[Spending]:
        output = quote(name)
        if self.min_cosine and found.cosine is not None:
            words = f"{output} has a cosine of {found.cosine:.8g} to the original's"
            words = f"{words}, and min_cosine is {self.min_cosine}"
            yield Spending(_angle(found.cosine, self.min_cosine), words, found.worst_case)
        if self.min_cosine and (between := found.cosine_between_rows) is not None:
            words = f"the differences between the rows of {output} are lost (a cosine of {between:.2g})"
            yield Spending(_angle(between, min(self.min_cosine, _LEAST_BETWEEN_ROWS)), words)
        if (least := self.min_top1_agreement) and found.top1 is not None:
            words = f"{output} has a top-1 agreement of {found.top1:.6g}, and min_top1_agreement is {least}"
            yield Spending(_share(found.top1, least), words)
        if (least := self.min_rank_correlation) and (assured := found.assured_rank_correlation) is not None:
            words = f"{output} has a rank correlation of {found.rank_correlation:.6g}"
            if assured != found.rank_correlation:
                words = f"{words}, which on so many rows assures only {assured:.4g}"
            yield Spending(_angle(assured, least), f"{words}, and min_rank_correlation is {least}")

    def unmeasured(self, found: Agreement) -> str | None:
        """An option that these outputs and cases give no figure for."""
        if self.min_top1_agreement and found.top1 is None:
            return "min_top1_agreement"
        return (
            "min_rank_correlation" if self.min_rank_correlation and found.rank_correlation is None else None
        )


def _share(value: float, least: float) -> float:
    return (1 - value) / ((1 - least) or _SMALLEST_ALLOWANCE)


def _angle(cosine: float, least: float) -> float:
    return math.sqrt(max(_share(cosine, least), 0))
