"""From a tensor program to groups of fused stages: layouts, weight packing and fusion, for any device."""

PASSES = ("fuse", "winograd")
