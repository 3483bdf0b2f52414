"""A generator takes a `Draft`, adds a node of the draft's current rule, and returns the node's result."""

from tests.fuzz.cases import ops

GENERATORS = {}


def generates(standard, microsoft=""):
    """Registers a generator for these ops of the standard, and these of com.microsoft."""

    def register(generator):
        for name in ops(standard, microsoft):
            assert name not in GENERATORS, name
            GENERATORS[name] = generator
        return generator

    return register
