"""`low_precision_io`: refuse outputs that float16 cannot hold."""

import numpy as np

from kiln.base.errors import InvalidOptionsError, quote
from kiln.compiler.check import Reference
from kiln.compiler.check.original.runner import RUN_SECONDS, Runner
from kiln.compiler.support.disposable import attempt


def require_float16_outputs(reference: Reference) -> None:
    """The reference has float16 outputs too, so its infinities would hide the artifact's."""
    suspects = [
        (answer, name)
        for answer in reference.answers
        for name, output in answer.outputs.items()
        if not answer.case.is_hard
        if isinstance(output, np.ndarray) and output.dtype == np.float16 and np.isinf(output).any()
    ]

    def overflowing() -> str | None:
        original = Runner(reference.baseline, reference.original.threads)
        for answer, name in suspects:
            wide = original.run(answer.case.feeds)[name]
            is_ordinary = abs(wide) < np.finfo(wide.dtype).max / 4  # A mask may as well be infinite.
            if (np.isinf(answer.outputs[name]) & is_ordinary).any():
                return (
                    f"The output {quote(name)} passes the range of float16 in the {answer.case.label} check"
                )
        return None

    if suspects and isinstance(found := attempt(overflowing, RUN_SECONDS), str):
        raise InvalidOptionsError(f"{found}. Remove low_precision_io.")
