"""How to compile. The API, the command line and the docs all derive from these fields."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from typing_extensions import Self

from kiln.base.errors import InvalidOptionsError, did_you_mean, quote
from kiln.base.loose_json import strict_json
from kiln.spec.option_types import (
    ArtifactName,
    Constants,
    Count,
    Name,
    NodeRef,
    Number,
    Profile,
    Systems,
    Tolerance,
    Words,
    as_list,
    canonical_precision,
    lowercase,
    printable,
)

QUANTISED = ("int8", "int4")  # the precisions that rewrite the model before it is compiled
AUTO = "auto"
GPU_TUNE_SECONDS = 30
MAX_OPTIONS_LENGTH = 1024 * 1024
_EXAMPLE = '{"keep": "all", "threads": 2}'


class Options(BaseModel):
    """How to compile. An unknown option is an error, and null or empty text means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    keep: Annotated[Literal["faster", "all"], BeforeValidator(lowercase)] = Field(
        default="faster",
        description='"faster" keeps only what wins against ONNX Runtime; "all", every correct partition.',
    )
    profiles: Annotated[tuple[Profile, ...], BeforeValidator(as_list)] = Field(
        default=(),
        description="Sets of dimension sizes to check and time at, in place of generated ones, "
        'such as [{"batch_size": 1, "sequence_length": 128}].',
    )
    min_ops: Count = Field(default=1, description="The fewest compute nodes worth a partition.")
    blocklist_ops: Words = Field(default=(), description="Op types that stay on ONNX Runtime.")
    blocklist_nodes: Annotated[tuple[NodeRef, ...], BeforeValidator(as_list)] = Field(
        default=(),
        description="Nodes that stay on ONNX Runtime: names, positions in the uploaded graph, "
        'or ranges of positions such as "0-50".',
    )
    require_full: bool = Field(
        default=False,
        description="Fail, naming the nodes in the way, unless the whole graph becomes one partition. "
        'Implies keep "all".',
    )
    max_batch_size: Count | None = Field(
        default=None, description="An upper bound for free leading dimensions that have no hint."
    )
    max_seq_size: Count | None = Field(
        default=None, description="An upper bound for the other free dimensions that have no hint."
    )
    on_shape_miss: Annotated[Literal["error", "fallback"], BeforeValidator(lowercase)] = Field(
        default="error",
        description='Outside the hinted range the artifact raises an error, or with "fallback" '
        "runs the original graph.",
    )
    run_timeout_ms: Annotated[int, Field(ge=1, le=86_400_000), Number] | None = Field(
        default=None,
        description="A call of the artifact fails once it has run this long, and the session stays usable. "
        "For CPU targets.",
    )
    verify: bool = Field(
        default=True,
        description="Compare and time the artifact against the original. Switching this off allows a target "
        'that the worker cannot run, and implies keep "all".',
    )
    rtol: Tolerance | None = Field(
        default=None,
        description="The allowed error, as a share of the largest magnitude in a value's channel. "
        "The default follows the output's type and the precision: 1e-3 for fp32.",
    )
    atol: Tolerance | None = Field(
        default=None,
        description="The allowed absolute error, added to rtol's share. "
        "The default follows the output's type: 1e-5 for fp32.",
    )
    threads: Annotated[int, Field(ge=1, le=1024), Number] | None = Field(
        default=None, description="The thread count to tune and time for. The default is the worker's cores."
    )
    tune_seconds: Annotated[float, Field(ge=0, le=86_400), Number] | None = Field(
        default=None,
        description="The budget for a measured search of schedules. Its results are cached. "
        f"For a CUDA target that is verified, the default is {GPU_TUNE_SECONDS}, or a tenth of "
        "timeout_seconds if that is less. For any other it is 0.",
    )
    precision: Annotated[
        Literal["fp32", "tf32", "fp16", "bf16", "int8", "int4", "auto"], BeforeValidator(canonical_precision)
    ] = Field(
        default="fp32",
        description='The number format of weights and products. "tf32" is for CUDA targets. "int8" '
        "takes in convolutions too if there are samples to calibrate on. "
        '"int4" stores the weights of matmuls in blocks of 4 bits. Nodes that push the error past '
        'tolerance go back to fp32. "auto" tries those that suit the target, and takes the fastest.',
    )
    min_cosine: Annotated[float, Field(gt=0, lt=1), Number] | None = Field(
        default=None,
        description="The least cosine between each output in a lower precision and the original's, each "
        'less its mean. Nodes go back to fp32 until it holds. The default is 0.99, or 0.98 for "int4". '
        "It holds beside rtol and atol, and changes neither.",
    )
    min_top1_agreement: Annotated[float, Field(gt=0, le=1), Number] | None = Field(
        default=None,
        description="The least share of rows whose largest value stays in place. With one score for each "
        "row, it is the share of batches that keep their best row. It is held as min_cosine is.",
    )
    min_rank_correlation: Annotated[float, Field(gt=0, le=1), Number] | None = Field(
        default=None,
        description="The least Spearman correlation with the original, within rows. With one score for "
        "each row, it is over all rows. It is held as min_cosine is.",
    )
    precision_allow: Annotated[tuple[NodeRef, ...], BeforeValidator(as_list)] = Field(
        default=(),
        description="Op types or nodes, as the blocklists take them, that are forced into the lower "
        "precision. This wins over precision_deny.",
    )
    precision_deny: Annotated[tuple[NodeRef, ...], BeforeValidator(as_list)] = Field(
        default=(), description="Op types or nodes, as the blocklists take them, that stay in fp32."
    )
    low_precision_io: bool = Field(
        default=False, description='With precision "fp16", float32 inputs and outputs become float16.'
    )
    padded_outputs: Literal["exact", "zero"] = Field(
        default="exact",
        description='With "zero", an output that has a value for each token is 0 where the mask says '
        "padding, and no work is done for those tokens.",
    )
    outputs: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = Field(
        default=(), description="The tensors to output, inner ones included. The rest of the graph is pruned."
    )
    constants: Constants = Field(
        default={},
        description='Inputs to pin, with their values, such as {"sr": 16000}. The artifact no longer takes '
        "them, and what depends on them is folded, the choice of a branch included.",
    )
    disable_passes: Words = Field(default=(), description="Compiler passes to switch off.")
    debug: bool = Field(default=False, description="Add the graph or IR after each stage to the artifact.")
    format: Annotated[Literal["onnx", "tvm"], BeforeValidator(lowercase)] = Field(
        default="onnx",
        description='"tvm" adds a Relax VM module for TVM\'s own runtime. It implies require_full.',
    )
    os: Systems = Field(
        default=("linux",),
        description='The systems to build a library for. "windows" adds kernels.dll, for x86-64 targets. '
        "kernels.so is always built.",
    )
    name: ArtifactName | None = Field(
        default=None,
        description="What the artifact's files are called, so that several fit in one folder: "
        '"encoder" gives encoder.onnx, encoder.kernels.so and so on.',
    )
    timeout_seconds: Annotated[float, Field(gt=0, le=7 * 24 * 3600), Number] = Field(
        default=3600.0, description="The deadline for running the job. Time in the queue does not count."
    )
    model_id: Annotated[str, Field(min_length=1, max_length=200), AfterValidator(printable)] | None = Field(
        default=None, description="The caller's label, by which jobs can be listed."
    )
    cache: bool = Field(default=True, description="Whether an earlier identical result may be reused.")

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {
            key: value
            for key, value in data.items()
            if value not in (None, "") or key not in cls.model_fields
        }

    @model_validator(mode="after")
    def _apply_implications(self) -> Self:
        if self.format == "tvm":
            object.__setattr__(self, "require_full", True)
        if self.require_full or not self.verify:
            object.__setattr__(self, "keep", "all")
        return self

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        lower = 'Set it to "auto", "tf32", "fp16", "bf16", "int8" or "int4"'
        if self.precision == "fp32" and (self.precision_allow or self.precision_deny):
            raise InvalidOptionsError(
                "precision_allow and precision_deny choose nodes for a lower precision, but precision "
                f'is "fp32". {lower}, or remove them.'
            )
        for name in ("min_cosine", "min_top1_agreement", "min_rank_correlation"):
            if self.precision == "fp32" and getattr(self, name):
                raise InvalidOptionsError(
                    f'{name} is the accuracy for a lower precision to hold, but precision is "fp32". '
                    f"{lower}, or remove {name}."
                )
        if self.precision == AUTO and not self.verify:
            raise InvalidOptionsError(
                'Precision "auto" checks and times each candidate, but verify is false. Name a precision, '
                "or remove verify."
            )
        if self.low_precision_io and self.precision != "fp16":
            why = {
                "fp32": "there is no lower type to change to",
                "tf32": "it is stored as float32",
                "bf16": "ONNX Runtime cannot take or return bfloat16 as NumPy arrays",
                "int8": "8-bit inputs and outputs mean nothing without their scales",
                "int4": "only weights have 4 bits",
                AUTO: "the artifact's types would depend on which precision wins",
            }
            raise InvalidOptionsError(
                f'low_precision_io does not go with precision "{self.precision}": {why[self.precision]}. '
                'Set precision to "fp16", or remove low_precision_io.'
            )
        return self

    @classmethod
    def parse(
        cls, source: str | Mapping[str, object] | None, more: Mapping[str, object] | None = None
    ) -> Self:
        """Read a JSON object or a mapping, and name every fault in one InvalidOptionsError.

        `more` are options that were given one by one, as flags or keywords.
        """
        given = _read_json(source) if isinstance(source, str) else source or {}
        more = {name: value for name, value in (more or {}).items() if value is not None}
        options = cls._validated({**given, **more})
        other = cls._validated({**more, **{k: v for k, v in given.items() if v not in (None, "")}})
        for name in more:
            if getattr(options, name) != getattr(other, name):
                raise InvalidOptionsError(
                    f"{name} is given on its own and among the options, and the two disagree. Keep one."
                )
        return options

    @classmethod
    def _validated(cls, members: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(members)
        except ValidationError as error:
            faults = dict.fromkeys(_explain(fault) for fault in error.errors()[:10])
            raise InvalidOptionsError(" ".join(faults)) from None


def _read_json(text: str) -> dict[str, object]:
    if len(text) > MAX_OPTIONS_LENGTH:
        raise InvalidOptionsError(
            f'The options are over {MAX_OPTIONS_LENGTH} characters long. Give nodes as ranges like "0-50".'
        )
    text = text.removeprefix("\ufeff")
    try:
        document = json.loads(strict_json(text.strip()) or "null", object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InvalidOptionsError(
            f"The options are not valid JSON ({error}). Write names in quotes and no comments, as "
            f"in {_EXAMPLE}."
        ) from None
    if not isinstance(document, dict | None):
        raise InvalidOptionsError(f"The options must be a JSON object such as {_EXAMPLE}, not {quote(text)}.")
    return document or {}


def _without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise InvalidOptionsError(f"The options give {quote(key)} two different values. Keep one.")
        members[key] = value
    return members


def _explain(fault: Mapping[str, Any]) -> str:
    if not fault["loc"]:
        return f"The options must be an object with names for keys, such as {_EXAMPLE}."
    name = str(fault["loc"][0])
    if name not in Options.model_fields:
        advice = did_you_mean(name, Options.model_fields)
        return f"Unknown option {quote(name)}." + (advice or f" Use {', '.join(Options.model_fields)}.")
    reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    reason = reason.replace("valid tuple", "list").replace("valid dictionary", "JSON object")
    return f"Option {name} cannot take {quote(fault['input'])}: {reason}."
