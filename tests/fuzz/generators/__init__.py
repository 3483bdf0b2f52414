"""How to draw a node of each compiled op. For a new op, add its name to a generator that fits, or write one."""

from tests.fuzz.generators import elementwise, movement, networks, quantized
from tests.fuzz.generators.motifs import MOTIFS
from tests.fuzz.generators.registry import GENERATORS

__all__ = ["GENERATORS", "MOTIFS", "elementwise", "movement", "networks", "quantized"]
