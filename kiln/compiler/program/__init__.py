"""Tensor programs: what `lower/` makes of a partition, and what a backend schedules.

Each op defines one tensor. `Compute` gives every element as an expression of its index, so a backend
fuses, changes layouts and removes transposes by substitution alone. Nothing here depends on a device.
"""
