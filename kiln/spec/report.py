"""The compile report: what was compiled, what was not and why, how it was checked, and how fast it is."""

from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

SpeedVerdict: TypeAlias = Literal["faster", "slower", "within_noise"]
ErrorVerdict: TypeAlias = Literal["pass", "rounding", "unproved", "fail"]
NumberFormat: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16", "int8", "int4"]


class Record(BaseModel):
    """Stored data. Unknown fields are ignored, so that an older Kiln reads what a newer one wrote."""

    # An error may be infinite, and JSON has no number for that.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", use_attribute_docstrings=True)


class Margin(Record):
    """The value that came nearest to its limit, or went furthest past it."""

    output: str
    """The tensor that holds it."""
    error: float
    """Its absolute error. For labels, how many differ."""
    allowed: float
    """What the tolerance allows there, in the same unit."""
    verdict: ErrorVerdict
    """Either "pass" within that, "rounding" if the original differs about as much from itself when last bits
    change, or "unproved" if such noise would excuse any output."""


class Summary(Record):
    """The figures that a pipeline gates on."""

    verified: Literal["model", "partitions", "no"] = "no"
    """What was compared with the original: the whole "model", only its "partitions", or "no" part."""
    max_error: float | None = None
    """The whole model's largest error, as a share of that output's peak in the original.

    It is large for an output near zero, and may be "Infinity".
    """
    margin: Margin | None = None
    """The whole model's error against what was allowed."""
    partitions_margin: Margin | None = None
    """The same at the partitions' edges, where only those are `verified`."""
    precision: NumberFormat | None = None
    """What the artifact is in: "fp32" if no node took a lower one."""
    cosine: float | None = None
    """In a lower precision, the lowest cosine between an output and the original's, less that one's mean."""
    top1_agreement: float | None = None
    """In a lower precision, the share of rows whose largest value stays in place, and of equal labels."""
    rank_correlation: float | None = None
    """In a lower precision, Spearman's correlation with the original, for the output where it is lowest."""
    speedup: float | None = None
    """ONNX Runtime's time over the artifact's at the usual shape; null where the target could not run."""
    speedup_interval: tuple[float, float] | None = None
    """Its confidence interval, as in the first of `timings`."""
    speedup_verdict: SpeedVerdict | None = None
    """That timing's `verdict`."""
    speedup_min: float | None = None
    """The same ratio at the worst shape timed."""
    speedup_padded: float | None = None
    """The same ratio at the usual shape with 60% padding, for a model with a padding mask."""
    raced_cpu_only: bool = False
    """True if a CUDA artifact's speed-ups are over ONNX Runtime on the CPU, for want of its CUDA provider."""
    compiled_share: float = 0.0
    """The share of the model's arithmetic inside partitions."""
    compiled_share_known: bool = True
    """False if work on ONNX Runtime cannot be counted. `compiled_share` is then `time_share` at most."""
    time_share: float | None = None
    """The share of the original's time that the compiled nodes took; null where it could not be profiled.

    What an If, Loop or Scan takes beyond its nodes is not counted.
    """


class ReportWarning(Record):
    """A stable code for programs, and a message for people."""

    code: str
    """Stable, for programs."""
    message: str
    """For people."""


class Node(Record):
    """A node of the uploaded graph."""

    name: str
    """As in the model, or made up if it has none."""
    op_type: str
    """Its ONNX operator."""
    position: int | None = None
    """Its index in the uploaded graph. A node from a body has none, and `blocklist_nodes` takes its name."""
    body: str | None = None
    """The body of an If, Loop or Scan that it lies in: that node's name, a slash and the attribute."""


class FallbackNode(Node):
    """A node left on ONNX Runtime."""

    code: str = "unsupported"
    """Why it is not compiled, for programs."""
    reason: str
    """The same for people."""
    remedy: str | None = None
    """The hint or option that would get it compiled, where one exists."""
    inputs: tuple[str, ...] = ()
    """The tensors that it reads, less the constant ones, and the results of its bodies."""
    outputs: tuple[str, ...] = ()
    """The tensors that it writes."""
    cause: str | None = None
    """The name of another such node, if this one is left only because that one is."""
    share: float | None = None
    """Its share of the model's arithmetic, as far as that can be counted."""
    milliseconds: float | None = None
    """Its time in the original at the usual shape. Null for an If, Loop or Scan, whose nodes have it."""


