"""The seed of the generated graphs. It is fixed, unless KILN_TEST_SEED names another."""

import os

# Read on import, as the tests run with no KILN_* variable.
SEED = int(os.environ.get("KILN_TEST_SEED") or 0)


def seeds(start, stop):
    """Each KILN_TEST_SEED has a range of its own."""
    return range((SEED << 20) + start, (SEED << 20) + stop)
