"""How a command ends badly: one message without a traceback, and an exit code that a pipeline can test."""

import signal
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import typer
from typer.core import TyperCommand

from kiln.base.errors import KilnError
from kiln.base.installation import require_compiler
from kiln.cli.terminal import say, say_json


class ExitCode(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    TOO_SLOW = 3
    NO_SERVICE = 4
    INTERRUPTED = 130


_EXIT_CODES = {
    **dict.fromkeys(("invalid_request", "invalid_shape_hints", "invalid_options"), ExitCode.BAD_INPUT),
    **dict.fromkeys(("invalid_target", "invalid_model", "invalid_samples"), ExitCode.BAD_INPUT),
    **dict.fromkeys(("limit_exceeded", "job_not_found", "idempotency_key_reused"), ExitCode.BAD_INPUT),
    **dict.fromkeys(("server_unreachable", "unavailable", "too_many_jobs"), ExitCode.NO_SERVICE),
    **dict.fromkeys(("unauthorized", "forbidden_host"), ExitCode.NO_SERVICE),
    "not_comparable": ExitCode.BAD_INPUT,
    "too_slow": ExitCode.TOO_SLOW,
    "interrupted": ExitCode.INTERRUPTED,
}


class ResultError(KilnError):
    """A failure that has a result all the same. With `--json`, both go into one document."""

    def __init__(self, message: str, code: str, result: Mapping[str, object]) -> None:
        super().__init__(message, code=code)
        self.result = result


class Command(TyperCommand):
    def require_parts(self) -> None:
        """Raises if something that the command needs is not installed."""

    def invoke(self, ctx: Any) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # It is how CI presses Ctrl-C.
        try:
            self.require_parts()
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # As in `| head`, which Typer ends quietly.
        except KilnError as failure:
            error = failure
        except OSError as failure:
            error = KilnError(str(failure), code="storage_failed")
        except KeyboardInterrupt:
            error = KilnError("Stopped before the end.", code="interrupted")
        if ctx.params.get("as_json"):
            result = error.result if isinstance(error, ResultError) else {}
            say_json({**result, "error": {"code": error.code, "message": error.message}})
        say(
            error.message if error.code == "interrupted" else f"Error ({error.code}): {error.message}",
            err=True,
        )
        raise typer.Exit(_EXIT_CODES.get(error.code, ExitCode.FAILED))


class CompilerCommand(Command):
    def require_parts(self) -> None:
        require_compiler(f"`kiln {self.name}`")
