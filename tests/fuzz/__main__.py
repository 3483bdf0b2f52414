"""`make fuzz`: random graphs beside ONNX Runtime. KILN_TEST_SEED picks other graphs."""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime

from kiln.compiler.support.cache import cache_dir
from tests.fuzz.campaign import fuzz
from tests.support.devices import add_target_option, device_for
from tests.support.seeds import seeds

_FATAL_ONLY = 4


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--graphs", type=int, default=10_000, help="how many graphs to draw")
    parser.add_argument("--start", type=int, default=0, help="how many graphs to skip")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these seeds, as findings name them")
    parser.add_argument("--no-shrink", action="store_true", help="print findings as they were drawn")
    add_target_option(parser)
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    chosen = arguments.seeds or seeds(arguments.start, arguments.start + arguments.graphs)
    with tempfile.TemporaryDirectory() as cache:
        # No compile will want these kernels again, but zig's C library is slow to build.
        (zig := cache_dir() / "zig").mkdir(parents=True, exist_ok=True)
        Path(cache, "zig").symlink_to(zig)
        os.environ["KILN_CACHE_DIR"] = cache
        report = partial(print, end="\n\n", flush=True)
        with device_for(arguments.target):
            tally = fuzz(chosen, report, not arguments.no_shrink, arguments.target)
    print(tally.summary())
    return 1 if tally.findings or not tally.graphs["compared"] else 0


if __name__ == "__main__":
    sys.exit(main())
