"""Skips the padding of a batch: proves which tensors need only its kept tokens, and packs those together."""

from kiln.compiler.fusion.padding.demand import Demand, find_demand, with_zeroed_outputs
from kiln.compiler.fusion.padding.packing import packed

__all__ = ["Demand", "find_demand", "packed", "with_zeroed_outputs"]
