"""The errors that Kiln reports. Each has a stable code for programs and a message for people."""

from collections.abc import Iterable
from difflib import get_close_matches


class KilnError(Exception):
    """A failure whose message names the cause and says what to do next."""

    code: str = "internal_error"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code is not None:
            self.code = code


class InvalidRequestError(KilnError):
    """The caller asked for something that cannot be done; asking again unchanged will not help."""

    code = "invalid_request"


class InvalidHintsError(InvalidRequestError):
    """The shape hints cannot be read, name nothing in the model, or contradict it."""

    code = "invalid_shape_hints"


class InvalidOptionsError(InvalidRequestError):
    """An option is unknown, has a bad value, or names something that the model lacks."""

    code = "invalid_options"


class InvalidTargetError(InvalidRequestError):
    """The target is unknown, or this host cannot run it."""

    code = "invalid_target"


class InvalidModelError(InvalidRequestError):
    """The file is not an ONNX model that ONNX Runtime can run."""

    code = "invalid_model"


class InvalidSamplesError(InvalidRequestError):
    """A sample is not an .npz of inputs that the model takes."""

    code = "invalid_samples"


class LimitExceededError(InvalidRequestError):
    """The input is past a stated limit."""

    code = "limit_exceeded"


class NotFullyCompiledError(KilnError):
    """`require_full` was set, and some nodes stay on ONNX Runtime."""

    code = "not_fully_compiled"


class CompileError(KilnError):
    """The compiler could not produce an artifact."""

    code = "compile_failed"


class DiskError(CompileError):
    """This host cannot write what the compile needs to. Another host, or a later try, may."""

    code = "storage_failed"


class VerificationError(KilnError):
    """An artifact's results differ from the original's."""

    code = "verification_failed"


class ArtifactError(KilnError):
    """An artifact is damaged, too new, or cannot be put where it was asked for."""

    code = "invalid_artifact"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known name closest to `name`, or "" if none is close."""
    by_folded_name = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), by_folded_name, n=1)
    return f" Did you mean {by_folded_name[matches[0]]!r}?" if matches else ""


def quote(value: object, limit: int = 80) -> str:
    """Show a caller's value in a message: on one line, control characters escaped, and cut if long."""
    try:
        text = repr(value)
    except RecursionError:
        return "a value that is nested too deep"
    return text if len(text) <= limit else text[: limit - 3] + "..."
