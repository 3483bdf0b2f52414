"""From a tensor program to groups of fused stages: layouts and fusion, for any device."""

PASSES = ("attention", "fuse", "phases", "tensor_cores", "wgmma", "winograd")
