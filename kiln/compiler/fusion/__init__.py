"""From a tensor program to groups of fused stages: layouts and fusion, for any device."""

PASSES = ("fuse", "tensor_cores", "winograd")
