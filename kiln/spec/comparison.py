"""Two artifacts side by side: A, and B beside it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from kiln.spec.job import Notice, State
from kiln.spec.report import Environment, Record, ReportWarning, SpeedVerdict
from kiln.spec.request import Asked


class Contender(Record):
    """One of the two artifacts."""

    model_id: str | None = None
    """The option of that name."""
    source_sha256: str | None = None
    """As in its manifest; null if an earlier release wrote that."""
    asked: Asked | None = None
    """Likewise."""
    target: str
    """The level that ran."""
    precision: str
    """The number format that it was built in."""
    size_bytes: int
    """Of its model, weights and library."""


class RequestDifference(Record):
    """A part of the requests in which the two differ."""

    name: str
    """shape_hints, target, or an option."""
    a: Any = None
    """Null for the default."""
    b: Any = None
    """Likewise."""


class Race(Record):
    """Their latency on one set of inputs, from interleaved pairs of runs."""

    label: str
    """Where the inputs came from."""
    input_shapes: dict[str, tuple[int, ...]]
    """By the input's name."""
    a_ms: float
    """The median."""
    b_ms: float
    """Likewise."""
    speedup: float
    """The median of A's time over B's, so above 1 where B is faster."""
    speedup_interval: tuple[float, float] | None = None
    """Its 95% confidence interval; under six pairs, their range."""
    verdict: SpeedVerdict | None = None
    """What that interval says of B."""
    busy_host: bool = False
    """Whether other work took processor time from the race."""
    pairs: int
    """How many pairs of runs were timed."""


class OutputDifference(Record):
    """How far one of B's outputs is from A's, over all the inputs."""

    name: str
    """As in the model."""
    max_error: float | None = None
    """The largest error of floats, as a share of A's peak. It may be "Infinity". Null with a `mismatch`."""
    unequal: int = 0
    """In the worst case, how many integers, strings, NaN and infinities differ."""
    cosine: float | None = None
    """As in a report's summary."""
    top1_agreement: float | None = None
    """As in a report's summary."""
    rank_correlation: float | None = None
    """As in a report's summary."""
    mismatch: str | None = None
    """Set where their shapes or types differ, so that values cannot be compared."""


class Comparison(Record):
    """What `kiln compare` finds."""

    a: Contender
    """The one that the other is measured against."""
    b: Contender
    """The other."""
    same_source: bool | None = None
    """Whether they were compiled from the same model; null unless both manifests name theirs."""
    differences: tuple[RequestDifference, ...] | None = None
    """Null unless both manifests hold their request."""
    inputs: Literal["samples", "generated"]
    """What both ran on."""
    cases: int
    """How many sets of inputs."""
    races: tuple[Race, ...]
    """The most usual shape comes first."""
    outputs: tuple[OutputDifference, ...]
    """Those that both have."""
    warnings: tuple[ReportWarning, ...] = ()
    """What to know before trusting the figures."""
    environment: Environment
    """Where both ran."""


class ComparisonJob(BaseModel, frozen=True):
    """One request to compare two jobs' artifacts on a worker, and what has become of it."""

    id: str = Field(description="32 hexadecimal digits.")
    a: str = Field(description="The id of the job that the other is measured against.")
    b: str = Field(description="The other's id.")
    state: State = Field(description="Where it stands.")
    waiting_reason: str | None = Field(description="Why it has not started, or is waiting.")
    finished_at: datetime | None = Field(description="When it ended.")
    error: Notice | None = Field(description="Why it failed.")
    result: Comparison | None = Field(description="Null until it has succeeded.")
