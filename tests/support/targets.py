"""This host's targets by name, as requests and reports have them."""

from kiln.target import Target, canonical_target, resolve_target, runnable_levels


def resolved(name, needs=None):
    return resolve_target(Target.named(canonical_target(name)), needs)


def runnable_names():
    return tuple(level.name for level in runnable_levels())
