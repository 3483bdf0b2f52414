"""What the stages hand to one another. Nothing here depends on a device.

`dims` are symbolic sizes and indices, and `expr` is the value of one element. A `program` is what a partition
is lowered to: each op defines one tensor, and `Compute` gives every element as an expression of its index, so
fusion, layouts and transposes are substitution. `stages` are the loop nests over flat buffers that backends
schedule.
"""
