"""How to draw a node of each compiled op. Add a new op's name to a generator that fits, or write one."""

from tests.fuzz.generators import (
    classical,
    decoders,
    elementwise,
    experts,
    loops,
    movement,
    networks,
    patches,
    quantized,
    sequences,
)
from tests.fuzz.generators.motifs import MOTIFS
from tests.fuzz.generators.registry import GENERATORS

__all__ = [
    "GENERATORS",
    "MOTIFS",
    "classical",
    "decoders",
    "elementwise",
    "experts",
    "loops",
    "movement",
    "networks",
    "patches",
    "quantized",
    "sequences",
]
