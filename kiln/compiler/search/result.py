"""A build, with what made it and what checking and timing found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kiln.compiler.check import Checker, Outcome
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.search.repair import Finding
from kiln.spec.report import Timing


@dataclass(frozen=True)
class Result:
    """Each stage adds its measurements. Those that were not made are empty."""

    plan: Partitioning
    builder: ArtifactBuilder
    checker: Checker
    built: Built
    parts: Sequence[Outcome] = ()  # for each partition
    whole: Outcome | None = None
    against_fp32: Outcome | None = None  # for a model that Kiln quantised
    timings: Sequence[Timing] = ()  # the usual shape first
    partition_timings: Sequence[Timing | None] = ()
    kernel_seconds: Mapping[int, Sequence[float]] = field(default_factory=dict)  # by partition
    node_seconds: Mapping[Node, float] = field(default_factory=dict)  # in the original
    findings: Sequence[Finding] = ()  # the faults of earlier builds

    @property
    def verified(self) -> Literal["model", "partitions", "no"]:
        if self.whole and self.whole.comparable:
            return "model"
        return "partitions" if self.whole and self.parts else "no"