class Fp32Node(Node):
    """A node that was meant for the lower precision, and runs in fp32."""

    code: str
    """Why it stays in fp32, for programs."""
    reason: str
    """The same for people."""


class Precision(Record):
    """What the option `precision` did."""

    name: Literal["tf32", "fp16", "bf16", "int8", "int4"]
    """The number format."""
    calibration: Literal["static", "dynamic"] | None = None
    """For int8, "static" if there were samples to calibrate on, or else "dynamic"."""
    low_precision_io: bool = False
    """Whether float32 inputs and outputs became float16."""
    nodes: tuple[Node, ...] = ()
    """The nodes in the lower precision."""
    fp32_nodes: tuple[Fp32Node, ...] = ()
    """Those that stay in fp32, and why."""
    max_error: float | None = None
    """Against the fp32 original."""
    cosine: float | None = None
    """As in the summary."""
    top1_agreement: float | None = None
    """As in the summary."""
    rank_correlation: float | None = None
    """As in the summary."""
    min_cosine: float | None = None
    """What the cosine was held to."""
    min_top1_agreement: float | None = None
    """The option of that name."""
    min_rank_correlation: float | None = None
    """The option of that name."""
    rtol: float
    """The allowed error, as a share of a channel's largest magnitude."""
    atol: float
    """The allowed absolute error of float32 outputs."""


class Repair(Record):
    """Nodes for which compiling failed or gave other values."""

    nodes: tuple[Node, ...]
    """The nodes that failed."""
    code: str
    """The kind of fault, for programs."""
    reason: str
    """What was seen, for people."""
    outcome: Literal["onnxruntime", "plain_schedule"] = "onnxruntime"
    """Either "onnxruntime" if they went back there, or "plain_schedule" if rebuilt without a pass."""
    disabled_pass: str | None = None
    """That pass: "wgmma", which leaves the tensor cores' older instruction, or "tensor_cores"."""
    reproducer: str | None = None
    """With `debug`, the artifact's folder that holds a model and inputs which show the fault."""


class Tensor(Record):
    """An input or output of the model or of a partition."""

    name: str
    """As in the model."""
    dtype: str
    """NumPy's name for its type, or string or unknown."""
    shape: tuple[int | str, ...] | None = None
    """Sizes, or expressions in the input dimensions; null where the rank is unknown."""


class Padding(Record):
    """The input that hides a batch's padding from attention."""

    mask: str
    """Its name."""
    value: float
    """What it holds at a padded position."""
    zeroed_outputs: tuple[str, ...] = ()
    """Those that the option `padded_outputs` has made 0 there."""
    gain_if_zeroed: float | None = None
    """How many times faster a batch with 60% padding would be with that option, estimated from arithmetic."""


class Timing(Record):
    """Latency beside the original's at one shape, from interleaved pairs of runs."""

    label: str = "usual"
    """Which shape this is: smallest, usual, largest, a profile or a sample."""
    bodies: tuple[str, ...] = ()
    """The If, Loop and Scan bodies that these inputs entered."""
    dimensions: dict[str, int] = Field(default_factory=dict)
    """The size of each open dimension."""
    original_ms: float
    """The median on ONNX Runtime alone."""
    compiled_ms: float
    """The artifact's median."""
    speedup: float
    """The median of the pairs' ratios, which need not be the ratio of the two medians."""
    speedup_interval: tuple[float, float] | None = None
    """Its 95% confidence interval; under six pairs, their range. Null where there was time for only one."""
    verdict: SpeedVerdict | None = None
    """Either "faster" or "slower" if that interval lies on one side of 1, and else "within_noise"."""
    busy_host: bool = False
    """Whether other work took processor time from the race, which moves the ratio beyond that interval."""
    pairs: int = 0
    """How many pairs of runs were timed."""
    provider: str = "CPUExecutionProvider"
    """ONNX Runtime's execution provider that ran the original."""
    compiled_provider: str = "CPUExecutionProvider"
    """The one that ran the artifact."""
    cpu_provider_ms: float | None = None
    """Where that is the CUDA provider, the artifact's median under the CPU provider."""


