"""From a tensor program to groups of fused stages: layouts and fusion, for any device."""

PASSES = ("attention", "fuse", "padding", "phases", "tensor_cores", "unread_rows", "wgmma", "winograd")
