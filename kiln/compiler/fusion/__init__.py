"""From a tensor program to groups of fused stages: layouts and fusion, for any device."""

PASSES = ("attention", "fuse", "tensor_cores", "winograd")
