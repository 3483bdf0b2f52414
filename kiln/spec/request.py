"""What a caller asks for: shape hints, a target and options."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)
from typing_extensions import Self

from kiln.base.errors import InvalidTargetError
from kiln.spec.hints import ShapeHints, hints_to_json, parse_hints
from kiln.spec.options import Options
from kiln.spec.report import Record
from kiln.spec.shape_log import hints_from_log, is_shape_log
from kiln.target import CPU, DEFAULT_TARGET, Device, Target, canonical_target, joined_name, targets_in
from kiln.target.record import WINDOWS

JOB_OPTIONS = {"model_id", "timeout_seconds", "cache"}  # They steer or label a job, and change no build.


class Asked(Record):
    """A request as an artifact records it."""

    shape_hints: dict[str, Any]
    """In canonical form."""
    target: str
    """As it was asked for, so it may be cpu."""
    options: dict[str, Any]
    """Those that differ from their defaults and shape the build."""


class CompileRequest(BaseModel):
    """Everything about a job but its files. Equal requests have equal JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    shape_hints: Annotated[
        ShapeHints,
        PlainValidator(parse_hints, json_schema_input_type=dict[str, Any]),
        PlainSerializer(hints_to_json, return_type=dict[str, Any]),
    ] = Field(default_factory=dict, description="Sizes or ranges for inputs and named dimensions.")
    target: Annotated[str, AfterValidator(canonical_target)] = Field(
        default=DEFAULT_TARGET, description="The processor to build for, or several levels with commas."
    )
    options: Options = Field(default_factory=Options)

    @property
    def targets(self) -> tuple[Target, ...]:
        """One for each level, the best last."""
        return targets_in(self.target)

    @property
    def device(self) -> Device:
        return self.targets[0].device

    def asked(self) -> Asked:
        options = self.options.model_dump(mode="json", exclude_defaults=True, exclude=JOB_OPTIONS)
        return Asked(shape_hints=hints_to_json(self.shape_hints), target=self.target, options=options)

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        require_precision(self.targets, self.options.precision)
        require_systems(self.targets, self.options.os)
        if self.options.format == "tvm" and len(self.targets) > 1:
            raise InvalidTargetError('A module of format "tvm" holds one level. Name one as the target.')
        if self.options.run_timeout_ms and not self.device.stops_at_deadline:
            raise InvalidTargetError(
                "run_timeout_ms is for CPU targets: a GPU's kernels are launched together, and cannot be "
                "stopped. Remove the option."
            )
        return self

    @classmethod
    def parse(
        cls,
        shape_hints: str | Mapping[str, object] | None = None,
        target: str | Sequence[str] | None = None,
        options: Options | str | Mapping[str, object] | None = None,
        model_name: str | None = None,
    ) -> Self:
        """Build a request from what a caller typed. A missing or blank part means its default.

        The hints may be a shape log. If it is of several artifacts, their name or the model's chooses.
        """
        chosen = options if isinstance(options, Options) else Options.parse(options)
        if isinstance(shape_hints, str) and is_shape_log(shape_hints):
            shape_hints = hints_from_log(shape_hints, [chosen.name, model_name])
        return cls(shape_hints=parse_hints(shape_hints), target=canonical_target(target), options=chosen)


def require_systems(targets: Sequence[Target], systems: Sequence[str]) -> None:
    """Raises if the target has no library for one of them. `cpu` passes, until it is resolved."""
    first = targets[0]
    if WINDOWS in systems and (first.device != CPU or (first.is_resolved and first.processor != "x86_64")):
        raise InvalidTargetError(
            f"A library for Windows needs an x86-64 target, and this is {joined_name(targets)}. Choose one, "
            "such as x86-64-v3, or remove windows from the option os."
        )


def require_precision(targets: Sequence[Target], precision: str) -> None:
    """Raises if the target cannot do it. `cpu` passes for fp16, until it is resolved."""
    if precision == "fp16" and not all(target.converts_float16 for target in targets):
        raise InvalidTargetError(
            'x86-64-v2 has no float16 instructions (F16C), so it cannot do precision "fp16". Choose '
            'x86-64-v3 or later, or precision "bf16", which also halves the weights.'
        )
    if precision == "tf32" and not targets[0].device.has_tensor_cores:
        raise InvalidTargetError(
            f'Precision "tf32" is a format of NVIDIA\'s tensor cores, which {joined_name(targets)} does not '
            'have. Choose a CUDA target, or precision "fp32", "fp16" or "bf16".'
        )