class Candidate(Record):
    """A precision that "auto" tried."""

    precision: NumberFormat
    """The number format."""
    chosen: bool = False
    """Whether it is the artifact."""
    code: str | None = None
    """Why it lost, for programs: "accuracy", "slower", "within_noise" or "failed"."""
    reason: str | None = None
    """The same for people."""
    timing: Timing | None = None
    """Beside the original at the usual shape; null if it lost before it was timed."""
    size_bytes: int | None = None
    """Of its model, weights and library; null if it lost before it was built."""
    max_error: float | None = None
    """As in the summary."""
    cosine: float | None = None
    """As in the summary."""
    top1_agreement: float | None = None
    """As in the summary."""
    rank_correlation: float | None = None
    """As in the summary."""


class Throughput(Record):
    """A decoder's speed in one phase."""

    phase: Literal["prefill", "decode"]
    """Either "prefill" for a prompt, or "decode" for one step after it."""
    tokens: int
    """The new tokens in the call that was timed, over its whole batch."""
    length: int
    """The sequence's length after the call."""
    original_tokens_per_second: float
    """On ONNX Runtime alone."""
    compiled_tokens_per_second: float
    """With the artifact."""
    speedup: float
    """The median ratio of paired calls."""
    speedup_interval: tuple[float, float] | None = None
    """As in a timing."""
    verdict: SpeedVerdict | None = None
    """As in a timing."""


class KernelCall(Record):
    """One step of a partition."""

    kernel: str
    """Its name. Calls of one name share their code."""
    family: str
    """Its kinds of loop: matmul, attention, reduce and map, joined by +."""
    nodes: tuple[str, ...] = ()
    """The nodes whose work it does."""
    flops: int = 0
    """The operations of its sums at the usual shape, in one run of the partition."""
    bytes: int = 0
    """What it reads and writes at that shape, each time."""
    count: int | None = None
    """How often a run of the model makes it, over all trips of its loops; null where it was not timed."""
    milliseconds: float | None = None
    """Their time together; null where the target could not run, or the usual inputs do not reach the call."""
    idle: bool = False
    """Whether it is skipped at the usual shape, as a decoder's other phase is."""


class KernelCounts(Record):
    """Distinct kernels, by where they came from."""

    built: int = 0
    """Distinct kernels that this compile built."""
    reused: int = 0
    """Those from the cache of an earlier compile."""
    tuned: int = 0
    """Those whose schedule a measured search chose, in this compile or an earlier one."""


class Partition(Record):
    """Nodes that became one custom op."""

    name: str
    """partition_0, partition_1 and so on."""
    nodes: tuple[Node, ...] = ()
    """The nodes that it replaces."""
    kernels: tuple[str, ...] = ()
    """The name of each call's kernel."""
    calls: tuple[KernelCall, ...] = ()
    """In the order in which they run."""
    inputs: tuple[Tensor, ...] = ()
    """The tensors that it reads, less the constant ones."""
    outputs: tuple[Tensor, ...] = ()
    """The tensors that it hands on."""
    compiled_share: float | None = None
    """Its share of the model's arithmetic, over all trips of its loops."""
    runs: int | None = None
    """How often it runs on the usual inputs: 0 in another branch. Null where it was not timed."""
    max_error: float | None = None
    """At its edges, as a share of the peak there. In int8 and int4, it is against the quantised model."""
    margin: Margin | None = None
    """The same error against what was allowed."""
    timing: Timing | None = None
    """One run, beside its own nodes on ONNX Runtime, at the usual shape."""


class Fusion(Record):
    """Nodes that became one operation or kernel."""

    kind: str
    """The kernel's family."""
    nodes: tuple[str, ...] = ()
    """The fused nodes' names."""
    partition: str | None = None
    """The partition that holds the kernel."""


class Check(Record):
    """One comparison of the whole model."""

    label: str = "usual"
    """Which case this is: a kind of shape, a hard case, a profile or a sample."""
    against: Literal["original", "quantised"] | None = None
    """Either the "original", or in int8 and int4 also Kiln's "quantised" model on ONNX Runtime."""
    bodies: tuple[str, ...] = ()
    """The If, Loop and Scan bodies that these inputs entered."""
    dimensions: dict[str, int] = Field(default_factory=dict)
    """The size of each open dimension."""
    input_shapes: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """By the input's name."""
    max_error: float | None = None
    """The largest of `output_errors`."""
    output_errors: dict[str, float] = Field(default_factory=dict)
    """Each output's largest error, as a share of its peak in that model."""
    margins: tuple[Margin, ...] = ()
    """Each output's error against what was allowed, the worst first."""
    skipped: str | None = None
    """Why these inputs proved nothing, if so."""


class Environment(Record):
    """Where the checks and timings were made."""

    processor: str
    """The model that the host reports."""
    threads: int
    """ONNX Runtime's, on both sides."""
    onnxruntime_version: str
    """The release that ran both sides."""
    gpu: str | None = None
    """For a CUDA target, on a host that has one."""


class StageTime(Record):
    """A stage of the compile, with its time over all rounds."""

    name: str
    """As in a job's `stage`."""
    seconds: float
    """Without any wait for other compiles."""


class Level(Record):
    """One of the targets that an artifact holds."""

    target: str
    """A processor level, or a GPU's architecture."""
    verified: bool
    """Whether it ran in the checks. The summary says how much of the model those compared."""


class System(Record):
    """An operating system that the artifact has a library for."""

    os: str
    """As in the option of that name."""
    verified: bool
    """Whether its library gave the original's values."""
    method: Literal["native", "wine"] | None = None
    """Either "native" for the report's checks, or "wine" for the test vectors there; null if none ran."""
    detail: str
    """How it was verified, or why not, for people."""
    onnxruntime_version: str | None = None
    """The release that ran it."""
    max_error: float | None = None
    """As in the summary, over what ran there."""


class Report(Record):
    """What a compile did, how that was checked, and how fast the result is."""

    summary: Summary = Field(default_factory=Summary)
    """The figures to gate on."""
    warnings: tuple[ReportWarning, ...] = ()
    """What to know before using the artifact."""
    target: str | None = None
    """The processor level that was built for.

    Of several, the best that ran: kernels and timings are its own.
    """
    levels: tuple[Level, ...] = ()
    """Every level that the artifact holds, the best last."""
    systems: tuple[System, ...] = ()
    """Every system that it has a library for. All timings are from Linux."""
    name: str | None = None
    """The option of that name, which starts the names of the artifact's files."""
    rtol: float | None = None
    """The option of that name; null where each output had its default."""
    atol: float | None = None
    """As for `rtol`."""
    inputs: tuple[Tensor, ...] = ()
    """The artifact's, with the hinted sizes filled in."""
    outputs: tuple[Tensor, ...] = ()
    """The artifact's, in the same form."""
    constants: dict[str, Any] = Field(default_factory=dict)
    """The original's inputs that the option of that name pinned, with their values."""
    partitions: tuple[Partition, ...] = ()
    """What was compiled."""
    fallback_nodes: tuple[FallbackNode, ...] = ()
    """What was not, and why."""
    repairs: tuple[Repair, ...] = ()
    """What was compiled, failed, and was given back or rebuilt."""
    padding: Padding | None = None
    """Null unless attention obeys a padding mask."""
    precision: Precision | None = None
    """Null for fp32."""
    candidates: tuple[Candidate, ...] = ()
    """With precision "auto", all that it tried."""
    fusions: tuple[Fusion, ...] = ()
    """The kernels that do the work of several nodes."""
    kernel_counts: KernelCounts = Field(default_factory=KernelCounts)
    """How many kernels were built, reused and tuned."""
    checks: tuple[Check, ...] = ()
    """The whole model's comparisons."""
    timings: tuple[Timing, ...] = ()
    """The whole model, before and after. The usual shape comes first."""
    throughput: tuple[Throughput, ...] = ()
    """For a model with a cache of keys and values, its tokens a second in each phase."""
    environment: Environment | None = None
    """Null where nothing was built."""
    stages: tuple[StageTime, ...] = ()
    """Where the compile's own time went."""
